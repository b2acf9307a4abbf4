#pragma once

#include <array>
#include <limits>
#include <memory>
#include <optional>

#include "backends/backend.h"
#include "engine/launch_order.h"
#include "engine/launches.h"
#include "engine/messages/messenger.h"
#include "engine/monitor/peer_exit.h"
#include "engine/negotiation/matcher.h"
#include "engine/negotiation/planner.h"
#include "engine/operations/registry.h"
#include "engine/payloads.h"

namespace hvd {

struct MatchingOptions {
  size_t fusion_threshold = size_t{64} << 20;
  size_t cache_capacity = 4096;
};

// One process set on one rank: its rounds, the collectives that they agree on, and its messages.
// Rounds go on while a collective runs. Nothing here blocks, and only the thread that drives
// progress may call it.
//
// A round starts when some member has news. A member with nothing pending does not answer, because
// nothing can be ready without it. So an idle set costs nothing, and no timer is needed.
class SetRunner {
 public:
  SetRunner(SetKey key, std::vector<int> ranks, int rank, std::unique_ptr<Backend> backend,
            const MatchingOptions& options, const Kernels& kernels, Registry& registry,
            LaunchOrder& launch_order);

  void add(Operation& operation) {
    if (is_message(operation.signature.kind)) return messenger_.add(operation);
    if (operation.gpu) {
      ++unmatched_on_gpu_;
      uses_gpu_ = true;
    }
    fresh_.push_back(&operation);
  }
  // Returns whether anything happened. The peers' part of a round or step is often under a
  // microsecond away, so after sending its own it polls up to `spins` times for theirs.
  bool advance(size_t spins);
  // Then `advance` does nothing, until another method has been called.
  bool idle() const {
    return !open_ && fresh_.empty() && matcher_.pending() == 0 && collectives_.empty() &&
           launches_.empty() && !owes_answers() && !messenger_.is_active();
  }
  // A GPU cannot ring the doorbell.
  bool needs_polling() const {
    return asks_if_busy() || (!collectives_.empty() && collectives_.front().collective.on_gpu);
  }
  // How many launched collectives have ended. A peer's abort can end one with a wrong result, so
  // the engine finishes them only if it has since made sure that no loss is on its way.
  size_t count_ended_launches() const { return launches_.empty() ? 0 : launches_.count_ended(); }
  void finish_launches(size_t count) {
    launches_.finish(count);
    ++steps_;
  }
  // Whether a round is open that may match GPU operations without giving them a launch order.
  bool has_unordered_round() const { return open_ && posted_unordered_; }
  bool may_launch_unordered() const;
  void watch(std::vector<pollfd>& sockets) const {
    if (task_) task_->watch(sockets);
    if (open_) control_.watch(sockets);
  }

  // Whatever the rank had finished can still finish here. Everything else fails.
  void note_peer_exit(const PeerExit& peer_exit);
  // The rank is shutting down and needs rounds answered, even by members with nothing pending.
  void answer_for(int rank);
  void answer_until(uint64_t rounds) { owed_rounds_ = std::max(owed_rounds_, rounds); }
  bool owes_answers() const {
    return ((answering_ || progress_.rounds < owed_rounds_) && rounds_allowed()) ||
           messenger_.has_duties();
  }
  // Starts the rounds that find what every member has already submitted. The set goes on working,
  // and answering other members that drain, until it is closed.
  void drain();
  bool drained() const {
    return collectives_.empty() && launches_.empty() && !peers_may_need_nccl_ &&
           !may_still_match() && messenger_.drained();
  }
  // Fails everything, now and from now on.
  void close(const Failure& failure);
  bool closed() const { return own_failure_ != nullptr; }

  // Grows while data moves that a matched operation may be waiting for, or any data of the set.
  uint64_t activity(const Operation* operation) const {
    if (operation == nullptr) return steps_ + messenger_.bytes_moved(nullptr);
    return is_message(operation->signature.kind) ? messenger_.bytes_moved(operation) : steps_;
  }
  PeerExit::SetProgress progress() const { return {key_, progress_, messenger_.flushed_bytes()}; }
  // The first error that a lost peer caused here.
  const std::optional<Failure>& first_loss() const {
    return first_loss_ ? first_loss_ : messenger_.first_loss();
  }

  bool is_listed = false;  // for the engine, among its active sets

 private:
  static constexpr uint64_t kUnlimited = std::numeric_limits<uint64_t>::max();
  struct Loss {
    PeerExit peer_exit;
    Progress progress;
  };

  bool rounds_allowed() const { return progress_.rounds < limit_.rounds; }
  bool may_still_match() const;
  bool advance_round(size_t spins);
  size_t& pending(Role role) { return by_role_.at(static_cast<size_t>(role)); }
  bool requests_sync() { return pending(Role::kSyncRequest) != 0 && pending(Role::kProgram) == 0; }
  void note_sync_request(bool sync_requested);
  bool wants_round();
  bool is_gpu_busy() const;
  bool asks_if_busy() const { return quiet_rounds_ && peers_may_need_nccl_ && !is_gpu_busy(); }
  void fill_gpu_bits();
  void note_gpu_bits();
  std::optional<ByteView> choose_payload(const Operation& operation);
  bool post_repeat(std::optional<ByteView> payload);
  bool write_ahead();
  bool finish_repeat(CacheBits::Slot slot);
  void admit_fresh(size_t count);
  void post_round();
  void count_round();
  void read_each_message();
  void finish_round();
  void take_offers(Collective& collective);
  void dispatch_matches(bool payloads_arrived);
  void request_memory(Operation& operation);
  void end_last(Operation& operation);
  void queue_last();
  void start_collective();
  bool advance_collective(size_t spins);
  void end_collective();

  void stop_gpu();
  bool fail_unmatched();
  void fail_collectives();
  std::shared_ptr<const Failure> failure_at(uint64_t Progress::* counter);
  std::shared_ptr<const Failure> failure_of_launches();
  std::shared_ptr<const Failure> failure_by(std::vector<const PeerExit*> lost);

  const SpareResultUser spare_result_user_;
  const SetKey key_;
  const std::vector<int> ranks_;
  const size_t self_;
  const std::unique_ptr<Backend> backend_;
  ControlChannel& control_;
  const bool merges_;
  const size_t fusion_threshold_;
  Registry& registry_;
  Payloads payloads_;
  Messenger messenger_;
  uint64_t steps_ = 0;  // of collectives

  std::vector<Operation*> fresh_;  // the matcher takes these between rounds
  Matcher matcher_;
  size_t needing_staging_ = 0;       // of the matcher's operations
  std::array<size_t, 4> by_role_{};  // likewise
  bool posted_sync_request_ = false;
  bool sync_requested_ = false;
  bool open_ = false;     // this member has posted a round that has not finished
  bool offered_ = false;  // with Backend::offer as its payload
  // The round is for the first of `fresh_` alone, which has this slot and has bypassed the matcher.
  std::optional<CacheBits::Slot> repeat_;
  size_t written_ahead_ = 0;  // of that operation
  CollectiveQueue collectives_;
  std::vector<Operation*> last_;  // of this round's matches, those that wait for the others
  std::optional<Task> task_;      // runs the front collective
  Progress progress_;
  uint64_t matched_ = 0;

  LaunchOrder& launch_order_;
  Launches launches_;
  bool uses_gpu_ = false;
  size_t unmatched_on_gpu_ = 0;
  bool orders_launches_ = false;  // for good, from the first round in which a member says so
  bool posted_unordered_ = false;
  // A kernel can end before its peers', which may still need this member's NCCL threads. So it
  // leaves only after a round in which no member was busy.
  bool peers_may_need_nccl_ = false;
  GpuWork::Clock::time_point next_question_;
  GpuWork::Clock::time_point end_of_patience_;
  bool is_gpu_stopped_ = false;

  Progress limit_{.rounds = kUnlimited, .collectives = kUnlimited};
  std::vector<Loss> losses_;
  std::optional<Failure> first_loss_;
  std::shared_ptr<const Failure> own_failure_;
  bool answering_ = false;
  uint64_t owed_rounds_ = 0;
  std::optional<int> quiet_rounds_;  // set while draining

  // Kept between rounds only to save allocations.
  Bytes head_;
  CacheBits merged_;
  CacheBits cache_bits_;
  std::vector<ByteView> uncached_;
  std::vector<Match> matches_;
};

}  // namespace hvd
