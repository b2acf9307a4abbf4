#include "transport/shm/channel.h"

#include <algorithm>
#include <utility>

namespace hvd {

ShmDoubleBuffer::ShmDoubleBuffer(std::byte* base, size_t half_bytes, ShmPeers peers)
    : base_(base), half_bytes_(half_bytes), peers_(std::move(peers)) {}

void ShmDoubleBuffer::publish() {
  ++step_;
  seen_ = 0;
  flag(peers_.self, step_).store(step_);
  for (size_t member = 0; member < peers_.doorbells.size(); ++member) {
    if (member != peers_.self) peers_.doorbells[member]->ring();
  }
}

bool ShmDoubleBuffer::arrived() {
  for (; seen_ < peers_.doorbells.size(); ++seen_) {
    if (seen_ != peers_.self && flag(seen_, step_).load() != step_) return false;
  }
  return true;
}

bool ShmDoubleBuffer::peer_ahead() const {
  for (size_t member = 0; member < peers_.doorbells.size(); ++member) {
    if (flag(member, step_ + 1).load() == step_ + 1) return true;
  }
  return false;
}

ShmControlChannel::ShmControlChannel(std::byte* base, const ShmPeers& peers)
    : buffer_(base, kHalfBytes, peers) {}

void ShmControlChannel::post(ByteView head, ByteView payload) {
  // The head goes last: peers poll its cache line, and would take it away between stores.
  std::byte* const message = buffer_.outgoing() + ShmDoubleBuffer::kFlagBytes;
  copy_bytes(message + head.size(), payload.data(), payload.size());
  copy_bytes(message, head.data(), head.size());
  buffer_.publish();
}

ByteView ShmControlChannel::message(size_t member) const {
  return {buffer_.incoming(member) + ShmDoubleBuffer::kFlagBytes, kHeadBytes + payload_limit()};
}

DataChannel::Layout ShmDataChannel::layout_for(size_t members, size_t self, size_t chunk_bytes) {
  return {.members = members,
          .self = self,
          .peer_bytes = buffer_bytes_for(chunk_bytes, members),
          .shared_bytes = buffer_bytes_for(chunk_bytes, 1)};
}

ShmDataChannel::ShmDataChannel(std::byte* base, const ShmPeers& peers, size_t chunk_bytes)
    : DataChannel(layout_for(peers.doorbells.size(), peers.self, chunk_bytes)),
      buffer_(base, half_bytes(layout()), peers) {}

size_t ShmDataChannel::overlapping_piece(size_t total) const {
  const size_t most = layout().shared_bytes;
  return std::min(most, std::max(most / 8, buffer_bytes_for(total, 16)));
}

Pollable& ShmDataChannel::exchange(const StepSizes& /*sizes*/) {
  buffer_.publish();
  return *this;
}

}  // namespace hvd
