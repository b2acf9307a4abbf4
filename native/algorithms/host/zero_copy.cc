// Zero-copy allreduce: the steps of cma_allreduce, with the peers' tensors mapped, so the kernel
// reads them where they lie. A member still writes only to its own memory, so a peer that resumes
// after an abort cannot harm it. It reads 2S(N-1)/N bytes from its peers and stages none.

#include "algorithms/host/zero_copy.h"

#include <stdexcept>

#include "algorithms/host/staged.h"

namespace hvd {
namespace {

struct Offsets {
  size_t in;
  size_t out;
};

size_t offset_in(const SharedHeap& heap, const std::byte* data, size_t bytes) {
  const std::optional<size_t> offset = heap.offset_of(data, bytes);
  if (!offset) throw std::logic_error("a shared tensor was freed while it was in flight");
  return *offset;
}

}  // namespace

Task zero_copy_allreduce(DataChannel& channel, const Heaps& heaps, const Kernels& kernels,
                         const Collective& collective) {
  const auto [members, self, peer_bytes, piece_bytes] = channel.layout();
  const SegmentList::Segment& tensor = collective.data.segments().front();
  std::vector<Offsets> offsets(members);
  offsets[self] = {.in = offset_in(*heaps.own, tensor.in, collective.data.size()),
                   .out = offset_in(*heaps.own, tensor.out, collective.data.size())};
  StepSizes sizes;
  sizes.shared.assign(members, sizeof(Offsets));
  copy_bytes(channel.to_all(), &offsets[self], sizeof(Offsets));
  co_await channel.exchange(sizes);
  for (size_t member = 0; member < members; ++member) {
    if (member != self) copy_bytes(&offsets[member], channel.shared_by(member), sizeof(Offsets));
  }

  const std::vector<Range> shares = even_shares(tensor.range, members);
  const Combine combine = combine_with(kernels, collective.reduction);
  std::vector<const std::byte*> sources(members);
  for (size_t step = 0; step <= pieces_in(shares.front().size(), piece_bytes); ++step) {
    const Range own = shares[self].piece(step, piece_bytes);
    sources[self] = tensor.in + own.begin;
    for (size_t member = 0; member < members; ++member) {
      if (member == self) continue;
      PeerHeap& heap = *heaps.peers[member];
      if (step > 0) {
        const Range done = shares[member].piece(step - 1, piece_bytes);
        copy_bytes(tensor.out + done.begin,
                   heap.view(offsets[member].out + done.begin, done.size()), done.size());
      }
      sources[member] = heap.view(offsets[member].in + own.begin, own.size());
    }
    combine(sources, tensor.out + own.begin, nullptr, own.size());
    co_await channel.exchange(sizes);
  }
  // A member that takes this step has seen all finish reading, so it had not aborted before then.
  co_await channel.exchange(sizes);
}

}  // namespace hvd
