#include "bindings/python/in_flight.h"

#include <pybind11/stl.h>

#include <array>
#include <stdexcept>
#include <utility>

#include "bindings/python/call_site.h"
#include "bindings/python/session.h"
#include "engine/operations/describe.h"

namespace py = pybind11;

namespace hvd {
namespace {

// What it reads or writes in place, and the program's `out`. Any other output is new, and out of
// the program's reach until the end.
std::array<MemoryIndex::Access, 2> accesses_of(const Operation& operation, size_t tensor) {
  const Buffer& buffer = operation.buffers[tensor];
  const bool in_place = buffer.in == buffer.out && !operation.signature.has_row_counts();
  return {{{.layout = Layout::contiguous(buffer.in, operation.input_bytes(tensor)),
            .writes = in_place,
            .operation = &operation,
            .tensor = tensor},
           {.layout = Layout::contiguous(buffer.out, in_place ? 0 : buffer.out_bytes),
            .writes = true,
            .operation = &operation,
            .tensor = tensor}}};
}

std::string describe_conflict(const MemoryIndex::Access& other, const Operation* requester,
                              size_t tensor) {
  if (other.operation == requester) {
    return "tensors " + std::to_string(other.tensor) + " and " + std::to_string(tensor) +
           " of the group share memory, so they cannot be reduced in place";
  }
  const bool grouped = requester != nullptr && requester->buffers.size() > 1;
  return (requester != nullptr ? describe_call(*requester)
                               : "the call at " + text_of(call_site())) +
         (grouped ? ": tensor " + std::to_string(tensor) : ": its tensor") + " and one that " +
         describe_call(*other.operation) + (other.writes ? " writes" : " reads") +
         " share memory, and that operation is in flight. Synchronize it first, or pass a copy";
}

}  // namespace

Layout read_layout(py::handle value) {
  const auto fields = value.cast<py::tuple>();
  return Layout::strided(fields[0].cast<int64_t>(), fields[1].cast<int64_t>(),
                         fields[2].cast<std::vector<int64_t>>(),
                         fields[3].cast<std::vector<int64_t>>());
}

void InFlight::submit(Reservation& reservation, py::handle originals, Wait wait) {
  Operation& operation = *reservation.operation;
  const bool blocking = wait == Wait::kNow;
  reserve(reservation, originals, blocking);
  operation.has_handle = !blocking && operation.role == Role::kProgram;
  // A barrier must not wait for a GPU, whose stream may be waiting for the program.
  operation.ends_last =
      blocking && !handles_.empty() && gpu_handles_ == 0 && !is_message(operation.signature.kind);
  while (true) {
    try {
      session_.engine().submit(reservation.operation, wait != Wait::kLater);
      break;
    } catch (const NameInFlight& taken) {
      if (!try_release(taken.holder)) throw;
    }
  }
  if (!operation.has_handle || operation.id == 0) return;
  handles_.emplace(operation.id, &reservation);
  if (operation.signature.on_gpu) ++gpu_handles_;
}

void InFlight::reserve(Reservation& reservation, py::handle originals, bool blocking) {
  const Operation& operation = *reservation.operation;
  if (blocking && operation.buffers.size() == 1 && originals.is_none() && index_.empty() &&
      unlisted_ == nullptr && reservation.also_writes.empty()) {
    unlisted_ = &operation;
    return;
  }
  for (const Layout& layout : reservation.also_writes) {
    if (layout.run != 0) make_room(layout, true, &operation, 0);
  }
  for (size_t tensor = 0; tensor < operation.buffers.size(); ++tensor) {
    auto accesses = accesses_of(operation, tensor);
    if (!originals.is_none() && originals.contains(tensor)) {
      accesses[accesses[0].writes ? 0 : 1].layout = read_layout(originals[py::int_(tensor)]);
    }
    // An `out` that is written through a copy may overlap its own input.
    for (const MemoryIndex::Access& access : accesses) {
      if (access.layout.run != 0) make_room(access.layout, access.writes, &operation, tensor);
    }
    for (MemoryIndex::Access& access : accesses) {
      if (access.layout.run != 0) reservation.entries_.push_back(index_.add(std::move(access)));
    }
  }
  for (const Layout& layout : reservation.also_writes) {
    if (layout.run == 0) continue;
    reservation.entries_.push_back(
        index_.add({.layout = layout, .writes = true, .operation = &operation, .tensor = 0}));
  }
}

void InFlight::check(py::handle layout, bool writes) {
  const Layout memory = read_layout(layout);
  if (writes && overlaps_itself(memory)) {
    throw std::invalid_argument(
        "the tensor overlaps itself, as an expanded or broadcast view does, so it cannot be "
        "written in place; copy it first");
  }
  make_room(memory, writes, nullptr, 0);
}

void InFlight::make_room(const Layout& layout, bool writes, const Operation* requester,
                         size_t tensor) {
  // One broadcast writes the same bytes each time, as it does to tied weights.
  const bool repeats = requester != nullptr && requester->signature.kind == Kind::kBroadcast;
  while (const auto other = find_conflict(layout, writes, repeats ? requester : nullptr)) {
    const std::string message =
        describe_conflict(*other, requester, tensor);  // while the other one lives
    if (!try_release(other->operation->id, requester)) throw std::invalid_argument(message);
    // The other one's result may just have been queued for copying to this memory.
    if (requester != nullptr && requester->gpu && requester->gpu->ready) {
      requester->gpu->ready->record(requester->gpu->stream);
    }
  }
}

std::optional<MemoryIndex::Access> InFlight::find_conflict(const Layout& layout, bool writes,
                                                           const Operation* except) const {
  if (unlisted_ != nullptr) {
    for (const MemoryIndex::Access& access : accesses_of(*unlisted_, 0)) {
      if ((writes || access.writes) && overlap(access.layout, layout)) return access;
    }
  }
  const MemoryIndex::Access* const found = index_.find_conflict(layout, writes, except);
  return found != nullptr ? std::optional(*found) : std::nullopt;
}

bool InFlight::has_ended(Operation& operation) {
  if (in_order_) {
    if (!session_.wait(operation)) throw py::error_already_set();
    return true;
  }
  if (operation.id > waited_.id) return false;
  const bool decided = operation.set == waited_.set && !is_message(operation.signature.kind) &&
                       (operation.name ? waited_.after_named : waited_.after_unnamed);
  // Peers that have submitted it answer from their background threads, which take a moment to wake.
  constexpr std::chrono::seconds kPatience{2};
  return decided ? operation.done() && operation.round <= waited_.round
                 : session_.wait_unless_unmatched(operation, kPatience);
}

bool InFlight::is_behind(const Operation* requester, const std::shared_ptr<Operation>& earlier) {
  const bool share_stream = requester != nullptr && requester->gpu && earlier->gpu &&
                            requester->gpu->stream == earlier->gpu->stream;
  if (!in_order_ || !share_stream) return false;
  if (!session_.follow(earlier, earlier->gpu->stream, {})) throw py::error_already_set();
  return true;
}

// If the operation has failed, that is raised: the program would go on as if it had not.
bool InFlight::try_release(uint64_t id, const Operation* requester) {
  const auto found = handles_.find(id);
  if (found == handles_.end()) return false;
  const std::shared_ptr<Operation> operation = found->second->operation;
  // What the general path gathers is not known until the end.
  const bool may_follow = !found->second->gpu_results;
  const bool is_over = (may_follow && is_behind(requester, operation)) || has_ended(*operation);
  if (!is_over || !release(id)) return false;
  session_.raise_if_failed(*operation);
  return true;
}

void InFlight::note_wait(Reservation& reservation, bool blocking) {
  end(reservation);
  const Operation& operation = *reservation.operation;
  if (handles_.empty() || !operation.done()) return;
  const bool ordered = blocking && operation.ends_last && !operation.failure;
  if (operation.id > waited_.id) {
    waited_ = {.id = operation.id,
               .set = operation.set,
               .round = operation.round,
               .after_named = ordered && !operation.may_have_overtaken,
               .after_unnamed = ordered && !operation.name};
  }
  if (!ordered) return;
  for (const uint64_t id : session_.engine().registry().ended_before(operation)) release(id);
}

void InFlight::end(Reservation& reservation) {
  if (reservation.operation->gpu) session_.await_if_aborted(*reservation.operation);
  if (reservation.write_back != nullptr) reservation.write_back(reservation.handle);
  drop(reservation);
}

bool InFlight::release(uint64_t id) {
  auto found = handles_.find(id);
  if (found == handles_.end()) return true;
  if (found->second->handle == 0) return false;  // its call has yet to return, on another thread
  if (const auto write_back = found->second->write_back) {
    write_back(found->second->handle);
    found = handles_.find(id);  // any Python code may have run
    if (found == handles_.end()) return true;
  }
  session_.engine().registry().release(*found->second->operation);
  drop(*found->second);
  return true;
}

void InFlight::drop(Reservation& reservation) {
  if (reservation.operation && reservation.operation->gpu)
    session_.release_gpu(*reservation.operation);
  if (unlisted_ == reservation.operation.get()) unlisted_ = nullptr;
  for (const MemoryIndex::Entry& entry : reservation.entries_) index_.remove(entry);
  reservation.entries_.clear();
  const bool had_handle = reservation.operation && reservation.operation->has_handle &&
                          handles_.erase(reservation.operation->id) != 0;
  if (had_handle && reservation.operation->signature.on_gpu) --gpu_handles_;
}

}  // namespace hvd
