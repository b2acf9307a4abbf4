#include "algorithms/host/message_rings.h"

#include <bit>
#include <utility>

namespace hvd {
namespace {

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
  const auto room = [&] { return capacity_ - (cursor.position - cursor.other); };
  if (room() < bytes.size()) cursor.other = counters_[index].read.load();
  const std::span<std::byte> to = stretch(index, cursor.position, std::min(bytes.size(), room()));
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

// The reader copies one piece out while the writer copies the next in. Each piece costs the
// counter's cache line a round trip, so there are few.
size_t MessageRings::write(size_t member, ByteView head, ByteView data) {
  const Cursor& cursor = outgoing_[member];
  std::atomic<uint64_t>& written = counters_[ring(peers_.self, member)].written;
  const size_t piece = std::clamp(round_up(data.size() / 2, 64), size_t{8} << 10, size_t{32} << 10);
  size_t taken = append(member, head);
  while (taken >= head.size() && taken < capacity_) {
    const size_t bytes = append(member, data.first(std::min(piece, data.size())));
    taken += bytes;
    data = data.subspan(bytes);
    if (bytes == 0 || data.empty()) break;
    written.store(cursor.position, std::memory_order_release);
  }
  if (taken == 0) return 0;
  written.store(cursor.position);
  peers_.doorbells[member]->ring();
  return taken;
}

size_t MessageRings::read(size_t member, std::span<std::byte> into) {
  Cursor& cursor = incoming_[member];
  const size_t index = ring(member, peers_.self);
  if (cursor.other == cursor.position) {
    cursor.other = counters_[index].written.load();
    // Otherwise the data would be fetched only after its header has come.
    const ByteView first =
        stretch(index, cursor.position, std::min<size_t>(cursor.other - cursor.position, 4096));
    for (size_t at = 0; at < first.size(); at += 64) __builtin_prefetch(&first[at]);
  }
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
