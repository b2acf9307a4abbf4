#include "bindings/tensorflow/job_state.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "bindings/tensorflow/c_api.h"
#include "engine/operations/describe.h"

namespace hvd::tf {
namespace {

// A forked child makes its own, since the parent's lock may have been held. None is destroyed:
// TensorFlow's threads outlive static objects.
struct Current {
  const uint32_t depth = fork_depth();
  std::mutex mutex;
  std::shared_ptr<const JobState> job;
};
std::atomic<Current*> current{nullptr};

}  // namespace

const ProcessSetInfo& RankInfo::find(const std::vector<int>& ranks) const {
  if (ranks.empty()) return sets.front();
  // The global set comes last: a job that has shrunk may have another with the same ranks.
  const auto found = std::ranges::find(sets.rbegin(), sets.rend(), ranks, &ProcessSetInfo::ranks);
  if (found != sets.rend()) return *found;
  throw std::invalid_argument("the process set of " + describe_ranks(ranks) +
                              " is not registered; call add_process_set() on every rank");
}

std::shared_ptr<const JobState> current_job() {
  Current* const state = current.load();
  if (state == nullptr || state->depth != fork_depth()) return nullptr;
  const std::scoped_lock lock(state->mutex);
  return state->job;
}

std::shared_ptr<const JobState> require_job() {
  if (std::shared_ptr<const JobState> job = current_job()) return job;
  const Current* const state = current.load();
  const bool forked = state != nullptr && state->depth != fork_depth() && state->job;
  throw Error(Code::kFailedPrecondition,
              forked ? "this process was forked from a rank, and cannot take part in its job"
                     : kNotInitialised);
}

void set_current_job(std::shared_ptr<const JobState> job) {
  if (current.load() == nullptr || current.load()->depth != fork_depth()) current = new Current;
  Current& state = *current.load();
  const std::scoped_lock lock(state.mutex);
  state.job.swap(job);
}

}  // namespace hvd::tf
