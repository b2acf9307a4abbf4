#pragma once

#include <memory>
#include <vector>

#include "bindings/tensorflow/async_op_runner.h"
#include "engine/operations/arguments.h"

// What the kernels know of the current job. They run without the GIL, so Python keeps a copy here.
namespace hvd::tf {

// Where this rank stands. Graphs read it when they run, so they outlive an init.
struct RankInfo {
  int rank = 0;
  int local_rank = 0;
  int local_size = 1;
  std::vector<ProcessSetInfo> sets;  // the global one first

  // No ranks stand for the global set. Throws if the set is not registered.
  const ProcessSetInfo& find(const std::vector<int>& ranks) const;
};

struct JobState {
  std::shared_ptr<AsyncOpRunner> runner;
  RankInfo rank_info;
};

// Null before init, after shutdown and in a forked child.
std::shared_ptr<const JobState> current_job();
// Throws where that would be null.
std::shared_ptr<const JobState> require_job();
// Needs the GIL.
void set_current_job(std::shared_ptr<const JobState> job);

}  // namespace hvd::tf
