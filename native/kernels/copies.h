#pragma once

// Copies by vectors. Several can then share one loop, and none is at the mercy of `rep movsb`,
// which memcpy uses and which is several times slower at some alignments.

#include "kernels/prefetch.h"
#include "kernels/reduce.h"
#include "kernels/vectors.h"

namespace hvd::HVD_ISA {

HVD_INLINE void copy_part(const Copy& copy, size_t begin, size_t end) {
  if (begin < end) __builtin_memcpy(copy.to + begin, copy.from + begin, end - begin);
}

// `to` is aligned to a vector.
HVD_INLINE void stream_vector(std::byte* to, Words vector) {
#if defined(HVD_ISA_AVX512)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), bits_as<__m512i>(vector));
#elif defined(HVD_ISA_AVX2)
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), bits_as<__m256i>(vector));
#else
  __builtin_memcpy(to, &vector, sizeof vector);
#endif
}

// No later store, such as a flag, may overtake those that streamed.
HVD_INLINE void end_streaming() {
#if defined(HVD_ISA_AVX512) || defined(HVD_ISA_AVX2)
  _mm_sfence();
#endif
}

template <size_t Bytes, bool Streams = false>
HVD_INLINE void copy_block(const Copy& copy, size_t offset) {
  std::byte* const to = copy.to + offset;
  const std::byte* const from = copy.from + offset;
  if (copy.stores == Stores::kShared && offset + kPrefetchAhead < copy.bytes) {
    prefetch_for_writing(to, kPrefetchAhead, Bytes);
  }
  HVD_UNROLL
  for (size_t at = 0; at < Bytes; at += kVectorBytes) {
    Words vector;
    __builtin_memcpy(&vector, from + at, sizeof vector);
    if constexpr (Streams) {
      stream_vector(to + at, vector);
    } else {
      __builtin_memcpy(to + at, &vector, sizeof vector);
    }
  }
}

template <size_t Bytes>
[[gnu::noinline]] void copy_block_of_each(const Copy* copies, size_t count, size_t offset) {
  for (size_t c = 0; c < count; ++c) copy_block<Bytes>(copies[c], offset);
}

constexpr size_t kCopyBlock = 256;

// A copy's blocks start where its destination begins a cache line.
HVD_INLINE size_t head_of(const Copy& copy) {
  const size_t head = -reinterpret_cast<uintptr_t>(copy.to) % kCacheLine;
  return head < copy.bytes ? head : copy.bytes;
}

// The whole blocks of those copies that stream, or of those that do not.
template <bool Streams>
HVD_INLINE void copy_blocks(const Copy* copies, size_t count) {
  const auto belongs = [](const Copy& copy) {
    return (copy.stores == Stores::kStreaming) == Streams;
  };
  size_t members = 0;
  Copy longest{};
  for (size_t c = 0; c < count; ++c) {
    if (!belongs(copies[c])) continue;
    ++members;
    if (copies[c].bytes > longest.bytes) longest = copies[c];
  }
  if (members == 1) {
    for (size_t at = head_of(longest); at + kCopyBlock <= longest.bytes; at += kCopyBlock) {
      copy_block<kCopyBlock, Streams>(longest, at);
    }
  }
  for (size_t at = 0; members > 1 && at + kCopyBlock <= longest.bytes; at += kCopyBlock) {
    for (size_t c = 0; c < count; ++c) {
      const Copy copy = copies[c];
      const size_t offset = head_of(copy) + at;
      if (belongs(copy) && offset + kCopyBlock <= copy.bytes) {
        copy_block<kCopyBlock, Streams>(copy, offset);
      }
    }
  }
  if (Streams && members != 0) end_streaming();
}

// Streaming stores take twice as long among others, so they have a loop of their own.
inline void copy_together(const Copy* copies, size_t count) {
  for (size_t c = 0; c < count; ++c) {
    const Copy& copy = copies[c];
    if (copy.stores == Stores::kShared) {
      prefetch_for_writing(copy.to, 0, copy.bytes < kPrefetchAhead ? copy.bytes : kPrefetchAhead);
    }
    copy_part(copy, 0, head_of(copy));
  }
  copy_blocks<true>(copies, count);
  copy_blocks<false>(copies, count);
  for (size_t c = 0; c < count; ++c) {
    const Copy& copy = copies[c];
    copy_part(copy, copy.bytes - (copy.bytes - head_of(copy)) % kCopyBlock, copy.bytes);
  }
}

}  // namespace hvd::HVD_ISA
