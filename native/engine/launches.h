#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "engine/negotiation/planner.h"
#include "engine/operations/registry.h"

namespace hvd {

// The collectives of one set that have left its queue for the GPU, oldest first. Only the thread
// that drives progress uses it.
class Launches {
 public:
  explicit Launches(Registry& registry) : registry_(registry) {}

  bool empty() const { return launches_.empty(); }
  // Fills in the collective's result and events. False while its operation still lacks memory.
  static bool prepare(PlannedCollective& planned);
  void add(std::shared_ptr<GpuWork> work, const std::vector<Operation*>& operations);
  // For a collective that has failed before it came here. `work` may be null.
  void drop(const std::shared_ptr<GpuWork>& work, const std::vector<Operation*>& operations,
            const std::shared_ptr<const Failure>& failure);

  // How many of the oldest have ended. Throws an error of NCCL or the GPU, or for a timeout.
  size_t count_ended() const;
  void finish(size_t count);
  // Their kernels may still run. See GpuWork::await_end.
  void fail(const std::shared_ptr<const Failure>& failure);

  // One of the operation's collectives is over, whether or not it was ever here.
  void end_part(Operation& operation, const std::shared_ptr<const Failure>& failure = nullptr);

 private:
  struct Launch {
    std::shared_ptr<GpuWork> work;
    std::vector<Operation*> operations;
  };

  void end_oldest(const std::shared_ptr<const Failure>& failure);
  void note_if_launched(Operation& operation);

  Registry& registry_;
  std::deque<Launch> launches_;
  GpuWork::Clock::time_point oldest_since_;
};

}  // namespace hvd
