#include "engine/launches.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "engine/operations/describe.h"

namespace hvd {

bool Launches::prepare(PlannedCollective& planned) {
  const auto lacks_memory = [](const Operation* operation) {
    return operation->gpu->lacks_memory.load();
  };
  if (std::ranges::any_of(planned.operations, lacks_memory)) return false;
  Collective& collective = planned.collective;
  const GpuState* previous = nullptr;
  for (const Operation* const operation : planned.operations) {
    const GpuState& gpu = *operation->gpu;
    if (std::exchange(previous, &gpu) == &gpu) continue;
    collective.ready.push_back(gpu.ready);
    if (!gpu.allocated) continue;
    collective.ready.push_back(gpu.allocated);
    const SegmentList::Segment tensor = collective.data.segments().front();
    collective.data.clear();
    collective.data.append(tensor.in, gpu.results.at(planned.tensor), tensor.range.size());
  }
  return true;
}

void Launches::add(std::shared_ptr<GpuWork> work, const std::vector<Operation*>& operations) {
  if (launches_.empty()) oldest_since_ = GpuWork::Clock::now();
  for (Operation* const operation : operations) {
    operation->gpu->work = work;
    ++operation->gpu->launches;
    note_if_launched(*operation);
  }
  launches_.push_back({std::move(work), operations});
}

void Launches::drop(const std::shared_ptr<GpuWork>& work, const std::vector<Operation*>& operations,
                    const std::shared_ptr<const Failure>& failure) {
  for (Operation* const operation : operations) {
    // One that was cancelled ends at once, perhaps before the kernel of an earlier collective.
    if (work && !work->has_ended()) operation->gpu->work = work;
    end_part(*operation, failure);
  }
}

void Launches::note_if_launched(Operation& operation) {
  const GpuState& gpu = *operation.gpu;
  if (gpu.launches == operation.collectives_left && !gpu.failure) registry_.launched(operation);
}

size_t Launches::count_ended() const {
  size_t count = 0;
  for (const Launch& launch : launches_) {
    const bool has_ended = launch.work->has_ended();  // first, since an error is set before it
    launch.work->check();
    if (!has_ended) break;
    ++count;
  }
  if (count != 0) return count;
  // No thread waits for an operation that a stream follows, so none enforces its timeout.
  const std::chrono::duration<double> waited = GpuWork::Clock::now() - oldest_since_;
  for (const Launch& launch : launches_) {
    for (const Operation* const operation : launch.operations) {
      if (operation->gpu->is_followed.load() && operation->timeout > 0 &&
          waited.count() > operation->timeout) {
        throw std::runtime_error("Timed out: the GPU has not finished " +
                                 describe_call(*operation));
      }
    }
  }
  return 0;
}

void Launches::finish(size_t count) {
  for (; count != 0; --count) end_oldest(nullptr);
  oldest_since_ = GpuWork::Clock::now();
  registry_.note_activity();
}

void Launches::fail(const std::shared_ptr<const Failure>& failure) {
  while (!launches_.empty()) end_oldest(failure);
}

void Launches::end_oldest(const std::shared_ptr<const Failure>& failure) {
  const Launch oldest = std::move(launches_.front());
  launches_.pop_front();
  for (Operation* const operation : oldest.operations) {
    --operation->gpu->launches;
    end_part(*operation, failure);
  }
}

void Launches::end_part(Operation& operation, const std::shared_ptr<const Failure>& failure) {
  GpuState* const gpu = operation.gpu.get();
  if (gpu != nullptr && !gpu->failure) gpu->failure = failure;
  if (--operation.collectives_left == 0) {
    registry_.finish(operation, gpu != nullptr ? gpu->failure : failure);
  } else if (gpu != nullptr) {
    note_if_launched(operation);
  }
}

}  // namespace hvd
