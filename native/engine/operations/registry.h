#pragma once

#include <array>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <unordered_map>

#include "common/doorbell.h"
#include "engine/operations/operation.h"
#include "engine/operations/timeline.h"

namespace hvd {

struct NameInFlight : std::invalid_argument {
  NameInFlight(const std::string& message, uint64_t id) : invalid_argument(message), holder(id) {}
  uint64_t holder;
};

// This rank's operations, from submission until they are done. Any thread may call it, and its lock
// is never held for long: submitting does not wait for data that is on the move.
class Registry {
 public:
  struct Snapshot {
    std::vector<std::shared_ptr<const Operation>> outstanding;
    std::vector<std::shared_ptr<const Operation>> recent;  // oldest first
  };

  struct MemoryRequest {
    std::shared_ptr<Operation> operation;
    std::shared_ptr<const Gpu> gpu;
    std::vector<std::vector<int64_t>> shapes;  // by tensor
  };

  Registry(int rank, Doorbell& doorbell) : rank_(rank), doorbell_(doorbell), timeline_(rank) {}

  int rank() const { return rank_; }
  void open_set(SetKey set, std::vector<int> ranks);
  void close_set(SetKey set);
  std::vector<int> ranks_of(SetKey set) const;

  // Every later operation fails at once, on the thread that submits it.
  void close(const Failure& failure);

  // Throws std::invalid_argument, and changes nothing, if the operation may not start.
  void admit(const std::shared_ptr<Operation>& operation);
  // Notes an unnamed call that was refused, so that the next one is matched with care.
  void reject(SetKey set, CallSite site);
  // The submitter has seen the operation end, so its name is free again. Freeing it any earlier
  // would make a repeated name an error on some ranks and not on others, by timing.
  void release(Operation& operation);
  // Returning from `blocking` has shown the program the end of the earlier operations with handles
  // that have succeeded. Gives their ids. Within its set, the round that matched one decides, which
  // is the same on all members.
  std::vector<uint64_t> ended_before(const Operation& blocking) const;

  // Whether the operation cannot end before this rank has answered a sync request.
  bool is_held_up(const Operation& operation) const {
    return sync_requested_count_.load() != 0 && blocks_sync_request(operation);
  }

  // For an operation that is launched: frees its name, and leaves the wait to a stream. Returns
  // what that must wait for, or null if the operation is ending.
  std::shared_ptr<GpuWork> follow(Operation& operation);

  // GPU operations that have matched ask for the memory of what they gather.
  bool has_memory_requests() const { return has_memory_requests_.load(); }
  std::optional<MemoryRequest> take_memory_request();
  void give_memory(Operation& operation, std::vector<std::byte*> results,
                   std::unique_ptr<GpuEvent> allocated);
  EventCount& memory_requests() { return memory_request_count_; }

  // For the thread that drives progress.
  void request_memory(Operation& operation);
  void launched(Operation& operation);
  void note_sync_request(SetKey set, bool sync_requested);
  bool has_submitted() const { return has_submitted_.load(); }
  void take_submitted(std::vector<Operation*>& into);
  void matched(Operation& operation, uint64_t ordinal);
  void finish(Operation& operation, std::shared_ptr<const Failure> failure = nullptr);
  // Ranks that joined skipped operations, and go on counting from where the others are.
  void resume_after_join(SetKey set, uint64_t next_sequence);
  void note_activity() {
    activity_.store(activity_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }

  bool has_outstanding() const { return outstanding_count_.load() != 0; }
  bool has_one_outstanding() const { return outstanding_count_.load() == 1; }
  // Changes whenever an operation starts, moves data or ends.
  uint64_t activity() const { return activity_.load(std::memory_order_relaxed); }
  Snapshot snapshot() const;
  Timeline& timeline() { return timeline_; }
  // Counts the ends of watched operations, for a thread that sleeps until one and does not drive.
  EventCount& completions() { return completions_; }

 private:
  struct NameHolder {
    uint64_t id;
    CallSite site;
  };
  struct SetState {
    std::vector<int> ranks;
    std::unordered_map<std::string, NameHolder> names;
    uint64_t next_sequence = 0;
    uint32_t rejected = 0;
    CallSite rejected_site;
    bool joining = false;
  };

  void identify(Operation& operation, SetState& set) const;
  void complete(Operation& operation);
  void release_gpu(Operation& operation);
  bool blocks_sync_request(const Operation& operation) const;

  const int rank_;
  Doorbell& doorbell_;
  EventCount completions_;
  EventCount memory_request_count_;
  std::atomic<bool> has_memory_requests_{false};
  Timeline timeline_;
  std::atomic<bool> has_submitted_{false};
  std::atomic<size_t> outstanding_count_{0};
  std::atomic<uint64_t> activity_{0};  // written by the driving thread alone
  std::atomic<size_t> sync_requested_count_{0};

  mutable std::mutex mutex_;  // guards the rest
  std::map<SetKey, SetState> sets_;
  std::set<SetKey> sync_requested_;
  std::vector<std::shared_ptr<Operation>> outstanding_;
  std::vector<Operation*> submitted_;
  std::list<MemoryRequest> memory_requests_;
  std::map<uint64_t, std::shared_ptr<const Operation>> unreleased_;  // that succeeded, by id
  std::array<std::shared_ptr<const Operation>, 8> recent_;
  std::shared_ptr<const Failure> closed_by_;
  uint64_t admitted_ = 0;
  uint64_t finished_ = 0;
};

}  // namespace hvd
