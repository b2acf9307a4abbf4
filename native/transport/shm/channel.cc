#include "transport/shm/channel.h"

#include <algorithm>
#include <utility>

namespace hvd {

ShmDoubleBuffer::ShmDoubleBuffer(std::byte* base, size_t half_bytes, ShmPeers peers, bool rotates)
    : base_(base), half_bytes_(half_bytes), peers_(std::move(peers)), rotates_(rotates) {}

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
    if (member != peers_.self && flag(member, step_ + 1).load() == step_ + 1) return true;
  }
  return false;
}

ShmControlChannel::ShmControlChannel(std::byte* base, const ShmPeers& peers)
    : buffer_(base, half_bytes(peers.doorbells.size()), peers, peers.doorbells.size() == 2),
      self_(peers.self),
      payload_limit_(payload_bytes(peers.doorbells.size())) {}

// A short payload shares the flag's cache line.
size_t ShmControlChannel::payload_offset(Lengths lengths) {
  const size_t after_head =
      round_up(ShmDoubleBuffer::kFlagBytes + sizeof lengths + lengths.head, 8);
  return after_head + lengths.payload <= 64 ? after_head : kLongPayload;
}

void ShmControlChannel::post(ByteView head, ByteView payload) {
  const Lengths lengths{.head = static_cast<uint16_t>(head.size()),
                        .payload = static_cast<uint16_t>(payload.size())};
  own_payload_ = payload;
  // The head goes last: peers poll its cache line, and would take it away between stores.
  std::byte* const message = buffer_.outgoing() + ShmDoubleBuffer::kFlagBytes;
  copy_bytes(buffer_.outgoing() + payload_offset(lengths), payload.data(), payload.size());
  copy_bytes(message + sizeof lengths, head.data(), head.size());
  copy_bytes(message, &lengths, sizeof lengths);
  buffer_.publish();
}

ShmControlChannel::Lengths ShmControlChannel::lengths_from(size_t member) const {
  Lengths lengths{};
  copy_bytes(&lengths, buffer_.incoming(member) + ShmDoubleBuffer::kFlagBytes, sizeof lengths);
  require_valid(lengths.head <= kHeadBytes && lengths.payload <= payload_limit());
  return lengths;
}

ByteView ShmControlChannel::message(size_t member) const {
  return {buffer_.incoming(member) + ShmDoubleBuffer::kFlagBytes + sizeof(Lengths),
          lengths_from(member).head};
}

ByteView ShmControlChannel::payload(size_t member) const {
  if (member == self_) return own_payload_;
  const Lengths lengths = lengths_from(member);
  return {buffer_.incoming(member) + payload_offset(lengths), lengths.payload};
}

DataChannel::Layout ShmDataChannel::layout_for(size_t members, size_t self, size_t chunk_bytes) {
  return {.members = members,
          .self = self,
          .peer_bytes = buffer_bytes_for(chunk_bytes, members),
          .shared_bytes = buffer_bytes_for(chunk_bytes, 1)};
}

ShmDataChannel::ShmDataChannel(std::byte* base, const ShmPeers& peers, const ShmSizes& sizes)
    : DataChannel(layout_for(peers.doorbells.size(), peers.self, sizes.chunk_bytes)),
      buffer_(base, half_bytes(layout()), peers, false),
      sizes_(sizes) {}

std::byte* ShmDataChannel::to(size_t member) {
  return swapped_[(buffer_.step() + 1) % 2] ? buffer_.next(member) + buffer_offset(layout().self)
                                            : buffer_.outgoing() + buffer_offset(member);
}

std::byte* ShmDataChannel::received(size_t member) const {
  return swapped_[buffer_.step() % 2] ? buffer_.incoming(layout().self) + buffer_offset(member)
                                      : buffer_.incoming(member) + buffer_offset(layout().self);
}

// A step works on five pieces, and a chunk is half of the core's own cache. In a small cache they
// must all fit, and compete for its sets if their length is a large power of two. With a large one
// fewer steps are faster, unless a reduction's input comes from main memory: that must stay cached
// until its result is written over it.
size_t ShmDataChannel::piece_for(size_t total, bool reduces) const {
  constexpr size_t kWorthAStep = size_t{32} << 10;
  constexpr size_t kWorthASwitch = size_t{112} << 10;  // of ranks on a core
  constexpr size_t kInLargeCache = size_t{256} << 10;
  const size_t most = layout().peer_bytes;
  if (sizes_.shares_cores) return total <= most ? most : std::min(most, kWorthASwitch);
  if (sizes_.chunk_bytes >= 2 * kInLargeCache) {
    const bool is_cold = reduces && exceeds_cache(total * layout().members);
    return std::min(most, is_cold ? kInLargeCache / 4 : kInLargeCache);
  }
  const size_t fits = round_up(std::min(total / 8, sizes_.chunk_bytes * 3 / 16), 4096);
  return std::min(most, std::max(kWorthAStep, fits));
}

bool ShmDataChannel::exceeds_cache(size_t bytes) const {
  // The inputs need as much room.
  return bytes > std::max(size_t{4} << 20, sizes_.cache_bytes / (2 * layout().members));
}

Pollable& ShmDataChannel::exchange(const StepSizes& /*sizes*/) {
  swapped_[buffer_.step() % 2] ^= std::exchange(swaps_, false);
  buffer_.publish();
  return *this;
}

}  // namespace hvd
