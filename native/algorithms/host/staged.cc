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
  const size_t piece_bytes = channel.overlapping_piece(whole.size());
  for (size_t step = 0; step < pieces_in(whole.size(), piece_bytes); ++step) {
    const Range piece = whole.piece(step, piece_bytes);
    sizes.shared[collective.root] = piece.size();
    if (self == collective.root) collective.data.read_input(piece, channel.to_all());
    Pollable& exchange = channel.exchange(sizes);
    if (self == collective.root) collective.data.copy_through(piece);
    co_await exchange;
    if (self != collective.root)
      collective.data.write_output(piece, channel.shared_by(collective.root));
  }
}

Task allgather(DataChannel& channel, const Collective& collective) {
  const auto [members, self, peer_bytes, shared_bytes] = channel.layout();
  const SegmentList::Segment& tensor = collective.data.segments().front();
  StepSizes sizes;
  sizes.shared.resize(members);
  for (size_t step = 0; step < pieces_in(collective.longest, shared_bytes); ++step) {
    for (size_t member = 0; member < members; ++member) {
      sizes.shared[member] = collective.incoming[member].piece(step, shared_bytes).size();
    }
    const Range own = tensor.range.piece(step, shared_bytes);
    collective.data.read_input(own, channel.to_all());
    const auto keep = [&](size_t member, const std::byte* from) {
      const Range piece = collective.incoming[member].piece(step, channel.layout().shared_bytes);
      if (tensor.out != nullptr) copy_bytes(tensor.out + piece.begin, from, piece.size());
    };
    Pollable& exchange = channel.exchange(sizes);
    keep(self, tensor.in + own.begin);
    co_await exchange;
    for (size_t member = 0; member < members; ++member) {
      if (member != self) keep(member, channel.shared_by(member));
    }
  }
}

Task alltoall(DataChannel& channel, const Collective& collective) {
  const auto [members, self, peer_bytes, shared_bytes] = channel.layout();
  const SegmentList::Segment& tensor = collective.data.segments().front();
  StepSizes sizes;
  sizes.sent.resize(members);
  sizes.received.resize(members);
  for (size_t step = 0; step < pieces_in(collective.longest, peer_bytes); ++step) {
    for (size_t member = 0; member < members; ++member) {
      if (member == self) continue;
      const Range piece = collective.outgoing[member].piece(step, peer_bytes);
      collective.data.read_input(piece, channel.to(member));
      sizes.sent[member] = piece.size();
      sizes.received[member] = collective.incoming[member].piece(step, peer_bytes).size();
    }
    const auto keep = [&](size_t member, const std::byte* from) {
      const Range piece = collective.incoming[member].piece(step, channel.layout().peer_bytes);
      copy_bytes(tensor.out + piece.begin, from, piece.size());
    };
    Pollable& exchange = channel.exchange(sizes);
    keep(self, tensor.in + collective.outgoing[self].piece(step, peer_bytes).begin);
    co_await exchange;
    for (size_t member = 0; member < members; ++member) {
      if (member != self) keep(member, channel.from(member));
    }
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
          combine_with(kernels, collective.reduction), Results::kAllgather);
    case Kind::kReducescatter:
      return staged_reduce(channel, collective, collective.outgoing,
                           combine_with(kernels, collective.reduction), Results::kScatter);
    case Kind::kBroadcast:
      return broadcast(channel, collective);
    case Kind::kAllgather:
      return allgather(channel, collective);
    case Kind::kAlltoall:
      return alltoall(channel, collective);
    case Kind::kBarrier:
    case Kind::kJoin:
      break;
  }
  throw std::logic_error("this kind of operation moves no data");
}

}  // namespace hvd
