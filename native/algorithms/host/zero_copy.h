#pragma once

#include <memory>
#include <vector>

#include "algorithms/collective.h"
#include "algorithms/task.h"
#include "transport/shm/shared_heap.h"

namespace hvd {

struct Heaps {
  std::shared_ptr<const SharedHeap> own;
  std::vector<std::shared_ptr<PeerHeap>> peers;  // by member; null for this one
};

// Allreduce of one tensor whose input and output lie in the shared heap, on every member.
Task zero_copy_allreduce(DataChannel& channel, const Heaps& heaps, const Kernels& kernels,
                         const Collective& collective);

}  // namespace hvd
