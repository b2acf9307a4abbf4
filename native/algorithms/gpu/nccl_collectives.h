#pragma once

#include "algorithms/collective.h"
#include "algorithms/task.h"
#include "transport/cuda/nccl_comm.h"

namespace hvd {

// Whether NCCL has the collective's dtype and op, and gives the result that the host would, up to
// rounding. All members answer alike.
bool nccl_can_run(const Kernels& kernels, const Collective& collective);

// Ends when the kernels are on the launch stream.
Task launch_with_nccl(NcclComm& comm, const Kernels& kernels, Collective collective);

}  // namespace hvd
