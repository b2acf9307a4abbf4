// Reduce-scatter and allgather, pipelined through the data channel's buffers.
//
// Each member owns a *share* of the data, cut into buffer-sized *pieces*. In step t a member sends
// piece t of each peer's share to that peer. It then combines its own piece t, straight from the
// buffers and its input, and replies with the result, which the peers collect in step t+1.
//
// Every element is computed once, by its owner, so all members get the same bits. A member writes
// and reads 2S(N-1)/N bytes of buffers, in one step more than there are pieces.

#include <utility>

#include "algorithms/host/staged.h"
#include "kernels/prefetch.h"

namespace hvd {
namespace {

class Pipeline {
 public:
  Pipeline(DataChannel& channel, const Collective& collective, std::vector<Range> shares)
      : channel_(channel),
        collective_(collective),
        shares_(std::move(shares)),
        self_(channel.layout().self) {
    sources_.reserve(shares_.size());
    for (const Range& share : shares_) {
      pieces_ = std::max(pieces_, pieces_in(share.size(), channel.layout().peer_bytes));
    }
  }

  size_t pieces() const { return pieces_; }

  void send_pieces(size_t index, StepSizes& sizes) {
    sizes.sent.assign(shares_.size(), 0);
    sizes.received.assign(shares_.size(), 0);
    for (size_t member = 0; member < shares_.size(); ++member) {
      if (member == self_) continue;
      if (collective_.contributes(self_)) sizes.sent[member] = piece(member, index).size();
      if (collective_.contributes(member)) sizes.received[member] = piece(self_, index).size();
      collective_.data.read_input(piece(member, index), channel_.to(member));
    }
  }

  void combine_piece(size_t index, const Combine& combine, Results results) {
    replies_.clear();
    for (size_t member = 0; member < shares_.size() && results == Results::kAllgather; ++member) {
      if (member != self_ && collective_.contributes(member))
        replies_.push_back(channel_.reply_to(member));
    }
    const size_t output_starts = results == Results::kScatter ? shares_[self_].begin : 0;
    collective_.data.for_each(piece(self_, index), [&](const SegmentList::Segment& segment,
                                                       size_t inside, size_t offset, size_t bytes) {
      sources_.clear();
      for (size_t member = 0; member < shares_.size(); ++member) {
        if (!collective_.contributes(member)) continue;
        sources_.push_back(member == self_ ? segment.in + inside : channel_.from(member) + offset);
      }
      const bool kept = results != Results::kDiscard && segment.out != nullptr;
      combine(sources_, kept ? segment.out + (inside - output_starts) : nullptr,
              replies_.empty() ? nullptr : replies_.front() + offset, bytes);
    });
    for (std::byte* const reply : replies_)
      copy_bytes(reply, replies_.front(), piece(self_, index).size());
  }

  void expect_results(size_t index, StepSizes& sizes) const {
    sizes.shared.resize(shares_.size());
    for (size_t member = 0; member < shares_.size(); ++member) {
      sizes.shared[member] = piece(member, index).size();
    }
  }

  // The buffers are refilled next, so their cache lines are fetched for writing. Processors drop a
  // longer burst.
  void collect_results(size_t index) const {
    constexpr size_t kBurst = 2048;
    if (!collective_.contributes(self_)) return;
    for (size_t member = 0; member < shares_.size(); ++member) {
      if (member == self_) continue;
      const Range result = piece(member, index);
      const std::byte* const reply = channel_.reply_from(member);
      prefetch_for_writing(reply, 0, result.piece(0, kBurst).size());
      for (size_t burst = 0; burst < pieces_in(result.size(), kBurst); ++burst) {
        prefetch_for_writing(reply, (burst + 1) * kBurst, result.piece(burst + 1, kBurst).size());
        collective_.data.write_output(result.piece(burst, kBurst), reply + (burst * kBurst));
      }
    }
  }

 private:
  Range piece(size_t member, size_t index) const {
    return shares_[member].piece(index, channel_.layout().peer_bytes);
  }

  DataChannel& channel_;
  const Collective& collective_;
  std::vector<Range> shares_;
  size_t self_;
  size_t pieces_ = 0;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> replies_;
};

}  // namespace

Combine combine_with(const Kernels& kernels, const Reduction& reduction) {
  return [&kernels, &reduction](std::span<const std::byte* const> sources, std::byte* out,
                                std::byte* copy, size_t bytes) {
    if (out == nullptr) std::swap(out, copy);
    kernels.reduce(reduction, sources, out, copy, bytes / size_of(reduction.dtype));
  };
}

std::vector<Range> even_shares(Range range, size_t members) {
  const size_t share = round_up(pieces_in(range.size(), members), 64);
  std::vector<Range> shares(members);
  for (size_t member = 0; member < members; ++member) shares[member] = range.piece(member, share);
  return shares;
}

Task staged_reduce(DataChannel& channel, const Collective& collective, std::vector<Range> shares,
                   Combine combine, Results results) {
  Pipeline pipeline(channel, collective, std::move(shares));
  const bool gathers = results == Results::kAllgather;
  StepSizes sizes;
  for (size_t step = 0; step < pipeline.pieces() + (gathers ? 1 : 0); ++step) {
    const bool sends = step < pipeline.pieces();
    const bool collects = gathers && step > 0;
    sizes.sent.clear();
    if (sends) pipeline.send_pieces(step, sizes);
    if (collects) pipeline.expect_results(step - 1, sizes);
    co_await channel.exchange(sizes);
    if (sends) pipeline.combine_piece(step, combine, results);
    if (collects) pipeline.collect_results(step - 1);
  }
}

}  // namespace hvd
