// cuBLAS, NCCL and NVML. Their headers differ between installs, so only the arguments that are read are declared.
#include <library_types.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "state.h"

using namespace stub;

namespace {

constexpr int SUCCESS = 0;

// As cuBLAS has it, by columns.
struct Layout {
  cudaDataType type;
  int64_t rows, columns, column_stride;
};

constexpr int64_t THIN = 64;  // a matmul with a shorter side takes no time to speak of

Layout stored(cudaDataType type, int is_transposed, int64_t rows, int64_t columns, int64_t column_stride) {
  return {type, is_transposed ? columns : rows, is_transposed ? rows : columns, column_stride};
}

int size_bytes(cudaDataType type) {
  return type == CUDA_R_32F ? 4 : type == CUDA_R_16BF || type == CUDA_R_16F ? 2 : 1;
}

// The fast kernels load 16 bytes at a time, from the start of each column to its end.
bool is_aligned(const void* matrix, Layout layout) {
  return (reinterpret_cast<uintptr_t>(matrix) | (layout.rows | layout.column_stride) * size_bytes(layout.type)) % 16 == 0;
}

int matmul(const void* a, Layout a_layout, const void* b, Layout b_layout, const void* out, Layout out_layout) {
  counters.launches++;
  counters.matmuls++;
  counters.float8_matmuls += a_layout.type == CUDA_R_8F_E4M3 || a_layout.type == CUDA_R_8F_E5M2;
  bool is_fast = is_aligned(a, a_layout) && is_aligned(b, b_layout) && is_aligned(out, out_layout);
  counters.unaligned_matmuls += !is_fast && std::min({a_layout.rows, a_layout.columns, out_layout.columns}) >= THIN;
  return SUCCESS;
}

struct Communicator {
  int ranks;
};

constexpr int NCCL_FLOAT32 = 7, NCCL_SUM = 0;

int collective() {
  counters.launches++;
  counters.collectives++;
  return SUCCESS;
}

// Nothing is exchanged. But ranks count each other and vote with one number, as if each had given a 1.
int with_result(size_t numel, int type, int value) {
  if (numel == 1) answer_next_read(type == NCCL_FLOAT32 ? std::bit_cast<uint32_t>(float(value)) : value);
  return collective();
}

}  // namespace

EXPORT int cublasGetMathMode(void*, int* mode) { return *mode = 0; }
EXPORT int cublasGetPointerMode_v2(void*, int* mode) { return *mode = 0; }

EXPORT int cublasGemmEx(void*, int a_op, int b_op, int m, int n, int k, void*, void* a, cudaDataType a_type, int a_stride,
    void* b, cudaDataType b_type, int b_stride, void*, void* out, cudaDataType out_type, int out_stride) {
  return matmul(a, stored(a_type, a_op, m, k, a_stride), b, stored(b_type, b_op, k, n, b_stride), out,
      {out_type, m, n, out_stride});
}
EXPORT int cublasGemmStridedBatchedEx(void* handle, int a_op, int b_op, int m, int n, int k, void*, void* a,
    cudaDataType a_type, int a_stride, int64_t, void* b, cudaDataType b_type, int b_stride, int64_t, void*, void* out,
    cudaDataType out_type, int out_stride) {
  return cublasGemmEx(
      handle, a_op, b_op, m, n, k, nullptr, a, a_type, a_stride, b, b_type, b_stride, nullptr, out, out_type, out_stride);
}
EXPORT int cublasSgemm_v2(void* handle, int a_op, int b_op, int m, int n, int k, void*, void* a, int a_stride, void* b,
    int b_stride, void*, void* out, int out_stride) {
  return cublasGemmEx(handle, a_op, b_op, m, n, k, nullptr, a, CUDA_R_32F, a_stride, b, CUDA_R_32F, b_stride, nullptr, out,
      CUDA_R_32F, out_stride);
}

EXPORT int cublasLtMatrixLayoutCreate(Layout** layout, cudaDataType type, int64_t rows, int64_t columns, int64_t stride) {
  *layout = new Layout{type, rows, columns, stride};
  return SUCCESS;
}
EXPORT int cublasLtMatrixLayoutDestroy(Layout* layout) {
  delete layout;
  return SUCCESS;
}
EXPORT int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return SUCCESS;
}
EXPORT int cublasLtMatmul(void*, void*, void*, void* a, Layout* a_layout, void* b, Layout* b_layout, void*, void*,
    Layout*, void* out, Layout* out_layout) {
  return matmul(a, *a_layout, b, *b_layout, out, *out_layout);
}

EXPORT int ncclGetUniqueId(char (*id)[128]) {
  memset(id, 1, sizeof *id);
  return SUCCESS;
}
EXPORT int ncclCommInitRank(Communicator** communicator, int ranks) {
  *communicator = new Communicator{ranks};
  return SUCCESS;
}
EXPORT int ncclCommInitRankConfig(Communicator** communicator, int ranks) { return ncclCommInitRank(communicator, ranks); }
EXPORT int ncclCommCount(Communicator* communicator, int* ranks) {
  *ranks = communicator->ranks;
  return SUCCESS;
}
EXPORT int ncclCommGetAsyncError(Communicator*, int* error) { return *error = SUCCESS; }
EXPORT int ncclAllReduce(void*, void*, size_t numel, int type, int operation, Communicator* communicator) {
  return with_result(numel, type, operation == NCCL_SUM ? communicator->ranks : 1);
}
EXPORT int ncclRecv(void*, size_t numel, int type) { return with_result(numel, type, 1); }
EXPORT int ncclSend() { return collective(); }
EXPORT int ncclAllGather() { return collective(); }
EXPORT int ncclReduceScatter() { return collective(); }
EXPORT int ncclBroadcast() { return collective(); }
EXPORT int ncclBcast() { return collective(); }
EXPORT int ncclAlltoAll() { return collective(); }

EXPORT int nvmlDeviceGetCount_v2(unsigned* cards) {
  *cards = card_count();
  return SUCCESS;
}
EXPORT int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* processes) { return *processes = 0; }
