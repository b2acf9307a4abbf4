#pragma once

#include <atomic>

#include "common/doorbell.h"
#include "transport/channel.h"

namespace hvd {

struct ShmPeers {
  size_t self;
  std::vector<Doorbell*> doorbells;  // by member
};

// Lockstep over shared memory. Each member owns two slots and fills them in turn. A slot starts
// with the number of the step that it holds, so a short message shares its cache line with the
// flag. Two slots suffice: a member fills step t+1 only after all have published t, and each
// published t only after it had finished reading t-1.
class ShmSlots {
 public:
  static constexpr size_t kFlagBytes = sizeof(uint64_t);

  ShmSlots(std::byte* base, size_t slot_bytes, ShmPeers peers);

  std::byte* outgoing() const { return slot(peers_.self, step_ + 1); }
  void publish();
  bool arrived();
  bool peer_ahead() const;
  std::byte* incoming(size_t member) const { return slot(member, step_); }

 private:
  std::byte* slot(size_t member, uint64_t step) const {
    return base_ + ((2 * member + step % 2) * slot_bytes_);
  }
  std::atomic<uint64_t>& flag(size_t member, uint64_t step) const {
    return *reinterpret_cast<std::atomic<uint64_t>*>(slot(member, step));
  }

  std::byte* base_;
  size_t slot_bytes_;
  ShmPeers peers_;
  uint64_t step_ = 0;
  size_t seen_ = 0;  // members below this have published step_
};

class ShmMailbox final : public Mailbox {
 public:
  static size_t footprint(size_t members) { return 2 * members * kSlotBytes; }

  ShmMailbox(std::byte* base, const ShmPeers& peers);

  size_t payload_limit() const override { return kPayloadBytes; }
  bool peer_posted() override { return slots_.peer_ahead(); }
  void post(ByteView head, ByteView payload) override;
  bool arrived() override { return slots_.arrived(); }
  ByteView message(size_t member) const override;

 private:
  // Beyond this, staging is faster, because no member reads all of every other's data.
  static constexpr size_t kPayloadBytes = 4096;
  static constexpr size_t kSlotBytes = 128 + kHeadBytes + kPayloadBytes;

  ShmSlots slots_;
};

class ShmStaging : public Staging {
 public:
  static size_t footprint(size_t members, size_t chunk_bytes) {
    return 2 * members * slot_bytes(layout_for(members, 0, chunk_bytes));
  }

  ShmStaging(std::byte* base, const ShmPeers& peers, size_t chunk_bytes);

  std::byte* to(size_t member) override { return slots_.outgoing() + lane_offset(member); }
  std::byte* to_all() override { return slots_.outgoing() + kFirstLane; }
  Pollable& exchange(const StepSizes& sizes) override;
  bool arrived() override { return slots_.arrived(); }
  const std::byte* from(size_t member) const override {
    return slots_.incoming(member) + lane_offset(layout().self);
  }
  const std::byte* shared_by(size_t member) const override {
    return slots_.incoming(member) + kFirstLane;
  }
  size_t overlapping_piece(size_t total) const override;
  // A reply overwrites the lane that it answers. Each cache line then crosses between the cores
  // once each way, instead of twice, as it would in two lanes that are each written and read.
  std::byte* reply_to(size_t member) override {
    return slots_.incoming(member) + lane_offset(layout().self);
  }
  const std::byte* reply_from(size_t member) override { return to(member); }

 private:
  static constexpr size_t kFirstLane = 128;

  static Layout layout_for(size_t members, size_t self, size_t chunk_bytes);
  static size_t slot_bytes(const Layout& layout) {
    return kFirstLane + layout.shared_bytes + (layout.members * layout.lane_bytes);
  }
  size_t lane_offset(size_t member) const {
    return kFirstLane + layout().shared_bytes + (member * layout().lane_bytes);
  }

  ShmSlots slots_;
};

}  // namespace hvd
