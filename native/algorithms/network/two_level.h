#pragma once

#include <array>

#include "algorithms/network/partial_sums.h"
#include "algorithms/network/rails.h"

namespace hvd {

// The collectives of a process set whose members share memory only within their hosts.
class TwoLevel {
 public:
  // `local` joins the members of this host, and `flat` all members, over `transport`.
  TwoLevel(Topology topology, DataChannel& local, DataTransport& transport, DataChannel& flat,
           const Kernels& kernels);

  Task run(const Collective& collective);

 private:
  class Pipeline;

  Task allgather(const Collective& collective);
  Task reducescatter(const Collective& collective, PartialSums sums);
  Task run_pipeline(const Collective& collective, std::optional<PartialSums> sums);
  Task run_ring(const Collective& collective, PartialSums sums);
  Task redo(const Collective& collective, const std::vector<Range>& ranges);

  const Topology topology_;
  DataChannel& local_;
  DataTransport& transport_;
  DataChannel& flat_;
  const Kernels& kernels_;
  std::array<std::byte*, 3> buffers_{};  // two chunks, and scratch
};

}  // namespace hvd
