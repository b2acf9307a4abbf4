#pragma once

#include <atomic>
#include <span>

#include "transport/shm/channel.h"

namespace hvd {

// A ring buffer through which one member at a time streams bytes to all the others, without
// lockstep. Every member passes every byte, by writing it or by reading it, so all count alike. The
// writer stays less than a lap ahead of the slowest, and never waits for a reader to finish.
class ShmRing : public Pollable {
 public:
  static size_t footprint(size_t members, size_t capacity) {
    return ((members + 1) * sizeof(Counter)) + capacity;
  }

  // `capacity` is a multiple of 64.
  ShmRing(std::byte* base, ShmPeers peers, size_t capacity);

  size_t capacity() const { return capacity_; }
  size_t self() const { return peers_.self; }

  // Both name the next piece: `bytes` bytes, or fewer at the ring's end. It may be used once they
  // have arrived, until `pass`. Only a message's last piece may end within a cache line.
  Pollable& room_for(size_t bytes) { return ask(bytes, true); }
  Pollable& data_of(size_t bytes) { return ask(bytes, false); }
  bool arrived() override;
  std::span<std::byte> piece() const { return {data_ + (position_ % capacity_), piece_bytes_}; }
  // After the `last` piece of a message the next starts the ring afresh, on lines that are cached.
  void pass(bool last);

 private:
  struct alignas(128) Counter {
    std::atomic<uint64_t> bytes;
  };

  Pollable& ask(size_t bytes, bool writes);

  Counter* written_;
  Counter* passed_;  // by member
  std::byte* data_;
  ShmPeers peers_;
  size_t capacity_;
  uint64_t position_ = 0;
  size_t piece_bytes_ = 0;
  bool writes_ = false;
  // As last seen. Looking again takes a cache line from another core.
  uint64_t known_written_ = 0;
  uint64_t known_passed_ = 0;  // by all
};

}  // namespace hvd
