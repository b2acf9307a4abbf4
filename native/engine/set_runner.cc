#include "engine/set_runner.h"

#include <algorithm>
#include <utility>

#include "common/backoff.h"
#include "engine/negotiation/cache_bits.h"

namespace hvd {
namespace {

constexpr auto kTimeForBusyPeers = std::chrono::seconds(60);

size_t index_of(const std::vector<int>& ranks, int rank) {
  return static_cast<size_t>(std::ranges::find(ranks, rank) - ranks.begin());
}

bool soon(size_t spins, auto test) {
  for (; !test(); --spins) {
    if (spins == 0) return false;
    Backoff::relax();
  }
  return true;
}

bool needs_staging(const Operation& operation, const Backend& backend) {
  for (size_t index = 0; index < operation.buffers.size(); ++index) {
    const TensorType& type = operation.signature.tensors[index];
    const Buffer& buffer = operation.buffers[index];
    if (worth_sharing(operation.signature, type) && !(backend.shares({buffer.in, type.bytes()}) &&
                                                      backend.shares({buffer.out, type.bytes()}))) {
      return true;
    }
  }
  return false;
}

}  // namespace

SetRunner::SetRunner(SetKey key, std::vector<int> ranks, int rank, std::unique_ptr<Backend> backend,
                     const MatchingOptions& options, const Kernels& kernels, Registry& registry,
                     LaunchOrder& launch_order)
    : key_(key),
      ranks_(std::move(ranks)),
      self_(index_of(ranks_, rank)),
      backend_(std::move(backend)),
      control_(backend_->control()),
      merges_(control_.merge_with(merge_messages)),
      fusion_threshold_(options.fusion_threshold),
      registry_(registry),
      payloads_(ranks_, self_, control_, kernels),
      messenger_(ranks_, self_, backend_->streams(), registry),
      matcher_(ranks_, self_, options.cache_capacity),
      launch_order_(launch_order),
      launches_(registry),
      uncached_(ranks_.size()) {}

bool SetRunner::advance(size_t spins) {
  bool moved = messenger_.advance(spins);
  moved |= advance_round(spins);
  return (!collectives_.empty() && advance_collective(spins)) || moved;
}

bool SetRunner::advance_round(size_t spins) {
  if (!rounds_allowed()) return fail_unmatched();
  const bool posts = !open_ && wants_round();
  if (posts) post_round();
  if (!open_) return false;
  if (!control_.arrived()) {
    if (write_ahead()) return true;
    if (!posts || !soon(spins, [this] { return control_.arrived(); })) return posts;
  }
  if (!repeat_ || !finish_repeat(*repeat_)) finish_round();
  return true;
}

bool SetRunner::wants_round() {
  if (!fresh_.empty() || matcher_.has_news() || (quiet_rounds_ && may_still_match())) return true;
  if (requests_sync() && !posted_sync_request_) return true;
  if (progress_.rounds < owed_rounds_) return true;
  if (asks_if_busy() && GpuWork::Clock::now() >= next_question_) return true;
  return (matcher_.pending() != 0 || answering_) && control_.peer_posted();
}

bool SetRunner::is_gpu_busy() const {
  const auto is_on_gpu = [](const PlannedCollective& planned) { return planned.collective.on_gpu; };
  return uses_gpu_ && (!launches_.empty() || std::ranges::any_of(collectives_, is_on_gpu));
}

bool SetRunner::may_launch_unordered() const {
  return has_unordered_round() ||
         std::ranges::any_of(collectives_, [](const PlannedCollective& planned) {
           return planned.collective.on_gpu && !planned.collective.is_ordered;
         });
}

void SetRunner::fill_gpu_bits() {
  cache_bits_.orders_launches = orders_launches_ || launch_order_.is_needed();
  cache_bits_.is_gpu_busy = is_gpu_busy();
  posted_unordered_ = unmatched_on_gpu_ != 0 && !cache_bits_.orders_launches;
}

void SetRunner::note_gpu_bits() {
  orders_launches_ = merged_.orders_launches;
  if (!merged_.is_gpu_busy) {
    peers_may_need_nccl_ = false;
  } else if (asks_if_busy()) {
    const GpuWork::Clock::time_point now = GpuWork::Clock::now();
    next_question_ = now + std::chrono::milliseconds(1);
    if (now > end_of_patience_) return;
    // The drain has not stalled: a peer answers, and is waiting for its own GPU.
    registry_.note_activity();
    ++steps_;
  }
}

// The signature decides between data and an offer, so members that match send the same of the two.
std::optional<ByteView> SetRunner::choose_payload(const Operation& operation) {
  if (const std::optional<ByteView> data = payloads_.of(operation)) return data;
  const TensorType& type = operation.signature.tensors.front();
  if (!worth_sharing(operation.signature, type) || !collectives_.empty()) return {};
  const Buffer& buffer = operation.buffers.front();
  const ByteView offer = backend_->offer(buffer.in, {buffer.out, type.bytes()});
  offered_ = !offer.empty();
  return offered_ ? std::optional(offer) : std::nullopt;
}

// See Matcher::find_repeat. The peers cannot tell this round from any other.
bool SetRunner::post_repeat(std::optional<ByteView> payload) {
  const Operation& operation = *fresh_.front();
  if (operation.role == Role::kSyncRequest || operation.ends_last) return false;
  repeat_ = matcher_.find_repeat(operation, cache_bits_);
  if (!repeat_) return false;
  written_ahead_ = 0;
  cache_bits_.carries_payload = payload.has_value();
  cache_bits_.needs_staging = !payload && needs_staging(operation, *backend_);
  cache_bits_.requests_sync = posted_sync_request_ = false;
  fill_gpu_bits();
  cache_bits_.write_over(head_);
  open_ = true;
  control_.post(head_, payload.value_or(ByteView()));
  return true;
}

// Returns whether anything happened.
bool SetRunner::write_ahead() {
  if (!repeat_ || cache_bits_.carries_payload || !collectives_.empty()) return false;
  const Operation& operation = *fresh_.front();
  const Signature& signature = operation.signature;
  if (signature.kind != Kind::kBroadcast || signature.on_gpu || signature.root != ranks_[self_]) {
    return false;
  }
  const ByteView input(operation.buffers.front().in, operation.input_bytes(0));
  const size_t done = written_ahead_;
  written_ahead_ = backend_->write_ahead(input, done);
  return written_ahead_ != done;
}

// Returns false, with the matcher brought up to date, if the round needs the long way.
bool SetRunner::finish_repeat(CacheBits::Slot slot) {
  repeat_.reset();
  bool all_alike = !quiet_rounds_;
  for (size_t member = 0; member < ranks_.size() && all_alike; ++member) {
    all_alike = member == self_ || equal_bytes(control_.message(member), head_);
  }
  if (!all_alike) {
    admit_fresh(1);
    matcher_.fill_cache_bits(cache_bits_);
    return false;
  }
  Operation& operation = *fresh_.front();
  const std::shared_ptr<const RowCounts>& row_counts = matcher_.apply_repeat(operation, slot);
  count_round();
  note_sync_request(false);
  orders_launches_ = cache_bits_.orders_launches;
  if (operation.gpu) --unmatched_on_gpu_;
  operation.round = progress_.rounds;
  registry_.matched(operation, ++matched_);
  if (cache_bits_.carries_payload && !offered_) {
    payloads_.deliver(operation, row_counts.get());
    fresh_.erase(fresh_.begin());
    registry_.finish(operation);
    return true;
  }
  Match match;
  match.request = &operation;
  match.row_counts = row_counts;
  Planner(ranks_, self_, fusion_threshold_, collectives_, orders_launches_)
      .add(match, !cache_bits_.needs_staging);
  fresh_.erase(fresh_.begin());
  request_memory(operation);
  collectives_.back().collective.written_ahead = written_ahead_;
  if (offered_) take_offers(collectives_.back().collective);
  return true;
}

void SetRunner::admit_fresh(size_t count) {
  for (Operation* const operation : std::span(fresh_).first(count)) {
    operation->needs_staging = !offered_ && needs_staging(*operation, *backend_);
    if (operation->needs_staging) ++needing_staging_;
    ++pending(operation->role);
    matcher_.add(*operation);
  }
  fresh_.erase(fresh_.begin(), fresh_.begin() + static_cast<ptrdiff_t>(count));
}

// Unless the control channel merges them, a message is the cache bits and any uncached requests.
void SetRunner::post_round() {
  std::optional<ByteView> payload;
  if (fresh_.size() == 1 && matcher_.pending() == 0 && control_.payload_limit() != 0 &&
      fresh_.front()->signature.tensors.size() == 1) {
    payload = choose_payload(*fresh_.front());
    if (post_repeat(payload)) return;
  }
  admit_fresh(fresh_.size());
  matcher_.fill_cache_bits(cache_bits_);
  cache_bits_.carries_payload = payload.has_value();
  cache_bits_.needs_staging = needing_staging_ != 0;
  cache_bits_.requests_sync = posted_sync_request_ = requests_sync();
  fill_gpu_bits();

  cache_bits_.write_over(head_);
  const ByteView uncached =
      matcher_.take_uncached(ControlChannel::kHeadBytes - head_.size() - sizeof(uint16_t));
  if (merges_) {
    write_merged(cache_bits_, self_, uncached, head_);
  } else {
    Writer(head_).append(uncached.data(), uncached.size());
  }
  open_ = true;
  control_.post(head_, payload.value_or(ByteView()));
}

void SetRunner::read_each_message() {
  for (size_t member = 0; member < ranks_.size(); ++member) {
    // A peer that reads this member's message may have taken its cache line away.
    Reader reader(member == self_ ? ByteView(head_) : control_.message(member));
    (member == 0 ? merged_ : cache_bits_).read(reader);
    if (member != 0) merged_.merge(cache_bits_);
    uncached_[member] = reader.rest();
  }
}

void SetRunner::count_round() {
  open_ = false;
  ++progress_.rounds;
  backend_->record(progress_);
}

void SetRunner::finish_round() {
  if (merges_) {
    read_merged(control_.message(self_), merged_, uncached_);
  } else {
    read_each_message();
  }
  require_valid(!merges_ || !merged_.carries_payload);
  const bool changed = matcher_.apply(merged_, uncached_, matches_);
  if (quiet_rounds_ && may_still_match()) quiet_rounds_ = changed ? 0 : *quiet_rounds_ + 1;
  count_round();
  note_gpu_bits();
  // A sync request cannot match without this member, so this holds until a later round.
  note_sync_request(merged_.requests_sync &&
                    pending(Role::kAdapter) + pending(Role::kSyncRequest) == 0);
  if (!matches_.empty()) dispatch_matches(merged_.carries_payload);
  if (std::exchange(offered_, false)) backend_->retract();
}

void SetRunner::note_sync_request(bool sync_requested) {
  if (std::exchange(sync_requested_, sync_requested) != sync_requested)
    registry_.note_sync_request(key_, sync_requested);
}

// Each match stays in `matches_` until it is finished or planned, so that close() finds it if
// planning throws.
void SetRunner::dispatch_matches(bool payloads_arrived) {
  Planner planner(ranks_, self_, fusion_threshold_, collectives_, orders_launches_);
  // A member that had more uncached requests than fit has filled at least half of its message.
  const bool backlog = std::ranges::any_of(
      uncached_, [](ByteView stretch) { return stretch.size() >= ControlChannel::kHeadBytes / 2; });
  for (Match& match : matches_) {
    auto* const operation = static_cast<Operation*>(match.request);
    ++matched_;
    if (operation != nullptr) {
      operation->round = progress_.rounds;
      operation->may_have_overtaken = backlog || matcher_.postponed();
      registry_.matched(*operation, matched_);
      if (operation->needs_staging) --needing_staging_;
      if (operation->gpu) --unmatched_on_gpu_;
      --pending(operation->role);
    }
    if (!match.failure && payloads_arrived && !offered_) {
      payloads_.deliver(*operation, match.row_counts.get());
    } else if (!match.failure) {
      planner.add(match, !merged_.needs_staging);
      if (payloads_arrived) take_offers(collectives_.back().collective);
    }
    match.request = nullptr;
    if (operation == nullptr) continue;
    if (match.failure) {
      registry_.finish(*operation, std::make_shared<Failure>(std::move(*match.failure)));
    } else if (operation->signature.kind == Kind::kJoin) {
      end_last(*operation);  // this rank must still help with the collectives before it
      operation->last_joined = matcher_.last_joined();
      registry_.resume_after_join(key_, matcher_.unnamed_matched());
    } else {
      request_memory(*operation);
      if (operation->ends_last) end_last(*operation);
      if (operation->collectives_left == 0) registry_.finish(*operation);
    }
  }
  matches_.clear();
  queue_last();
}

void SetRunner::request_memory(Operation& operation) {
  if (operation.gpu && operation.gpu->lacks_memory.load()) registry_.request_memory(operation);
}

void SetRunner::end_last(Operation& operation) {
  last_.push_back(&operation);
  ++operation.collectives_left;
}

// A collective of kind kJoin is this member's alone, and only keeps a place in the queue.
void SetRunner::queue_last() {
  if (last_.empty()) return;
  collectives_.draft().collective.kind = Kind::kJoin;
  collectives_.push().operations = std::exchange(last_, {});
}

// From here on, the offer is dropped with its collective.
void SetRunner::take_offers(Collective& collective) {
  offered_ = false;
  const size_t bytes = control_.payload(self_).size();
  collective.offers.resize(ranks_.size() * bytes);
  for (size_t member = 0; member < ranks_.size(); ++member) {
    const ByteView offer = control_.payload(member);
    require_valid(offer.size() == bytes);
    copy_bytes(&collective.offers[member * bytes], offer.data(), bytes);
  }
}

void SetRunner::start_collective() {
  PlannedCollective& planned = collectives_.front();
  Collective& collective = planned.collective;
  if (collective.on_gpu && !Launches::prepare(planned)) return;
  collective.burst_bytes = collectives_.burst_bytes();
  task_.emplace(collective.is_ordered
                    ? launch_order_.run(*backend_, collective, key_, ranks_.size())
                    : backend_->run(collective));
}

bool SetRunner::advance_collective(size_t spins) {
  if (collectives_.front().collective.kind != Kind::kJoin) {
    if (progress_.collectives >= limit_.collectives) {
      fail_collectives();
      return true;
    }
    if (!task_) start_collective();
    if (!task_ || !task_->advance()) return false;
    registry_.note_activity();
    ++steps_;
    if (!task_->done() && !needs_polling()) soon(spins, [this] { return task_->advance(); });
    if (!task_->done()) return true;
    task_.reset();
    ++progress_.collectives;
    backend_->record(progress_);
  }
  end_collective();
  return true;
}

void SetRunner::end_collective() {
  const auto& [collective, operations, tensor] = collectives_.front();
  std::shared_ptr<GpuWork> work = collective.on_gpu ? backend_->take_gpu_work() : nullptr;
  if (work && is_gpu_stopped_) {
    launches_.drop(work, operations, failure_of_launches());
  } else if (work) {
    launches_.add(std::move(work), operations);
    peers_may_need_nccl_ = ranks_.size() > 1;
  } else {
    for (Operation* const operation : operations) launches_.end_part(*operation);
  }
  collectives_.pop();
}

// A kernel that ends from now on may have had its data from one that was aborted.
void SetRunner::stop_gpu() {
  is_gpu_stopped_ = true;
  peers_may_need_nccl_ = false;
  backend_->stop_gpu_work();
  if (!launches_.empty()) launches_.fail(failure_of_launches());
}

void SetRunner::note_peer_exit(const PeerExit& peer_exit) {
  const size_t member = index_of(ranks_, peer_exit.rank);
  // One that has left the set before the job has nothing to add.
  const auto is_known = [&](const Loss& loss) { return loss.peer_exit.rank == peer_exit.rank; };
  if (member == ranks_.size() || closed() || std::ranges::any_of(losses_, is_known)) return;
  const auto told = std::ranges::find(peer_exit.progress_by_set, key_, &PeerExit::SetProgress::set);
  const bool has_told = told != peer_exit.progress_by_set.end();
  const Progress progress = has_told ? told->progress : backend_->recorded_by(member);
  messenger_.note_peer_exit(member, peer_exit, has_told ? &told->flushed : nullptr);
  losses_.push_back({.peer_exit = peer_exit, .progress = progress});
  limit_.rounds = std::min(limit_.rounds, progress.rounds);
  limit_.collectives = std::min(limit_.collectives, progress.collectives);
  stop_gpu();
}

void SetRunner::answer_for(int rank) {
  const size_t member = index_of(ranks_, rank);
  if (member == ranks_.size()) return;
  answering_ = true;
  messenger_.answer_for(member);
}

void SetRunner::drain() {
  messenger_.drain();
  end_of_patience_ = GpuWork::Clock::now() + kTimeForBusyPeers;
  quiet_rounds_ = open_ ? -1 : 0;  // a round that is already open does not count
}

// A drain is over when two rounds in a row have changed nothing. The peers composed the second
// after the drain began, so it covers all that they had submitted by then.
bool SetRunner::may_still_match() const {
  return fresh_.size() + matcher_.pending() != 0 && quiet_rounds_.value_or(0) < 2;
}

void SetRunner::close(const Failure& failure) {
  if (!closed()) own_failure_ = std::make_shared<Failure>(failure);
  messenger_.close(own_failure_);
  losses_.clear();
  quiet_rounds_.reset();
  limit_ = {};
  // An operation that was only partly planned is failed with its collectives.
  for (const Match& match : std::exchange(matches_, {})) {
    auto* const operation = static_cast<Operation*>(match.request);
    if (operation != nullptr && operation->collectives_left == 0) fresh_.push_back(operation);
  }
  queue_last();
  stop_gpu();
  fail_collectives();
  fail_unmatched();
}

bool SetRunner::fail_unmatched() {
  const bool was_open = std::exchange(open_, false);
  repeat_.reset();
  unmatched_on_gpu_ = 0;
  note_sync_request(false);
  // A peer may have seen the round through, and begun.
  if (std::exchange(offered_, false)) backend_->abandon();
  if (fresh_.empty() && matcher_.pending() == 0) return was_open;
  const std::shared_ptr<const Failure> failure = failure_at(&Progress::rounds);
  for (Request* const request : matcher_.take_pending()) {
    registry_.finish(*static_cast<Operation*>(request), failure);
  }
  for (Operation* const operation : std::exchange(fresh_, {}))
    registry_.finish(*operation, failure);
  return true;
}

void SetRunner::fail_collectives() {
  if (collectives_.empty()) return;
  backend_->abandon();
  task_.reset();
  const std::shared_ptr<const Failure> failure = failure_at(&Progress::collectives);
  // The NcclThread may be launching the first.
  std::shared_ptr<GpuWork> work = backend_->take_gpu_work();
  for (const PlannedCollective& planned : std::exchange(collectives_, {})) {
    launches_.drop(std::exchange(work, nullptr), planned.operations, failure);
  }
}

// Blames the members that left before the point that this one has reached.
std::shared_ptr<const Failure> SetRunner::failure_at(uint64_t Progress::* counter) {
  std::vector<const PeerExit*> needed;
  for (const Loss& loss : losses_) {
    if (loss.progress.*counter <= progress_.*counter) needed.push_back(&loss.peer_exit);
  }
  return failure_by(std::move(needed));
}

// A kernel needs every member until it has ended.
std::shared_ptr<const Failure> SetRunner::failure_of_launches() {
  std::vector<const PeerExit*> lost;
  lost.reserve(losses_.size());
  for (const Loss& loss : losses_) lost.push_back(&loss.peer_exit);
  return failure_by(std::move(lost));
}

std::shared_ptr<const Failure> SetRunner::failure_by(std::vector<const PeerExit*> lost) {
  if (lost.empty()) return own_failure_;
  auto failure = std::make_shared<const Failure>(blame(std::move(lost)));
  if (!first_loss_) first_loss_ = *failure;
  return failure;
}

}  // namespace hvd
