// A GPU job waits for the program's streams, takes its turn, and runs on NCCL or through the host.
// The members agree on each of these stages through the set's host backend.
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
struct Card {
  Gpu::Place gpu;
  NcclSharing sharing;
  int nccl_version;        // 0 without NCCL
  nccl::UniqueId nccl_id;  // only the first member's counts
};

std::string why_not_nccl(const std::vector<Card>& cards, const std::vector<int>& ranks) {
  const auto name = [&](size_t member) { return std::to_string(ranks[member]); };
  const bool may_share =
      std::ranges::all_of(cards, [](const Card& card) { return card.sharing.allowed; });
  std::map<std::pair<Gpu::Place, uint64_t>, size_t> users;
  for (size_t member = 0; member < cards.size(); ++member) {
    const Card& card = cards[member];
    if (card.nccl_version == 0) return "rank " + name(member) + " cannot load NCCL";
    if (card.nccl_version != cards[0].nccl_version) {
      return "ranks " + name(0) + " and " + name(member) + " have different versions of NCCL";
    }
    const auto [user, is_new] = users.emplace(std::pair(card.gpu, card.sharing.host), member);
    if (!is_new && !may_share) {
      return "ranks " + name(user->second) + " and " + name(member) + " share a GPU";
    }
  }
  return "";
}

bool moves_nothing(const Job& job) {
  const bool gathers = job.kind == Kind::kAllgather || job.kind == Kind::kAlltoall;
  return (gathers ? job.longest : job.data.size()) == 0;
}

}  // namespace

class GpuHost::SetBackend final : public Backend {
 public:
  SetBackend(GpuHost& process, std::unique_ptr<Backend> host, uint32_t set, std::vector<int> ranks)
      : process_(process),
        host_(std::move(host)),
        set_(set),
        ranks_(std::move(ranks)),
        self_(static_cast<size_t>(std::ranges::find(ranks_, process.rank_) - ranks_.begin())) {}

  ~SetBackend() override {
    if (comm_ && process_.turns_.taken()) process_.retired_.push_back(std::move(comm_));
  }

  Mailbox& mailbox() override { return host_->mailbox(); }
  Task run(const Job& job) override { return job.on_gpu ? run_on_gpu(job) : host_->run(job); }
  bool shares(ByteView memory) const override { return host_->shares(memory); }
  void record(Mark mark) override { host_->record(mark); }
  Mark recorded_by(size_t member) const override { return host_->recorded_by(member); }

  void abandon() override {
    host_->abandon();
    if (!busy_gpu_) return;
    comm_.reset();
    std::exchange(busy_gpu_, nullptr)->quiesce();
  }

 private:
  Task run_on_gpu(const Job& job) {
    for (GpuEvent* const ready : job.ready) {
      Pollable& input = *ready;
      co_await input;
    }
    if (moves_nothing(job)) co_return;

    Ticket ticket(process_.turns_, set_);
    Ticket::Proposal proposal = ticket.proposal();
    Task agreement = agree(proposal);
    co_await agreement;
    ticket.settle(proposal);
    co_await ticket;
    if (proposal.contested != 0) {
      Task all_have_the_turn = agree(proposal);
      co_await all_have_the_turn;
    }

    process_.retired_.clear();
    busy_gpu_ = job.ready.empty() ? nullptr : job.ready.front()->gpu();
    Task transfer = move_data(job);
    co_await transfer;
    busy_gpu_ = nullptr;
  }

  Task move_data(const Job& job) {
    if (is_copy(job)) {
      for (const Stream::Segment& tensor : job.data.segments()) {
        busy_gpu_->copy_on_device(tensor.out, tensor.in, tensor.range.size());
      }
      GpuEvent copied(busy_gpu_);
      co_await copied.record(busy_gpu_->stream());
      co_return;
    }
    const bool suits_nccl = !process_.nccl_paths_.empty() && nccl_can_run(process_.kernels_, job);
    if (suits_nccl && !std::exchange(has_met_, true)) {
      Task meeting = meet();
      co_await meeting;
    }
    Task task = suits_nccl && comm_ ? run_on_nccl(job) : run_on_host(job);
    co_await task;
  }

  bool is_copy(const Job& job) const {
    return ranks_.size() == 1 && job.reduction.prescale == 1.0 && job.reduction.postscale == 1.0;
  }

  Task run_on_host(const Job& job) {
    return run_through_host({.gpu = busy_gpu_,
                             .members = ranks_.size(),
                             .self = self_,
                             .run_on_host = [this](const Job& step) { return host_->run(step); },
                             .whole = whole_},
                            job);
  }

  Task run_on_nccl(const Job& job) {
    Task task = run_with_nccl(*comm_, process_.kernels_, job);
    co_await task;
    // A member that is done may leave, but its peers' kernels may still need its NCCL threads.
    Ticket::Proposal unused{};
    Task all_are_done = agree(unused);
    co_await all_are_done;
  }

  // Makes the communicator, if NCCL can serve these members.
  Task meet() {
    const std::optional<nccl::Library>& nccl = process_.nccl_;
    Card own{.gpu = busy_gpu_->place(),
             .sharing = process_.sharing_,
             .nccl_version = nccl ? nccl->version : 0,
             .nccl_id = {}};
    if (nccl && self_ == 0) own.nccl_id = new_unique_id(*nccl, *busy_gpu_);
    std::vector<Card> cards(ranks_.size());
    Job job;
    job.kind = Kind::kAllgather;
    job.data.append(reinterpret_cast<const std::byte*>(&own),
                    reinterpret_cast<std::byte*>(cards.data()), sizeof(Card));
    job.longest = sizeof(Card);
    append_range(job.outgoing, sizeof(Card));
    for (size_t member = 0; member < cards.size(); ++member)
      append_range(job.incoming, sizeof(Card));
    Task exchange = host_->run(job);
    co_await exchange;

    const std::string obstacle = why_not_nccl(cards, ranks_);
    if (nccl && obstacle.empty()) {
      comm_ = std::make_unique<NcclComm>(*nccl, busy_gpu_, cards[0].nccl_id, cards.size(), self_);
      Pollable& connected = *comm_;
      co_await connected;
    } else if (self_ == 0) {
      const std::string detail = nccl ? "" : " (" + process_.why_no_nccl_ + ")";
      std::fprintf(stderr, "hvdlib: GPU tensors go through host memory, because %s%s\n",
                   obstacle.c_str(), detail.c_str());
    }
  }

  Task agree(Ticket::Proposal& proposal) {
    const std::span<std::byte> bytes = std::as_writable_bytes(std::span(&proposal, 1));
    Job job;
    job.reduction = {
        .dtype = DType::kUInt64, .op = ReduceOp::kMax, .ranks = static_cast<int>(ranks_.size())};
    job.data.append(bytes.data(), bytes.data(), bytes.size());
    Task task = host_->run(job);
    co_await task;
  }

  GpuHost& process_;
  const std::unique_ptr<Backend> host_;
  const uint32_t set_;
  const std::vector<int> ranks_;
  const size_t self_;
  bool has_met_ = false;
  std::unique_ptr<NcclComm> comm_;
  std::shared_ptr<const Gpu> busy_gpu_;  // set while this set may have work on its stream
  std::vector<std::byte> whole_;
};

std::unique_ptr<GpuEvent> GpuHost::admit(int ordinal, cuda::Stream stream) {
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

void GpuHost::close() {
  const std::scoped_lock lock(mutex_);
  retired_.clear();
  gpu_.reset();
}

std::unique_ptr<Backend> GpuHost::extend(std::unique_ptr<Backend> host, uint32_t set,
                                         std::vector<int> ranks) {
  return std::make_unique<SetBackend>(*this, std::move(host), set, std::move(ranks));
}

}  // namespace hvd
