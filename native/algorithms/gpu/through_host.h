#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "algorithms/collective.h"
#include "algorithms/task.h"
#include "transport/cuda/gpu.h"

namespace hvd {

struct HostPath {
  std::shared_ptr<const Gpu> gpu;  // null on a member that has joined
  size_t members;
  size_t self;
  std::function<Task(const Collective&)> run_on_host;
  // Holds a tensor that cannot be cut. It is the caller's, as copies may outlast a failed task.
  std::vector<std::byte>& whole;
};

// Runs a collective on GPU tensors as a series of collectives on host memory. Ends when the GPU has
// finished.
Task run_through_host(HostPath path, const Collective& collective);

}  // namespace hvd
