#pragma once

#include "kernels/job.h"

// The reductions that every instruction set shares. Both need a DefaultFloatMode.
namespace hvd::scalar {

// Those that need 128 bits: integers with scale factors, and averages whose sums outgrow a lane.
void reduce_integers(const ReduceJob& job);

void multiply_complex(const ReduceJob& job);

}  // namespace hvd::scalar
