#pragma once

#include <cstddef>
#include <cstdint>

namespace hvd {

constexpr size_t kCacheLine = 64;
constexpr size_t kPrefetchAhead = 1024;

// Starts to fetch, for writing, the cache lines that lie `ahead` bytes past `data`. A line that is
// read and then written would otherwise cross between cores twice: first as a copy, then as
// ownership. The addresses need not be valid. It is static so that each instruction set has its
// own.
[[gnu::always_inline]] static inline void prefetch_for_writing(const std::byte* data, size_t ahead,
                                                               size_t bytes) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(data) + ahead;
  for (size_t offset = 0; offset < bytes; offset += kCacheLine) {
#if defined(__x86_64__)
    // Processors without the instruction ignore it.
    asm volatile("prefetchw %a0" : : "p"(first + offset));
#else
    __builtin_prefetch(reinterpret_cast<const void*>(first + offset), 1);
#endif
  }
}

// For data in main memory, where the processor's own prefetcher loses track of many streams.
[[gnu::always_inline]] static inline void prefetch_for_reading(const std::byte* data,
                                                               size_t bytes) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(data) + (2 * kPrefetchAhead);
  for (size_t offset = 0; offset < bytes; offset += kCacheLine) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not go past its array
    __builtin_prefetch(reinterpret_cast<const void*>(first + offset));
  }
}

}  // namespace hvd
