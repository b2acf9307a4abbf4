#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "common/line_writer.h"
#include "engine/monitor/overlay.h"
#include "engine/monitor/peer_death_watch.h"
#include "engine/monitor/surveys.h"
#include "engine/monitor/wait_log.h"

namespace hvd {

// The thread that serves the overlay and the connector. The kernel closes a dead rank's sockets, so
// deaths are known at once, without the GIL or MPI. The sockets are silent until a rank leaves or
// has waited long; it then asks what the others are doing, and one that does not answer is
// unresponsive.
class Watchdog {
 public:
  // These run on the watchdog's thread with its lock held, so they must only queue an event.
  struct Listener {
    std::function<void(const PeerExit&)> exited;
    std::function<void(const PeerExit&)> left_set;
    std::function<void(int rank, std::optional<SetKey> only)> draining;
    std::function<void(int rank, SetKey set, uint64_t rounds)> round_requested;
    // This rank must leave the job: it has stalled, or the others have given it up.
    std::function<void(const Failure&)> failed;
  };

  // `exit_sockets` go to a PeerDeathWatch.
  Watchdog(size_t rank, Neighbours neighbours, const std::map<size_t, int>& exit_sockets,
           const StallLimits& limits, const Registry& registry, Listener listener);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() { stop(); }

  void announce_draining(std::optional<SetKey> only);
  // It has the progress of that one set.
  void announce_set_exit(const PeerExit& peer_exit);
  // Asks the set's members to answer the round after those that this rank has finished.
  void request_round(const PeerExit::SetProgress& progress);
  // Whether the listener has been told all that has reached this rank's sockets.
  bool has_heard_all();
  // Only the first call has an effect.
  void announce_exit(const PeerExit& peer_exit);
  // Asks the peers what they are doing, which takes a moment if one does not answer.
  Diagnosis explain(const Operation& operation, double waited);
  std::vector<int> exited_ranks();
  // Ends the thread and closes the sockets, once the others can do without this rank as a relay.
  void stop();
  // Grows for as long as some peer has been waiting long for an operation.
  uint64_t status_requests() const { return status_requests_.load(); }

 private:
  using Clock = std::chrono::steady_clock;

  void run();
  void await_traffic(double seconds);
  void announce(Notice::Kind kind, SetKey set, const PeerExit& peer_exit);
  void hear(const Notice& notice);
  double survey_period() const;
  // Returns a warning to print, if one is due.
  std::string check_waits();
  void print(const std::string& warning);

  const size_t rank_;
  const StallLimits limits_;
  const double tick_;  // seconds between looks at the waits
  const Listener listener_;
  const std::shared_ptr<Connector> connector_;

  // The thread's own.
  double next_warning_ = 0;
  double next_diagnosis_ = 0;
  uint64_t first_survey_ = 0;  // of the present long wait
  std::optional<LineWriter> stderr_;
  std::atomic<uint64_t> status_requests_{0};  // any thread may read it

  std::mutex mutex_;  // guards the rest
  WaitLog waits_;
  double now_ = 0;  // only the thread sets it, and leaves out time for which it was stopped
  std::condition_variable heard_;
  Overlay overlay_;
  Surveys surveys_;
  std::vector<int> exited_ranks_;  // in the order learnt, so causes precede their effects
  bool exited_ = false;
  bool job_stalled_ = false;
  std::optional<Clock::time_point> stop_by_;
  PeerDeathWatch exits_;
  std::thread thread_;
};

}  // namespace hvd
