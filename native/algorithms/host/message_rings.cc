#include "algorithms/host/message_rings.h"

#include <bit>
#include <utility>

namespace hvd {
namespace {

// The reader copies one piece out while the writer copies the next in.
constexpr size_t kRingPieceBytes = size_t{16} << 10;
// Below this, memcpy uses vectors too.
constexpr size_t kShortCopyBytes = 2048;

}  // namespace

size_t MessageRings::capacity_for(size_t members) {
  return std::clamp(std::bit_floor((size_t{2} << 20) / members), size_t{32} << 10,
                    size_t{256} << 10);
}

MessageRings::MessageRings(std::byte* base, ShmPeers peers, const Kernels& kernels)
    : peers_(std::move(peers)),
      kernels_(kernels),
      capacity_(capacity_for(peers_.doorbells.size())),
      counters_(reinterpret_cast<Counters*>(base)),
      data_(base + (ring(0, peers_.doorbells.size()) * sizeof(Counters))),
      outgoing_(peers_.doorbells.size()),
      incoming_(peers_.doorbells.size()) {}

// Shorter at the ring's end.
std::span<std::byte> MessageRings::stretch(size_t ring, uint64_t position, size_t bytes) const {
  const size_t offset = position & (capacity_ - 1);
  return {data_ + (ring * capacity_) + offset, std::min(bytes, capacity_ - offset)};
}

size_t MessageRings::append(size_t member, ByteView bytes) {
  Cursor& cursor = outgoing_[member];
  const size_t index = ring(peers_.self, member);
  const size_t wanted = std::min(bytes.size(), kRingPieceBytes);
  const auto room = [&] { return capacity_ - (cursor.position - cursor.other); };
  if (room() < wanted) cursor.other = counters_[index].read.load();
  const std::span<std::byte> to = stretch(index, cursor.position, std::min(wanted, room()));
  if (to.size() < kShortCopyBytes) {
    copy_bytes(to.data(), bytes.data(), to.size());
  } else {
    choice_.write(to.size(), to.size(), true, [&](Stores stores) {
      const Copy copy{to.data(), bytes.data(), to.size(), stores};
      kernels_.copy({&copy, 1});
    });
  }
  cursor.position += to.size();
  return to.size();
}

size_t MessageRings::write(size_t member, ByteView head, ByteView data) {
  size_t taken = append(member, head);
  if (taken == head.size()) taken += append(member, data);
  if (taken == 0) return 0;
  counters_[ring(peers_.self, member)].written.store(outgoing_[member].position);
  peers_.doorbells[member]->ring();
  return taken;
}

size_t MessageRings::read(size_t member, std::span<std::byte> into) {
  Cursor& cursor = incoming_[member];
  const size_t index = ring(member, peers_.self);
  if (cursor.other == cursor.position) cursor.other = counters_[index].written.load();
  const size_t waiting = cursor.other - cursor.position;
  if (waiting == 0) return 0;
  const ByteView from =
      stretch(index, cursor.position, std::min({into.size(), waiting, capacity_ / 4}));
  if (from.size() < kShortCopyBytes) {
    copy_bytes(into.data(), from.data(), from.size());
  } else {
    const Copy copy{into.data(), from.data(), from.size()};
    kernels_.copy({&copy, 1});
  }
  cursor.position += from.size();
  // A writer that finds the ring full so has a reader that is yet to read most of it.
  if (cursor.position - cursor.published >= capacity_ / 8) {
    counters_[index].read.store(cursor.published = cursor.position);
    peers_.doorbells[member]->ring();
  }
  return from.size();
}

}  // namespace hvd
