// Reduce-scatter and allgather, pipelined through the data channel's buffers.
//
// Each member owns a *share* of the data, cut into buffer-sized *pieces*. In step t a member sends
// piece t of each peer's share to that peer. It then combines its own piece t, straight from the
// buffers and its input, and replies with the result, which the peers collect in step t+1.
//
// Between two steps it so combines piece t, collects t-1 and sends t+1. With one peer a single
// loop does all three, so that the local copies hide in the waits for the other core's lines.
//
// Every element is computed once, by its owner, so all members get the same bits. A member writes
// and reads 2S(N-1)/N bytes of buffers, in one step more than there are pieces.

#include <utility>

#include "algorithms/host/staged.h"

namespace hvd {
namespace {

class Pipeline {
 public:
  Pipeline(DataChannel& channel, const Collective& collective, std::vector<Range> shares,
           const Combine& combine, Results results)
      : channel_(channel),
        collective_(collective),
        shares_(std::move(shares)),
        combine_(combine),
        results_(results),
        self_(channel.layout().self),
        is_cold_(channel.exceeds_cache(std::max(collective.data.size(), collective.burst_bytes))) {
    const size_t longest = std::ranges::max(shares_, {}, &Range::size).size();
    piece_bytes_ = channel.piece_for(longest, true);
    pieces_ = pieces_in(longest, piece_bytes_);
    sources_.reserve(shares_.size());
    copies_.reserve(3 * shares_.size());
  }

  size_t steps() const { return pieces_ + (gathers() ? 1 : 0); }

  void describe(size_t step, StepSizes& sizes) const {
    const size_t members = shares_.size();
    sizes.sent.assign(step < pieces_ ? members : 0, 0);
    sizes.received.assign(sizes.sent.size(), 0);
    for (size_t member = 0; member < sizes.sent.size(); ++member) {
      if (member == self_) continue;
      if (collective_.contributes(self_)) sizes.sent[member] = piece(member, step).size();
      if (collective_.contributes(member)) sizes.received[member] = piece(self_, step).size();
    }
    if (!gathers() || step == 0) return;
    sizes.shared.resize(members);
    for (size_t member = 0; member < members; ++member) {
      sizes.shared[member] = piece(member, step - 1).size();
    }
  }

  void start() {
    for_each_peer([&](size_t peer) { send(peer, 0); });
  }

  void work_after(size_t step) {
    const Range own = piece(self_, step);
    copies_.clear();
    for_each_peer([&](size_t peer) {
      const Range result = gathers() && step > 0 ? piece(peer, step - 1) : Range{};
      if (!copy_alongside(peer, result, piece(peer, step + 1), own.size())) {
        collect(peer, result);
        send(peer, step + 1);
      }
    });
    combine_piece(own);
    if (!gathers()) channel_.expect_no_replies();
  }

 private:
  bool gathers() const { return results_ == Results::kAllgather; }
  Range piece(size_t member, size_t index) const {
    return shares_[member].piece(index, piece_bytes_);
  }

  // A member that has joined has nothing to send or collect.
  void for_each_peer(auto visit) const {
    for (size_t peer = 0; peer < shares_.size() && collective_.contributes(self_); ++peer) {
      if (peer != self_) visit(peer);
    }
  }

  void send(size_t peer, size_t index) const {
    collective_.data.for_each(piece(peer, index), [&](const SegmentList::Segment& segment,
                                                      size_t inside, size_t offset, size_t bytes) {
      const Copy copy{channel_.to(peer) + offset, segment.in + inside, bytes, Stores::kShared};
      combine_.kernels().copy({&copy, 1});
    });
  }

  void collect(size_t peer, Range result) const {
    collective_.data.for_each(result, [&](const SegmentList::Segment& segment, size_t inside,
                                          size_t offset, size_t bytes) {
      if (segment.out == nullptr) return;
      const Copy copy{segment.out + inside, channel_.reply_from(peer) + offset, bytes};
      combine_.kernels().copy({&copy, 1});
    });
  }

  // Leaves collecting and sending to the combining loop, if they run as far as it does. The order
  // matters, since the reply lies in the buffer that is filled next.
  bool copy_alongside(size_t peer, Range result, Range next, size_t bytes) {
    // With more peers the loop would have more streams than a processor follows.
    if (shares_.size() > 2) return false;
    std::byte* const out = collective_.data.contiguous(result).out;
    const std::byte* const in = collective_.data.contiguous(next).in;
    const auto fits = [bytes](Range range, const std::byte* memory) {
      return range.size() == 0 || (range.size() == bytes && memory != nullptr);
    };
    if (!fits(result, out) || !fits(next, in)) return false;
    if (result.size() != 0) copies_.push_back({out, channel_.reply_from(peer), bytes});
    if (next.size() != 0) {
      copies_.push_back({channel_.to(peer), in, bytes, Stores::kShared, is_cold_});
    }
    return true;
  }

  void combine_piece(Range own) {
    std::byte* reply = nullptr;
    for (size_t member = 0; member < shares_.size() && gathers() && own.size() != 0; ++member) {
      if (member == self_ || !collective_.contributes(member)) continue;
      std::byte* const buffer = channel_.reply_to(member);
      if (reply == nullptr) reply = buffer;
      if (buffer != reply) copies_.push_back({buffer, reply, own.size(), Stores::kShared});
    }
    const size_t output_starts = results_ == Results::kScatter ? shares_[self_].begin : 0;
    collective_.data.for_each(own, [&](const SegmentList::Segment& segment, size_t inside,
                                       size_t offset, size_t bytes) {
      sources_.clear();
      for (size_t member = 0; member < shares_.size(); ++member) {
        if (!collective_.contributes(member)) continue;
        sources_.push_back(member == self_ ? segment.in + inside : channel_.from(member) + offset);
      }
      for (Copy& copy : copies_) copy.bytes = bytes;
      const bool kept = results_ != Results::kDiscard && segment.out != nullptr;
      combine_(sources_, kept ? segment.out + (inside - output_starts) : nullptr,
               reply == nullptr ? nullptr : reply + offset, bytes, copies_);
      for (Copy& copy : copies_) {
        copy.to += bytes;
        copy.from += bytes;
      }
    });
  }

  DataChannel& channel_;
  const Collective& collective_;
  std::vector<Range> shares_;
  const Combine& combine_;
  Results results_;
  size_t self_;
  bool is_cold_;
  size_t piece_bytes_ = 0;
  size_t pieces_ = 0;
  std::vector<const std::byte*> sources_;
  std::vector<Copy> copies_;
};

}  // namespace

void Combine::operator()(std::span<const std::byte* const> sources, std::byte* out, std::byte* copy,
                         size_t bytes, std::span<const Copy> copies) const {
  if (function_) {
    function_(sources, out, copy, bytes);
    for (const Copy& one : copies) kernels_->copy({&one, 1});
    return;
  }
  if (out == nullptr) std::swap(out, copy);
  kernels_->reduce_and_copy(*reduction_, sources, out, copy, bytes / size_of(reduction_->dtype),
                            copies);
}

std::vector<Range> even_shares(Range range, size_t members) {
  std::vector<Range> shares(members);
  for (size_t member = 0; member < members; ++member)
    shares[member] = even_share(range, members, member);
  return shares;
}

Task staged_reduce(DataChannel& channel, const Collective& collective, std::vector<Range> shares,
                   Combine combine, Results results) {
  Pipeline pipeline(channel, collective, std::move(shares), combine, results);
  StepSizes sizes;
  pipeline.start();
  for (size_t step = 0; step < pipeline.steps(); ++step) {
    if (channel.needs_sizes()) pipeline.describe(step, sizes);
    co_await channel.exchange(sizes);
    pipeline.work_after(step);
  }
}

}  // namespace hvd
