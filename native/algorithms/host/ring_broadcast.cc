#include "algorithms/host/ring_broadcast.h"

#include <array>
#include <chrono>

namespace hvd {
namespace {

// The readers wait for the first piece, and each piece costs a cache line's round trip.
size_t ring_piece_for(size_t total, size_t capacity) {
  const size_t bytes = std::clamp(round_up(total / 4, 4096), size_t{8} << 10, size_t{64} << 10);
  return std::min(bytes, capacity / 4);
}

// Only whole pieces are timed. A short one would seem slow.
void write_piece(std::span<std::byte> piece, Range range, size_t whole_piece, StoreChoice& choice,
                 const Kernels& kernels, const SegmentList& data, Stores stores) {
  using Clock = std::chrono::steady_clock;
  const bool streams = choice.should_stream(data.size());
  const Clock::time_point start = Clock::now();
  data.for_each(
      range, [&](const SegmentList::Segment& segment, size_t inside, size_t offset, size_t bytes) {
        const std::array copies{Copy{piece.data() + offset, segment.in + inside, bytes,
                                     streams ? Stores::kStreaming : Stores::kShared},
                                Copy{segment.out + inside, segment.in + inside, bytes, stores}};
        kernels.copy(std::span(copies).first(segment.in == segment.out ? 1 : 2));
      });
  if (piece.size() != whole_piece) return;
  const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
  choice.note(data.size(), streams, seconds / static_cast<double>(whole_piece));
}

void read_piece(std::span<const std::byte> piece, Range range, const Kernels& kernels,
                const SegmentList& data, Stores stores) {
  data.for_each(
      range, [&](const SegmentList::Segment& segment, size_t inside, size_t offset, size_t bytes) {
        if (segment.out == nullptr) return;
        const Copy copy{segment.out + inside, piece.data() + offset, bytes, stores};
        kernels.copy({&copy, 1});
      });
}

}  // namespace

Task ring_broadcast(ShmRing& ring, StoreChoice& choice, const Kernels& kernels,
                    const Collective& collective, Stores stores) {
  const SegmentList& data = collective.data;
  const bool is_root = ring.self() == collective.root;
  const size_t whole_piece = std::min(data.size(), ring_piece_for(data.size(), ring.capacity()));
  for (Range range; range.end < data.size();) {
    const size_t wanted = std::min(whole_piece, data.size() - range.end);
    Pollable& ready = is_root ? ring.room_for(wanted) : ring.data_of(wanted);
    co_await ready;
    range = {.begin = range.end, .end = range.end + ring.piece().size()};
    if (is_root) {
      write_piece(ring.piece(), range, whole_piece, choice, kernels, data, stores);
    } else {
      read_piece(ring.piece(), range, kernels, data, stores);
    }
    ring.pass(range.end == data.size());
  }
}

}  // namespace hvd
