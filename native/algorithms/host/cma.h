#pragma once

#include "algorithms/collective.h"
#include "algorithms/task.h"
#include "transport/shm/peer_memory.h"

namespace hvd {

// Allreduce of one large tensor, read straight from the peers' memory. Every member must
// contribute. If any member cannot read any other, all take the staged path instead.
Task cma_allreduce(DataChannel& channel, PeerMemory& memory, const Kernels& kernels,
                   const Collective& collective);

// Broadcast, allgather or alltoall of one tensor, with no member absent. Takes the staged path
// unless every member can read its peers.
Task cma_move(DataChannel& channel, PeerMemory& memory, const Kernels& kernels,
              const Collective& collective);

}  // namespace hvd
