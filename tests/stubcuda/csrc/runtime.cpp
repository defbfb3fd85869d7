// The runtime's calls that have something to answer or to count.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstring>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "state.h"

using namespace stub;

namespace {

thread_local cudaError_t last_error = cudaSuccess;
std::mutex allocating;
auto& allocated_sizes = *new std::unordered_map<void*, size_t>;

template <typename Slot, typename Value>
cudaError_t answer(Slot* slot, Value value) {
  *slot = value;
  return cudaSuccess;
}

cudaError_t count(std::atomic<int64_t>& counter) {
  counter++;
  return cudaSuccess;
}

cudaError_t out_of_memory() { return last_error = cudaErrorMemoryAllocation; }

}  // namespace

// The cards

EXPORT cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDA_RELEASE); }
EXPORT cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDA_RELEASE); }
EXPORT cudaError_t cudaGetDeviceCount(int* cards) { return answer(cards, card_count()); }
EXPORT cudaError_t cudaGetDevice(int* index) { return answer(index, current_card); }
EXPORT cudaError_t cudaSetDevice(int index) { return answer(&current_card, index); }
EXPORT cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, card().has_peer_access); }
EXPORT cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr key, int) { return answer(value, attribute(key)); }
EXPORT cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
EXPORT cudaError_t cudaPeekAtLastError() { return last_error; }

EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  cudaDeviceProp& p = *properties = {};
  card().name.copy(p.name, sizeof p.name - 1);
  p.totalGlobalMem = card().memory_bytes;
  p.pciBusID = index + 1;
  p.major = attribute(cudaDevAttrComputeCapabilityMajor);
  p.minor = attribute(cudaDevAttrComputeCapabilityMinor);
  p.multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  p.warpSize = attribute(cudaDevAttrWarpSize);
  p.l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  p.maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  p.maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p.maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  p.regsPerBlock = p.regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  p.sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p.sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p.sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  for (int axis = 0; axis < 3; axis++) {
    p.maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    p.maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

EXPORT cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* result) {
  void* later_form = dlsym(RTLD_DEFAULT, (std::string(name) + "_v2").c_str());
  *function = later_form ? later_form : dlsym(RTLD_DEFAULT, name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// Memory

EXPORT cudaError_t cudaMalloc(void** start, size_t bytes) {
  std::lock_guard held(allocating);
  if (!claim_memory(bytes)) return out_of_memory();
  allocated_sizes[*start = reserve_addresses(bytes)] = bytes;
  return cudaSuccess;
}

EXPORT cudaError_t cudaFree(void* start) {
  std::lock_guard held(allocating);
  if (auto entry = allocated_sizes.extract(start)) return_memory(entry.mapped());
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = card().memory_bytes;
  return answer(free, free_bytes());
}

EXPORT cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned) {
  return pin(start, bytes) ? cudaSuccess : out_of_memory();
}

EXPORT cudaError_t cudaHostUnregister(void* start) {
  return unpin(start) ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

EXPORT cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned) {
  *start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*start == MAP_FAILED) return out_of_memory();
  if (pin(*start, bytes)) return cudaSuccess;
  munmap(*start, bytes);
  return out_of_memory();
}

EXPORT cudaError_t cudaFreeHost(void* start) {
  munmap(start, unpin(start));
  return cudaSuccess;
}

EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  attributes->device = current_card;
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(address);
  if (is_on_device(address)) return answer(&attributes->type, cudaMemoryTypeDevice);
  return answer(&attributes->type, is_pinned(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered);
}

EXPORT cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  copy(destination, source, bytes);
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemcpy(void* destination, const void* source, size_t bytes, cudaMemcpyKind) {
  copy(destination, source, bytes);
  return count(counters.waits);
}

// Streams and events. All work is done as soon as it is issued.

EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return answer(stream, new_handle<cudaStream_t>());
}
EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return answer(stream, new_handle<cudaStream_t>());
}
EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return answer(event, new_handle<cudaEvent_t>());
}
EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}
EXPORT cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }
EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}
EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status, unsigned long long*,
    cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return answer(status, cudaStreamCaptureStatusNone);
}
EXPORT cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { return answer(milliseconds, 1); }
EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t) { return count(counters.waits); }
EXPORT cudaError_t cudaDeviceSynchronize() { return count(counters.waits); }

// Kernels

EXPORT cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  int capability = 10 * card().major + card().minor;
  attributes->ptxVersion = attributes->binaryVersion = capability == 89 ? 86 : capability;  // torch has no code for 8.9
  return cudaSuccess;
}
EXPORT cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return answer(blocks, 1);
}
EXPORT cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void*) { return answer(kernel, new_handle<cudaKernel_t>()); }
