#pragma once

#include <atomic>

#include "common/doorbell.h"
#include "transport/channel.h"

namespace hvd {

struct ShmPeers {
  size_t self;
  std::vector<Doorbell*> doorbells;  // by member
};

// Lockstep over shared memory. Each member owns a buffer of two halves and fills them in turn. A
// half starts with the number of the step that it holds, so a short message shares its cache line
// with the flag. Two halves suffice: a member fills step t+1 only after all have published t, and
// each published t only after it had finished reading t-1.
class ShmDoubleBuffer {
 public:
  static constexpr size_t kFlagBytes = sizeof(uint64_t);

  ShmDoubleBuffer(std::byte* base, size_t half_bytes, ShmPeers peers);

  std::byte* outgoing() const { return half(peers_.self, step_ + 1); }
  void publish();
  bool arrived();
  bool peer_ahead() const;
  std::byte* incoming(size_t member) const { return half(member, step_); }

 private:
  std::byte* half(size_t member, uint64_t step) const {
    return base_ + ((2 * member + step % 2) * half_bytes_);
  }
  std::atomic<uint64_t>& flag(size_t member, uint64_t step) const {
    return *reinterpret_cast<std::atomic<uint64_t>*>(half(member, step));
  }

  std::byte* base_;
  size_t half_bytes_;
  ShmPeers peers_;
  uint64_t step_ = 0;
  size_t seen_ = 0;  // members below this have published step_
};

class ShmControlChannel final : public ControlChannel {
 public:
  static size_t footprint(size_t members) { return 2 * members * kHalfBytes; }

  ShmControlChannel(std::byte* base, const ShmPeers& peers);

  size_t payload_limit() const override { return kPayloadBytes; }
  bool peer_posted() override { return buffer_.peer_ahead(); }
  void post(ByteView head, ByteView payload) override;
  bool arrived() override { return buffer_.arrived(); }
  ByteView message(size_t member) const override;

 private:
  // Beyond this, the staged path is faster, because no member reads all of every other's data.
  static constexpr size_t kPayloadBytes = 4096;
  static constexpr size_t kHalfBytes = 128 + kHeadBytes + kPayloadBytes;

  ShmDoubleBuffer buffer_;
};

class ShmDataChannel : public DataChannel {
 public:
  static size_t footprint(size_t members, size_t chunk_bytes) {
    return 2 * members * half_bytes(layout_for(members, 0, chunk_bytes));
  }

  ShmDataChannel(std::byte* base, const ShmPeers& peers, size_t chunk_bytes);

  std::byte* to(size_t member) override { return buffer_.outgoing() + buffer_offset(member); }
  std::byte* to_all() override { return buffer_.outgoing() + kFirstBuffer; }
  Pollable& exchange(const StepSizes& sizes) override;
  bool arrived() override { return buffer_.arrived(); }
  const std::byte* from(size_t member) const override {
    return buffer_.incoming(member) + buffer_offset(layout().self);
  }
  const std::byte* shared_by(size_t member) const override {
    return buffer_.incoming(member) + kFirstBuffer;
  }
  size_t overlapping_piece(size_t total) const override;
  // A reply overwrites the buffer that it answers. Each cache line then crosses between the cores
  // once each way, instead of twice, as it would in two buffers that are each written and read.
  std::byte* reply_to(size_t member) override {
    return buffer_.incoming(member) + buffer_offset(layout().self);
  }
  const std::byte* reply_from(size_t member) override { return to(member); }

 private:
  static constexpr size_t kFirstBuffer = 128;

  static Layout layout_for(size_t members, size_t self, size_t chunk_bytes);
  static size_t half_bytes(const Layout& layout) {
    return kFirstBuffer + layout.shared_bytes + (layout.members * layout.peer_bytes);
  }
  size_t buffer_offset(size_t member) const {
    return kFirstBuffer + layout().shared_bytes + (member * layout().peer_bytes);
  }

  ShmDoubleBuffer buffer_;
};

}  // namespace hvd
