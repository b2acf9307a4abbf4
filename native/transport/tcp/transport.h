#pragma once

#include <chrono>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "transport/streams.h"
#include "transport/tcp/framed_socket.h"
#include "transport/transport.h"

// Each transport takes a connected, authenticated socket for each member, and an empty one for this
// member. `ranks` name the members in errors.

namespace hvd {

// A connection normally breaks because its rank has gone, and the watchdog then ends the wait with
// the true reason. This ends it if the watchdog sees nothing wrong.
class BrokenConnection {
 public:
  void note(int rank);

 private:
  std::optional<std::chrono::steady_clock::time_point> since_;
};

class TcpDataTransport final : public DataTransport {
 public:
  // `may_sleep`: a waiter may sleep on the sockets, since no work in shared memory runs beside it.
  TcpDataTransport(std::vector<Descriptor> sockets, std::vector<int> ranks, bool may_sleep);

  std::byte* allocate(size_t bytes) override;
  bool takes_any_memory() const override { return true; }
  void send(size_t member, ByteView data) override;
  void receive(size_t member, std::span<std::byte> data) override;
  void abandon() override;
  bool arrived() override;
  bool moved_lately() const override { return moved_; }
  void watch(std::vector<pollfd>& sockets) const override;

 private:
  struct Peer {
    Descriptor socket;
    std::deque<ByteView> sends;
    std::deque<std::span<std::byte>> receives;
    bool idle() const { return sends.empty() && receives.empty(); }
  };

  Peer& busy(size_t member);
  template <typename Span, typename Call>
  void pump(size_t member, std::deque<Span>& queue, Call call);

  std::vector<Peer> peers_;
  const std::vector<int> ranks_;
  const bool may_sleep_;
  size_t idle_polls_ = 0;
  std::vector<size_t> busy_;
  std::vector<std::unique_ptr<std::byte[]>> memory_;
  BrokenConnection broken_;
  bool moved_ = false;
};

class TcpStreams final : public ByteStreams {
 public:
  TcpStreams(std::vector<Descriptor> sockets, std::vector<int> ranks);
  ~TcpStreams() override;

  size_t write(size_t member, ByteView head, ByteView data) override;
  size_t read(size_t member, std::span<std::byte> into) override;
  bool is_in_transit(size_t member) const override;
  bool has_ended(size_t member) const override { return ended_[member]; }

 private:
  const std::vector<Descriptor> sockets_;
  const std::vector<int> ranks_;
  std::vector<bool> ended_;
  std::vector<BrokenConnection> broken_;  // each apart, since the others outlive a lost peer
};

class TcpControlTransport final : public ControlTransport {
 public:
  TcpControlTransport(std::vector<Descriptor> sockets, std::vector<int> ranks);
  ~TcpControlTransport() override;

  void send(size_t member, ByteView message) override;
  bool flush() override;
  std::optional<ByteView> receive(size_t member, bool needed) override;

 private:
  std::vector<FramedSocket> connections_;
  const std::vector<int> ranks_;
  std::vector<size_t> unflushed_;
  BrokenConnection broken_;
};

}  // namespace hvd
