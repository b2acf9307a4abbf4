#pragma once

#include <atomic>
#include <vector>

#include "algorithms/store_choice.h"
#include "transport/shm/channel.h"
#include "transport/streams.h"

namespace hvd {

// A ring buffer in shared memory from each member to each, itself included. What is in a ring
// outlives its writer. Pages cost nothing until a message passes through them.
class MessageRings final : public ByteStreams {
 public:
  static size_t footprint(size_t members) {
    return members * members * (sizeof(Counters) + capacity_for(members));
  }

  // `base` is aligned to 128 bytes, and holds zeros.
  MessageRings(std::byte* base, ShmPeers peers, const Kernels& kernels);

  size_t write(size_t member, ByteView head, ByteView data) override;
  size_t read(size_t member, std::span<std::byte> into) override;

 private:
  struct Counters {
    alignas(128) std::atomic<uint64_t> written;
    alignas(128) std::atomic<uint64_t> read;
  };
  // This member's side of one ring. Looking at the other's counter takes a line from another core.
  struct Cursor {
    uint64_t position = 0;
    uint64_t other = 0;      // as last seen
    uint64_t published = 0;  // by a reader
  };

  static size_t capacity_for(size_t members);
  size_t ring(size_t from, size_t to) const { return (to * peers_.doorbells.size()) + from; }
  std::span<std::byte> stretch(size_t ring, uint64_t position, size_t bytes) const;
  size_t append(size_t member, ByteView bytes);

  const ShmPeers peers_;
  const Kernels& kernels_;
  const size_t capacity_;
  Counters* const counters_;
  std::byte* const data_;
  std::vector<Cursor> outgoing_;
  std::vector<Cursor> incoming_;
  StoreChoice choice_;
};

}  // namespace hvd
