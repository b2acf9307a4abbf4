#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>

#include "engine/monitor/peer_exit.h"
#include "transport/tcp/connector.h"
#include "transport/tcp/framed_socket.h"

namespace hvd {

// What every rank must learn about one rank.
struct Notice {
  enum class Kind : uint8_t {
    kExit,
    kLost,    // an exit that another rank has found
    kClosed,  // after its exit, it has also stopped passing notices on
    kDraining,
    kSetDraining,
    kSetExit,
    kRoundRequest  // it needs a round of one set answered, even by members with nothing pending
  };

  Kind kind = Kind::kExit;
  uint64_t number = 0;  // among that rank's own
  SetKey set = 0;
  PeerExit exit;  // has the rank, whatever the kind

  static void fields(auto& self, auto visit) { visit(self.kind, self.number, self.set, self.exit); }
};

struct Neighbours {
  std::vector<int> hosts;              // a label by rank; -1 for a number that the job leaves out
  std::map<size_t, Descriptor> links;  // to all of this host, and to a few others
  std::shared_ptr<Connector> connector;
};

// The liveness connections of one rank. They join all ranks of a host, and the hosts as a
// hypercube. The end of one tells of a death, and notices are flooded over them. Each carries them
// in the order learnt, so causes precede their effects. Nothing here blocks.
//
// The ranks also form a ring, which keeps the survivors connected whoever goes: each calls its
// *successor*, the next that is not known to have closed. A refused call means a death, because a
// rank that leaves in good order closes only once its predecessor has all that it knows.
class Overlay {
 public:
  struct Listener {
    std::function<void(const Notice&)> heard;  // once for each, but never for this rank's own
    std::function<void(size_t neighbour, Reader&)> message;
  };

  Overlay(size_t rank, Neighbours neighbours, Listener listener);

  // It is written before this returns, unless a neighbour's socket is full.
  void announce(Notice notice);
  // For the neighbour's `Listener::message`.
  template <typename... Fields>
  void send(size_t neighbour, const Fields&... fields) {
    links_.at(neighbour).connection.send(Frame::kMessage, fields...);
  }
  std::vector<size_t> neighbours() const;
  // False on one host, where every rank hears every other itself.
  bool relays() const { return relays_; }
  size_t size() const { return states_.size(); }
  bool is_absent(size_t rank) const { return hosts_[rank] < 0; }
  bool has_exited(size_t rank) const { return states_[rank].has_exited; }

  // Adds what to sleep on before the next `advance`, and may shorten `seconds`.
  void watch(std::vector<pollfd>& sockets, double& seconds) const;
  // `dead` ranks are known to have died, by other means.
  void advance(const std::vector<size_t>& dead);

  // Calls a few more of the silent ranks that follow this one, which may only be behind a stopped
  // one.
  void bypass(const std::function<bool(size_t)>& is_silent);

  // After this rank has announced its exit. Call it after each `advance` until it returns true.
  bool hand_over();
  void close();

 private:
  enum class Frame : uint8_t { kNotice, kReceiptRequest, kReceipt, kMessage };
  // Positions count the notices in the log.
  struct Link {
    FramedSocket connection;
    uint64_t told = 0;
    uint64_t requested = 0;
    uint64_t received = 0;
  };
  struct Logged {
    Bytes notice;
    size_t heard_from;
  };
  struct RankState {
    uint64_t last_number = 0;
    bool has_exited = false;
    bool has_closed = false;
  };

  bool is_news(const Notice& notice);
  void log(const Notice& notice, size_t heard_from);
  void learn(const Notice& notice, size_t heard_from);
  void lose(size_t rank, const std::string& how);
  void lose_host_of(size_t rank);
  void read_from(size_t rank, Link& link);
  void handle(size_t rank, Link& link, ByteView frame);
  void tell_all();
  void trim_log();
  // The nearest on the ring that has not closed, or this rank if there is none.
  size_t next_open(bool forwards) const;

  const size_t rank_;
  const std::vector<int> hosts_;
  const std::shared_ptr<Connector> connector_;
  const Listener listener_;
  std::vector<uint32_t> ring_;  // the other ranks, from the one after this
  bool relays_ = false;

  std::map<size_t, Link> links_;
  std::set<size_t> bypasses_;  // that were called
  std::vector<RankState> states_;
  size_t exits_ = 0;  // of other ranks
  std::map<uint64_t, Logged> log_;
  std::deque<uint64_t> expendable_;  // positions of those that are no exits, oldest first
  uint64_t log_end_ = 0;
  uint64_t own_exit_end_ = 0;
  uint64_t duty_end_ = 0;  // of what must not be lost with this rank
};

}  // namespace hvd
