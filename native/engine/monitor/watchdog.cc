#include "engine/monitor/watchdog.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <system_error>
#include <utility>

#include "common/thread.h"

namespace hvd {
namespace {

constexpr const char* kKilled = "ended without shutting down: it was killed or crashed";

PeerExit lost(size_t rank, std::string how) {
  PeerExit peer_exit;
  peer_exit.rank = static_cast<int32_t>(rank);
  peer_exit.cause = {.kind = FailureKind::kPeerLost, .message = std::move(how), .ranks = {}};
  return peer_exit;
}

}  // namespace

Watchdog::Watchdog(size_t rank, std::vector<Descriptor> sockets,
                   const std::vector<int>& exit_sockets, const StallLimits& limits,
                   const Registry& registry, Listener listener)
    : rank_(rank),
      limits_(limits),
      listener_(std::move(listener)),
      waits_(registry),
      wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      exits_(exit_sockets, wake_.get()) {
  for (Descriptor& socket : sockets) {
    peers_.push_back({.connection = FramedSocket(std::move(socket)), .view = {}, .asked_at = {}});
    peers_.back().view.absent = !peers_.back().connection.open() && peers_.size() != rank + 1;
  }
  thread_ = start_thread("hvdlib-watchdog", [this] { run(); });
}

void Watchdog::announce_draining(std::optional<SetKey> only) {
  const std::scoped_lock lock(mutex_);
  for (Peer& peer : peers_) {
    peer.connection.send(only ? Message::kSetDraining : Message::kDraining, only.value_or(0));
  }
  wake();
}

void Watchdog::announce_set_exit(const PeerExit& peer_exit) {
  const std::scoped_lock lock(mutex_);
  for (Peer& peer : peers_) peer.connection.send(Message::kSetExit, std::vector{peer_exit});
  wake();
}

void Watchdog::ask(Peer& peer) const {
  if (peer.asked_at || !peer.connection.open()) return;
  peer.asked_at = now_;
  peer.connection.send(Message::kStatusRequest);
}

Diagnosis Watchdog::explain(const Operation& operation, double waited) {
  std::unique_lock lock(mutex_);
  for (Peer& peer : peers_) ask(peer);
  wake();
  ++explaining_;
  heard_.wait_for(lock, std::chrono::seconds(1), [this] {
    const auto is_silent = [](const Peer& peer) { return peer.asked_at && !peer.view.exited; };
    return std::ranges::none_of(peers_, is_silent);
  });
  --explaining_;
  if (stopping_) return {};
  std::vector<RankView> views;
  for (const Peer& peer : peers_) {
    views.push_back(peer.view);
    // One that was asked again meanwhile has answered.
    const bool is_silent = peer.asked_at && (!peer.view.status || now_ - *peer.asked_at > 0.5);
    views.back().silent_seconds = is_silent ? std::numeric_limits<double>::infinity() : 0;
  }
  views[rank_].status = waits_.status(now_);
  return describe_wait(rank_, waits_.entry_of(operation), waited, views, limits_);
}

std::vector<int> Watchdog::exited_ranks() {
  const std::scoped_lock lock(mutex_);
  std::vector<int> ranks;
  ranks.reserve(peer_exits_.size());
  for (const PeerExit& peer_exit : peer_exits_) ranks.push_back(peer_exit.rank);
  return ranks;
}

void Watchdog::announce_exit(const PeerExit& peer_exit) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(exited_, true)) return;
  // Passing on the earlier losses lets a peer blame the first cause, whichever socket it reads
  // first.
  std::vector<PeerExit> news = peer_exit.secondary != 0 ? peer_exits_ : std::vector<PeerExit>();
  std::erase_if(news, [](const PeerExit& earlier) { return earlier.secondary != 0; });
  news.push_back(peer_exit);
  for (Peer& peer : peers_) peer.connection.send(Message::kPeerExits, news);
  wake();
}

void Watchdog::stop() {
  {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(stopping_, true)) return;
    wake();
  }
  thread_.join();
  exits_.stop();
  stderr_.reset();
  const std::scoped_lock lock(mutex_);
  for (Peer& peer : peers_) {
    peer.connection.flush();
    peer.connection.receive();  // closing with unread input would reset the connection
  }
  peers_.clear();
  wake_ = Descriptor();
}

void Watchdog::wake() const {
  if (wake_) eventfd_write(wake_.get(), 1);
}

void Watchdog::run() {
  using Clock = std::chrono::steady_clock;
  const double tick =
      limits_.shortest() > 0 ? std::clamp(limits_.shortest() / 10, 0.01, 0.5) : 3600;
  Clock::time_point before = Clock::now();
  double next_check = tick;
  while (true) {
    await_traffic(next_check - now_);
    const Clock::time_point after = Clock::now();
    std::unique_lock lock(mutex_);
    now_ += std::min(std::chrono::duration<double>(after - before).count(), 2 * tick);
    before = after;
    if (stopping_) return;
    const std::vector<size_t> dead = exits_.take_dead();
    for (size_t rank = 0; rank < peers_.size(); ++rank) read_from(rank);
    for (const size_t rank : dead) record(lost(rank, kKilled));  // after its last words
    heard_.notify_all();
    if (now_ < next_check) continue;
    next_check = now_ + tick;
    const std::string warning = limits_.shortest() > 0 ? check_waits() : "";
    lock.unlock();
    if (!warning.empty()) print(warning);
  }
}

// A full pipe or a stalled file must not keep this thread from its sockets.
void Watchdog::print(const std::string& warning) {
  try {
    if (!stderr_) stderr_.emplace(Descriptor::duplicate(STDERR_FILENO), "");
  } catch (const std::system_error&) {
    return;  // stderr is closed
  }
  stderr_->append(warning);
  // The program may have redirected it by the next time.
  if (stderr_->flush(std::chrono::milliseconds(100))) stderr_.reset();
}

// Only this thread closes descriptors while it runs, so they stay valid without the lock.
void Watchdog::await_traffic(double seconds) {
  std::vector<pollfd> watched;
  {
    const std::scoped_lock lock(mutex_);
    watched.push_back({.fd = wake_.get(), .events = POLLIN, .revents = 0});
    for (const Peer& peer : peers_) {
      const auto events =
          static_cast<short>(peer.connection.wants_flush() ? POLLIN | POLLOUT : POLLIN);
      watched.push_back({.fd = peer.connection.fd(), .events = events, .revents = 0});
    }
  }
  poll(watched.data(), watched.size(), static_cast<int>(seconds * 1000) + 1);
  eventfd_t ignored = 0;
  eventfd_read(watched.front().fd, &ignored);
}

void Watchdog::read_from(size_t rank) {
  FramedSocket& connection = peers_[rank].connection;
  if (!connection.open()) return;
  try {
    connection.flush();
    connection.receive();
    while (const std::optional<ByteView> frame = connection.next_frame()) handle(rank, *frame);
    if (connection.open()) return;
    record(lost(rank, connection.timed_out()
                          ? "can no longer be reached: its host or the network has "
                            "failed (HVDLIB_LINK_TIMEOUT_SECONDS)"
                          : kKilled));
  } catch (const std::exception& error) {
    connection = FramedSocket(Descriptor());
    record(lost(rank, std::string("can no longer be understood: ") + error.what()));
  }
}

void Watchdog::handle(size_t rank, ByteView frame) {
  Peer& peer = peers_[rank];
  Reader reader(frame);
  switch (reader.get<Message>()) {
    case Message::kPeerExits:
      for (const PeerExit& peer_exit : read_peer_exits(reader, peers_.size())) record(peer_exit);
      return;
    case Message::kDraining:
      listener_.draining(static_cast<int>(rank), std::nullopt);
      return;
    case Message::kSetDraining:
      listener_.draining(static_cast<int>(rank), reader.get<SetKey>());
      return;
    case Message::kSetExit:
      for (const PeerExit& peer_exit : read_peer_exits(reader, peers_.size())) {
        require_valid(peer_exit.progress_by_set.size() == 1);
        listener_.left_set(peer_exit);
      }
      return;
    case Message::kStatusRequest:
      ++status_requests_;
      peer.connection.send(Message::kStatus, waits_.status(now_));
      return;
    case Message::kStatus:
      peer.view.status = read_status(reader, peers_.size());
      peer.asked_at.reset();
      return;
  }
  throw std::runtime_error("it sent an unknown message");
}

void Watchdog::record(const PeerExit& peer_exit) {
  const auto rank = static_cast<size_t>(peer_exit.rank);
  if (rank == rank_ || std::exchange(peers_.at(rank).view.exited, true)) return;
  peer_exits_.push_back(peer_exit);
  job_stalled_ |= peer_exit.cause.kind == FailureKind::kStall;
  listener_.exited(peer_exit);
}

std::string Watchdog::check_waits() {
  const double waited = waits_.sample(now_);
  if (waited < limits_.shortest() / 2 || exited_ || job_stalled_) {
    next_warning_ = 0;
    if (explaining_ != 0) return "";
    for (Peer& peer : peers_) peer.view.status.reset();
    return "";
  }
  std::vector<RankView> views;
  for (Peer& peer : peers_) {
    peer.view.silent_seconds = peer.asked_at ? now_ - *peer.asked_at : 0;
    views.push_back(peer.view);
    ask(peer);
  }
  views[rank_].status = waits_.status(now_);
  const std::optional<Diagnosis> diagnosis = diagnose(rank_, views, limits_);
  if (!diagnosis) return "";
  if (diagnosis->fatal) {
    listener_.stalled({.kind = FailureKind::kStall,
                       .message = diagnosis->headline + diagnosis->table,
                       .ranks = diagnosis->missing});
    return "";
  }
  // Ever more rarely: a peer may well spend an hour evaluating.
  if (waited < next_warning_) return "";
  next_warning_ = 4 * waited;
  return "hvdlib warning: " + diagnosis->headline +
         (diagnosis->prints_table ? diagnosis->table : "") + "\n";
}

}  // namespace hvd
