#pragma once

#include "algorithms/network/partial_sums.h"
#include "algorithms/network/topology.h"
#include "transport/transport.h"

namespace hvd {

inline constexpr size_t kRingPartBytes = size_t{512} << 10;

struct RingBuffers {
  std::byte* received;  // both of kRingPartBytes
  std::byte* sum;
};

// Whether `direct_ring` can run this allreduce, and is the faster way to.
bool suits_direct_ring(const Wire& wire, const Topology& topology, const Job& job,
                       const PartialSums& sums);

// Adds to `unsound` the ranges whose total is not finite. Their inputs are still intact.
Task direct_ring(Wire& wire, const Topology& topology, const Kernels& kernels, const Job& job,
                 PartialSums sums, RingBuffers buffers, std::vector<Range>& unsound);

}  // namespace hvd
