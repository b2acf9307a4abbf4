// Shares and pieces are those of staged_reduce, but no sender copies anything. In step t a member
// pulls piece t of its own share from every peer's input and combines it into its output, then
// pulls each peer's finished piece t-1 into its output. The staging lanes carry only addresses and
// the barrier between steps. The last barrier keeps each tensor in place until all have read it.
//
// Each member reads what it needs from its peers' inputs straight into its output, so a byte is
// copied once instead of twice. One step carries the addresses. A second keeps the inputs in place
// until all have read them, and says whether all could.

#include "algorithms/host/cma.h"

#include <stdexcept>

#include "algorithms/host/staged.h"

namespace hvd {
namespace {

struct Advert {
  PeerMemory::Permit permit;
  uintptr_t in;
  uintptr_t out;
};

class Never final : public Pollable {
 public:
  bool arrived() override { return false; }
};

class Puller {
 public:
  Puller(const Staging& staging, PeerMemory& memory, const Job& job)
      : memory_(memory),
        tensor_(job.data.segments().front()),
        self_(staging.layout().self),
        piece_bytes_(2 * staging.layout().lane_bytes),
        shares_(even_shares(tensor_.range, staging.layout().members)),
        adverts_(shares_.size()),
        sources_(shares_.size()),
        scratch_(memory.scratch(shares_.size() * piece_bytes_)) {}

  size_t pieces() const { return pieces_in(shares_.front().size(), piece_bytes_); }

  void advertise(Staging& staging) const {
    const Advert own{.permit = memory_.permit(),
                     .in = reinterpret_cast<uintptr_t>(tensor_.in),
                     .out = reinterpret_cast<uintptr_t>(tensor_.out)};
    copy_bytes(staging.to_all(), &own, sizeof own);
  }

  bool probe(const Staging& staging) {
    return for_all_peers([&](size_t peer) {
      Advert& advert = adverts_[peer];
      copy_bytes(&advert, staging.shared_by(peer), sizeof advert);
      return memory_.read(peer, advert.permit, advert.in, scratch_, 1) == PeerMemory::Read::kDone &&
             memory_.read(peer, advert.permit, advert.out, scratch_, 1) == PeerMemory::Read::kDone;
    });
  }

  // This and collect_results return false if an owner has gone.
  bool combine_piece(size_t index, const Combine& combine) {
    const Range piece = shares_[self_].piece(index, piece_bytes_);
    sources_[self_] = tensor_.in + piece.begin;
    const bool complete = for_all_peers([&](size_t peer) {
      std::byte* const copy = scratch_ + (peer * piece_bytes_);
      sources_[peer] = copy;
      return pull(peer, adverts_[peer].in + piece.begin, copy, piece.size());
    });
    if (complete) combine(sources_, tensor_.out + piece.begin, nullptr, piece.size());
    return complete;
  }

  bool collect_results(size_t index) {
    return for_all_peers([&](size_t peer) {
      const Range piece = shares_[peer].piece(index, piece_bytes_);
      return pull(peer, adverts_[peer].out + piece.begin, tensor_.out + piece.begin, piece.size());
    });
  }

  // Each member starts with its successor, so that they do not all contend for one peer's pages.
  template <typename Test>
  bool for_all_peers(Test test) const {
    for (size_t distance = 1; distance < shares_.size(); ++distance) {
      if (!test((self_ + distance) % shares_.size())) return false;
    }
    return true;
  }

 private:
  bool pull(size_t peer, uintptr_t from, std::byte* to, size_t bytes) const {
    const PeerMemory::Read read = memory_.read(peer, adverts_[peer].permit, from, to, bytes);
    if (read == PeerMemory::Read::kRefused) {
      throw std::runtime_error(
          "process_vm_readv failed in the middle of a tensor; HVDLIB_PULL_THRESHOLD=0 avoids it");
    }
    return read == PeerMemory::Read::kDone;
  }

  PeerMemory& memory_;
  const Stream::Segment& tensor_;
  size_t self_;
  size_t piece_bytes_;
  std::vector<Range> shares_;
  std::vector<Advert> adverts_;
  std::vector<const std::byte*> sources_;
  std::byte* scratch_;
};

// Between pieces the engine can notice an abort.
constexpr size_t kPieceBytes = size_t{16} << 20;

struct MoveAdvert {
  PeerMemory::Permit permit;
  uintptr_t address;
};

// The part of the output that comes from a member.
Range part_from(const Job& job, size_t member) {
  if (job.kind != Kind::kBroadcast) return job.incoming[member];
  return {.begin = 0, .end = member == job.root ? job.data.size() : 0};
}

const std::byte* input_for(const Job& job, size_t member) {
  const std::byte* const input = job.data.segments().front().in;
  return job.kind == Kind::kAlltoall ? input + job.outgoing[member].begin : input;
}

}  // namespace

Task pull_allreduce(Staging& staging, PeerMemory& memory, const Kernels& kernels, const Job& job) {
  Puller puller(staging, memory, job);
  StepSizes sizes;
  sizes.shared.assign(staging.layout().members, sizeof(Advert));
  puller.advertise(staging);
  co_await staging.exchange(sizes);

  const bool readable = puller.probe(staging);
  *staging.to_all() = static_cast<std::byte>(readable);
  co_await staging.exchange(sizes);
  const auto peer_can_read = [&](size_t peer) { return *staging.shared_by(peer) != std::byte{0}; };
  if (!readable || !puller.for_all_peers(peer_can_read)) {
    Task staged = run_staged(staging, kernels, job);
    co_await staged;
    co_return;
  }

  const Combine combine = combine_with(kernels, job.reduction);
  for (size_t step = 0; step <= puller.pieces(); ++step) {
    const bool intact = (step == 0 || puller.collect_results(step - 1)) &&
                        (step == puller.pieces() || puller.combine_piece(step, combine));
    // The engine is about to hear why the owner went, and ends the job with that reason.
    Never never;
    if (!intact) co_await never;
    co_await staging.exchange(sizes);
  }
}

Task pull_move(Staging& staging, PeerMemory& memory, const Kernels& kernels, const Job& job) {
  const auto [members, self, lane_bytes, shared_bytes] = staging.layout();
  const StepSizes unused_by_shm;
  for (size_t member = 0; member < members; ++member) {
    const MoveAdvert advert{.permit = memory.permit(),
                            .address = reinterpret_cast<uintptr_t>(input_for(job, member))};
    copy_bytes(staging.to(member), &advert, sizeof advert);
  }
  co_await staging.exchange(unused_by_shm);

  std::byte* const out = job.data.segments().front().out;
  PeerMemory::Read read = PeerMemory::Read::kDone;
  for (size_t distance = 1; distance <= members; ++distance) {
    const size_t member = (self + distance) % members;
    const Range part = part_from(job, member);
    MoveAdvert advert{};
    copy_bytes(&advert, staging.from(member), sizeof advert);
    for (size_t at = 0; at < part.size() && read == PeerMemory::Read::kDone; at += kPieceBytes) {
      const size_t bytes = std::min(kPieceBytes, part.size() - at);
      if (member == self) {
        copy_bytes(out + part.begin + at, input_for(job, self) + at, bytes);
      } else {
        read =
            memory.read(member, advert.permit, advert.address + at, out + part.begin + at, bytes);
      }
      Pollable& arrived_already = staging;
      if (at + bytes < part.size()) co_await arrived_already;
    }
  }

  // If an owner has gone, the staged steps wait until the engine hears why.
  *staging.to_all() = static_cast<std::byte>(read == PeerMemory::Read::kDone);
  co_await staging.exchange(unused_by_shm);
  for (size_t member = 0; member < members; ++member) {
    if (*staging.shared_by(member) != std::byte{0}) continue;
    Task staged = run_staged(staging, kernels, job);
    co_await staged;
    co_return;
  }
}

}  // namespace hvd
