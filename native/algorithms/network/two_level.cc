// Allreduce and broadcast take a chunk through three stages:
//
//   collect   within each host, every owner gets its share of the host's data (see Rails);
//   cross     the owners of each rail reduce or broadcast it between the hosts;
//   spread    within each host, every member gets all shares.
//
// While chunk t crosses, chunk t-1 is spread and chunk t+1 collected, so the network and the
// memory work at once. Whatever partial results cannot give exactly goes *flat*: every member's
// input travels to the member that reduces it, as on one host.

#include "algorithms/network/two_level.h"

#include <utility>

#include "algorithms/host/staged.h"
#include "algorithms/network/in_place_ring.h"

namespace hvd {
namespace {

constexpr size_t kChunkBytes = size_t{1} << 20;
static_assert(kRingPartBytes <= kChunkBytes);

// Each member of the host holds its share of `outputs`, which starts at `offset`, at `own`.
Task spread(DataChannel& local, const SegmentList& outputs, size_t offset,
            const std::vector<Range>& shares, const std::byte* own) {
  const auto [members, self, peer_bytes, shared_bytes] = local.layout();
  const auto write = [&](Range piece, const std::byte* from) {
    outputs.write_output({.begin = offset + piece.begin, .end = offset + piece.end}, from);
  };
  size_t longest = 0;
  for (const Range& share : shares) longest = std::max(longest, members == 1 ? 0 : share.size());
  const StepSizes unused_by_shm;
  for (size_t step = 0; step < pieces_in(longest, shared_bytes); ++step) {
    const Range piece = shares[self].piece(step, shared_bytes);
    copy_bytes(local.to_all(), own + (piece.begin - shares[self].begin), piece.size());
    co_await local.exchange(unused_by_shm);
    for (size_t member = 0; member < members; ++member) {
      if (member != self) write(shares[member].piece(step, shared_bytes), local.shared_by(member));
    }
  }
  write(shares[self], own);
}

// Arrives when both tasks are done.
class Both final : public Pollable {
 public:
  Both(Task first, Task second) : tasks_{std::move(first), std::move(second)} {}

  bool arrived() override {
    moved_ = false;
    for (Task& task : tasks_) moved_ |= !task.done() && task.advance();
    return tasks_[0].done() && tasks_[1].done();
  }
  bool moved_lately() const override { return moved_; }
  void watch(std::vector<pollfd>& sockets) const override {
    for (const Task& task : tasks_) task.watch(sockets);
  }

 private:
  std::array<Task, 2> tasks_;
  bool moved_ = false;
};

}  // namespace

class TwoLevel::Pipeline {
 public:
  // Without `sums`, it broadcasts.
  Pipeline(TwoLevel& parent, const Collective& collective, std::optional<PartialSums> sums)
      : parent_(parent),
        topology_(parent.topology_),
        collective_(collective),
        sums_(sums),
        growth_(sums ? sums->growth() : 1) {}

  size_t chunks() const { return pieces_in(collective_.data.size(), kChunkBytes / growth_); }
  // All members find the same ones.
  const std::vector<Range>& overflowed_chunks() const { return overflowed_; }

  // Spreads the chunk before `index`, and collects the one after it into the same buffer.
  Task work_around(size_t index) {
    if (index >= 1) {
      Task spreading = spread_chunk(index - 1);
      co_await spreading;
    }
    if (index + 1 < chunks()) {
      Task collecting = collect(index + 1);
      co_await collecting;
    }
  }

  Task collect(size_t index) {
    const Rails rails = rails_of(index);
    Collective local;
    if (!sums_) {
      if (topology_.host_of[collective_.root] != topology_.own_host()) co_return;
      local.absent.assign(topology_.local().size(), true);
      local.absent[topology_.position[collective_.root]] = false;
    }
    collective_.data.for_each(chunk(index), [&](const SegmentList::Segment& segment, size_t inside,
                                                size_t /*offset*/, size_t bytes) {
      const bool gives = local.contributes(topology_.position[topology_.self]);
      local.data.append(gives ? segment.in + inside : nullptr, nullptr, bytes);
    });
    // The pieces of a share come in order.
    std::byte* next = buffer(index);
    const auto combine = [&](std::span<const std::byte* const> sources, std::byte* /*out*/,
                             std::byte* /*copy*/, size_t bytes) {
      if (sums_) {
        sums_->begin(sources, next, bytes);
      } else {
        copy_bytes(next, sources.front(), bytes);
      }
      next += bytes * growth_;
    };
    Task task = staged_reduce(parent_.local_, local, tensor_shares(rails),
                              Combine(parent_.kernels_, combine), Results::kDiscard);
    co_await task;
  }

  Task cross(size_t index) {
    const Rails rails = rails_of(index);
    Task task = sums_ ? rails.allreduce(parent_.transport_, parent_.kernels_,
                                        sums_->between_hosts(), buffer(index), parent_.buffers_[2])
                      : rails.broadcast(parent_.transport_, topology_.host_of[collective_.root],
                                        buffer(index));
    co_await task;
  }

 private:
  Range chunk(size_t index) const {
    return Range{.begin = 0, .end = collective_.data.size()}.piece(index, kChunkBytes / growth_);
  }
  std::byte* buffer(size_t index) const { return parent_.buffers_.at(index % 2); }
  Rails rails_of(size_t index) const { return {topology_, chunk(index).size() * growth_}; }

  std::vector<Range> tensor_shares(const Rails& rails) const {
    std::vector<Range> shares;
    for (const Range& share : rails.shares()) append_range(shares, share.size() / growth_);
    return shares;
  }

  Task spread_chunk(size_t index) {
    DataChannel& local = parent_.local_;
    const std::vector<Range> shares = tensor_shares(rails_of(index));
    if (sums_) {
      // A host's owners cover all rails, so every host comes to the same conclusion.
      const size_t bytes = shares[local.layout().self].size();
      bool finite = sums_->is_finite(buffer(index), bytes);
      *local.to_all() = static_cast<std::byte>(finite);
      const StepSizes unused_by_shm;
      co_await local.exchange(unused_by_shm);
      for (size_t member = 0; member < shares.size(); ++member) {
        finite &= *local.shared_by(member) != std::byte{0};
      }
      if (!finite) {
        overflowed_.push_back(chunk(index));
        co_return;
      }
      sums_->finish(buffer(index), bytes);
    }
    Task task = spread(local, collective_.data, chunk(index).begin, shares, buffer(index));
    co_await task;
  }

  TwoLevel& parent_;
  const Topology& topology_;
  const Collective& collective_;
  const std::optional<PartialSums> sums_;
  const size_t growth_;
  std::vector<Range> overflowed_;
};

TwoLevel::TwoLevel(Topology topology, DataChannel& local, DataTransport& transport,
                   DataChannel& flat, const Kernels& kernels)
    : topology_(std::move(topology)),
      local_(local),
      transport_(transport),
      flat_(flat),
      kernels_(kernels) {
  // An allgather's step has a piece of at least one cache line for each member.
  const size_t bytes = std::max(kChunkBytes, 64 * topology_.members());
  for (std::byte*& buffer : buffers_) buffer = transport.allocate(bytes);
}

Task TwoLevel::run(const Collective& collective) {
  if (collective.kind == Kind::kBroadcast && collective.absent.empty())
    return run_pipeline(collective, std::nullopt);
  if (collective.kind == Kind::kAllgather && topology_.largest_host > 1)
    return allgather(collective);
  const std::optional<PartialSums> sums = reduces(collective.kind) && collective.absent.empty()
                                              ? PartialSums::of(kernels_, collective.reduction)
                                              : std::nullopt;
  if (!sums) return run_staged(flat_, kernels_, collective);
  // Flat, a host sends as much as each of its members would alone. Partial results that are twice
  // as wide, or that all hosts get although one needs them, must make up for that.
  const size_t waste = sums->growth() * (collective.kind == Kind::kReducescatter ? 2 : 1);
  if (waste > 1 && waste >= topology_.largest_host) return run_staged(flat_, kernels_, collective);
  if (collective.kind == Kind::kReducescatter) return reducescatter(collective, *sums);
  if (suits_in_place_ring(transport_, topology_, collective, *sums))
    return run_ring(collective, *sums);
  return run_pipeline(collective, sums);
}

Task TwoLevel::run_ring(const Collective& collective, PartialSums sums) {
  std::vector<Range> overflowed;
  const RingBuffers buffers{.received = buffers_[0], .sum = buffers_[1]};
  Task ring = in_place_ring(transport_, topology_, kernels_, collective, sums, buffers, overflowed);
  co_await ring;
  Task again = redo(collective, overflowed);
  co_await again;
}

Task TwoLevel::run_pipeline(const Collective& collective, std::optional<PartialSums> sums) {
  Pipeline pipeline(*this, collective, sums);
  if (pipeline.chunks() == 0) co_return;
  Task first = pipeline.collect(0);
  co_await first;
  for (size_t index = 0; index < pipeline.chunks(); ++index) {
    Both stages(pipeline.cross(index), pipeline.work_around(index));
    co_await stages;
  }
  Task last = pipeline.work_around(pipeline.chunks());
  co_await last;
  Task again = redo(collective, pipeline.overflowed_chunks());
  co_await again;
}

Task TwoLevel::redo(const Collective& collective, const std::vector<Range>& ranges) {
  for (const Range& range : ranges) {
    Task flat = staged_reduce(flat_, collective, even_shares(range, topology_.members()),
                              Combine(kernels_, collective.reduction), Results::kAllgather);
    co_await flat;
  }
}

// An allreduce of which each member keeps its own rows.
Task TwoLevel::reducescatter(const Collective& collective, PartialSums sums) {
  const SegmentList::Segment& tensor = collective.data.segments().front();
  const Range own = collective.outgoing[topology_.self];
  Collective whole;
  whole.reduction = collective.reduction;
  whole.data.append(tensor.in, nullptr, own.begin);
  whole.data.append(tensor.in + own.begin, tensor.out, own.size());
  whole.data.append(tensor.in + own.end, nullptr, collective.data.size() - own.end);
  Task task = run_pipeline(whole, sums);
  co_await task;
}

// In each step a member sends a piece of its rows to one member of every other host, and each
// member then spreads what it holds. So a byte enters each host once.
Task TwoLevel::allgather(const Collective& collective) {
  const SegmentList::Segment& tensor = collective.data.segments().front();
  const size_t self = topology_.self;
  const size_t piece_bytes = std::max<size_t>(kChunkBytes / topology_.members(), 64);
  const auto holder = [this](size_t source, size_t host) {
    const std::vector<size_t>& members = topology_.hosts[host];
    return host == topology_.host_of[source] ? source : members[source % members.size()];
  };
  std::vector<std::vector<size_t>> held(topology_.local().size());
  for (size_t source = 0; source < topology_.members(); ++source) {
    held[topology_.position[holder(source, topology_.own_host())]].push_back(source);
  }

  for (size_t step = 0; step < pieces_in(collective.longest, piece_bytes); ++step) {
    SegmentList outputs;
    std::vector<Range> shares;
    for (const std::vector<size_t>& sources : held) {
      const size_t begin = outputs.size();
      for (const size_t source : sources) {
        const Range piece = collective.incoming[source].piece(step, piece_bytes);
        outputs.append(nullptr, tensor.out == nullptr ? nullptr : tensor.out + piece.begin,
                       piece.size());
      }
      append_range(shares, outputs.size() - begin);
    }
    std::byte* next = buffers_[0];
    for (const size_t source : held[topology_.position[self]]) {
      const std::span<std::byte> piece(next,
                                       collective.incoming[source].piece(step, piece_bytes).size());
      next += piece.size();
      if (source != self) {
        transport_.receive(source, piece);
        continue;
      }
      collective.data.read_input(tensor.range.piece(step, piece_bytes), piece.data());
      for (size_t host = 0; host < topology_.hosts.size(); ++host) {
        if (host != topology_.own_host()) transport_.send(holder(self, host), piece);
      }
    }
    co_await transport_;
    Task task = spread(local_, outputs, 0, shares, buffers_[0]);
    co_await task;
  }
}

}  // namespace hvd
