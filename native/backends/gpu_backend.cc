// A GPU collective goes to the launch stream, behind the events of its tensors, and its task ends
// there. Only one that NCCL cannot run waits for those events, and then goes through the host.

#include "backends/gpu_backend.h"

#include <algorithm>
#include <cstdio>
#include <map>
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

// These three run on the NcclThread.

Task make_unique_id(nccl::Library library, std::shared_ptr<const Gpu> gpu,
                    std::shared_ptr<nccl::UniqueId> id) {
  *id = new_unique_id(library, *gpu);
  co_return;
}

Task connect(NcclComm& comm, nccl::UniqueId id) { co_await comm.connect(id); }

Task copy(std::shared_ptr<const Gpu> gpu, SegmentList tensors) {
  for (const SegmentList::Segment& tensor : tensors.segments()) {
    gpu->copy_on_device(tensor.out, tensor.in, tensor.range.size());
  }
  co_return;
}

}  // namespace

class GpuResources::SetBackend final : public Backend {
 public:
  SetBackend(GpuResources& process, std::unique_ptr<Backend> host, std::vector<int> ranks)
      : process_(process),
        host_(std::move(host)),
        ranks_(std::move(ranks)),
        self_(static_cast<size_t>(std::ranges::find(ranks_, process.rank_) - ranks_.begin())) {}

  ~SetBackend() override { SetBackend::stop_gpu_work(); }

  ControlChannel& control() override { return host_->control(); }
  ByteStreams& streams() override { return host_->streams(); }
  Task run(const Collective& collective) override {
    return collective.on_gpu ? run_on_gpu(collective) : host_->run(collective);
  }
  std::shared_ptr<GpuWork> take_gpu_work() override { return std::move(work_); }
  void stop_gpu_work() override {
    is_stopped_ = true;
    if (comm_) process_.thread_->abort(comm_);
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
    if (copying_gpu_) std::exchange(copying_gpu_, nullptr)->synchronize();
  }

 private:
  Task run_on_gpu(const Collective& collective) {
    if (moves_nothing(collective)) co_return;
    if (is_copy(collective)) {
      co_await launch(collective, nullptr, copy(process_.gpu_, collective.data));
      co_return;
    }
    const bool suits_nccl =
        !process_.nccl_paths_.empty() && nccl_can_run(process_.kernels_, collective);
    if (suits_nccl && !std::exchange(tried_nccl_, true)) {
      Task connection = connect_nccl();
      co_await connection;
    }
    if (suits_nccl && comm_) {
      co_await launch(collective, comm_,
                      launch_with_nccl(*comm_->nccl, process_.kernels_, collective));
    } else {
      Task task = run_on_host(collective);
      co_await task;
    }
  }

  Pollable& launch(const Collective& collective, std::shared_ptr<SharedComm> comm, Task task) {
    work_ = process_.thread_->post(std::move(comm), std::move(task), collective.ready);
    return *work_;
  }

  bool is_copy(const Collective& collective) const {
    return ranks_.size() == 1 && collective.reduction.prescale == 1.0 &&
           collective.reduction.postscale == 1.0;
  }

  Task run_on_host(const Collective& collective) {
    for (const std::shared_ptr<GpuEvent>& ready : collective.ready) {
      Pollable& input = *ready;
      co_await input;
    }
    copying_gpu_ = collective.ready.empty() ? nullptr : process_.gpu_;
    Task task = run_through_host(
        {.gpu = copying_gpu_,
         .members = ranks_.size(),
         .self = self_,
         .run_on_host = [this](const Collective& step) { return host_->run(step); },
         .whole = whole_},
        collective);
    co_await task;
    copying_gpu_ = nullptr;
  }

  // Makes the communicator, if NCCL can serve these members.
  Task connect_nccl() {
    const std::optional<nccl::Library>& nccl = process_.nccl_;
    PeerInfo own{.gpu = process_.gpu_->identity(),
                 .sharing = process_.sharing_,
                 .nccl_version = nccl ? nccl->version : 0,
                 .nccl_id = {}};
    if (nccl && self_ == 0) {
      const auto id = std::make_shared<nccl::UniqueId>();
      const auto made = process_.thread_->post(nullptr, make_unique_id(*nccl, process_.gpu_, id));
      Pollable& has_id = *made;
      co_await has_id;
      own.nccl_id = *id;
    }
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
      comm_ = std::make_shared<SharedComm>(
          std::make_unique<NcclComm>(*nccl, process_.gpu_, peers.size(), self_));
      if (is_stopped_) stop_gpu_work();
      const auto begun = process_.thread_->post(comm_, connect(*comm_->nccl, peers[0].nccl_id));
      Pollable& connected = *begun;
      co_await connected;
    } else if (self_ == 0) {
      const std::string detail = nccl ? "" : " (" + process_.why_no_nccl_ + ")";
      std::fprintf(stderr, "hvdlib: GPU tensors go through host memory, because %s%s\n",
                   obstacle.c_str(), detail.c_str());
    }
  }

  GpuResources& process_;
  const std::unique_ptr<Backend> host_;
  const std::vector<int> ranks_;
  const size_t self_;
  bool tried_nccl_ = false;
  bool is_stopped_ = false;
  std::shared_ptr<SharedComm> comm_;
  std::shared_ptr<GpuWork> work_;
  std::shared_ptr<const Gpu> copying_gpu_;  // set while this set may have work on its copy stream
  std::vector<std::byte> whole_;
};

std::unique_ptr<GpuEvent> GpuResources::admit(int ordinal, cuda::Stream stream) {
  const std::scoped_lock lock(mutex_);
  if (is_closed_) return nullptr;
  if (!gpu_) {
    auto gpu = std::make_shared<const Gpu>(ordinal);
    thread_ = std::make_shared<NcclThread>(gpu, doorbell_);
    gpu_ = std::move(gpu);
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

std::shared_ptr<NcclThread> GpuResources::thread() {
  const std::scoped_lock lock(mutex_);
  return thread_;
}

std::shared_ptr<void> GpuResources::add_waiter() {
  const std::shared_ptr<NcclThread> polling = thread();
  return polling ? polling->add_waiter() : nullptr;
}

void GpuResources::await_aborts() {
  if (const std::shared_ptr<NcclThread> aborting = thread()) aborting->await_aborts();
}

void GpuResources::close() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
  // In this order, a thread that is left behind keeps the GPU, whose release would wait for it.
  gpu_.reset();
  thread_.reset();
}

std::unique_ptr<Backend> GpuResources::extend(std::unique_ptr<Backend> host,
                                              std::vector<int> ranks) {
  return std::make_unique<SetBackend>(*this, std::move(host), std::move(ranks));
}

}  // namespace hvd
