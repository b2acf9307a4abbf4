#include "transport/shm/channel.h"

#include <algorithm>
#include <utility>

namespace hvd {

ShmSlots::ShmSlots(std::byte* base, size_t slot_bytes, ShmPeers peers)
    : base_(base), slot_bytes_(slot_bytes), peers_(std::move(peers)) {}

void ShmSlots::publish() {
  ++step_;
  seen_ = 0;
  flag(peers_.self, step_).store(step_);
  for (size_t member = 0; member < peers_.doorbells.size(); ++member) {
    if (member != peers_.self) peers_.doorbells[member]->ring();
  }
}

bool ShmSlots::arrived() {
  for (; seen_ < peers_.doorbells.size(); ++seen_) {
    if (seen_ != peers_.self && flag(seen_, step_).load() != step_) return false;
  }
  return true;
}

bool ShmSlots::peer_ahead() const {
  for (size_t member = 0; member < peers_.doorbells.size(); ++member) {
    if (flag(member, step_ + 1).load() == step_ + 1) return true;
  }
  return false;
}

ShmMailbox::ShmMailbox(std::byte* base, const ShmPeers& peers) : slots_(base, kSlotBytes, peers) {}

void ShmMailbox::post(ByteView head, ByteView payload) {
  // The head goes last: peers poll its cache line, and would take it away between stores.
  std::byte* const message = slots_.outgoing() + ShmSlots::kFlagBytes;
  copy_bytes(message + head.size(), payload.data(), payload.size());
  copy_bytes(message, head.data(), head.size());
  slots_.publish();
}

ByteView ShmMailbox::message(size_t member) const {
  return {slots_.incoming(member) + ShmSlots::kFlagBytes, kHeadBytes + payload_limit()};
}

Staging::Layout ShmStaging::layout_for(size_t members, size_t self, size_t chunk_bytes) {
  return {.members = members,
          .self = self,
          .lane_bytes = lane_bytes_for(chunk_bytes, members),
          .shared_bytes = lane_bytes_for(chunk_bytes, 1)};
}

ShmStaging::ShmStaging(std::byte* base, const ShmPeers& peers, size_t chunk_bytes)
    : Staging(layout_for(peers.doorbells.size(), peers.self, chunk_bytes)),
      slots_(base, slot_bytes(layout()), peers) {}

size_t ShmStaging::overlapping_piece(size_t total) const {
  const size_t most = layout().shared_bytes;
  return std::min(most, std::max(most / 8, lane_bytes_for(total, 16)));
}

Pollable& ShmStaging::exchange(const StepSizes& /*sizes*/) {
  slots_.publish();
  return *this;
}

}  // namespace hvd
