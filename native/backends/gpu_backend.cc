// A GPU collective waits for the program's streams and for its place in the LaunchOrder, and then
// runs on NCCL or through the host. The members agree on each of these stages through the set's
// host backend.
//
// So an NCCL kernel starts only when every member has its input and is about to launch too. It
// never holds the GPU while a peer computes, and it cannot wait for a peer that waits for this
// rank.

#include "backends/gpu_backend.h"

#include <algorithm>
#include <cstdio>
#include <map>
#include <span>
#include <stdexcept>
#include <utility>

#include "algorithms/gpu/nccl_collectives.h"
#include "algorithms/gpu/through_host.h"

namespace hvd {
namespace {

// What a member tells the others before the set's first NCCL call.
struct PeerInfo {
  Gpu::Identity gpu;
  NcclSharing sharing;
  int nccl_version;        // 0 without NCCL
  nccl::UniqueId nccl_id;  // only the first member's counts
};

std::string why_not_nccl(const std::vector<PeerInfo>& peers, const std::vector<int>& ranks) {
  const auto name = [&](size_t member) { return std::to_string(ranks[member]); };
  const bool may_share =
      std::ranges::all_of(peers, [](const PeerInfo& peer) { return peer.sharing.allowed; });
  std::map<std::pair<Gpu::Identity, uint64_t>, size_t> users;
  for (size_t member = 0; member < peers.size(); ++member) {
    const PeerInfo& peer = peers[member];
    if (peer.nccl_version == 0) return "rank " + name(member) + " cannot load NCCL";
    if (peer.nccl_version != peers[0].nccl_version) {
      return "ranks " + name(0) + " and " + name(member) + " have different versions of NCCL";
    }
    const auto [user, is_new] = users.emplace(std::pair(peer.gpu, peer.sharing.host), member);
    if (!is_new && !may_share) {
      return "ranks " + name(user->second) + " and " + name(member) + " share a GPU";
    }
  }
  return "";
}

bool moves_nothing(const Collective& collective) {
  const bool gathers = collective.kind == Kind::kAllgather || collective.kind == Kind::kAlltoall;
  return (gathers ? collective.longest : collective.data.size()) == 0;
}

}  // namespace

class GpuResources::SetBackend final : public Backend {
 public:
  SetBackend(GpuResources& process, std::unique_ptr<Backend> host, uint32_t set,
             std::vector<int> ranks)
      : process_(process),
        host_(std::move(host)),
        set_(set),
        ranks_(std::move(ranks)),
        self_(static_cast<size_t>(std::ranges::find(ranks_, process.rank_) - ranks_.begin())) {}

  ~SetBackend() override {
    if (comm_ && process_.launch_order_.taken()) process_.retired_.push_back(std::move(comm_));
  }

  ControlChannel& control() override { return host_->control(); }
  ByteStreams& streams() override { return host_->streams(); }
  Task run(const Collective& collective) override {
    return collective.on_gpu ? run_on_gpu(collective) : host_->run(collective);
  }
  bool shares(ByteView memory) const override { return host_->shares(memory); }
  ByteView offer(const std::byte* in, std::span<std::byte> out) override {
    return host_->offer(in, out);
  }
  void retract() override { host_->retract(); }
  size_t write_ahead(ByteView input, size_t done) override {
    return host_->write_ahead(input, done);
  }
  void record(Progress progress) override { host_->record(progress); }
  Progress recorded_by(size_t member) const override { return host_->recorded_by(member); }

  void abandon() override {
    host_->abandon();
    if (!busy_gpu_) return;
    comm_.reset();
    std::exchange(busy_gpu_, nullptr)->synchronize();
  }

 private:
  Task run_on_gpu(const Collective& collective) {
    for (GpuEvent* const ready : collective.ready) {
      Pollable& input = *ready;
      co_await input;
    }
    if (moves_nothing(collective)) co_return;

    PendingLaunch launch(process_.launch_order_, set_);
    PendingLaunch::Proposal proposal = launch.proposal();
    Task agreement = agree(proposal);
    co_await agreement;
    launch.accept(proposal);
    co_await launch;
    if (proposal.contested != 0) {
      Task all_may_launch = agree(proposal);
      co_await all_may_launch;
    }

    process_.retired_.clear();
    busy_gpu_ = collective.ready.empty() ? nullptr : collective.ready.front()->gpu();
    Task transfer = move_data(collective);
    co_await transfer;
    busy_gpu_ = nullptr;
  }

  Task move_data(const Collective& collective) {
    if (is_copy(collective)) {
      for (const SegmentList::Segment& tensor : collective.data.segments()) {
        busy_gpu_->copy_on_device(tensor.out, tensor.in, tensor.range.size());
      }
      GpuEvent copied(busy_gpu_);
      co_await copied.record(busy_gpu_->stream());
      co_return;
    }
    const bool suits_nccl =
        !process_.nccl_paths_.empty() && nccl_can_run(process_.kernels_, collective);
    if (suits_nccl && !std::exchange(tried_nccl_, true)) {
      Task connection = connect_nccl();
      co_await connection;
    }
    Task task = suits_nccl && comm_ ? run_on_nccl(collective) : run_on_host(collective);
    co_await task;
  }

  bool is_copy(const Collective& collective) const {
    return ranks_.size() == 1 && collective.reduction.prescale == 1.0 &&
           collective.reduction.postscale == 1.0;
  }

  Task run_on_host(const Collective& collective) {
    return run_through_host(
        {.gpu = busy_gpu_,
         .members = ranks_.size(),
         .self = self_,
         .run_on_host = [this](const Collective& step) { return host_->run(step); },
         .whole = whole_},
        collective);
  }

  Task run_on_nccl(const Collective& collective) {
    Task task = run_with_nccl(*comm_, process_.kernels_, collective);
    co_await task;
    // A member that is done may leave, but its peers' kernels may still need its NCCL threads.
    PendingLaunch::Proposal unused{};
    Task all_are_done = agree(unused);
    co_await all_are_done;
  }

  // Makes the communicator, if NCCL can serve these members.
  Task connect_nccl() {
    const std::optional<nccl::Library>& nccl = process_.nccl_;
    PeerInfo own{.gpu = busy_gpu_->identity(),
                 .sharing = process_.sharing_,
                 .nccl_version = nccl ? nccl->version : 0,
                 .nccl_id = {}};
    if (nccl && self_ == 0) own.nccl_id = new_unique_id(*nccl, *busy_gpu_);
    std::vector<PeerInfo> peers(ranks_.size());
    Collective collective;
    collective.kind = Kind::kAllgather;
    collective.data.append(reinterpret_cast<const std::byte*>(&own),
                           reinterpret_cast<std::byte*>(peers.data()), sizeof(PeerInfo));
    collective.longest = sizeof(PeerInfo);
    append_range(collective.outgoing, sizeof(PeerInfo));
    for (size_t member = 0; member < peers.size(); ++member)
      append_range(collective.incoming, sizeof(PeerInfo));
    Task exchange = host_->run(collective);
    co_await exchange;

    const std::string obstacle = why_not_nccl(peers, ranks_);
    if (nccl && obstacle.empty()) {
      comm_ = std::make_unique<NcclComm>(*nccl, busy_gpu_, peers[0].nccl_id, peers.size(), self_);
      Pollable& connected = *comm_;
      co_await connected;
    } else if (self_ == 0) {
      const std::string detail = nccl ? "" : " (" + process_.why_no_nccl_ + ")";
      std::fprintf(stderr, "hvdlib: GPU tensors go through host memory, because %s%s\n",
                   obstacle.c_str(), detail.c_str());
    }
  }

  Task agree(PendingLaunch::Proposal& proposal) {
    const std::span<std::byte> bytes = std::as_writable_bytes(std::span(&proposal, 1));
    Collective collective;
    collective.reduction = {
        .dtype = DType::kUInt64, .op = ReduceOp::kMax, .ranks = static_cast<int>(ranks_.size())};
    collective.data.append(bytes.data(), bytes.data(), bytes.size());
    Task task = host_->run(collective);
    co_await task;
  }

  GpuResources& process_;
  const std::unique_ptr<Backend> host_;
  const uint32_t set_;
  const std::vector<int> ranks_;
  const size_t self_;
  bool tried_nccl_ = false;
  std::unique_ptr<NcclComm> comm_;
  std::shared_ptr<const Gpu> busy_gpu_;  // set while this set may have work on its stream
  std::vector<std::byte> whole_;
};

std::unique_ptr<GpuEvent> GpuResources::admit(int ordinal, cuda::Stream stream) {
  const std::scoped_lock lock(mutex_);
  if (!gpu_) {
    gpu_ = std::make_shared<const Gpu>(ordinal);
    try {
      if (!nccl_paths_.empty() && !nccl_) nccl_ = load_nccl(nccl_paths_);
      if (nccl_) sharing_ = sharing_from_environment(*nccl_);
    } catch (const std::runtime_error& error) {
      why_no_nccl_ = error.what();
    }
  }
  if (gpu_->ordinal() != ordinal) {
    throw std::invalid_argument("the tensor is on GPU " + std::to_string(ordinal) +
                                ", but this rank has used GPU " + std::to_string(gpu_->ordinal()) +
                                " since init; a rank communicates from one GPU");
  }
  if (gpu_->is_capturing(stream)) {
    throw std::invalid_argument("a collective cannot be captured in a CUDA graph");
  }
  auto ready = std::make_unique<GpuEvent>(gpu_);
  ready->record(stream);
  return ready;
}

void GpuResources::close() {
  const std::scoped_lock lock(mutex_);
  retired_.clear();
  gpu_.reset();
}

std::unique_ptr<Backend> GpuResources::extend(std::unique_ptr<Backend> host, uint32_t set,
                                              std::vector<int> ranks) {
  return std::make_unique<SetBackend>(*this, std::move(host), set, std::move(ranks));
}

}  // namespace hvd
