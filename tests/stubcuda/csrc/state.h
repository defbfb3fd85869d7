// What the stub's parts share: the card, the counters, and who owns which addresses.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace stub {

constexpr int CUDA_RELEASE = 13000;
constexpr size_t PAGE_BYTES = 2 << 20;

// From the environment at each call, so that a forked process can choose its own.
struct Card {
  std::string name;
  int major, minor, multiprocessors, shared_memory_bytes;
  size_t memory_bytes;
  bool has_peer_access;
};
Card card();
int card_count();
int attribute(int key);
extern thread_local int current_card;

// In the order of `Counters` in counters.py.
struct Counters {
  std::atomic<int64_t> launches, matmuls, unaligned_matmuls, float8_matmuls, collectives, waits;
  std::atomic<int64_t> bytes_to_device, bytes_to_host, largest_upload_bytes, pageable_copies, pinned_bytes;
};
extern Counters counters;

template <typename Handle>
Handle new_handle() {
  static std::atomic<uintptr_t> last{1 << 12};
  return reinterpret_cast<Handle>(last += 64);
}

// Device addresses have no memory behind them, so the host crashes if it touches one.
void* reserve_addresses(size_t bytes);
bool is_on_device(const void* address);
bool claim_memory(size_t bytes);
void return_memory(size_t bytes);
size_t free_bytes();

bool pin(void* start, size_t bytes);
size_t unpin(void* start);
bool is_pinned(const void* address);

void copy(void* destination, const void* source, size_t bytes);

// The device reads as zeros, except that the next read of four bytes gives these.
void answer_next_read(uint32_t bits);

}  // namespace stub
