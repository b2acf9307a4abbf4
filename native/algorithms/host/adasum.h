#pragma once

#include "algorithms/collective.h"
#include "algorithms/task.h"

namespace hvd {

// Allreduce of one tensor with ReduceOp::kAdasum.
Task adasum(Staging& staging, const Kernels& kernels, const Job& job);

}  // namespace hvd
