#pragma once

#include "algorithms/collective.h"
#include "algorithms/task.h"
#include "transport/shm/peer_memory.h"

namespace hvd {

// Allreduce of one large tensor, read straight from the peers' memory. Every member must
// contribute. If any member cannot read any other, all take the staged path instead.
Task pull_allreduce(Staging& staging, PeerMemory& memory, const Kernels& kernels, const Job& job);

// Broadcast, allgather or alltoall of one tensor, with no member absent. Falls back to staging
// unless every member can read its peers.
Task pull_move(Staging& staging, PeerMemory& memory, const Kernels& kernels, const Job& job);

}  // namespace hvd
