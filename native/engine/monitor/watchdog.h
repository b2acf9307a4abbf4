#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "common/line_writer.h"
#include "engine/monitor/peer_death_watch.h"
#include "engine/monitor/peer_exit.h"
#include "engine/monitor/wait_log.h"
#include "transport/tcp/framed_socket.h"

namespace hvd {

// A thread with a socket to every peer. The kernel closes a dead rank's sockets, so deaths are
// known at once, without the GIL or MPI. The sockets are silent until a rank leaves or has waited
// long; it then asks its peers what they are doing, and one that does not answer is unresponsive.
class Watchdog {
 public:
  // These run on the watchdog's thread with its lock held, so they must only queue an event.
  struct Listener {
    std::function<void(const PeerExit&)> exited;
    std::function<void(const PeerExit&)> left_set;
    std::function<void(int rank, std::optional<SetKey> only)> draining;
    std::function<void(const Failure&)> stalled;
  };

  // `sockets` are by rank, with an empty one for this rank and for any that the job leaves out.
  // `exit_sockets` go to a PeerDeathWatch.
  Watchdog(size_t rank, std::vector<Descriptor> sockets, const std::vector<int>& exit_sockets,
           const StallLimits& limits, const Registry& registry, Listener listener);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() { stop(); }

  void announce_draining(std::optional<SetKey> only);
  // It has the progress of that one set.
  void announce_set_exit(const PeerExit& peer_exit);
  // Only the first call has an effect.
  void announce_exit(const PeerExit& peer_exit);
  // Asks the peers what they are doing, which takes a moment if one does not answer.
  Diagnosis explain(const Operation& operation, double waited);
  std::vector<int> exited_ranks();
  // Ends the thread and closes the sockets.
  void stop();
  // Grows for as long as some peer has been waiting long for an operation.
  uint64_t status_requests() const { return status_requests_.load(); }

 private:
  enum class Message : uint8_t {
    kPeerExits,
    kDraining,
    kStatusRequest,
    kStatus,
    kSetExit,
    kSetDraining
  };
  struct Peer {
    FramedSocket connection;
    RankView view;
    std::optional<double> asked_at;
  };

  void run();
  void await_traffic(double seconds);
  void read_from(size_t rank);
  void handle(size_t rank, ByteView frame);
  void record(const PeerExit& peer_exit);
  void ask(Peer& peer) const;
  // Returns a warning to print, if one is due.
  std::string check_waits();
  void print(const std::string& warning);
  void wake() const;

  const size_t rank_;
  const StallLimits limits_;
  const Listener listener_;

  // The thread's own.
  double next_warning_ = 0;
  std::optional<LineWriter> stderr_;
  std::atomic<uint64_t> status_requests_{0};  // any thread may read it

  std::mutex mutex_;  // guards the rest
  WaitLog waits_;
  double now_ = 0;  // only the thread sets it, and leaves out time for which it was stopped
  std::condition_variable heard_;
  size_t explaining_ = 0;
  Descriptor wake_;
  std::vector<Peer> peers_;
  std::vector<PeerExit> peer_exits_;  // in the order learnt, so causes precede their effects
  bool exited_ = false;
  bool job_stalled_ = false;
  bool stopping_ = false;
  PeerDeathWatch exits_;
  std::thread thread_;
};

}  // namespace hvd
