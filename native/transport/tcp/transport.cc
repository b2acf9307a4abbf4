#include "transport/tcp/transport.h"

#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <stdexcept>
#include <utility>

namespace hvd {

void BrokenConnection::note(int rank) {
  constexpr auto kTimeToHearOfLoss = std::chrono::seconds(5);
  const auto now = std::chrono::steady_clock::now();
  if (!since_) since_ = now;
  if (now - *since_ < kTimeToHearOfLoss) return;
  throw std::runtime_error("its connection to rank " + std::to_string(rank) + " broke");
}

TcpDataTransport::TcpDataTransport(std::vector<Descriptor> sockets, std::vector<int> ranks,
                                   bool may_sleep)
    : peers_(sockets.size()), ranks_(std::move(ranks)), may_sleep_(may_sleep) {
  for (size_t member = 0; member < sockets.size(); ++member) {
    peers_[member].socket = std::move(sockets[member]);
  }
}

std::byte* TcpDataTransport::allocate(size_t bytes) {
  return memory_.emplace_back(new std::byte[bytes]).get();
}

TcpDataTransport::Peer& TcpDataTransport::busy(size_t member) {
  if (peers_[member].idle()) busy_.push_back(member);
  return peers_[member];
}

void TcpDataTransport::send(size_t member, ByteView data) {
  if (!data.empty()) busy(member).sends.push_back(data);
}

void TcpDataTransport::receive(size_t member, std::span<std::byte> data) {
  if (!data.empty()) busy(member).receives.push_back(data);
}

// The tensors that the transfers point into go back to the program.
void TcpDataTransport::abandon() {
  for (const size_t member : std::exchange(busy_, {})) {
    peers_[member].sends.clear();
    peers_[member].receives.clear();
  }
}

template <typename Span, typename Call>
void TcpDataTransport::pump(size_t member, std::deque<Span>& queue, Call call) {
  while (!queue.empty()) {
    Span& rest = queue.front();
    const ssize_t bytes =
        call(peers_[member].socket.get(), rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (bytes <= 0) {
      if (bytes == 0 || (errno != EAGAIN && errno != EINTR)) broken_.note(ranks_[member]);
      return;
    }
    moved_ = true;
    rest = rest.subspan(static_cast<size_t>(bytes));
    if (!rest.empty()) return;
    queue.pop_front();
  }
}

// Polling through a long transfer would take the processor from the ranks that it waits for.
void TcpDataTransport::watch(std::vector<pollfd>& sockets) const {
  constexpr size_t kLongTransfer = size_t{64} << 10;
  const auto is_long = [this](size_t member) {
    const Peer& peer = peers_[member];
    return !peer.sends.empty() ||
           (!peer.receives.empty() && peer.receives.front().size() >= kLongTransfer);
  };
  if (!may_sleep_ || idle_polls_ <= 2 || idle_polls_ >= 16 ||
      std::ranges::none_of(busy_, is_long)) {
    return;
  }
  for (const size_t member : busy_) {
    const Peer& peer = peers_[member];
    const int events = (peer.sends.empty() ? 0 : POLLOUT) + (peer.receives.empty() ? 0 : POLLIN);
    sockets.push_back(
        {.fd = peer.socket.get(), .events = static_cast<short>(events), .revents = 0});
  }
}

bool TcpDataTransport::arrived() {
  moved_ = false;
  for (const size_t member : busy_) pump(member, peers_[member].sends, ::send);
  for (const size_t member : busy_) pump(member, peers_[member].receives, ::recv);
  std::erase_if(busy_, [this](size_t member) { return peers_[member].idle(); });
  idle_polls_ = moved_ ? 0 : idle_polls_ + 1;
  return busy_.empty();
}

TcpStreams::TcpStreams(std::vector<Descriptor> sockets, std::vector<int> ranks)
    : sockets_(std::move(sockets)),
      ranks_(std::move(ranks)),
      ended_(sockets_.size()),
      broken_(sockets_.size()) {}

// Closing with unread input would reset the connection, and could lose what was last sent.
TcpStreams::~TcpStreams() {
  std::array<std::byte, 16384> unread;
  for (const Descriptor& socket : sockets_) {
    while (socket && recv(socket.get(), unread.data(), unread.size(), MSG_DONTWAIT) > 0) continue;
  }
}

size_t TcpStreams::write(size_t member, ByteView head, ByteView data) {
  std::array<iovec, 2> parts{{{const_cast<std::byte*>(head.data()), head.size()},
                              {const_cast<std::byte*>(data.data()), data.size()}}};
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  const ssize_t sent = sendmsg(sockets_[member].get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent >= 0) return static_cast<size_t>(sent);
  if (errno != EAGAIN && errno != EINTR) broken_[member].note(ranks_[member]);
  return 0;
}

size_t TcpStreams::read(size_t member, std::span<std::byte> into) {
  const ssize_t got = recv(sockets_[member].get(), into.data(), into.size(), MSG_DONTWAIT);
  if (got > 0) return static_cast<size_t>(got);
  if (got == 0 || (errno != EAGAIN && errno != EINTR)) {
    ended_[member] = true;
    broken_[member].note(ranks_[member]);
  }
  return 0;
}

// Input that comes after the close resets the connection, which drops what is unacknowledged.
bool TcpStreams::is_in_transit(size_t member) const {
  int bytes = 0;
  return ioctl(sockets_[member].get(), SIOCOUTQ, &bytes) != 0 || bytes != 0;
}

TcpControlTransport::TcpControlTransport(std::vector<Descriptor> sockets, std::vector<int> ranks)
    : ranks_(std::move(ranks)) {
  for (Descriptor& socket : sockets) connections_.emplace_back(std::move(socket));
}

// Closing with unread input would reset the connection, and could lose what was last sent.
TcpControlTransport::~TcpControlTransport() {
  for (FramedSocket& connection : connections_) connection.receive();
}

void TcpControlTransport::send(size_t member, ByteView message) {
  connections_[member].send(Raw{message});
  if (connections_[member].wants_flush()) unflushed_.push_back(member);
}

bool TcpControlTransport::flush() {
  std::erase_if(unflushed_, [this](size_t member) {
    connections_[member].flush();
    return !connections_[member].open() || !connections_[member].wants_flush();
  });
  return unflushed_.empty();
}

std::optional<ByteView> TcpControlTransport::receive(size_t member, bool needed) {
  FramedSocket& connection = connections_[member];
  if (const std::optional<ByteView> frame = connection.next_frame()) return frame;
  connection.receive();
  const std::optional<ByteView> frame = connection.next_frame();
  if (!frame && needed && !connection.open()) broken_.note(ranks_[member]);
  return frame;
}

}  // namespace hvd
