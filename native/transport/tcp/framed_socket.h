#pragma once

#include "common/descriptor.h"
#include "common/frame_queue.h"

namespace hvd {

// Frames over a connected, authenticated stream socket. Never blocks.
class FramedSocket {
 public:
  explicit FramedSocket(Descriptor socket) : socket_(std::move(socket)) {}

  template <typename... Fields>
  void send(const Fields&... fields) {
    if (!open()) return;
    outgoing_.push_frame(fields...);
    flush();
  }
  void flush();
  bool wants_flush() const { return !outgoing_.empty(); }

  // Takes in what has arrived, and closes the socket if the peer has.
  void receive();
  std::optional<ByteView> next_frame() { return incoming_.pop_frame(); }

  bool open() const { return static_cast<bool>(socket_); }
  // Whether it closed because the peer's host had stopped answering.
  bool timed_out() const { return timed_out_; }
  int fd() const { return socket_.get(); }

 private:
  Descriptor socket_;
  FrameQueue outgoing_;
  FrameQueue incoming_;
  bool timed_out_ = false;
};

}  // namespace hvd
