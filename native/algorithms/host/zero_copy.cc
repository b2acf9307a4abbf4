// Zero-copy allreduce. Each member offers its tensor by telling where it lies, with the round if it
// can. It then makes one pass over its share: it reads that from every input, and writes the result
// into every output. One step says that all have finished.
//
// A peer may be stopped in that pass and resume after an abort. So a member that gives up
//  1. sets `revoked`, after which no peer takes the last step with what it read from here, and
//  2. moves its output onto fresh pages, so that what a peer still writes reaches nobody.
// The ends of an output may share a page with other data, which must not move. So no peer
// writes there: the sums of its share of the ends travel with the last step.

#include "algorithms/host/zero_copy.h"

#include <array>

#include "algorithms/host/staged.h"

namespace hvd {

bool ZeroCopy::shares(ByteView memory) const {
  return heaps_.own && heaps_.own->locate(memory.data(), memory.size());
}

ByteView ZeroCopy::offer(const std::byte* in, std::span<std::byte> out) {
  own_ = {};
  if (!heaps_.own) return {};
  const auto output = heaps_.own->locate(out.data(), out.size());
  const auto input = !output || in == out.data() ? output : heaps_.own->locate(in, out.size());
  if (!input || !output) return {};
  own_ = {.in = input->offset,
          .out = output->offset,
          .head = static_cast<uint32_t>(output->head),
          .tail = static_cast<uint32_t>(output->tail)};
  offered_ = out;
  return std::as_bytes(std::span(&own_, 1));
}

void ZeroCopy::abandon() {
  if (offered_.empty()) return;
  revoked_.store(true);
  const std::span<std::byte> out = std::exchange(offered_, {});
  heaps_.own->detach(out.data(), out.size());
}

// What lies on pages of its own in every output, cut so as to split no element.
Range ZeroCopy::whole_pages(size_t bytes) const {
  constexpr size_t kElement = size_of(DType::kComplex128);  // a multiple of every other's size
  const size_t head = std::ranges::max(offers_, {}, &Offer::head).head;
  const size_t tail = std::ranges::max(offers_, {}, &Offer::tail).tail;
  const size_t begin = std::min(bytes, round_up(head, kElement));
  const size_t end = tail == 0 ? bytes : (bytes - std::min(bytes, tail)) / kElement * kElement;
  return {.begin = begin, .end = std::max(begin, end)};
}

// The result goes to this member's output, and to `buffer` or else to the peers' outputs.
void ZeroCopy::reduce_piece(const Collective& collective, Range piece, std::byte* buffer) {
  if (piece.size() == 0) return;
  const SegmentList::Segment& tensor = collective.data.segments().front();
  std::byte* const own = tensor.out + piece.begin;
  std::byte* second = buffer;
  sources_.clear();
  copies_.clear();
  for (size_t member = 0; member < offers_.size(); ++member) {
    if (member == channel_.layout().self) {
      sources_.push_back(tensor.in + piece.begin);
      continue;
    }
    const Offer& offer = offers_[member];
    std::byte* const heap =
        heaps_.peers[member]->view(0, std::max(offer.in, offer.out) + tensor.range.end);
    sources_.push_back(heap + offer.in + piece.begin);
    std::byte* const out = heap + offer.out + piece.begin;
    if (second == nullptr) {
      second = out;
    } else if (buffer == nullptr) {
      copies_.push_back({out, own, piece.size(), Stores::kShared});
    }
  }
  Combine(kernels_, collective.reduction)(sources_, own, second, piece.size(), copies_);
}

// Whether all that this member has read so far was still the peers' input.
bool ZeroCopy::is_still_offered() const {
  std::atomic_thread_fence(std::memory_order_acquire);
  return !revoked_.load();
}

Task ZeroCopy::allreduce(const Collective& collective) {
  const auto [members, self, peer_bytes, piece_bytes] = channel_.layout();
  const SegmentList::Segment& tensor = collective.data.segments().front();
  const size_t bytes = tensor.range.size();
  const StepSizes unused_by_shm;
  offers_.resize(members);
  if (collective.offers.empty()) {
    offer(tensor.in, {tensor.out, bytes});
    copy_bytes(channel_.to_all(), &own_, sizeof own_);
    co_await channel_.exchange(unused_by_shm);
    for (size_t member = 0; member < members; ++member) {
      copy_bytes(&offers_[member], channel_.shared_by(member), sizeof(Offer));
    }
  } else {
    require_valid(collective.offers.size() == members * sizeof(Offer));
    copy_bytes(offers_.data(), collective.offers.data(), collective.offers.size());
  }
  // A member has forked since the round.
  if (std::ranges::count(offers_, Offer::kNone, &Offer::in) != 0) {
    retract();
    Task staged = run_staged(channel_, kernels_, collective);
    co_await staged;
    co_return;
  }

  const Range pages = whole_pages(bytes);
  const Range share = even_share(pages, members, self);
  Never never;
  for (size_t index = 0; index * piece_bytes < share.size(); ++index) {
    Pause pause;
    if (index != 0) co_await pause;
    reduce_piece(collective, share.piece(index, piece_bytes), nullptr);
    if (!is_still_offered()) co_await never;
  }

  // Each end has half of the buffer. Only a very small buffer takes more than one step.
  const std::array ends{Range{0, pages.begin}, Range{pages.end, bytes}};
  const size_t room = piece_bytes / 128 * 64;
  const size_t longest = even_share({0, std::max(ends[0].size(), ends[1].size())}, members, 0).end;
  for (size_t step = 0; step == 0 || step * room < longest; ++step) {
    for (size_t end = 0; end < ends.size() && longest != 0; ++end) {
      reduce_piece(collective, even_share(ends[end], members, self).piece(step, room),
                   channel_.to_all() + (end * room));
    }
    if (!is_still_offered()) co_await never;
    co_await channel_.exchange(unused_by_shm);
    for (size_t member = 0; member < members && longest != 0; ++member) {
      for (size_t end = 0; end < ends.size() && member != self; ++end) {
        const Range sums = even_share(ends[end], members, member).piece(step, room);
        copy_bytes(tensor.out + sums.begin, channel_.shared_by(member) + (end * room), sums.size());
      }
    }
  }
  retract();
}

}  // namespace hvd
