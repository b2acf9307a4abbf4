#pragma once

#include "algorithms/collective.h"
#include "algorithms/task.h"
#include "transport/shm/peer_memory.h"

namespace hvd {

// Broadcast, allgather or alltoall of one tensor, with no member absent. Falls back to staging
// unless every member can read its peers.
Task pull_move(Staging& staging, PeerMemory& memory, const Kernels& kernels, const Job& job);

}  // namespace hvd
