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

template <bool Streams>
HVD_INLINE void copy_blocks(const Copy& original) {
  const Copy copy = original;
  for (size_t at = head_of(copy); at + kCopyBlock <= copy.bytes; at += kCopyBlock) {
    copy_block<kCopyBlock, Streams>(copy, at);
  }
}

// A streaming copy runs alone. Among other stores it takes twice as long.
inline void copy_together(const Copy* copies, size_t count) {
  size_t cached = 0;
  for (size_t c = 0; c < count; ++c) cached += copies[c].stores == Stores::kStreaming ? 0 : 1;
  size_t longest = 0;
  for (size_t c = 0; c < count; ++c) {
    const Copy& copy = copies[c];
    if (copy.stores == Stores::kShared) {
      prefetch_for_writing(copy.to, 0, copy.bytes < kPrefetchAhead ? copy.bytes : kPrefetchAhead);
    }
    copy_part(copy, 0, head_of(copy));
    if (copy.stores == Stores::kStreaming) {
      copy_blocks<true>(copy);
      end_streaming();
    } else if (cached == 1) {
      copy_blocks<false>(copy);
    } else if (copy.bytes > longest) {
      longest = copy.bytes;
    }
  }
  for (size_t at = 0; at + kCopyBlock <= longest; at += kCopyBlock) {
    for (size_t c = 0; c < count; ++c) {
      const Copy copy = copies[c];
      const size_t offset = head_of(copy) + at;
      if (copy.stores != Stores::kStreaming && offset + kCopyBlock <= copy.bytes) {
        copy_block<kCopyBlock>(copy, offset);
      }
    }
  }
  for (size_t c = 0; c < count; ++c) {
    const Copy& copy = copies[c];
    copy_part(copy, copy.bytes - (copy.bytes - head_of(copy)) % kCopyBlock, copy.bytes);
  }
}

}  // namespace hvd::HVD_ISA
