#include "backends/shm_backend.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <map>
#include <utility>

#include "algorithms/host/cma.h"
#include "algorithms/host/staged.h"
#include "backends/path_choice.h"
#include "transport/shm/peer_memory.h"

namespace hvd {
namespace {

struct alignas(128) SharedProgress {
  std::atomic<uint64_t> rounds;
  std::atomic<uint64_t> collectives;
};

// A set's region holds the members' progress, then the control channel, then the data channel.
size_t control_offset(size_t members) { return members * sizeof(SharedProgress); }
size_t channel_offset(size_t members) {
  return control_offset(members) + ShmControlChannel::footprint(members);
}

// A measure of the collective that is the same on all members.
size_t common_size(const Collective& collective) {
  const bool gathers = collective.kind == Kind::kAllgather || collective.kind == Kind::kAlltoall;
  return gathers ? collective.longest : collective.data.size();
}

class ShmBackend final : public Backend {
 public:
  ShmBackend(std::shared_ptr<ShmArena> arena, std::unique_ptr<ShmRegion> region,
             const ShmPeers& peers, const std::vector<pid_t>& pids, ShmTuning tuning,
             const Kernels& kernels, Heaps heaps)
      : arena_(std::move(arena)),
        region_(std::move(region)),
        progress_(reinterpret_cast<SharedProgress*>(region_->data())),
        control_(region_->data() + control_offset(pids.size()), peers),
        channel_(region_->data() + channel_offset(pids.size()), peers, tuning.chunk_bytes),
        memory_(pids),
        heaps_(std::move(heaps)),
        tuning_(tuning),
        kernels_(kernels) {}

  ControlChannel& control() override { return control_; }

  Task run(const Collective& collective) override {
    if (!collective.shared && !worth_cma(collective))
      return run_staged(channel_, kernels_, collective);
    return tuning_.measure_paths ? run_faster_path(collective) : read_peers(collective);
  }

  bool shares(ByteView memory) const override {
    return heaps_.own && heaps_.own->offset_of(memory.data(), memory.size());
  }

  void abandon() override { memory_.revoke(); }

  void record(Progress progress) override {
    SharedProgress& own = progress_[channel_.layout().self];
    own.rounds.store(progress.rounds, std::memory_order_release);
    own.collectives.store(progress.collectives, std::memory_order_release);
  }
  Progress recorded_by(size_t member) const override {
    return {.rounds = progress_[member].rounds.load(),
            .collectives = progress_[member].collectives.load()};
  }

 private:
  Task read_peers(const Collective& collective) {
    if (collective.shared) return zero_copy_allreduce(channel_, heaps_, kernels_, collective);
    if (collective.kind != Kind::kAllreduce)
      return cma_move(channel_, memory_, kernels_, collective);
    return cma_allreduce(channel_, memory_, kernels_, collective);
  }

  // One member chooses for all. It is not a broadcast's root, which finishes before the others.
  Task run_faster_path(const Collective& collective) {
    using Clock = std::chrono::steady_clock;
    const auto [members, self, peer_bytes, shared_bytes] = channel_.layout();
    PathChoice& choice = choices_[{collective.kind, collective.shared}];
    const size_t chooser =
        collective.kind == Kind::kBroadcast ? (collective.root + 1) % members : 0;
    bool reads = self == chooser && choice.should_read(common_size(collective));
    *channel_.to_all() = static_cast<std::byte>(reads);
    const StepSizes unused_by_shm;
    co_await channel_.exchange(unused_by_shm);
    if (self != chooser) reads = *channel_.shared_by(chooser) != std::byte{0};

    const Clock::time_point start = Clock::now();
    Task task = reads ? read_peers(collective) : run_staged(channel_, kernels_, collective);
    co_await task;
    if (self != chooser) co_return;
    choice.note(common_size(collective), reads,
                std::chrono::duration<double>(Clock::now() - start).count());
  }

  bool worth_cma(const Collective& collective) const {
    // Moving bytes saves a whole copy with CMA, which pays far sooner than for a reduction.
    constexpr size_t kLeastToMove = size_t{32} << 10;
    const bool moves = collective.kind != Kind::kAllreduce;
    const size_t least = moves && tuning_.measure_paths ? kLeastToMove : tuning_.cma_threshold;
    return tuning_.cma_threshold != 0 && common_size(collective) >= least &&
           collective.kind != Kind::kReducescatter &&
           collective.reduction.op != ReduceOp::kAdasum && collective.data.segments().size() == 1 &&
           collective.absent.empty();
  }

  std::shared_ptr<ShmArena> arena_;  // holds the doorbells
  std::unique_ptr<ShmRegion> region_;
  SharedProgress* progress_;
  ShmControlChannel control_;
  ShmDataChannel channel_;
  PeerMemory memory_;
  Heaps heaps_;
  ShmTuning tuning_;
  std::map<std::pair<Kind, bool>, PathChoice> choices_;  // by kind, and whether it is shared
  const Kernels& kernels_;
};

class MappedDataChannel final : public ShmDataChannel {
 public:
  MappedDataChannel(std::shared_ptr<ShmArena> arena, std::unique_ptr<ShmRegion> region,
                    const ShmPeers& peers, size_t chunk_bytes)
      : ShmDataChannel(region->data(), peers, chunk_bytes),
        arena_(std::move(arena)),
        region_(std::move(region)) {}

 private:
  std::shared_ptr<ShmArena> arena_;
  std::unique_ptr<ShmRegion> region_;
};

}  // namespace

ShmResources::ShmResources(Descriptor memfd, size_t rank, std::vector<pid_t> pids, ShmTuning tuning,
                           const Kernels& kernels, Heaps heaps)
    : arena_(std::make_shared<ShmArena>(std::move(memfd), pids.size())),
      rank_(rank),
      pids_(std::move(pids)),
      tuning_(tuning),
      kernels_(kernels),
      heaps_(std::move(heaps)) {
  heaps_.peers.resize(pids_.size());
}

ShmPeers ShmResources::peers_of(const std::vector<int>& ranks) const {
  const auto self = std::ranges::find(ranks, static_cast<int>(rank_));
  ShmPeers peers{.self = static_cast<size_t>(self - ranks.begin()), .doorbells = {}};
  for (const int rank : ranks) {
    peers.doorbells.push_back(&arena_->doorbell(static_cast<size_t>(rank)));
  }
  return peers;
}

size_t ShmResources::reserve_channel(size_t members) {
  return members < 2 ? 0 : arena_->reserve(ShmDataChannel::footprint(members, tuning_.chunk_bytes));
}

std::unique_ptr<DataChannel> ShmResources::open_channel(size_t offset,
                                                        const std::vector<int>& ranks) const {
  if (ranks.size() < 2) return nullptr;
  const size_t bytes = ShmDataChannel::footprint(ranks.size(), tuning_.chunk_bytes);
  return std::make_unique<MappedDataChannel>(arena_, arena_->map(offset, bytes, ranks.size()),
                                             peers_of(ranks), tuning_.chunk_bytes);
}

std::unique_ptr<Backend> ShmResources::open(const std::vector<int>& ranks) {
  const size_t members = ranks.size();
  const size_t bytes =
      channel_offset(members) + ShmDataChannel::footprint(members, tuning_.chunk_bytes);
  const size_t offset = arena_->reserve(bytes);
  const ShmPeers peers = peers_of(ranks);
  if (peers.self == members) return nullptr;

  std::vector<pid_t> pids;
  Heaps heaps{.own = heaps_.own, .peers = {}};
  for (const int rank : ranks) {
    pids.push_back(pids_[static_cast<size_t>(rank)]);
    heaps.peers.push_back(heaps_.peers[static_cast<size_t>(rank)]);
  }
  return std::make_unique<ShmBackend>(arena_, arena_->map(offset, bytes, members), peers, pids,
                                      tuning_, kernels_, std::move(heaps));
}

}  // namespace hvd
