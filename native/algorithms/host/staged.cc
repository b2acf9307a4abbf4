// The collectives that only move bytes: in step t each sender copies piece t into a buffer, and
// each receiver copies it out. The next piece is copied in while the peers copy this one out.

#include "algorithms/host/staged.h"

#include <stdexcept>

namespace hvd {
namespace {

Task broadcast(DataChannel& channel, const Collective& collective) {
  const auto [members, self, peer_bytes, shared_bytes] = channel.layout();
  const Range whole{.begin = 0, .end = collective.data.size()};
  StepSizes sizes;
  sizes.shared.resize(members);
  for (size_t step = 0; step < pieces_in(whole.size(), shared_bytes); ++step) {
    const Range piece = whole.piece(step, shared_bytes);
    sizes.shared[collective.root] = piece.size();
    if (self == collective.root) collective.data.read_input(piece, channel.to_all());
    Pollable& exchange = channel.exchange(sizes);
    if (self == collective.root) collective.data.copy_through(piece);
    co_await exchange;
    if (self != collective.root)
      collective.data.write_output(piece, channel.shared_by(collective.root));
  }
}

// Allgather and alltoall. Between two steps one loop copies the pieces that arrived, and those
// that the member sends next, to itself too.
class Gatherer {
 public:
  Gatherer(DataChannel& channel, const Kernels& kernels, const Collective& collective)
      : channel_(channel),
        kernels_(kernels),
        collective_(collective),
        tensor_(collective.data.segments().front()),
        self_(channel.layout().self),
        members_(channel.layout().members),
        to_all_(collective.kind == Kind::kAllgather && members_ > 2),
        piece_bytes_(to_all_ ? channel.layout().shared_bytes
                             : channel.piece_for(collective.longest, false)),
        stores_(channel.exceeds_cache(result_bytes()) ? Stores::kStreaming : Stores::kPlain),
        is_cold_(channel.exceeds_cache(2 * result_bytes())) {
    copies_.reserve(2 * members_);
  }

  size_t steps() const { return pieces_in(collective_.longest, piece_bytes_); }

  void describe(size_t step, StepSizes& sizes) const {
    std::vector<size_t>& arriving = to_all_ ? sizes.shared : sizes.received;
    arriving.resize(members_);
    sizes.sent.resize(to_all_ ? 0 : members_);
    for (size_t member = 0; member < members_; ++member) {
      arriving[member] = collective_.incoming[member].piece(step, piece_bytes_).size();
      if (!to_all_) sizes.sent[member] = piece_to(member, step).size();
    }
  }

  void start() {
    add_sends(0);
    kernels_.copy(copies_);
  }

  void work_after(size_t step) {
    copies_.clear();
    for (size_t member = 0; member < members_ && tensor_.out != nullptr; ++member) {
      const Range piece = collective_.incoming[member].piece(step, piece_bytes_);
      if (member == self_ || piece.size() == 0) continue;
      const std::byte* const from = to_all_ ? channel_.shared_by(member) : channel_.from(member);
      copies_.push_back({tensor_.out + piece.begin, from, piece.size(), stores_, is_cold_});
    }
    add_sends(step + 1);
    kernels_.copy(copies_);
    channel_.expect_no_replies();
  }

 private:
  size_t result_bytes() const {
    size_t bytes = 0;
    for (const Range& part : collective_.incoming) bytes += part.size();
    return bytes;
  }

  Range piece_to(size_t member, size_t step) const {
    const size_t part = collective_.kind == Kind::kAlltoall ? member : 0;
    return collective_.outgoing[part].piece(step, piece_bytes_);
  }

  // An allgather so reads each piece of its input only once.
  void add_sends(size_t step) {
    const Range own = collective_.incoming[self_].piece(step, piece_bytes_);
    if (tensor_.out != nullptr && own.size() != 0) {
      const Copy copy{tensor_.out + own.begin, tensor_.in + piece_to(self_, step).begin, own.size(),
                      stores_, is_cold_};
      if (copy.to != copy.from) copies_.push_back(copy);
    }
    const auto add = [&](std::byte* buffer, Range piece) {
      if (piece.size() == 0) return;
      copies_.push_back({buffer, tensor_.in + piece.begin, piece.size(),
                         to_all_ ? Stores::kShared : Stores::kPlain, is_cold_});
    };
    if (to_all_) return add(channel_.to_all(), piece_to(self_, step));
    for (size_t member = 0; member < members_; ++member) {
      if (member != self_) add(channel_.to(member), piece_to(member, step));
    }
  }

  DataChannel& channel_;
  const Kernels& kernels_;
  const Collective& collective_;
  const SegmentList::Segment& tensor_;
  size_t self_;
  size_t members_;
  bool to_all_;  // one buffer serves all the peers
  size_t piece_bytes_;
  Stores stores_;
  bool is_cold_;
  std::vector<Copy> copies_;
};

Task gather(DataChannel& channel, const Kernels& kernels, const Collective& collective) {
  Gatherer gatherer(channel, kernels, collective);
  StepSizes sizes;
  gatherer.start();
  for (size_t step = 0; step < gatherer.steps(); ++step) {
    if (channel.needs_sizes()) gatherer.describe(step, sizes);
    co_await channel.exchange(sizes);
    gatherer.work_after(step);
  }
}

}  // namespace

Task run_staged(DataChannel& channel, const Kernels& kernels, const Collective& collective) {
  switch (collective.kind) {
    case Kind::kAllreduce:
      if (collective.reduction.op == ReduceOp::kAdasum) return adasum(channel, kernels, collective);
      return staged_reduce(
          channel, collective,
          even_shares({.begin = 0, .end = collective.data.size()}, channel.layout().members),
          Combine(kernels, collective.reduction), Results::kAllgather);
    case Kind::kReducescatter:
      return staged_reduce(channel, collective, collective.outgoing,
                           Combine(kernels, collective.reduction), Results::kScatter);
    case Kind::kBroadcast:
      return broadcast(channel, collective);
    case Kind::kAllgather:
    case Kind::kAlltoall:
      return gather(channel, kernels, collective);
    default:
      throw std::logic_error("no collective has this kind");
  }
}

}  // namespace hvd
