#pragma once

#include "algorithms/collective.h"
#include "algorithms/store_choice.h"
#include "algorithms/task.h"
#include "transport/shm/ring.h"

namespace hvd {

// The root copies pieces into the ring while the others copy earlier ones out.
class RingBroadcast {
 public:
  RingBroadcast(ShmRing& ring, const Kernels& kernels) : ring_(ring), kernels_(kernels) {}

  // As in Backend.
  size_t write_ahead(ByteView input, size_t done);
  // `stores` are for the outputs.
  Task run(const Collective& collective, Stores stores);

 private:
  size_t piece_for(size_t total) const;
  void write_piece(size_t total, size_t bytes, auto write);

  ShmRing& ring_;
  const Kernels& kernels_;
  StoreChoice choice_;
};

}  // namespace hvd
