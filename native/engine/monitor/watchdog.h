#pragma once

#include <atomic>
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
    std::function<void(int rank)> draining;
    std::function<void(const Failure&)> stalled;
  };

  // `sockets` are by rank, with an empty one for this rank. `exit_sockets` go to a PeerDeathWatch.
  Watchdog(size_t rank, std::vector<Descriptor> sockets, const std::vector<int>& exit_sockets,
           const StallLimits& limits, const Registry& registry, Listener listener);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() { stop(); }

  void announce_draining();
  // Only the first call has an effect.
  void announce_exit(const PeerExit& peer_exit);
  // Ends the thread and closes the sockets.
  void stop();
  // Grows for as long as some peer has been waiting long for an operation.
  uint64_t status_requests() const { return status_requests_.load(); }

 private:
  enum class Message : uint8_t { kPeerExits, kDraining, kStatusRequest, kStatus };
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
  // Returns a warning to print, if one is due.
  std::string check_waits();
  void print(const std::string& warning);
  void wake() const;

  const size_t rank_;
  const StallLimits limits_;
  const Listener listener_;

  // The thread's own. Its clock leaves out time for which this process was stopped.
  WaitLog waits_;
  double now_ = 0;
  double next_warning_ = 0;
  std::optional<LineWriter> stderr_;
  std::atomic<uint64_t> status_requests_{0};  // any thread may read it

  std::mutex mutex_;  // guards the rest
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
