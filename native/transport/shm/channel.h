#pragma once

#include <algorithm>
#include <array>
#include <atomic>

#include "common/doorbell.h"
#include "transport/channel.h"

namespace hvd {

struct ShmPeers {
  size_t self;
  std::vector<Doorbell*> doorbells;  // by member
};

// These must be equal on all members.
struct ShmSizes {
  size_t chunk_bytes;             // staged by one member in one step
  size_t cache_bytes = SIZE_MAX;  // of the last level
  bool shares_cores = false;      // so that every step costs a context switch
};

// Lockstep over shared memory. Each member owns a buffer of two halves and fills them in turn. A
// half starts with the number of the step that it holds, so a short message shares its cache line
// with the flag. Two halves suffice: a member fills step t+1 only after all have published t, and
// each published t only after it had finished reading t-1.
//
// Lines that a core has just read are cheap for it to write. So if it `rotates`, each of two
// members fills the half that the other filled two steps ago, and every crossing of a line carries
// data.
class ShmDoubleBuffer {
 public:
  static constexpr size_t kFlagBytes = sizeof(uint64_t);

  ShmDoubleBuffer(std::byte* base, size_t half_bytes, ShmPeers peers, bool rotates);

  std::byte* outgoing() const { return half(peers_.self, step_ + 1); }
  void publish();
  bool arrived();
  bool peer_ahead() const;
  std::byte* incoming(size_t member) const { return half(member, step_); }
  std::byte* next(size_t member) const { return half(member, step_ + 1); }
  uint64_t step() const { return step_; }

 private:
  std::byte* half(size_t member, uint64_t step) const {
    const size_t owner = rotates_ ? member ^ (step / 2 % 2) : member;
    return base_ + ((2 * owner + step % 2) * half_bytes_);
  }
  std::atomic<uint64_t>& flag(size_t member, uint64_t step) const {
    return *reinterpret_cast<std::atomic<uint64_t>*>(half(member, step));
  }

  std::byte* base_;
  size_t half_bytes_;
  ShmPeers peers_;
  bool rotates_;
  uint64_t step_ = 0;
  size_t seen_ = 0;  // members below this have published step_
};

class ShmControlChannel final : public ControlChannel {
 public:
  static size_t footprint(size_t members) { return 2 * members * half_bytes(members); }

  ShmControlChannel(std::byte* base, const ShmPeers& peers);

  size_t payload_limit() const override { return payload_limit_; }
  std::byte* payload_buffer() override { return buffer_.outgoing() + kLongPayload; }
  bool peer_posted() override { return buffer_.peer_ahead(); }
  void post(ByteView head, ByteView payload) override;
  bool arrived() override { return buffer_.arrived(); }
  ByteView message(size_t member) const override;
  ByteView payload(size_t member) const override;

 private:
  struct Lengths {
    uint16_t head;
    uint16_t payload;
  };

  static constexpr size_t kLongPayload = 128 + kHeadBytes;  // its offset

  // In an allreduce each member reads all of every other's payload, which this keeps bounded.
  static size_t payload_bytes(size_t members) {
    return buffer_bytes_for(size_t{32} << 10, std::max(members, size_t{2}) - 1);
  }
  static size_t half_bytes(size_t members) { return kLongPayload + payload_bytes(members); }
  static size_t payload_offset(Lengths lengths);
  Lengths lengths_from(size_t member) const;

  ShmDoubleBuffer buffer_;
  size_t self_;
  size_t payload_limit_;
  // A member that read its own message would take the cache lines away from its peers.
  ByteView own_payload_;
};

class ShmDataChannel : public DataChannel {
 public:
  static size_t footprint(size_t members, size_t chunk_bytes) {
    return 2 * members * half_bytes(layout_for(members, 0, chunk_bytes));
  }

  ShmDataChannel(std::byte* base, const ShmPeers& peers, const ShmSizes& sizes);

  std::byte* to(size_t member) override;
  std::byte* to_all() override { return buffer_.outgoing() + kFirstBuffer; }
  Pollable& exchange(const StepSizes& sizes) override;
  bool needs_sizes() const override { return false; }
  bool arrived() override { return buffer_.arrived(); }
  const std::byte* from(size_t member) const override { return received(member); }
  const std::byte* shared_by(size_t member) const override {
    return buffer_.incoming(member) + kFirstBuffer;
  }
  size_t piece_for(size_t total, bool reduces) const override;
  bool exceeds_cache(size_t bytes) const override;
  // A reply overwrites the buffer that it answers. Each cache line then crosses between the cores
  // once each way, instead of twice, as it would in two buffers that are each written and read.
  std::byte* reply_to(size_t member) override { return received(member); }
  const std::byte* reply_from(size_t member) override { return to(member); }
  // To the same end, each two members then swap the buffers of this step for the step after next.
  void expect_no_replies() override { swaps_ = true; }

 private:
  static constexpr size_t kFirstBuffer = 128;

  static Layout layout_for(size_t members, size_t self, size_t chunk_bytes);
  static size_t half_bytes(const Layout& layout) {
    return kFirstBuffer + layout.shared_bytes + (layout.members * layout.peer_bytes);
  }
  size_t buffer_offset(size_t member) const {
    return kFirstBuffer + layout().shared_bytes + (member * layout().peer_bytes);
  }
  std::byte* received(size_t member) const;

  ShmDoubleBuffer buffer_;
  ShmSizes sizes_;
  std::array<bool, 2> swapped_{};  // by half
  bool swaps_ = false;
};

}  // namespace hvd
