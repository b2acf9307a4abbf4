// The collectives that only move bytes: in step t each sender copies piece t into a lane, and each
// receiver copies it out. The next piece is copied in while the peers copy this one out.

#include "algorithms/host/staged.h"

#include <stdexcept>

namespace hvd {
namespace {

Task broadcast(Staging& staging, const Job& job) {
  const auto [members, self, lane_bytes, shared_bytes] = staging.layout();
  const Range whole{.begin = 0, .end = job.data.size()};
  StepSizes sizes;
  sizes.shared.resize(members);
  const size_t piece_bytes = staging.overlapping_piece(whole.size());
  for (size_t step = 0; step < pieces_in(whole.size(), piece_bytes); ++step) {
    const Range piece = whole.piece(step, piece_bytes);
    sizes.shared[job.root] = piece.size();
    if (self == job.root) job.data.read_input(piece, staging.to_all());
    Pollable& exchange = staging.exchange(sizes);
    if (self == job.root) job.data.copy_through(piece);
    co_await exchange;
    if (self != job.root) job.data.write_output(piece, staging.shared_by(job.root));
  }
}

Task allgather(Staging& staging, const Job& job) {
  const auto [members, self, lane_bytes, shared_bytes] = staging.layout();
  const Stream::Segment& tensor = job.data.segments().front();
  StepSizes sizes;
  sizes.shared.resize(members);
  for (size_t step = 0; step < pieces_in(job.longest, shared_bytes); ++step) {
    for (size_t member = 0; member < members; ++member) {
      sizes.shared[member] = job.incoming[member].piece(step, shared_bytes).size();
    }
    const Range own = tensor.range.piece(step, shared_bytes);
    job.data.read_input(own, staging.to_all());
    const auto keep = [&](size_t member, const std::byte* from) {
      const Range piece = job.incoming[member].piece(step, staging.layout().shared_bytes);
      if (tensor.out != nullptr) copy_bytes(tensor.out + piece.begin, from, piece.size());
    };
    Pollable& exchange = staging.exchange(sizes);
    keep(self, tensor.in + own.begin);
    co_await exchange;
    for (size_t member = 0; member < members; ++member) {
      if (member != self) keep(member, staging.shared_by(member));
    }
  }
}

Task alltoall(Staging& staging, const Job& job) {
  const auto [members, self, lane_bytes, shared_bytes] = staging.layout();
  const Stream::Segment& tensor = job.data.segments().front();
  StepSizes sizes;
  sizes.sent.resize(members);
  sizes.received.resize(members);
  for (size_t step = 0; step < pieces_in(job.longest, lane_bytes); ++step) {
    for (size_t member = 0; member < members; ++member) {
      if (member == self) continue;
      const Range piece = job.outgoing[member].piece(step, lane_bytes);
      job.data.read_input(piece, staging.to(member));
      sizes.sent[member] = piece.size();
      sizes.received[member] = job.incoming[member].piece(step, lane_bytes).size();
    }
    const auto keep = [&](size_t member, const std::byte* from) {
      const Range piece = job.incoming[member].piece(step, staging.layout().lane_bytes);
      copy_bytes(tensor.out + piece.begin, from, piece.size());
    };
    Pollable& exchange = staging.exchange(sizes);
    keep(self, tensor.in + job.outgoing[self].piece(step, lane_bytes).begin);
    co_await exchange;
    for (size_t member = 0; member < members; ++member) {
      if (member != self) keep(member, staging.from(member));
    }
  }
}

}  // namespace

Task run_staged(Staging& staging, const Kernels& kernels, const Job& job) {
  switch (job.kind) {
    case Kind::kAllreduce:
      if (job.reduction.op == ReduceOp::kAdasum) return adasum(staging, kernels, job);
      return staged_reduce(
          staging, job, even_shares({.begin = 0, .end = job.data.size()}, staging.layout().members),
          combine_with(kernels, job.reduction), Results::kAllgather);
    case Kind::kReducescatter:
      return staged_reduce(staging, job, job.outgoing, combine_with(kernels, job.reduction),
                           Results::kScatter);
    case Kind::kBroadcast:
      return broadcast(staging, job);
    case Kind::kAllgather:
      return allgather(staging, job);
    case Kind::kAlltoall:
      return alltoall(staging, job);
    case Kind::kBarrier:
    case Kind::kJoin:
      break;
  }
  throw std::logic_error("this kind of operation moves no data");
}

}  // namespace hvd
