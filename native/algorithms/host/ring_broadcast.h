#pragma once

#include "algorithms/collective.h"
#include "algorithms/host/store_choice.h"
#include "algorithms/task.h"
#include "transport/shm/ring.h"

namespace hvd {

// The root copies pieces into the ring while the others copy earlier ones out, with `stores`.
Task ring_broadcast(ShmRing& ring, StoreChoice& choice, const Kernels& kernels,
                    const Collective& collective, Stores stores);

}  // namespace hvd
