#include "state.h"

#include <cuda.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

namespace stub {

Counters counters;
thread_local int current_card = 0;

namespace {

constexpr uintptr_t FIRST_ADDRESS = uintptr_t{1} << 45, END_ADDRESS = uintptr_t{1} << 46;
constexpr size_t CONTEXT_BYTES = 512 << 20;
constexpr size_t LARGEST_CLEARED_BYTES = 1 << 16;  // a DMA costs the host no time, and clearing more would

std::atomic<uintptr_t> next_address{FIRST_ADDRESS};
std::atomic<size_t> claimed_bytes{CONTEXT_BYTES};
std::atomic<uint32_t> next_read{0};
std::mutex pinning;
auto& pinned_sizes = *new std::map<const char*, size_t>;  // never destroyed: torch still frees at exit

long long number(const char* name, long long otherwise) {
  const char* text = getenv(name);
  return text ? atoll(text) : otherwise;
}

}  // namespace

Card card() {
  const char* name = getenv("STUB_CUDA_NAME");
  int capability = number("STUB_CUDA_CAPABILITY", 89);
  return {name ? name : "",
          capability / 10,
          capability % 10,
          int(number("STUB_CUDA_MULTIPROCESSORS", 0)),
          int(number("STUB_CUDA_SHARED_MEMORY_BYTES", 0)),
          size_t(number("STUB_CUDA_MEMORY_BYTES", 0)),
          bool(number("STUB_CUDA_HAS_PEER_ACCESS", 0))};
}

int card_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && !*visible ? 0 : number("STUB_CUDA_COUNT", 1);
}

// The runtime numbers its attributes as the driver does.
int attribute(int key) {
  switch (key) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return card().major;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return card().minor;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return card().multiprocessors;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return card().shared_memory_bytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return card().shared_memory_bytes + 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return UINT16_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 1 << 16;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 16;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 1'500'000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 256;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 32 << 20;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
  }
}

void* reserve_addresses(size_t bytes) {
  return reinterpret_cast<void*>(next_address.fetch_add((bytes / PAGE_BYTES + 1) * PAGE_BYTES));
}

bool is_on_device(const void* address) {
  auto at = reinterpret_cast<uintptr_t>(address);
  return FIRST_ADDRESS <= at && at < END_ADDRESS;
}

bool claim_memory(size_t bytes) {
  if (bytes > free_bytes()) return false;
  claimed_bytes += bytes;
  return true;
}

void return_memory(size_t bytes) { claimed_bytes -= bytes; }

size_t free_bytes() { return card().memory_bytes - claimed_bytes; }

bool pin(void* start, size_t bytes) {
  if (counters.pinned_bytes + int64_t(bytes) > number("STUB_CUDA_PINNED_LIMIT_BYTES", INT64_MAX)) return false;
  std::lock_guard held(pinning);
  pinned_sizes[static_cast<char*>(start)] = bytes;
  counters.pinned_bytes += bytes;
  return true;
}

size_t unpin(void* start) {
  std::lock_guard held(pinning);
  auto entry = pinned_sizes.extract(static_cast<char*>(start));
  size_t bytes = entry ? entry.mapped() : 0;
  counters.pinned_bytes -= bytes;
  return bytes;
}

bool is_pinned(const void* address) {
  std::lock_guard held(pinning);
  auto at = static_cast<const char*>(address);
  auto later = pinned_sizes.upper_bound(at);
  return later != pinned_sizes.begin() && at < std::prev(later)->first + std::prev(later)->second;
}

void copy(void* destination, const void* source, size_t bytes) {
  bool to_device = is_on_device(destination), from_device = is_on_device(source);
  if (to_device && from_device) {
    counters.launches++;
  } else if (to_device) {
    counters.bytes_to_device += bytes;
    counters.largest_upload_bytes = std::max<int64_t>(counters.largest_upload_bytes, bytes);
    counters.pageable_copies += !is_pinned(source);
  } else if (from_device) {
    bool is_pageable = !is_pinned(destination);
    counters.bytes_to_host += bytes;
    counters.pageable_copies += is_pageable;
    if (is_pageable || bytes <= LARGEST_CLEARED_BYTES) memset(destination, 0, bytes);
    if (bytes == sizeof(uint32_t)) *static_cast<uint32_t*>(destination) = next_read.exchange(0);
  } else {
    memmove(destination, source, bytes);
  }
}

void answer_next_read(uint32_t bits) { next_read = bits; }

}  // namespace stub

EXPORT stub::Counters* stub_cuda_counters() { return &stub::counters; }
