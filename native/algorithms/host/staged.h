#pragma once

#include "algorithms/collective.h"
#include "algorithms/task.h"

namespace hvd {

// Runs any job through the staging lanes. Backends use it wherever they have nothing faster.
Task run_staged(Staging& staging, const Kernels& kernels, const Job& job);

}  // namespace hvd
