#pragma once

// Copies by vectors. Several can then share one loop, and none is at the mercy of `rep movsb`,
// which memcpy uses even where it is slow.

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
  if (copy.cold) prefetch_for_reading(from, Bytes);
  // All loads come first. One that follows a store to the same offset in another page waits for it,
  // and two arrays that were allocated in turn often lie just so.
  constexpr size_t kVectors = Bytes / kVectorBytes;
  Words vectors[kVectors];  // NOLINT(modernize-avoid-c-arrays)
  HVD_UNROLL
  for (size_t v = 0; v < kVectors; ++v) {
    __builtin_memcpy(&vectors[v], from + (v * kVectorBytes), kVectorBytes);
  }
  HVD_UNROLL
  for (size_t v = 0; v < kVectors; ++v) {
    if constexpr (Streams) {
      stream_vector(to + (v * kVectorBytes), vectors[v]);
    } else {
      __builtin_memcpy(to + (v * kVectorBytes), &vectors[v], kVectorBytes);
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

// Its whole blocks.
HVD_INLINE Copy body_of(const Copy& copy) {
  const size_t head = head_of(copy);
  const size_t bytes = (copy.bytes - head) / kCopyBlock * kCopyBlock;
  return {copy.to + head, copy.from + head, bytes, copy.stores, copy.cold};
}

// One loop as far as the shortest goes, and then the rest of each.
template <size_t Count>
HVD_INLINE void copy_bodies(const Copy* copies) {
  Copy bodies[Count];  // NOLINT(modernize-avoid-c-arrays)
  size_t shortest = SIZE_MAX;
  HVD_UNROLL
  for (size_t c = 0; c < Count; ++c) {
    bodies[c] = body_of(copies[c]);
    if (bodies[c].bytes < shortest) shortest = bodies[c].bytes;
  }
  for (size_t at = 0; at < shortest; at += kCopyBlock) {
    HVD_UNROLL
    for (size_t c = 0; c < Count; ++c) copy_block<kCopyBlock>(bodies[c], at);
  }
  for (size_t c = 0; Count > 1 && c < Count; ++c) {
    const Copy body = body_of(copies[c]);
    for (size_t at = shortest; at < body.bytes; at += kCopyBlock) copy_block<kCopyBlock>(body, at);
  }
}

// With streaming stores the copies take longer turns. A load that waits for such a store, of
// another copy, would else double the time at some alignments.
HVD_INLINE void stream_bodies(const Copy* copies, size_t count) {
  constexpr size_t kTurn = 4 * kCopyBlock;
  size_t longest = 0;
  for (size_t c = 0; c < count; ++c)
    longest = copies[c].bytes > longest ? copies[c].bytes : longest;
  for (size_t turn = 0; turn < longest; turn += kTurn) {
    for (size_t c = 0; c < count; ++c) {
      const Copy body = body_of(copies[c]);
      for (size_t at = turn; at < turn + kTurn && at < body.bytes; at += kCopyBlock) {
        if (body.stores == Stores::kStreaming) {
          copy_block<kCopyBlock, true>(body, at);
        } else {
          copy_block<kCopyBlock>(body, at);
        }
      }
    }
  }
  end_streaming();
}

// Of at most three copies.
HVD_INLINE void copy_group(const Copy* copies, size_t count) {
  bool streams = false;
  for (size_t c = 0; c < count; ++c) {
    const Copy& copy = copies[c];
    if (copy.stores == Stores::kShared) {
      prefetch_for_writing(copy.to, 0, copy.bytes < kPrefetchAhead ? copy.bytes : kPrefetchAhead);
    }
    streams |= copy.stores == Stores::kStreaming;
    copy_part(copy, 0, head_of(copy));
  }
  if (streams) {
    stream_bodies(copies, count);
  } else if (count == 3) {
    copy_bodies<3>(copies);
  } else if (count == 2) {
    copy_bodies<2>(copies);
  } else {
    copy_bodies<1>(copies);
  }
  for (size_t c = 0; c < count; ++c) {
    const Copy& copy = copies[c];
    copy_part(copy, head_of(copy) + body_of(copy).bytes, copy.bytes);
  }
}

// More copies in one loop would be more streams than a processor follows.
inline void copy_together(const Copy* copies, size_t count) {
  for (size_t c = 0; c < count; c += 3) copy_group(copies + c, count - c < 3 ? count - c : 3);
}

}  // namespace hvd::HVD_ISA
