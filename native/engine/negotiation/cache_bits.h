#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/bytes.h"

namespace hvd {

// The cache bit vector: what a member has pending among the cached signatures. Its size is bounded
// whatever the number of ranks, and `merge` is associative and commutative, so these can be
// combined in any tree.
struct CacheBits {
  using Slot = uint16_t;
  static constexpr size_t kMaxSlots = 16384;
  static constexpr size_t kWindow = 256;

  // A bit for each slot with a pending named operation. Missing words are zero.
  std::vector<uint64_t> named;
  // The slots of the oldest unnamed operations, up to kWindow of them.
  std::vector<Slot> unnamed;
  // Every member has an unnamed operation just past `unnamed`, and they are not all alike.
  bool diverged = false;
  // The member has joined and agrees to anything: the identity of `merge`.
  bool joined = false;
  // The member has one operation pending, and sends its data, or an offer of it, along.
  bool carries_payload = false;
  // The member has a large tensor pending that its peers cannot read where it lies.
  bool needs_staging = false;
  // The member has a sync request pending and none of the program's operations, so none can match.
  bool requests_sync = false;
  // The member needs a LaunchOrder for GPU collectives.
  bool orders_launches = false;
  // The member has yet to finish GPU collectives of earlier rounds.
  bool is_gpu_busy = false;

  // Leaves what both have pending.
  void merge(const CacheBits& other);

  void write_over(Bytes& out) const;
  void read(Reader& reader);

  bool operator==(const CacheBits&) const = default;
};

// A round's message for a control channel that merges: the cache bits, and then, for each member
// that has any uncached requests, its number, their length and their bytes. Without uncached
// requests its size does not depend on how many members it speaks for.
void write_merged(const CacheBits& cache_bits, size_t member, ByteView uncached, Bytes& out);
void merge_messages(Bytes& into, ByteView other);
// `uncached` is by member, and points into the message.
void read_merged(ByteView message, CacheBits& cache_bits, std::span<ByteView> uncached);

}  // namespace hvd
