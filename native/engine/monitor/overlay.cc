#include "engine/monitor/overlay.h"

#include <algorithm>
#include <cerrno>
#include <ranges>
#include <utility>

namespace hvd {
namespace {

constexpr const char* kKilled = "ended without shutting down: it was killed or crashed";
constexpr const char* kUnreachable =
    "can no longer be reached: its host or the network has failed (HVDLIB_LINK_TIMEOUT_SECONDS)";

}  // namespace

Overlay::Overlay(size_t rank, Neighbours neighbours, Listener listener)
    : rank_(rank),
      hosts_(std::move(neighbours.hosts)),
      connector_(std::move(neighbours.connector)),
      listener_(std::move(listener)),
      states_(hosts_.size()) {
  for (uint32_t other = 0; other < hosts_.size(); ++other) {
    if (is_absent(other)) continue;
    ring_.push_back(other);
    relays_ |= hosts_[other] != hosts_.at(rank);
  }
  std::ranges::stable_sort(ring_, {}, [this](uint32_t other) { return hosts_[other]; });
  std::ranges::rotate(ring_, std::ranges::find(ring_, rank) + 1);
  ring_.pop_back();
  for (auto& [other, socket] : neighbours.links) {
    links_.emplace(other, Link{FramedSocket(std::move(socket))});
    connector_->note_connected(other, Purpose::kLiveness);
  }
}

std::vector<size_t> Overlay::neighbours() const {
  const auto ranks = std::views::keys(links_);
  return {ranks.begin(), ranks.end()};
}

size_t Overlay::next_open(bool forwards) const {
  for (size_t step = 0; step < ring_.size(); ++step) {
    const size_t other = ring_[forwards ? step : ring_.size() - 1 - step];
    if (!states_[other].has_closed) return other;
  }
  return rank_;
}

void Overlay::announce(Notice notice) {
  notice.number = ++states_[rank_].last_number;
  log(notice, rank_);
  if (notice.kind == Notice::Kind::kExit) own_exit_end_ = log_end_;
  tell_all();
}

void Overlay::log(const Notice& notice, size_t heard_from) {
  Logged logged{.notice = {}, .heard_from = heard_from};
  Writer(logged.notice).put(notice);
  if (notice.kind > Notice::Kind::kClosed) expendable_.push_back(log_end_);
  log_.emplace_hint(log_.end(), log_end_++, std::move(logged));
  if (notice.kind != Notice::Kind::kClosed) duty_end_ = log_end_;
}

void Overlay::tell_all() {
  for (auto& [other, link] : links_) {
    for (auto entry = log_.lower_bound(link.told); entry != log_.end(); ++entry) {
      const auto& [notice, heard_from] = entry->second;
      if (heard_from != other) link.connection.queue(Frame::kNotice, Raw{notice});
    }
    link.told = log_end_;
    link.connection.flush();
  }
}

// Only a link that is made later could still need them, and only the latest.
void Overlay::trim_log() {
  for (const size_t most = (4 * size()) + 1024; expendable_.size() > most;) {
    log_.erase(expendable_.front());
    expendable_.pop_front();
  }
}

bool Overlay::is_news(const Notice& notice) {
  RankState& state = states_[static_cast<size_t>(notice.exit.rank)];
  if (notice.kind == Notice::Kind::kLost) {
    state.has_closed = true;
  } else {
    if (notice.number <= state.last_number) return false;
    state.last_number = notice.number;
    state.has_closed |= notice.kind == Notice::Kind::kClosed;
  }
  return notice.kind > Notice::Kind::kLost || !std::exchange(state.has_exited, true);
}

void Overlay::learn(const Notice& notice, size_t heard_from) {
  if (!is_news(notice)) return;
  if (notice.kind <= Notice::Kind::kLost && std::cmp_not_equal(notice.exit.rank, rank_)) ++exits_;
  // On one host it only goes with this rank's own next notice, of which it may be the cause.
  log(notice, heard_from);
  listener_.heard(notice);
}

void Overlay::lose(size_t rank, const std::string& how) {
  Notice notice;
  notice.kind = Notice::Kind::kLost;
  notice.exit.rank = static_cast<int32_t>(rank);
  notice.exit.cause = {.kind = FailureKind::kPeerLost, .message = how, .ranks = {}};
  learn(notice, rank_);
}

// Its other ranks may have no link to any other host.
void Overlay::lose_host_of(size_t rank) {
  const bool was_needed = !states_[rank].has_exited;
  lose(rank, kUnreachable);
  for (size_t other = 0; other < size() && was_needed; ++other) {
    if (hosts_[other] == hosts_[rank] && hosts_[other] != hosts_[rank_]) lose(other, kUnreachable);
  }
}

void Overlay::watch(std::vector<pollfd>& sockets, double& seconds) const {
  connector_->watch(sockets, seconds);
  for (const auto& [other, link] : links_) {
    const FramedSocket& connection = link.connection;
    const auto events = static_cast<short>(connection.wants_flush() ? POLLIN | POLLOUT : POLLIN);
    sockets.push_back({.fd = connection.fd(), .events = events, .revents = 0});
  }
}

// Everything that has come is read before any rank is taken for lost, since it may tell otherwise.
void Overlay::advance(const std::vector<size_t>& dead) {
  connector_->advance();
  std::vector<Connector::Outcome> outcomes = connector_->take(Purpose::kLiveness);
  for (auto& [other, socket, error] : outcomes) {
    if (!socket) continue;
    links_.emplace(other, Link{FramedSocket(std::move(socket))});
    error = 0;
  }
  for (auto& [other, link] : links_) read_from(other, link);

  for (const size_t other : dead) lose(other, kKilled);
  std::erase_if(links_, [this](const auto& entry) {
    const FramedSocket& connection = entry.second.connection;
    if (connection.open()) return false;
    connection.timed_out() ? lose_host_of(entry.first) : lose(entry.first, kKilled);
    return true;
  });
  for (const auto& [other, socket, error] : outcomes) {
    if (error == 0) continue;
    // A rank that is leaving calls its predecessor, which owes it no word.
    if (other != next_open(true) && !bypasses_.contains(other)) {
      states_[other].has_closed = true;
    } else {
      error == ECONNREFUSED ? lose(other, kKilled) : lose_host_of(other);
    }
  }
  if (relays_) tell_all();
  trim_log();
  if (const size_t next = next_open(true); relays_ && next != rank_) {
    connector_->call(next, Purpose::kLiveness);
  }
}

void Overlay::bypass(const std::function<bool(size_t)>& is_silent) {
  constexpr size_t kMostAtOnce = 4;
  constexpr size_t kMostUnanswered = 32;
  size_t calls = 0;
  size_t unanswered = 0;
  for (const size_t other : ring_) {
    if (states_[other].has_closed) continue;
    if (!is_silent(other)) return;
    if (links_.contains(other)) continue;
    connector_->call(other, Purpose::kLiveness);
    if (bypasses_.insert(other).second) ++calls;
    if (calls == kMostAtOnce || ++unanswered == kMostUnanswered) return;
  }
}

void Overlay::read_from(size_t rank, Link& link) {
  try {
    link.connection.flush();
    link.connection.receive();
    while (const std::optional<ByteView> frame = link.connection.next_frame()) {
      handle(rank, link, *frame);
    }
  } catch (const std::exception& error) {
    link.connection = FramedSocket(Descriptor());
    lose(rank, std::string("can no longer be understood: ") + error.what());
  }
}

void Overlay::handle(size_t rank, Link& link, ByteView frame) {
  Reader reader(frame);
  switch (reader.get<Frame>()) {
    case Frame::kNotice: {
      const auto notice = reader.get<Notice>();
      require_valid(notice.kind <= Notice::Kind::kRoundRequest && is_valid(notice.exit, size()));
      require_valid(notice.kind < Notice::Kind::kSetExit ||
                    notice.exit.progress_by_set.size() == 1);
      return learn(notice, rank);
    }
    case Frame::kReceiptRequest:
      return link.connection.send(Frame::kReceipt, reader.get<uint64_t>());
    case Frame::kReceipt:
      return reader.read(link.received);
    case Frame::kMessage:
      return listener_.message(rank, reader);
  }
  throw std::runtime_error("it sent an unknown message");
}

// The other neighbours need only the exit, which the reset of a closed connection could overtake.
bool Overlay::hand_over() {
  if (!relays_) return true;
  const size_t heir = exits_ == ring_.size() ? rank_ : next_open(false);
  bool is_done = heir == rank_ || links_.contains(heir);
  if (!is_done) connector_->call(heir, Purpose::kLiveness);
  for (auto& [other, link] : links_) {
    const uint64_t needed = other == heir ? duty_end_ : own_exit_end_;
    if (link.received >= needed) continue;
    if (other != heir && !link.connection.is_in_transit()) continue;
    is_done = false;
    if (link.requested >= needed) continue;
    link.connection.send(Frame::kReceiptRequest, link.requested = link.told);
  }
  return is_done;
}

void Overlay::close() {
  if (relays_) {
    Notice closed;
    closed.kind = Notice::Kind::kClosed;
    closed.exit.rank = static_cast<int32_t>(rank_);
    announce(closed);
    FrameQueue word;
    for (const auto& [position, logged] : log_) word.push_frame(Frame::kNotice, Raw{logged.notice});
    connector_->leave_word(word.unread());
  }
  for (auto& [other, link] : links_) {
    link.connection.flush();
    link.connection.receive();  // closing with unread input would reset the connection
  }
  links_.clear();
  log_.clear();
  connector_->close();
}

}  // namespace hvd
