// The ring of `Rails` for members that are each alone on their host. It sends from the tensor and
// receives into it, where the two-level pipeline would copy every byte in and out.
//
// A chunk has a *part* for each of the N members. In N-1 steps each part's sum goes round to its
// owner, and in N-1 more the total goes round again. A *verdict* travels ahead of each total, since
// one that has overflowed must not overwrite the inputs from which it will be redone.

#include "algorithms/network/in_place_ring.h"

#include <array>

namespace hvd {
namespace {

// Below this the verdicts cost more than the copies.
constexpr size_t kLeastBytes = size_t{256} << 10;

constexpr std::byte kUnknown{0};
constexpr std::byte kSound{1};
constexpr std::byte kUnsound{2};

// Waiting for the whole wire would include this member's send, which waits for the next member.
class Verdict final : public Pollable {
 public:
  explicit Verdict(Wire& wire) : wire_(wire) {}

  Verdict& from(size_t member) {
    value_ = kUnknown;
    wire_.receive(member, {&value_, 1});
    return *this;
  }
  std::byte value() const { return value_; }

  bool arrived() override { return wire_.arrived() || value_ != kUnknown; }
  bool moved_lately() const override { return wire_.moved_lately(); }
  void watch(std::vector<pollfd>& sockets) const override { wire_.watch(sockets); }

 private:
  Wire& wire_;
  std::byte value_ = kUnknown;
};

}  // namespace

bool suits_direct_ring(const Wire& wire, const Topology& topology, const Job& job,
                       const PartialSums& sums) {
  // A member's own input enters its sum with the first part that it receives, so it needs a peer.
  return wire.takes_any_memory() && topology.members() > 1 && topology.largest_host == 1 &&
         sums.growth() == 1 && job.reduction.prescale == 1.0 && job.data.segments().size() == 1 &&
         job.data.size() >= kLeastBytes;
}

Task direct_ring(Wire& wire, const Topology& topology, const Kernels& kernels, const Job& job,
                 PartialSums sums, RingBuffers buffers, std::vector<Range>& unsound) {
  const size_t members = topology.members();
  const size_t next = (topology.self + 1) % members;
  const size_t previous = (topology.self + members - 1) % members;
  const Stream::Segment& tensor = job.data.segments().front();
  const size_t chunk_bytes = members * kRingPartBytes;
  Verdict incoming(wire);
  for (size_t index = 0; index < pieces_in(job.data.size(), chunk_bytes); ++index) {
    const std::vector<Range> parts = even_shares(tensor.range.piece(index, chunk_bytes), members);
    const auto part = [&](size_t step) {
      return parts[(topology.self + (2 * members) - step) % members];
    };
    for (size_t step = 0; step + 1 < members; ++step) {
      const Range received = part(step + 1);
      wire.receive(previous, {buffers.received, received.size()});
      wire.send(next, {step == 0 ? tensor.in + part(0).begin : buffers.sum, part(step).size()});
      co_await wire;
      const std::array<const std::byte*, 2> sources{buffers.received, tensor.in + received.begin};
      kernels.reduce(sums.between_hosts(), sources, buffers.sum, nullptr,
                     received.size() / size_of(job.reduction.dtype));
    }

    const Range own = part(members - 1);
    std::byte verdict = sums.is_sound(buffers.sum, own.size()) ? kSound : kUnsound;
    if (verdict == kSound) {
      sums.finish(buffers.sum, own.size());
      copy_bytes(tensor.out + own.begin, buffers.sum, own.size());
    }
    for (size_t step = members - 1;; ++step) {
      if (verdict != kSound) unsound.push_back(part(step));
      if (step == 2 * (members - 1)) break;
      wire.send(next, {&verdict, 1});
      if (verdict == kSound) wire.send(next, {tensor.out + part(step).begin, part(step).size()});
      co_await incoming.from(previous);
      const Range received = part(step + 1);
      if (incoming.value() == kSound) {
        wire.receive(previous, {tensor.out + received.begin, received.size()});
      }
      co_await wire;
      verdict = incoming.value();
    }
  }
  std::ranges::sort(unsound, {}, &Range::begin);
}

}  // namespace hvd
