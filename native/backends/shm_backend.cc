#include "backends/shm_backend.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "algorithms/host/cma.h"
#include "algorithms/host/message_rings.h"
#include "algorithms/host/ring_broadcast.h"
#include "algorithms/host/staged.h"
#include "transport/shm/peer_memory.h"

namespace hvd {
namespace {

struct alignas(128) SharedProgress {
  std::atomic<uint64_t> rounds;
  std::atomic<uint64_t> collectives;
};

struct alignas(128) SharedFlag {
  std::atomic<bool> is_set;
};

// Where the parts of a set's region begin, after the members' progress.
struct RegionLayout {
  RegionLayout(size_t members, size_t chunk_bytes)
      : ring_capacity(std::min(4 * chunk_bytes, size_t{2} << 20) / 256 * 256),
        revoked(members * sizeof(SharedProgress)),
        control(revoked + sizeof(SharedFlag)),
        channel(control + ShmControlChannel::footprint(members)),
        ring(channel + ShmDataChannel::footprint(members, chunk_bytes)),
        messages(ring + ShmRing::footprint(members, ring_capacity)),
        end(messages + MessageRings::footprint(members)) {}

  size_t ring_capacity;
  size_t revoked;
  size_t control;
  size_t channel;
  size_t ring;
  size_t messages;
  size_t end;
};

// A measure of the collective that is the same on all members.
size_t common_size(const Collective& collective) {
  const bool gathers = collective.kind == Kind::kAllgather || collective.kind == Kind::kAlltoall;
  return gathers ? collective.longest : collective.data.size();
}

class ShmBackend final : public Backend {
 public:
  ShmBackend(std::shared_ptr<ShmArena> arena, std::unique_ptr<ShmRegion> region,
             const RegionLayout& at, const ShmPeers& peers, const std::vector<pid_t>& pids,
             ShmTuning tuning, const Kernels& kernels, Heaps heaps)
      : arena_(std::move(arena)),
        region_(std::move(region)),
        progress_(reinterpret_cast<SharedProgress*>(region_->data())),
        control_(region_->data() + at.control, peers),
        channel_(region_->data() + at.channel, peers, tuning.sizes),
        ring_(region_->data() + at.ring, peers, at.ring_capacity),
        broadcast_(ring_, kernels),
        streams_(region_->data() + at.messages, peers, kernels),
        memory_(pids),
        zero_copy_(channel_, std::move(heaps),
                   reinterpret_cast<SharedFlag*>(region_->data() + at.revoked)->is_set, kernels),
        cma_threshold_(tuning.cma_threshold),
        kernels_(kernels) {}

  ControlChannel& control() override { return control_; }
  ByteStreams& streams() override { return streams_; }

  Task run(const Collective& collective) override {
    if (collective.shared) return zero_copy_.allreduce(collective);
    if (uses_cma(collective)) {
      const auto by_cma = collective.kind == Kind::kAllreduce ? cma_allreduce : cma_move;
      return by_cma(channel_, memory_, kernels_, collective);
    }
    if (collective.kind != Kind::kBroadcast) return run_staged(channel_, kernels_, collective);
    const bool is_large = channel_.exceeds_cache(collective.data.size());
    return broadcast_.run(collective, is_large ? Stores::kStreaming : Stores::kPlain);
  }

  size_t write_ahead(ByteView input, size_t done) override {
    return broadcast_.write_ahead(input, done);
  }

  bool shares(ByteView memory) const override { return zero_copy_.shares(memory); }
  ByteView offer(const std::byte* in, std::span<std::byte> out) override {
    return zero_copy_.offer(in, out);
  }
  void retract() override { zero_copy_.retract(); }

  void abandon() override {
    memory_.revoke();
    zero_copy_.abandon();
  }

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
  bool uses_cma(const Collective& collective) const {
    return cma_threshold_ != 0 && common_size(collective) >= cma_threshold_ &&
           collective.kind != Kind::kReducescatter &&
           collective.reduction.op != ReduceOp::kAdasum && collective.data.segments().size() == 1 &&
           collective.absent.empty();
  }

  std::shared_ptr<ShmArena> arena_;  // holds the doorbells
  std::unique_ptr<ShmRegion> region_;
  SharedProgress* progress_;
  ShmControlChannel control_;
  ShmDataChannel channel_;
  ShmRing ring_;
  RingBroadcast broadcast_;
  MessageRings streams_;
  PeerMemory memory_;
  ZeroCopy zero_copy_;
  size_t cma_threshold_;
  const Kernels& kernels_;
};

// The part of a region that a set across hosts uses.
struct MappedChannels {
  MappedChannels(std::shared_ptr<ShmArena> whole, std::unique_ptr<ShmRegion> own,
                 const RegionLayout& at, const ShmPeers& peers, const ShmSizes& sizes,
                 const Kernels& kernels)
      : arena(std::move(whole)),
        region(std::move(own)),
        data(region->data() + at.channel, peers, sizes),
        streams(region->data() + at.messages, peers, kernels) {}

  std::shared_ptr<ShmArena> arena;
  std::unique_ptr<ShmRegion> region;
  ShmDataChannel data;
  MessageRings streams;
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

size_t ShmResources::reserve(size_t members, bool alone) {
  const size_t bytes = RegionLayout(members, tuning_.sizes.chunk_bytes).end;
  return alone ? arena_->reserve_alone(bytes) : arena_->reserve(bytes);
}

HostChannels ShmResources::open_channels(size_t offset, const std::vector<int>& ranks) const {
  if (ranks.size() < 2) return {};
  const RegionLayout layout(ranks.size(), tuning_.sizes.chunk_bytes);
  const auto owner =
      std::make_shared<MappedChannels>(arena_, arena_->map(offset, layout.end, ranks.size()),
                                       layout, peers_of(ranks), tuning_.sizes, kernels_);
  return {.data = {owner, &owner->data}, .streams = {owner, &owner->streams}};
}

std::unique_ptr<Backend> ShmResources::open(size_t offset, const std::vector<int>& ranks) const {
  const size_t members = ranks.size();
  const RegionLayout layout(members, tuning_.sizes.chunk_bytes);
  const ShmPeers peers = peers_of(ranks);
  std::vector<pid_t> pids;
  Heaps heaps{.own = heaps_.own, .peers = {}};
  for (const int rank : ranks) {
    pids.push_back(pids_[static_cast<size_t>(rank)]);
    heaps.peers.push_back(heaps_.peers[static_cast<size_t>(rank)]);
  }
  return std::make_unique<ShmBackend>(arena_, arena_->map(offset, layout.end, members), layout,
                                      peers, pids, tuning_, kernels_, std::move(heaps));
}

}  // namespace hvd
