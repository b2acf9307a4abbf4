#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "common/backoff.h"
#include "engine/monitor/watchdog.h"
#include "engine/operations/registry.h"
#include "engine/set_runner.h"

namespace hvd {

struct EngineOptions {
  int rank = 0;
  MatchingOptions matching;
  StallLimits stall;
  bool compare_sites = false;
  bool oversubscribed = false;           // more ranks than cores: spinning would starve a peer
  bool background_thread = true;         // false where MPI may not be called from one
  bool peers_ring_doorbell = true;       // false where arrivals must be polled for
  PeerDeathWatch::Sockets exit_sockets;  // used only during construction
};

struct WaitOptions {
  bool serves_memory = false;  // return when the registry has memory requests
  bool answers_sync = false;   // return when a peer posts a sync request
  bool until_launched = false;
};

// One rank of one job, from init to shutdown. Any thread may call it.
//
// The thread that waits drives progress, for all process sets. A background thread does so only
// while work is outstanding and nobody waits. Locks nest in this order: drive_mutex_, the
// watchdog's, then the registry's or event_mutex_.
class Engine {
 public:
  // Called a few times a second during a wait; true ends the wait.
  using Interrupted = std::function<bool()>;

  Engine(const EngineOptions& options, const Kernels& kernels, std::shared_ptr<Doorbell> doorbell,
         Neighbours neighbours);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  void add_set(SetKey key, const std::vector<int>& ranks, std::unique_ptr<Backend> backend);
  // All members remove it, with nothing outstanding.
  void remove_set(SetKey key);
  // As `shutdown`, for one set, which the other members must have added. `how` is as there.
  void leave_set(SetKey key, const std::string& how, const Interrupted& interrupted);
  // As `abort`, likewise. The set stays, and fails every operation.
  void abort_set(SetKey key, const std::string& how);

  // Throws std::invalid_argument if the operation may not start. A caller that is about to wait
  // says so, and no other thread is woken.
  void submit(const std::shared_ptr<Operation>& operation, bool will_wait);
  // Both return whether the operation is done, or launched if that is enough.
  bool wait(Operation& operation, const Interrupted& interrupted, WaitOptions options = {});
  bool poll(Operation& operation);
  // If it is a small host operation and the only one, gives it a round and a step, some
  // microseconds in all, and calls nothing back. Returns whether it is done; if not, the caller
  // must `wait`.
  bool try_at_once(Operation& operation);
  // Waits for any condition, and returns whether it holds. Whoever makes it hold calls `wake`.
  bool drive(const std::function<bool()>& done, const Interrupted& interrupted);
  void wake() { doorbell_->ring(); }
  // 0 unless the operation is matched, and then grows while it gets anywhere.
  uint64_t activity_of(const Operation& operation);
  // The error for a wait that has timed out after so many seconds.
  Failure explain_timeout(const Operation& operation, double waited);
  // Unless the operation is done, fails it and its set with that error.
  void time_out(const Operation& operation, double waited);

  // Fails every operation, here and on the peers. On return the engine touches no tensor.
  // `how` continues "rank 3 ...", in these two.
  void abort(const std::string& how);
  // Needs no barrier: operations that every rank has submitted still complete. On return the engine
  // has stopped, even in a call from within `interrupted`. Returns whether this call stopped it.
  bool shutdown(const std::string& how, const Interrupted& interrupted);

  // Whether this rank has aborted, or knows that a peer has left.
  bool broken() const { return broken_.load(); }
  bool stalled() const { return stalled_.load(); }
  bool has_ended() const { return has_ended_.load(); }
  std::vector<int> exited_ranks() { return watchdog_.exited_ranks(); }
  uint64_t status_requests() const { return watchdog_.status_requests(); }
  // Only then does the engine notice a loss while the program waits for its GPU.
  bool has_background_thread() const { return options_.background_thread; }
  void launch_early() { launch_order_.launch_early(); }
  Registry& registry() { return registry_; }

 private:
  class Driving;
  // A rank has left a set, or needs so many `rounds` answered, or else is draining it.
  struct SetEvent {
    SetKey key;
    int rank;
    std::optional<PeerExit> exit;
    uint64_t rounds = 0;
  };
  struct WatchdogEvents {
    std::vector<PeerExit> peer_exits;
    std::vector<int> draining;
    std::vector<SetEvent> of_sets;
    std::optional<Failure> failure;
  };

  template <typename Done>
  bool drive_until(Done done, const Backoff::Policy& policy, const Interrupted& interrupted);
  void collect(Operation& operation);
  bool try_advance(size_t spins = 0);
  bool sleep_on_sockets();
  void run_background();
  bool background_has_work() const;
  template <typename Edit>
  void post_event(Edit edit);
  Interrupted with_timeout(const Operation& operation, const Interrupted& interrupted);
  void drain(std::optional<SetKey> only, const Interrupted& interrupted);

  // These need drive_mutex_.
  bool advance(size_t spins);
  void begin_launch_order();
  bool end_unordered_launches();
  bool finish_launches(SetRunner& set, bool& needs_polling);
  SetRunner& activate(SetRunner& set);
  void take_submitted();
  void take_events();
  void deliver_set_events();
  uint64_t activity_in(SetKey key, const Operation* operation) const;
  void leave_job(const Failure& cause, bool has_failed = false);
  void close_set(SetKey key, const std::string& how, const Failure& failure);
  Failure own_failure(const Failure& cause) const;

  const EngineOptions options_;
  const Backoff::Policy waiter_policy_;
  const Backoff::Policy background_policy_;
  // Reading shared memory is the only poll that is cheap enough to repeat under the lock.
  const size_t spins_;
  const Kernels& kernels_;
  const std::shared_ptr<Doorbell> doorbell_;  // wakes whoever drives
  Doorbell background_doorbell_;              // wakes the background thread when it does not
  Registry registry_;

  std::atomic<int> drivers_{0};  // the program's threads that are in the engine
  std::atomic<bool> owes_answers_{false};
  std::atomic<bool> needs_polling_{false};
  std::atomic<bool> broken_{false};
  std::atomic<bool> stalled_{false};
  std::atomic<bool> has_ended_{false};
  std::atomic<bool> stopping_{false};

  std::recursive_mutex shutdown_mutex_;  // outside all other locks
  bool stopped_ = false;                 // under it

  std::mutex event_mutex_;
  WatchdogEvents events_;
  std::atomic<bool> has_events_{false};

  std::mutex drive_mutex_;  // guards the rest of this block
  LaunchOrder launch_order_;
  std::map<SetKey, std::unique_ptr<SetRunner>> sets_;
  std::vector<SetRunner*> active_;  // all that are not idle, so that those cost nothing
  std::vector<PeerExit> peer_exits_;
  std::vector<SetEvent> set_events_;  // for sets that this rank may be about to add
  std::vector<int> draining_;
  std::optional<Failure> ended_;
  std::vector<Operation*> submitted_;

  Watchdog watchdog_;
  std::thread background_;
};

}  // namespace hvd
