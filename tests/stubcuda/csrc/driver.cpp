// The driver's calls that have something to answer: for Triton, expandable segments, and machine/gpus.py.
#include <cuda.h>

#include "state.h"

using namespace stub;

namespace {

template <typename Slot, typename Value>
CUresult answer(Slot* slot, Value value) {
  *slot = value;
  return CUDA_SUCCESS;
}

bool is_reachable(CUdeviceptr address) {
  return is_on_device(reinterpret_cast<void*>(address)) || is_pinned(reinterpret_cast<void*>(address));
}

}  // namespace

EXPORT CUresult cuInit(unsigned) { return card_count() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
EXPORT CUresult cuDriverGetVersion(int* version) { return answer(version, CUDA_RELEASE); }
EXPORT CUresult cuGetErrorString(CUresult, const char** text) { return answer(text, "refused by the stub driver"); }
EXPORT CUresult cuDeviceGetCount(int* cards) { return answer(cards, card_count()); }
EXPORT CUresult cuDeviceGet(CUdevice* device, int index) { return answer(device, index); }
EXPORT CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return answer(bytes, card().memory_bytes); }
EXPORT CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute key, CUdevice) { return answer(value, attribute(key)); }

EXPORT CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, current_card); }
EXPORT CUresult cuCtxGetCurrent(CUcontext* context) {
  static const auto only = new_handle<CUcontext>();
  return answer(context, only);
}
EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }
EXPORT CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer(is_active, device == current_card);
}

EXPORT CUresult cuModuleLoad(CUmodule* module, const char*) { return answer(module, new_handle<CUmodule>()); }
EXPORT CUresult cuModuleLoadData(CUmodule* module, const void*) { return answer(module, new_handle<CUmodule>()); }
EXPORT CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  return answer(function, new_handle<CUfunction>());
}
EXPORT CUresult cuFuncGetAttribute(int* value, CUfunction_attribute key, CUfunction) {
  if (key == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return answer(value, 1024);
  return answer(value, key == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}

// With these, Triton refuses a tensor that a kernel could not read.
EXPORT CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  return is_reachable(address) ? answer(static_cast<CUdeviceptr*>(value), address) : CUDA_ERROR_INVALID_VALUE;
}
EXPORT CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* keys, void** values, CUdeviceptr address) {
  for (unsigned i = 0; i < count; i++) {
    if (keys[i] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
      *static_cast<CUdeviceptr*>(values[i]) = is_reachable(address) ? address : 0;
    if (keys[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
      *static_cast<unsigned*>(values[i]) = is_reachable(address) ? CU_MEMORYTYPE_DEVICE : 0;
  }
  return CUDA_SUCCESS;
}

// Expandable segments. The handle of some memory is its size.
EXPORT CUresult cuMemAddressReserve(CUdeviceptr* start, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  return answer(start, reinterpret_cast<CUdeviceptr>(reserve_addresses(bytes)));
}
EXPORT CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*, unsigned long long) {
  return claim_memory(bytes) ? answer(handle, bytes) : CUDA_ERROR_OUT_OF_MEMORY;
}
EXPORT CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return_memory(handle);
  return CUDA_SUCCESS;
}
EXPORT CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  return answer(bytes, PAGE_BYTES);
}
