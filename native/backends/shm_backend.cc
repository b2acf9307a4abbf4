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

struct alignas(128) SharedMark {
  std::atomic<uint64_t> rounds;
  std::atomic<uint64_t> jobs;
};

// A set's region holds the marks, then the mailbox, then the staging lanes.
size_t mailbox_offset(size_t members) { return members * sizeof(SharedMark); }
size_t staging_offset(size_t members) {
  return mailbox_offset(members) + ShmMailbox::footprint(members);
}

// A measure of the job that is the same on all members.
size_t common_size(const Job& job) {
  const bool gathers = job.kind == Kind::kAllgather || job.kind == Kind::kAlltoall;
  return gathers ? job.longest : job.data.size();
}

class ShmBackend final : public Backend {
 public:
  ShmBackend(std::shared_ptr<ShmArena> arena, std::unique_ptr<ShmRegion> region,
             const ShmPeers& peers, const std::vector<pid_t>& pids, ShmTuning tuning,
             const Kernels& kernels, Heaps heaps)
      : arena_(std::move(arena)),
        region_(std::move(region)),
        marks_(reinterpret_cast<SharedMark*>(region_->data())),
        mailbox_(region_->data() + mailbox_offset(pids.size()), peers),
        staging_(region_->data() + staging_offset(pids.size()), peers, tuning.chunk_bytes),
        memory_(pids),
        heaps_(std::move(heaps)),
        tuning_(tuning),
        kernels_(kernels) {}

  Mailbox& mailbox() override { return mailbox_; }

  Task run(const Job& job) override {
    if (!job.shared && !worth_pulling(job)) return run_staged(staging_, kernels_, job);
    return tuning_.measure_paths ? run_faster_path(job) : read_peers(job);
  }

  bool shares(ByteView memory) const override {
    return heaps_.own && heaps_.own->offset_of(memory.data(), memory.size());
  }

  void abandon() override { memory_.revoke(); }

  void record(Mark mark) override {
    SharedMark& own = marks_[staging_.layout().self];
    own.rounds.store(mark.rounds, std::memory_order_release);
    own.jobs.store(mark.jobs, std::memory_order_release);
  }
  Mark recorded_by(size_t member) const override {
    return {.rounds = marks_[member].rounds.load(), .jobs = marks_[member].jobs.load()};
  }

 private:
  Task read_peers(const Job& job) {
    if (job.shared) return direct_allreduce(staging_, heaps_, kernels_, job);
    if (job.kind != Kind::kAllreduce) return pull_move(staging_, memory_, kernels_, job);
    return pull_allreduce(staging_, memory_, kernels_, job);
  }

  // One member chooses for all. It is not a broadcast's root, which finishes before the others.
  Task run_faster_path(const Job& job) {
    using Clock = std::chrono::steady_clock;
    const auto [members, self, lane_bytes, shared_bytes] = staging_.layout();
    PathChoice& choice = choices_[{job.kind, job.shared}];
    const size_t chooser = job.kind == Kind::kBroadcast ? (job.root + 1) % members : 0;
    bool reads = self == chooser && choice.should_read(common_size(job));
    *staging_.to_all() = static_cast<std::byte>(reads);
    const StepSizes unused_by_shm;
    co_await staging_.exchange(unused_by_shm);
    if (self != chooser) reads = *staging_.shared_by(chooser) != std::byte{0};

    const Clock::time_point start = Clock::now();
    Task task = reads ? read_peers(job) : run_staged(staging_, kernels_, job);
    co_await task;
    if (self != chooser) co_return;
    choice.note(common_size(job), reads,
                std::chrono::duration<double>(Clock::now() - start).count());
  }

  bool worth_pulling(const Job& job) const {
    // Moving bytes saves a whole copy by pulling, which pays far sooner than for a reduction.
    constexpr size_t kLeastToMove = size_t{32} << 10;
    const bool moves = job.kind != Kind::kAllreduce;
    const size_t least = moves && tuning_.measure_paths ? kLeastToMove : tuning_.pull_threshold;
    return tuning_.pull_threshold != 0 && common_size(job) >= least &&
           job.kind != Kind::kReducescatter && job.reduction.op != ReduceOp::kAdasum &&
           job.data.segments().size() == 1 && job.absent.empty();
  }

  std::shared_ptr<ShmArena> arena_;  // holds the doorbells
  std::unique_ptr<ShmRegion> region_;
  SharedMark* marks_;
  ShmMailbox mailbox_;
  ShmStaging staging_;
  PeerMemory memory_;
  Heaps heaps_;
  ShmTuning tuning_;
  std::map<std::pair<Kind, bool>, PathChoice> choices_;  // by kind, and whether it is shared
  const Kernels& kernels_;
};

class MappedStaging final : public ShmStaging {
 public:
  MappedStaging(std::shared_ptr<ShmArena> arena, std::unique_ptr<ShmRegion> region,
                const ShmPeers& peers, size_t chunk_bytes)
      : ShmStaging(region->data(), peers, chunk_bytes),
        arena_(std::move(arena)),
        region_(std::move(region)) {}

 private:
  std::shared_ptr<ShmArena> arena_;
  std::unique_ptr<ShmRegion> region_;
};

}  // namespace

ShmHost::ShmHost(Descriptor memfd, size_t rank, std::vector<pid_t> pids, ShmTuning tuning,
                 const Kernels& kernels, Heaps heaps)
    : arena_(std::make_shared<ShmArena>(std::move(memfd), pids.size())),
      rank_(rank),
      pids_(std::move(pids)),
      tuning_(tuning),
      kernels_(kernels),
      heaps_(std::move(heaps)) {
  heaps_.peers.resize(pids_.size());
}

ShmPeers ShmHost::peers_of(const std::vector<int>& ranks) const {
  const auto self = std::ranges::find(ranks, static_cast<int>(rank_));
  ShmPeers peers{.self = static_cast<size_t>(self - ranks.begin()), .doorbells = {}};
  for (const int rank : ranks) {
    peers.doorbells.push_back(&arena_->doorbell(static_cast<size_t>(rank)));
  }
  return peers;
}

size_t ShmHost::reserve_staging(size_t members) {
  return members < 2 ? 0 : arena_->reserve(ShmStaging::footprint(members, tuning_.chunk_bytes));
}

std::unique_ptr<Staging> ShmHost::open_staging(size_t offset, const std::vector<int>& ranks) const {
  if (ranks.size() < 2) return nullptr;
  const size_t bytes = ShmStaging::footprint(ranks.size(), tuning_.chunk_bytes);
  return std::make_unique<MappedStaging>(arena_, arena_->map(offset, bytes, ranks.size()),
                                         peers_of(ranks), tuning_.chunk_bytes);
}

std::unique_ptr<Backend> ShmHost::open(const std::vector<int>& ranks) {
  const size_t members = ranks.size();
  const size_t bytes =
      staging_offset(members) + ShmStaging::footprint(members, tuning_.chunk_bytes);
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
