#include "engine/monitor/watchdog.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <system_error>
#include <utility>

#include "common/thread.h"

namespace hvd {
namespace {

constexpr const char* kKilled = "ended without shutting down: it was killed or crashed";

Departure lost(size_t rank, std::string how) {
  Departure departure;
  departure.rank = static_cast<int32_t>(rank);
  departure.cause = {.kind = FailureKind::kPeerLost, .message = std::move(how), .ranks = {}};
  return departure;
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
    peers_.push_back({.link = Link(std::move(socket)), .view = {}, .asked_at = {}});
  }
  thread_ = start_thread("hvdlib-watchdog", [this] { run(); });
}

void Watchdog::announce_draining() {
  const std::scoped_lock lock(mutex_);
  for (Peer& peer : peers_) peer.link.send(Message::kDraining);
  wake();
}

void Watchdog::announce_departure(const Departure& departure) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(departed_, true)) return;
  // Passing on the earlier losses lets a peer blame the first cause, whichever socket it reads
  // first.
  std::vector<Departure> news = departure.secondary != 0 ? departures_ : std::vector<Departure>();
  std::erase_if(news, [](const Departure& earlier) { return earlier.secondary != 0; });
  news.push_back(departure);
  for (Peer& peer : peers_) peer.link.send(Message::kDepartures, news);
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
    peer.link.flush();
    peer.link.receive();  // closing with unread input would reset the connection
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
    now_ += std::min(std::chrono::duration<double>(after - before).count(), 2 * tick);
    before = after;

    std::unique_lock lock(mutex_);
    if (stopping_) return;
    const std::vector<size_t> dead = exits_.take_dead();
    for (size_t rank = 0; rank < peers_.size(); ++rank) read_from(rank);
    for (const size_t rank : dead) record(lost(rank, kKilled));  // after its last words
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
      const auto events = static_cast<short>(peer.link.wants_flush() ? POLLIN | POLLOUT : POLLIN);
      watched.push_back({.fd = peer.link.fd(), .events = events, .revents = 0});
    }
  }
  poll(watched.data(), watched.size(), static_cast<int>(seconds * 1000) + 1);
  eventfd_t ignored = 0;
  eventfd_read(watched.front().fd, &ignored);
}

void Watchdog::read_from(size_t rank) {
  Link& link = peers_[rank].link;
  if (!link.open()) return;
  try {
    link.flush();
    link.receive();
    while (const std::optional<ByteView> frame = link.next_frame()) handle(rank, *frame);
    if (link.open()) return;
    record(lost(rank, link.timed_out() ? "can no longer be reached: its host or the network has "
                                         "failed (HVDLIB_LINK_TIMEOUT_SECONDS)"
                                       : kKilled));
  } catch (const std::exception& error) {
    link = Link(Descriptor());
    record(lost(rank, std::string("can no longer be understood: ") + error.what()));
  }
}

void Watchdog::handle(size_t rank, ByteView frame) {
  Peer& peer = peers_[rank];
  Reader reader(frame);
  switch (reader.get<Message>()) {
    case Message::kDepartures:
      for (const Departure& departure : read_departures(reader, peers_.size())) record(departure);
      return;
    case Message::kDraining:
      listener_.draining(static_cast<int>(rank));
      return;
    case Message::kQuestion:
      ++questions_heard_;
      peer.link.send(Message::kStatus, waits_.status(now_));
      return;
    case Message::kStatus:
      peer.view.status = read_status(reader, peers_.size());
      peer.asked_at.reset();
      return;
  }
  throw std::runtime_error("it sent an unknown message");
}

void Watchdog::record(const Departure& departure) {
  const auto rank = static_cast<size_t>(departure.rank);
  if (rank == rank_ || std::exchange(peers_.at(rank).view.departed, true)) return;
  departures_.push_back(departure);
  job_stalled_ |= departure.cause.kind == FailureKind::kStall;
  listener_.departed(departure);
}

std::string Watchdog::check_waits() {
  const double waited = waits_.sample(now_);
  if (waited < limits_.shortest() / 2 || departed_ || job_stalled_) {
    next_warning_ = 0;
    for (Peer& peer : peers_) peer.view.status.reset();
    return "";
  }
  std::vector<RankView> views;
  for (Peer& peer : peers_) {
    peer.view.silent_seconds = peer.asked_at ? now_ - *peer.asked_at : 0;
    views.push_back(peer.view);
    if (peer.asked_at || !peer.link.open()) continue;
    peer.asked_at = now_;
    peer.link.send(Message::kQuestion);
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
  return "hvdlib warning: " + diagnosis->headline + (diagnosis->speaks ? diagnosis->table : "") +
         "\n";
}

}  // namespace hvd
