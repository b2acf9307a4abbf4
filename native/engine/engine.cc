#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "common/thread.h"
#include "engine/calling_threads.h"
#include "engine/operations/describe.h"

namespace hvd {
namespace {

using std::chrono_literals::operator""us;
using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

constexpr auto kInterruptPeriod = 50ms;
// A shutdown gives up on peers that leave it this long without any progress.
constexpr auto kDrainTimeout = 10s;

Backoff::Policy policy_for(const EngineOptions& options, bool background) {
  const Backoff::Duration spin = options.oversubscribed ? 0us : 20us;
  // The background thread shares its cores with the program's computation, and soon gives way.
  const Backoff::Duration yield = background ? spin : 2ms;
  const Backoff::Duration sleep = background ? 1s : kInterruptPeriod;
  return {.spin = spin, .yield = yield, .longest_sleep = sleep};
}

Failure lost_by(const std::string& how) {
  return {.kind = FailureKind::kPeerLost, .message = how, .ranks = {}};
}

}  // namespace

// Marks a program thread as being in the engine, so that the background thread stands aside.
// A thread that found drive_mutex_ taken may have gone to sleep, so one that leaves hands over.
class Engine::Driving {
 public:
  explicit Driving(Engine& engine) : engine_(engine) { engine_.drivers_.fetch_add(1); }
  Driving(const Driving&) = delete;
  Driving& operator=(const Driving&) = delete;
  ~Driving() {
    const bool others = engine_.drivers_.fetch_sub(1) > 1;
    if (returns_) return;
    if (others || engine_.background_has_work()) engine_.doorbell_->ring();
    if (engine_.background_has_work()) engine_.background_doorbell_.ring();
  }

  // The thread is about to drive again, and hands over only after that.
  void will_return() { returns_ = true; }

 private:
  Engine& engine_;
  bool returns_ = false;
};

template <typename Edit>
void Engine::post_event(Edit edit) {
  {
    const std::scoped_lock lock(event_mutex_);
    edit(events_);
    has_events_.store(true);
  }
  doorbell_->ring();
  background_doorbell_.ring();
}

Engine::Engine(const EngineOptions& options, const Kernels& kernels,
               std::shared_ptr<Doorbell> doorbell, Neighbours neighbours)
    : options_(options),
      waiter_policy_(policy_for(options, false)),
      background_policy_(policy_for(options, true)),
      spins_(options.peers_ring_doorbell && !options.oversubscribed ? 64 : 0),
      kernels_(kernels),
      doorbell_(std::move(doorbell)),
      registry_(options.rank, *doorbell_),
      watchdog_(static_cast<size_t>(options.rank), std::move(neighbours), options.exit_sockets,
                options.stall, registry_,
                {.exited =
                     [this](const PeerExit& peer_exit) {
                       broken_.store(true);
                       post_event([&](WatchdogEvents& n) {
                         // A stall ends the whole job: the ranks that it holds up need not share a
                         // set with the one that saw it.
                         if (peer_exit.cause.kind == FailureKind::kStall)
                           n.failure = peer_exit.cause;
                         n.peer_exits.push_back(peer_exit);
                       });
                     },
                 .left_set =
                     [this](const PeerExit& peer_exit) {
                       const auto key = static_cast<SetKey>(peer_exit.progress_by_set.front().set);
                       post_event([&](WatchdogEvents& n) {
                         n.of_sets.push_back({key, peer_exit.rank, peer_exit});
                       });
                     },
                 .draining =
                     [this](int rank, std::optional<SetKey> only) {
                       post_event([&](WatchdogEvents& n) {
                         if (only) return n.of_sets.push_back({*only, rank, std::nullopt});
                         n.draining.push_back(rank);
                       });
                     },
                 .round_requested =
                     [this](int rank, SetKey key, uint64_t rounds) {
                       post_event([&](WatchdogEvents& n) {
                         n.of_sets.push_back({key, rank, std::nullopt, rounds});
                       });
                     },
                 .failed =
                     [this](const Failure& cause) {
                       post_event([&](WatchdogEvents& n) { n.failure = cause; });
                     }}) {
  if (options.background_thread) {
    background_ = start_thread("hvdlib-progress", [this] { run_background(); });
  }
}

Engine::~Engine() {
  shutdown("shut down", [] { return true; });
}

void Engine::add_set(SetKey key, const std::vector<int>& ranks, std::unique_ptr<Backend> backend) {
  auto runner = std::make_unique<SetRunner>(key, ranks, options_.rank, std::move(backend),
                                            options_.matching, kernels_, registry_, launch_order_);
  const Driving driving(*this);
  const std::scoped_lock lock(drive_mutex_);
  if (!sets_.empty() && !launch_order_.is_needed()) begin_launch_order();
  SetRunner& set = activate(*sets_.emplace(key, std::move(runner)).first->second);
  deliver_set_events();
  for (const PeerExit& peer_exit : peer_exits_) set.note_peer_exit(peer_exit);
  for (const int rank : draining_) set.answer_for(rank);
  if (ended_) set.close(*ended_);
  if (set.owes_answers()) owes_answers_.store(true);
  registry_.open_set(key, ranks);
}

// A round stays open until every member has something pending, and the other sets cannot wait so
// long to learn what it matches.
void Engine::begin_launch_order() {
  const SetRunner& first = *sets_.begin()->second;
  launch_order_.begin();
  if (first.has_unordered_round()) watchdog_.request_round(first.progress());
}

bool Engine::end_unordered_launches() {
  if (std::ranges::any_of(active_, &SetRunner::may_launch_unordered)) return false;
  launch_order_.end_unordered();
  return true;
}

void Engine::remove_set(SetKey key) {
  const Driving driving(*this);
  const std::scoped_lock lock(drive_mutex_);
  registry_.close_set(key);
  take_submitted();
  if (const auto set = sets_.extract(key)) {
    std::erase(active_, set.mapped().get());
    set.mapped()->close(
        {.kind = FailureKind::kAborted, .message = "its process set was removed", .ranks = {}});
  }
}

void Engine::close_set(SetKey key, const std::string& how, const Failure& failure) {
  take_submitted();
  const auto found = sets_.find(key);
  if (found == sets_.end() || found->second->closed()) return;
  SetRunner& set = *found->second;
  const std::optional<Failure>& loss = set.first_loss();
  watchdog_.announce_set_exit({.rank = options_.rank,
                               .cause = lost_by(loss ? how + " after " + loss->message : how),
                               .secondary = static_cast<uint8_t>(loss.has_value()),
                               .progress_by_set = {set.progress()}});
  set.close(failure);
}

void Engine::abort_set(SetKey key, const std::string& how) {
  const Driving driving(*this);
  const std::scoped_lock lock(drive_mutex_);
  close_set(key, how, own_failure(lost_by(how)));
}

void Engine::leave_set(SetKey key, const std::string& how, const Interrupted& interrupted) {
  const Driving driving(*this);
  registry_.close_set(key);
  drain(key, interrupted);
  abort_set(key, how);
  remove_set(key);
}

Failure Engine::explain_timeout(const Operation& operation, double waited) {
  const Diagnosis diagnosis = watchdog_.explain(operation, waited);
  return {.kind = FailureKind::kStall,
          .message = "Timed out: " + diagnosis.headline + diagnosis.table,
          .ranks = diagnosis.missing};
}

void Engine::time_out(const Operation& operation, double waited) {
  const Failure failure = explain_timeout(operation, waited);
  const Driving driving(*this);
  const std::scoped_lock lock(drive_mutex_);
  if (operation.done()) return;
  close_set(operation.set, "timed out in " + describe_call(operation), failure);
}

uint64_t Engine::activity_in(SetKey key, const Operation* operation) const {
  const auto set = sets_.find(key);
  return set == sets_.end() ? 0 : set->second->activity(operation);
}

uint64_t Engine::activity_of(const Operation& operation) {
  if (operation.state.load() != Operation::State::kMatched) return 0;
  const Driving driving(*this);
  const std::scoped_lock lock(drive_mutex_);
  return activity_in(operation.set, &operation);
}

// Once it is matched, only the time counts in which no data moves.
Engine::Interrupted Engine::with_timeout(const Operation& operation,
                                         const Interrupted& interrupted) {
  return [&, since = Backoff::Clock::now(), activity = uint64_t{0}]() mutable {
    const Backoff::Clock::time_point now = Backoff::Clock::now();
    const uint64_t earlier = std::exchange(activity, activity_of(operation));
    if (activity != earlier) since = now;
    const double waited = std::chrono::duration<double>(now - since).count();
    if (waited >= operation.timeout) time_out(operation, waited);
    return interrupted && interrupted();
  };
}

void Engine::submit(const std::shared_ptr<Operation>& operation, bool will_wait) {
  if (options_.compare_sites && !operation->name && !is_message(operation->signature.kind)) {
    operation->signature.strict_site = file_and_line(text_of(operation->site));
  }
  CallingThreads::add_this_thread();
  registry_.admit(operation);
  doorbell_->ring_once();
  if (!will_wait) background_doorbell_.ring_once();
}

bool Engine::wait(Operation& operation, const Interrupted& interrupted, WaitOptions options) {
  const Driving driving(*this);
  operation.waiters.fetch_add(1, std::memory_order_relaxed);
  const Interrupted timed = operation.timeout > 0 ? with_timeout(operation, interrupted) : nullptr;
  const auto may_return = [&] {
    return (options.until_launched ? operation.is_launched() : operation.done()) ||
           (options.answers_sync && registry_.is_held_up(operation)) ||
           (options.serves_memory && registry_.has_memory_requests());
  };
  const bool ended = drive_until(may_return, waiter_policy_, timed ? timed : interrupted);
  operation.waiters.fetch_sub(1, std::memory_order_relaxed);
  if (!ended) return false;
  if (!operation.done()) return options.until_launched && operation.is_launched();
  collect(operation);
  return true;
}

bool Engine::drive(const std::function<bool()>& done, const Interrupted& interrupted) {
  const Driving driving(*this);
  return drive_until(std::cref(done), waiter_policy_, interrupted);
}

bool Engine::poll(Operation& operation) {
  if (!operation.done()) {
    const Driving driving(*this);
    operation.polled.store(true);
    try_advance();
  }
  if (!operation.done()) return false;
  collect(operation);
  return true;
}

bool Engine::try_at_once(Operation& operation) {
  constexpr size_t kSmall = size_t{256} << 10;
  if (spins_ == 0 || operation.signature.on_gpu || operation.buffers.size() != 1 ||
      operation.input_bytes(0) > kSmall || !registry_.has_one_outstanding()) {
    return false;
  }
  Driving driving(*this);
  try_advance(spins_);
  if (operation.done()) return true;
  driving.will_return();
  return false;
}

void Engine::collect(Operation& operation) {
  registry_.release(operation);
  registry_.timeline().flush();
}

template <typename Done>
bool Engine::drive_until(Done done, const Backoff::Policy& policy, const Interrupted& interrupted) {
  constexpr uint64_t kPollsPerReading = 64;
  Backoff backoff(policy);
  Backoff::Clock::time_point next_check;
  for (uint64_t polled = 1; !done(); ++polled) {
    bool slept = false;
    if (try_advance(spins_)) {
      backoff.reset();
    } else if (!sleep_on_sockets() && !backoff.pause()) {
      const bool polls = !options_.peers_ring_doorbell || needs_polling_.load();
      slept = doorbell_->sleep_if([&] { return !done() && !try_advance(); }, backoff.sleep(polls));
      if (!slept) backoff.reset();
    }
    if (!interrupted || (!slept && polled % kPollsPerReading != 0)) continue;
    const Backoff::Clock::time_point now = Backoff::Clock::now();
    if (next_check == Backoff::Clock::time_point()) next_check = now + kInterruptPeriod;
    if (now < next_check) continue;
    next_check = now + kInterruptPeriod;
    if (interrupted()) return false;
  }
  return true;
}

bool Engine::try_advance(size_t spins) {
  const std::unique_lock lock(drive_mutex_, std::try_to_lock);
  return lock.owns_lock() && advance(spins);
}

// Sleeps briefly on the sockets of long transfers, if there are any, while others may drive.
bool Engine::sleep_on_sockets() {
  if (options_.peers_ring_doorbell) return false;
  std::vector<pollfd> sockets;
  if (const std::unique_lock lock(drive_mutex_, std::try_to_lock); lock.owns_lock()) {
    for (const SetRunner* const set : active_) set->watch(sockets);
  }
  if (sockets.empty()) return false;
  const timespec limit{.tv_sec = 0, .tv_nsec = 300'000};
  ppoll(sockets.data(), sockets.size(), &limit, nullptr);
  return true;
}

bool Engine::advance(size_t spins) {
  bool moved = false;
  try {
    if (registry_.has_submitted()) {
      take_submitted();
      moved = true;
    }
    if (has_events_.load()) {
      take_events();
      moved = true;
    }
    bool owes_answers = false;
    bool needs_polling = false;
    for (SetRunner* const set : active_) {
      moved |= set->advance(spins);
      moved |= finish_launches(*set, needs_polling);
      owes_answers |= set->owes_answers();
      needs_polling |= set->needs_polling();
    }
    if (launch_order_.awaits_unordered()) moved |= end_unordered_launches();
    std::erase_if(active_, [](SetRunner* set) { return !(set->is_listed = !set->idle()); });
    if (needs_polling != needs_polling_.load()) needs_polling_.store(needs_polling);
    if (owes_answers != owes_answers_.load()) owes_answers_.store(owes_answers);
  } catch (const std::exception& error) {
    leave_job(lost_by(std::string("failed: ") + error.what()), true);
    moved = true;
  }
  return moved;
}

bool Engine::finish_launches(SetRunner& set, bool& needs_polling) {
  const size_t ended = set.count_ended_launches();
  if (ended == 0) return false;
  if (!watchdog_.has_heard_all() || has_events_.load()) {
    needs_polling = true;
    return false;
  }
  set.finish_launches(ended);
  return true;
}

SetRunner& Engine::activate(SetRunner& set) {
  if (!std::exchange(set.is_listed, true)) active_.push_back(&set);
  return set;
}

void Engine::take_submitted() {
  registry_.take_submitted(submitted_);
  for (Operation* const operation : submitted_) {
    if (const auto set = sets_.find(operation->set); set != sets_.end()) {
      activate(*set->second).add(*operation);
    } else {
      registry_.finish(*operation, std::make_shared<Failure>(ended_.value_or(Failure())));
    }
  }
}

void Engine::take_events() {
  WatchdogEvents events;
  {
    const std::scoped_lock lock(event_mutex_);
    events = std::exchange(events_, {});
    has_events_.store(false);
  }
  if (events.failure) leave_job(*events.failure);
  if (ended_) return;
  set_events_.insert(set_events_.end(), events.of_sets.begin(), events.of_sets.end());
  deliver_set_events();
  for (const auto& [key, set] : sets_) {
    activate(*set);
    for (const int rank : events.draining) set->answer_for(rank);
    for (const PeerExit& peer_exit : events.peer_exits) set->note_peer_exit(peer_exit);
  }
  draining_.insert(draining_.end(), events.draining.begin(), events.draining.end());
  peer_exits_.insert(peer_exits_.end(), events.peer_exits.begin(), events.peer_exits.end());
}

// Most that stay are for sets that this rank has left, or is no member of.
void Engine::deliver_set_events() {
  constexpr ptrdiff_t kMostKept = 1024;
  for (SetEvent& event : std::exchange(set_events_, {})) {
    const auto set = sets_.find(event.key);
    if (set == sets_.end()) {
      set_events_.push_back(std::move(event));
    } else if (event.exit) {
      activate(*set->second).note_peer_exit(*event.exit);
    } else if (event.rounds != 0) {
      activate(*set->second).answer_until(event.rounds);
    } else {
      activate(*set->second).answer_for(event.rank);
    }
  }
  if (std::ssize(set_events_) > kMostKept) {
    set_events_.erase(set_events_.begin(), set_events_.end() - kMostKept);
  }
}

bool Engine::background_has_work() const {
  return drivers_.load() == 0 &&
         (registry_.has_outstanding() || has_events_.load() || owes_answers_.load());
}

void Engine::run_background() {
  const auto schedule_as = [](int policy) {
    const sched_param no_priority{};
    pthread_setschedparam(pthread_self(), policy, &no_priority);
  };
  // Waking up then does not interrupt the program while it submits a burst that could be fused.
  schedule_as(SCHED_BATCH);
  const auto stands_aside = [this] { return !background_has_work() || stopping_.load(); };
  while (!stopping_.load()) {
    background_doorbell_.sleep_if([this] { return !background_has_work() && !stopping_.load(); },
                                  3600s);
    // But once at work it should, since a network is idle until the next step is sent.
    if (!options_.peers_ring_doorbell) schedule_as(SCHED_OTHER);
    drive_until(stands_aside, background_policy_, nullptr);
    if (!options_.peers_ring_doorbell) schedule_as(SCHED_BATCH);
    if (drivers_.load() != 0) doorbell_->ring();
  }
}

Failure Engine::own_failure(const Failure& cause) const {
  if (cause.kind == FailureKind::kStall) return cause;
  return {.kind = FailureKind::kAborted,
          .message = "this rank (" + std::to_string(options_.rank) + ") " + cause.message,
          .ranks = {options_.rank}};
}

void Engine::leave_job(const Failure& cause, bool has_failed) {
  if (ended_) return;
  ended_ = own_failure(cause);
  stalled_.store(cause.kind == FailureKind::kStall);
  broken_.store(true);
  has_ended_.store(true);
  PeerExit own_exit{.rank = options_.rank, .cause = cause, .secondary = 0, .progress_by_set = {}};
  own_exit.has_failed = static_cast<uint8_t>(has_failed);
  for (const auto& [key, set] : sets_) {
    own_exit.progress_by_set.push_back(set->progress());
    const std::optional<Failure>& loss = set->first_loss();
    if (!loss || own_exit.secondary != 0 || cause.kind == FailureKind::kStall) continue;
    own_exit.secondary = 1;
    own_exit.cause = lost_by("left the job after " + loss->message);
  }
  // First, because a program that is handed its error may exit at once.
  watchdog_.announce_exit(own_exit);
  for (const auto& [key, set] : sets_) set->close(*ended_);
}

void Engine::abort(const std::string& how) {
  const Driving driving(*this);
  const std::scoped_lock lock(drive_mutex_);
  take_submitted();
  leave_job(lost_by(how));
}

void Engine::drain(std::optional<SetKey> only, const Interrupted& interrupted) {
  const auto all_drained = [&] {
    const std::scoped_lock lock(drive_mutex_);
    return std::ranges::all_of(sets_, [&](const auto& set) {
      return only.value_or(set.first) != set.first || set.second->drained();
    });
  };
  {
    const std::scoped_lock lock(drive_mutex_);
    take_submitted();
    for (const auto& [key, set] : sets_) {
      if (only.value_or(key) == key) activate(*set).drain();
    }
  }
  if (all_drained()) return;
  watchdog_.announce_draining(only);
  const auto current_activity = [&] {
    const std::scoped_lock lock(drive_mutex_);
    return only ? activity_in(*only, nullptr) : registry_.activity();
  };
  uint64_t activity = current_activity();
  auto active_at = Backoff::Clock::now();
  drive_until(all_drained, waiter_policy_, [&] {
    const uint64_t earlier = std::exchange(activity, current_activity());
    if (activity != earlier) active_at = Backoff::Clock::now();
    return Backoff::Clock::now() - active_at > kDrainTimeout || interrupted();
  });
}

bool Engine::shutdown(const std::string& how, const Interrupted& interrupted) {
  const std::scoped_lock one_at_a_time(shutdown_mutex_);
  if (stopped_) return false;
  stopping_.store(true);
  const Driving driving(*this);
  background_doorbell_.ring();
  doorbell_->ring();
  if (background_.joinable()) background_.join();
  {
    const std::scoped_lock lock(drive_mutex_);
    registry_.close(ended_.value_or(own_failure(lost_by(how))));
  }
  drain(std::nullopt, interrupted);
  if (std::exchange(stopped_, true)) return false;
  {
    const std::scoped_lock lock(drive_mutex_);
    leave_job(lost_by(how));
    active_.clear();
    sets_.clear();
  }
  watchdog_.stop();
  return true;
}

}  // namespace hvd
