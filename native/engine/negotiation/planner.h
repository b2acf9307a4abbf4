#pragma once

#include <deque>
#include <vector>

#include "engine/negotiation/matcher.h"
#include "engine/operations/operation.h"

namespace hvd {

struct PlannedJob {
  Job job;
  std::vector<Operation*> operations;  // once for each of their tensors in the job
};

// Whether the tensor is better reduced where it lies than fused and staged, if it is shared.
bool worth_sharing(const Signature& signature, const TensorType& type);

// Turns the matches of one round into jobs, fusing small tensors that can travel together. The
// jobs depend only on what all members know, so all plan alike.
class Planner {
 public:
  Planner(const std::vector<int>& ranks, size_t self, size_t fusion_threshold,
          std::deque<PlannedJob>& queue)
      : ranks_(ranks),
        self_(self),
        fusion_threshold_(fusion_threshold),
        queue_(queue),
        earlier_jobs_(queue.size()) {}

  // Counts the jobs in the operation's `jobs_left`, and allocates what it gathers. `all_shared`
  // says that each tensor that is `worth_sharing` lies in shared memory, on all members.
  void add(const Match& match, bool all_shared = false);

 private:
  PlannedJob& place(Job job, size_t bytes);
  void split_rows(Job& job, const TensorType& type) const;
  Gathered lay_out_gather(Job& job, const Match& match, size_t tensor) const;

  const std::vector<int>& ranks_;
  size_t self_;
  size_t fusion_threshold_;
  std::deque<PlannedJob>& queue_;
  size_t earlier_jobs_;
};

}  // namespace hvd
