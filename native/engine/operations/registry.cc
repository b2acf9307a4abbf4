#include "engine/operations/registry.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "engine/operations/arguments.h"
#include "engine/operations/describe.h"

namespace hvd {

void Registry::open_set(SetKey set, std::vector<int> ranks) {
  const std::scoped_lock lock(mutex_);
  sets_[set].ranks = std::move(ranks);
}

void Registry::close_set(SetKey set) {
  const std::scoped_lock lock(mutex_);
  sets_.erase(set);
}

std::vector<int> Registry::ranks_of(SetKey set) const {
  const std::scoped_lock lock(mutex_);
  const auto found = sets_.find(set);
  return found == sets_.end() ? std::vector<int>() : found->second.ranks;
}

void Registry::identify(Operation& operation, SetState& set) const {
  if (is_message(operation.signature.kind)) return;
  if (set.joining) {
    throw std::invalid_argument(describe_call(operation) + ": this rank is waiting in join()");
  }
  if (operation.signature.kind == Kind::kJoin) {
    set.joining = true;
  } else if (operation.name) {
    const auto [holder, is_new] =
        set.names.try_emplace(*operation.name, NameHolder{admitted_ + 1, operation.site});
    if (!is_new) {
      throw NameInFlight(describe_call(operation) + ": this name is already in flight, from " +
                             text_of(holder->second.site) +
                             ". Synchronize that operation first, or use another name",
                         holder->second.id);
    }
    operation.holds_name = true;
  } else {
    operation.sequence = set.next_sequence++;
    operation.only_set = operation.set == 0 || sets_.size() <= 2;
    operation.rejected = std::exchange(set.rejected, 0);
    operation.rejected_site = std::move(set.rejected_site);
  }
}

void Registry::close(const Failure& failure) {
  const std::scoped_lock lock(mutex_);
  closed_by_ = std::make_shared<Failure>(failure);
}

void Registry::admit(const std::shared_ptr<Operation>& operation) {
  std::unique_lock lock(mutex_);
  if (closed_by_) {
    operation->failure = closed_by_;
    lock.unlock();
    if (operation->gpu) release_gpu(*operation);
    complete(*operation);
    return;
  }
  const auto set = sets_.find(operation->set);
  if (set == sets_.end()) {
    throw std::invalid_argument(describe_call(*operation) + ": the process set has been removed");
  }
  identify(*operation, set->second);
  operation->id = ++admitted_;
  operation->has_callback = operation->on_done != nullptr;
  operation->index = outstanding_.size();
  outstanding_.push_back(operation);
  submitted_.push_back(operation.get());
  timeline_.submitted(*operation);
  outstanding_count_.store(outstanding_.size());
  has_submitted_.store(true);
}

void Registry::reject(SetKey set, CallSite site) {
  const std::scoped_lock lock(mutex_);
  const auto found = sets_.find(set);
  if (found == sets_.end()) return;
  ++found->second.rejected;
  found->second.rejected_site = std::move(site);
}

void Registry::release(Operation& operation) {
  if (!operation.name && !operation.has_handle) return;
  const std::scoped_lock lock(mutex_);
  if (operation.has_handle) unreleased_.erase(operation.id);
  const auto set = sets_.find(operation.set);
  if (std::exchange(operation.holds_name, false) && operation.name && set != sets_.end()) {
    set->second.names.erase(*operation.name);
  }
}

std::vector<uint64_t> Registry::ended_before(const Operation& blocking) const {
  std::vector<uint64_t> ids;
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, earlier] : unreleased_) {
    if (id > blocking.id) break;
    if (is_message(earlier->signature.kind)) continue;  // no collective is sure to end after it
    if (earlier->done() && (earlier->set != blocking.set || earlier->round <= blocking.round)) {
      ids.push_back(id);
    }
  }
  return ids;
}

bool Registry::blocks_sync_request(const Operation& operation) const {
  const std::scoped_lock lock(mutex_);
  // A rank in join() answers everything by itself.
  return sync_requested_.contains(operation.set) && operation.role == Role::kProgram &&
         operation.signature.kind != Kind::kJoin && !is_message(operation.signature.kind) &&
         operation.state.load() == Operation::State::kPending;
}

void Registry::note_sync_request(SetKey set, bool sync_requested) {
  {
    const std::scoped_lock lock(mutex_);
    if (sync_requested) {
      sync_requested_.insert(set);
    } else {
      sync_requested_.erase(set);
    }
    sync_requested_count_.store(sync_requested_.size());
  }
  doorbell_.ring();
}

void Registry::take_submitted(std::vector<Operation*>& into) {
  into.clear();
  note_activity();
  const std::scoped_lock lock(mutex_);
  into.swap(submitted_);
  has_submitted_.store(false, std::memory_order_relaxed);
}

void Registry::matched(Operation& operation, uint64_t ordinal) {
  operation.state.store(Operation::State::kMatched, std::memory_order_relaxed);
  timeline_.matched(operation, ordinal);
}

void Registry::launched(Operation& operation) {
  if (!operation.gpu->is_launched.exchange(true)) doorbell_.ring();
}

std::shared_ptr<GpuWork> Registry::follow(Operation& operation) {
  GpuState& gpu = *operation.gpu;
  std::shared_ptr<GpuWork> work;
  {
    const std::scoped_lock lock(mutex_);
    if (!gpu.ready) return nullptr;
    work = gpu.work;
    // The program may well be waiting for that stream, so a stall counts as if it waited here.
    if (!gpu.is_followed.exchange(true)) operation.waiters.fetch_add(1);
  }
  release(operation);
  return work;
}

void Registry::request_memory(Operation& operation) {
  MemoryRequest request{.operation = nullptr, .gpu = operation.gpu->ready->gpu(), .shapes = {}};
  for (size_t index = 0; index < operation.gathered.size(); ++index) {
    request.shapes.push_back(
        gathered_shape(operation.signature.tensors[index], operation.gathered[index]));
  }
  {
    const std::scoped_lock lock(mutex_);
    request.operation = outstanding_[operation.index];
    memory_requests_.push_back(std::move(request));
    has_memory_requests_.store(true);
  }
  doorbell_.ring();
  // The thread of a blocking call is at hand, and is the one whose allocator the program means.
  if (operation.has_handle) memory_request_count_.add();
}

std::optional<Registry::MemoryRequest> Registry::take_memory_request() {
  const std::scoped_lock lock(mutex_);
  if (memory_requests_.empty()) return std::nullopt;
  MemoryRequest request = std::move(memory_requests_.front());
  memory_requests_.pop_front();
  has_memory_requests_.store(!memory_requests_.empty());
  return request;
}

void Registry::give_memory(Operation& operation, std::vector<std::byte*> results,
                           std::unique_ptr<GpuEvent> allocated) {
  GpuState& gpu = *operation.gpu;
  {
    const std::scoped_lock lock(mutex_);
    if (!gpu.ready) return;  // it has failed meanwhile
    gpu.results = std::move(results);
    gpu.allocated = std::move(allocated);
    gpu.lacks_memory.store(false);
  }
  doorbell_.ring();
}

// The operation is remembered for reports, and must not keep the GPU open.
void Registry::release_gpu(Operation& operation) {
  GpuState& gpu = *operation.gpu;
  GpuState spent;  // is freed after the lock
  std::list<MemoryRequest> withdrawn;
  const std::scoped_lock lock(mutex_);
  spent.ready = std::move(gpu.ready);
  spent.allocated = std::move(gpu.allocated);
  if (!operation.failure) spent.work = std::move(gpu.work);
  gpu.failed_at = GpuWork::Clock::now();
  const auto own =
      std::ranges::find(memory_requests_, &operation,
                        [](const MemoryRequest& request) { return request.operation.get(); });
  if (own == memory_requests_.end()) return;
  withdrawn.splice(withdrawn.end(), memory_requests_, own);
  has_memory_requests_.store(!memory_requests_.empty());
}

void Registry::finish(Operation& operation, std::shared_ptr<const Failure> failure) {
  if (failure) operation.gathered.clear();
  operation.failure = std::move(failure);
  if (operation.gpu) release_gpu(operation);
  timeline_.finished(operation);
  note_activity();

  std::shared_ptr<Operation> owner;
  {
    const std::scoped_lock lock(mutex_);
    owner = std::move(outstanding_[operation.index]);
    if (operation.index + 1 != outstanding_.size()) {
      outstanding_.back()->index = operation.index;
      outstanding_[operation.index] = std::move(outstanding_.back());
    }
    outstanding_.pop_back();
    outstanding_count_.store(outstanding_.size(), std::memory_order_relaxed);
    recent_[finished_++ % recent_.size()] = owner;
    const bool is_released = operation.gpu && operation.gpu->is_followed.load();
    if (operation.has_handle && !operation.failure && !is_released) {
      unreleased_.emplace_hint(unreleased_.end(), operation.id, owner);
    }
    if (operation.signature.kind == Kind::kJoin) {
      if (const auto set = sets_.find(operation.set); set != sets_.end()) {
        set->second.joining = false;
      }
    }
  }
  complete(operation);
}

void Registry::complete(Operation& operation) {
  const std::function<void(Operation&)> on_done = std::exchange(operation.on_done, nullptr);
  if (on_done) release(operation);
  operation.state.store(Operation::State::kDone);
  doorbell_.ring();
  if (operation.watched.load()) completions_.add();
  if (on_done) on_done(operation);
}

void Registry::resume_after_join(SetKey set, uint64_t next_sequence) {
  const std::scoped_lock lock(mutex_);
  SetState& state = sets_.at(set);
  state.next_sequence = next_sequence;
  state.rejected = 0;
  state.rejected_site = nullptr;
}

Registry::Snapshot Registry::snapshot() const {
  Snapshot snapshot;
  {
    const std::scoped_lock lock(mutex_);
    snapshot.outstanding.assign(outstanding_.begin(), outstanding_.end());
    for (size_t age = 0; age < recent_.size(); ++age) {
      const auto& operation = recent_[(finished_ + age) % recent_.size()];
      if (operation) snapshot.recent.push_back(operation);
    }
  }
  std::ranges::sort(snapshot.outstanding, {}, [](const auto& operation) { return operation->id; });
  return snapshot;
}

}  // namespace hvd
