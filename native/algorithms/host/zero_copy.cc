// The steps of pull_allreduce, with the peers' tensors mapped, so the kernel reads them where they
// lie. A member still writes only to its own memory, so a peer that resumes after an abort cannot
// harm it. It reads 2S(N-1)/N bytes from its peers and stages none.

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

Task direct_allreduce(Staging& staging, const Heaps& heaps, const Kernels& kernels,
                      const Job& job) {
  const auto [members, self, lane_bytes, piece_bytes] = staging.layout();
  const Stream::Segment& tensor = job.data.segments().front();
  std::vector<Offsets> offsets(members);
  offsets[self] = {.in = offset_in(*heaps.own, tensor.in, job.data.size()),
                   .out = offset_in(*heaps.own, tensor.out, job.data.size())};
  StepSizes sizes;
  sizes.shared.assign(members, sizeof(Offsets));
  copy_bytes(staging.to_all(), &offsets[self], sizeof(Offsets));
  co_await staging.exchange(sizes);
  for (size_t member = 0; member < members; ++member) {
    if (member != self) copy_bytes(&offsets[member], staging.shared_by(member), sizeof(Offsets));
  }

  const std::vector<Range> shares = even_shares(tensor.range, members);
  const Combine combine = combine_with(kernels, job.reduction);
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
    co_await staging.exchange(sizes);
  }
  // A member that takes this step has seen all finish reading, so it had not aborted before then.
  co_await staging.exchange(sizes);
}

}  // namespace hvd
