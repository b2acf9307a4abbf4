#include "algorithms/host/ring_broadcast.h"

namespace hvd {

// The readers wait for the first piece, and each piece costs a cache line's round trip.
size_t RingBroadcast::piece_for(size_t total) const {
  const size_t bytes = std::clamp(round_up(total / 4, 4096), size_t{32} << 10, size_t{128} << 10);
  return std::min({bytes, ring_.capacity() / 4, total});
}

void RingBroadcast::write_piece(size_t total, size_t bytes, auto write) {
  choice_.write(total, bytes, bytes == piece_for(total), write);
}

// A message starts at the start of the ring, so what fits of it lies in one piece.
size_t RingBroadcast::write_ahead(ByteView input, size_t done) {
  const size_t end = std::min(input.size(), done + piece_for(input.size()));
  if (end == done || end > ring_.capacity() || !ring_.room_for(end).arrived()) return done;
  write_piece(input.size(), end - done, [&](Stores stores) {
    const Copy copy{ring_.piece().data() + done, input.data() + done, end - done, stores};
    kernels_.copy({&copy, 1});
  });
  return end;
}

Task RingBroadcast::run(const Collective& collective, Stores stores) {
  const SegmentList& data = collective.data;
  const bool is_root = ring_.self() == collective.root;
  for (Range range; range.end < data.size();) {
    const bool is_written = range.end < collective.written_ahead;
    const size_t wanted = is_written ? collective.written_ahead
                                     : std::min(piece_for(data.size()), data.size() - range.end);
    Pollable& ready = is_root ? ring_.room_for(wanted) : ring_.data_of(wanted);
    // Between pieces the engine looks up, even if the next is there.
    if (range.end != 0 || !ready.arrived()) co_await ready;
    const std::span<std::byte> piece = ring_.piece();
    range = {.begin = range.end, .end = range.end + piece.size()};
    const auto copy_each = [&](auto copy_of) {
      data.for_each(range, [&](const SegmentList::Segment& segment, size_t inside, size_t offset,
                               size_t bytes) {
        if (segment.out == nullptr) return;
        const Copy copy = copy_of(segment.in + inside, segment.out + inside, &piece[offset], bytes);
        if (copy.to != copy.from) kernels_.copy({&copy, 1});
      });
    };
    if (!is_root) {
      copy_each(
          [&](auto, auto out, auto ring, size_t bytes) { return Copy{out, ring, bytes, stores}; });
    } else if (!is_written) {
      write_piece(data.size(), piece.size(), [&](Stores way) {
        copy_each(
            [&](auto in, auto, auto ring, size_t bytes) { return Copy{ring, in, bytes, way}; });
      });
    }
    ring_.pass(range.end == data.size());
    if (!is_root) continue;
    copy_each([&](auto in, auto out, auto, size_t bytes) { return Copy{out, in, bytes, stores}; });
  }
}

}  // namespace hvd
