// Collectives by cross-memory attach (CMA), which reads the peers' private memory. For allreduce,
// shares and pieces are those of staged_reduce, but no sender copies anything. In step t a member
// reads piece t of its own share from every peer's input and combines it into its output, then
// reads each peer's finished piece t-1 into its output. The data channel carries only addresses and
// the barrier between steps. The last barrier keeps each tensor in place until all have read it.
//
// For the other kinds, each member reads what it needs from its peers' inputs straight into its
// output, so a byte is copied once instead of twice. One step carries the addresses. A second keeps
// the inputs in place until all have read them, and says whether all could.

#include "algorithms/host/cma.h"

#include <stdexcept>

#include "algorithms/host/staged.h"

namespace hvd {
namespace {

struct RemoteBuffers {
  PeerMemory::AccessToken token;
  uintptr_t in;
  uintptr_t out;
};

class CmaReducer {
 public:
  CmaReducer(const DataChannel& channel, PeerMemory& memory, const Collective& collective)
      : memory_(memory),
        tensor_(collective.data.segments().front()),
        self_(channel.layout().self),
        piece_bytes_(2 * channel.layout().peer_bytes),
        shares_(even_shares(tensor_.range, channel.layout().members)),
        remotes_(shares_.size()),
        sources_(shares_.size()),
        scratch_(memory.scratch(shares_.size() * piece_bytes_)) {}

  size_t pieces() const { return pieces_in(shares_.front().size(), piece_bytes_); }

  void publish_buffers(DataChannel& channel) const {
    const RemoteBuffers own{.token = memory_.token(),
                            .in = reinterpret_cast<uintptr_t>(tensor_.in),
                            .out = reinterpret_cast<uintptr_t>(tensor_.out)};
    copy_bytes(channel.to_all(), &own, sizeof own);
  }

  bool probe(const DataChannel& channel) {
    return for_all_peers([&](size_t peer) {
      RemoteBuffers& remote = remotes_[peer];
      copy_bytes(&remote, channel.shared_by(peer), sizeof remote);
      return memory_.read(peer, remote.token, remote.in, scratch_, 1) == PeerMemory::Read::kDone &&
             memory_.read(peer, remote.token, remote.out, scratch_, 1) == PeerMemory::Read::kDone;
    });
  }

  // This and collect_results return false if an owner has gone.
  bool combine_piece(size_t index, const Combine& combine) {
    const Range piece = shares_[self_].piece(index, piece_bytes_);
    sources_[self_] = tensor_.in + piece.begin;
    const bool complete = for_all_peers([&](size_t peer) {
      std::byte* const copy = scratch_ + (peer * piece_bytes_);
      sources_[peer] = copy;
      return read_remote(peer, remotes_[peer].in + piece.begin, copy, piece.size());
    });
    if (complete) combine(sources_, tensor_.out + piece.begin, nullptr, piece.size());
    return complete;
  }

  bool collect_results(size_t index) {
    return for_all_peers([&](size_t peer) {
      const Range piece = shares_[peer].piece(index, piece_bytes_);
      return read_remote(peer, remotes_[peer].out + piece.begin, tensor_.out + piece.begin,
                         piece.size());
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
  bool read_remote(size_t peer, uintptr_t from, std::byte* to, size_t bytes) const {
    const PeerMemory::Read read = memory_.read(peer, remotes_[peer].token, from, to, bytes);
    if (read == PeerMemory::Read::kRefused) {
      throw std::runtime_error(
          "process_vm_readv failed in the middle of a tensor; HVDLIB_PULL_THRESHOLD=0 avoids it");
    }
    return read == PeerMemory::Read::kDone;
  }

  PeerMemory& memory_;
  const SegmentList::Segment& tensor_;
  size_t self_;
  size_t piece_bytes_;
  std::vector<Range> shares_;
  std::vector<RemoteBuffers> remotes_;
  std::vector<const std::byte*> sources_;
  std::byte* scratch_;
};

// Between pieces the engine can notice an abort.
constexpr size_t kPieceBytes = size_t{16} << 20;

struct RemoteBuffer {
  PeerMemory::AccessToken token;
  uintptr_t address;
};

// The part of the output that comes from a member.
Range part_from(const Collective& collective, size_t member) {
  if (collective.kind != Kind::kBroadcast) return collective.incoming[member];
  return {.begin = 0, .end = member == collective.root ? collective.data.size() : 0};
}

const std::byte* input_for(const Collective& collective, size_t member) {
  const std::byte* const input = collective.data.segments().front().in;
  return collective.kind == Kind::kAlltoall ? input + collective.outgoing[member].begin : input;
}

}  // namespace

Task cma_allreduce(DataChannel& channel, PeerMemory& memory, const Kernels& kernels,
                   const Collective& collective) {
  CmaReducer reducer(channel, memory, collective);
  StepSizes sizes;
  sizes.shared.assign(channel.layout().members, sizeof(RemoteBuffers));
  reducer.publish_buffers(channel);
  co_await channel.exchange(sizes);

  const bool readable = reducer.probe(channel);
  *channel.to_all() = static_cast<std::byte>(readable);
  co_await channel.exchange(sizes);
  const auto peer_can_read = [&](size_t peer) { return *channel.shared_by(peer) != std::byte{0}; };
  if (!readable || !reducer.for_all_peers(peer_can_read)) {
    Task staged = run_staged(channel, kernels, collective);
    co_await staged;
    co_return;
  }

  const Combine combine(kernels, collective.reduction);
  for (size_t step = 0; step <= reducer.pieces(); ++step) {
    const bool intact = (step == 0 || reducer.collect_results(step - 1)) &&
                        (step == reducer.pieces() || reducer.combine_piece(step, combine));
    Never never;
    if (!intact) co_await never;
    co_await channel.exchange(sizes);
  }
}

Task cma_move(DataChannel& channel, PeerMemory& memory, const Kernels& kernels,
              const Collective& collective) {
  const auto [members, self, peer_bytes, shared_bytes] = channel.layout();
  const StepSizes unused_by_shm;
  for (size_t member = 0; member < members; ++member) {
    const RemoteBuffer remote{
        .token = memory.token(),
        .address = reinterpret_cast<uintptr_t>(input_for(collective, member))};
    copy_bytes(channel.to(member), &remote, sizeof remote);
  }
  co_await channel.exchange(unused_by_shm);

  std::byte* const out = collective.data.segments().front().out;
  PeerMemory::Read read = PeerMemory::Read::kDone;
  for (size_t distance = 1; distance <= members; ++distance) {
    const size_t member = (self + distance) % members;
    const Range part = part_from(collective, member);
    RemoteBuffer remote{};
    copy_bytes(&remote, channel.from(member), sizeof remote);
    for (size_t at = 0; at < part.size() && read == PeerMemory::Read::kDone; at += kPieceBytes) {
      // Also before the first, which a caller with a small input does not expect to take long.
      Pause pause;
      co_await pause;
      const size_t bytes = std::min(kPieceBytes, part.size() - at);
      if (member == self) {
        copy_bytes(out + part.begin + at, input_for(collective, self) + at, bytes);
      } else {
        read = memory.read(member, remote.token, remote.address + at, out + part.begin + at, bytes);
      }
    }
  }

  // If an owner has gone, the staged steps wait until the engine hears why.
  *channel.to_all() = static_cast<std::byte>(read == PeerMemory::Read::kDone);
  co_await channel.exchange(unused_by_shm);
  for (size_t member = 0; member < members; ++member) {
    if (*channel.shared_by(member) != std::byte{0}) continue;
    Task staged = run_staged(channel, kernels, collective);
    co_await staged;
    co_return;
  }
}

}  // namespace hvd
