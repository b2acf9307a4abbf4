#include "engine/monitor/watchdog.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <system_error>
#include <utility>

#include "common/thread.h"

namespace hvd {
namespace {

// A neighbour that takes longer is stopped or cut off.
constexpr auto kHandOverTime = std::chrono::seconds(2);
// Every rank handles every answer, so surveys grow rarer with the job.
constexpr double kSurveySecondsPerRank = 0.001;

}  // namespace

Watchdog::Watchdog(size_t rank, Neighbours neighbours, const std::map<size_t, int>& exit_sockets,
                   const StallLimits& limits, const Registry& registry, Listener listener)
    : rank_(rank),
      limits_(limits),
      tick_(limits.shortest() > 0 ? std::clamp(limits.shortest() / 10, 0.01, 0.5) : 3600),
      listener_(std::move(listener)),
      connector_(neighbours.connector),
      waits_(registry),
      overlay_(rank, std::move(neighbours),
               {.heard = [this](const Notice& notice) { hear(notice); },
                .message = [this](size_t from, Reader& in) { surveys_.receive(from, in, now_); }}),
      surveys_(rank, overlay_, [this] { return waits_.status(now_); }),
      exits_(exit_sockets, connector_->wake_descriptor()) {
  thread_ = start_thread("hvdlib-watchdog", [this] { run(); });
}

void Watchdog::announce(Notice::Kind kind, SetKey set, const PeerExit& peer_exit) {
  const std::scoped_lock lock(mutex_);
  if (kind == Notice::Kind::kExit && std::exchange(exited_, true)) return;
  overlay_.announce({.kind = kind, .number = 0, .set = set, .exit = peer_exit});
  connector_->wake();
}

void Watchdog::announce_draining(std::optional<SetKey> only) {
  PeerExit own;
  own.rank = static_cast<int32_t>(rank_);
  announce(only ? Notice::Kind::kSetDraining : Notice::Kind::kDraining, only.value_or(0), own);
}

void Watchdog::announce_set_exit(const PeerExit& peer_exit) {
  announce(Notice::Kind::kSetExit, 0, peer_exit);
}

void Watchdog::request_round(const PeerExit::SetProgress& progress) {
  PeerExit own;
  own.rank = static_cast<int32_t>(rank_);
  own.progress_by_set = {progress};
  announce(Notice::Kind::kRoundRequest, 0, own);
}

bool Watchdog::has_heard_all() {
  const std::scoped_lock lock(mutex_);
  std::vector<pollfd> watched;
  double unused = 0;
  overlay_.watch(watched, unused);
  return poll(watched.data(), watched.size(), 0) == 0;
}

void Watchdog::announce_exit(const PeerExit& peer_exit) {
  announce(Notice::Kind::kExit, 0, peer_exit);
}

Diagnosis Watchdog::explain(const Operation& operation, double waited) {
  std::unique_lock lock(mutex_);
  const uint64_t survey = surveys_.ask(now_, 0);
  connector_->wake();
  size_t awaited = 0;
  heard_.wait_for(lock, std::chrono::seconds(1), [&] {
    while (awaited < overlay_.size() &&
           (overlay_.is_absent(awaited) || overlay_.has_exited(awaited) ||
            surveys_.has_answered(awaited, survey))) {
      ++awaited;
    }
    return awaited == overlay_.size();
  });
  if (stop_by_) return {};
  std::vector<RankView> views = surveys_.views(survey, now_);
  for (RankView& view : views) {
    view.silent_seconds = view.status || view.absent ? 0 : std::numeric_limits<double>::infinity();
  }
  return describe_wait(rank_, waits_.entry_of(operation), waited, views, limits_);
}

std::vector<int> Watchdog::exited_ranks() {
  const std::scoped_lock lock(mutex_);
  return exited_ranks_;
}

void Watchdog::stop() {
  {
    const std::scoped_lock lock(mutex_);
    if (stop_by_) return;
    stop_by_ = Clock::now() + kHandOverTime;
    connector_->wake();
  }
  thread_.join();
  stderr_.reset();
}

void Watchdog::run() {
  Clock::time_point before = Clock::now();
  double next_check = tick_;
  while (true) {
    await_traffic(next_check - now_);
    const Clock::time_point after = Clock::now();
    std::unique_lock lock(mutex_);
    now_ += std::min(std::chrono::duration<double>(after - before).count(), 2 * tick_);
    before = after;
    overlay_.advance(exits_.take_dead());
    if (stop_by_ && (overlay_.hand_over() || after > *stop_by_)) {
      exits_.stop();
      return overlay_.close();
    }
    std::string warning;
    if (now_ >= next_check) {
      next_check = now_ + tick_;
      surveys_.bypass_silent(now_, survey_period());
      warning = check_waits();
    }
    surveys_.flush();
    status_requests_.store(surveys_.requests());
    heard_.notify_all();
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
    overlay_.watch(watched, seconds);
    // Nothing wakes it when the kernel has delivered its last words.
    if (stop_by_) seconds = std::min(seconds, 0.02);
  }
  poll(watched.data(), watched.size(), static_cast<int>(seconds * 1000) + 1);
}

void Watchdog::hear(const Notice& notice) {
  const PeerExit& peer_exit = notice.exit;
  switch (notice.kind) {
    case Notice::Kind::kExit:
    case Notice::Kind::kLost:
      if (std::cmp_equal(peer_exit.rank, rank_)) return listener_.failed(peer_exit.cause);
      exited_ranks_.push_back(peer_exit.rank);
      job_stalled_ |= peer_exit.cause.kind == FailureKind::kStall;
      return listener_.exited(peer_exit);
    case Notice::Kind::kDraining:
      return listener_.draining(peer_exit.rank, std::nullopt);
    case Notice::Kind::kSetDraining:
      return listener_.draining(peer_exit.rank, notice.set);
    case Notice::Kind::kSetExit:
      return listener_.left_set(peer_exit);
    case Notice::Kind::kRoundRequest: {
      const PeerExit::SetProgress& told = peer_exit.progress_by_set.front();
      return listener_.round_requested(peer_exit.rank, static_cast<SetKey>(told.set),
                                       told.progress.rounds + 1);
    }
    case Notice::Kind::kClosed:
      return;
  }
}

double Watchdog::survey_period() const {
  return std::max(tick_, kSurveySecondsPerRank * static_cast<double>(overlay_.size()));
}

std::string Watchdog::check_waits() {
  const double waited = limits_.shortest() > 0 ? waits_.sample(now_) : 0;
  if (waited <= limits_.shortest() / 2 || exited_ || job_stalled_) {
    next_warning_ = next_diagnosis_ = 0;
    first_survey_ = 0;
    surveys_.stop_asking();
    return "";
  }
  if (now_ < next_diagnosis_) return "";
  next_diagnosis_ = now_ + survey_period() - (tick_ / 2);
  std::optional<Diagnosis> diagnosis;
  if (first_survey_ != 0) diagnosis = diagnose(rank_, surveys_.views(first_survey_, now_), limits_);
  const uint64_t survey = surveys_.ask(now_, survey_period() / 2);
  if (first_survey_ == 0) first_survey_ = survey;
  if (!diagnosis) return "";
  if (diagnosis->fatal) {
    listener_.failed({.kind = FailureKind::kStall,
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
