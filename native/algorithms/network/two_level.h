#pragma once

#include <array>

#include "algorithms/network/partial_sums.h"
#include "algorithms/network/rails.h"

namespace hvd {

// The collectives of a process set whose members share memory only within their hosts.
class TwoLevel {
 public:
  // `local` joins the members of this host, and `flat` all members, over `wire`.
  TwoLevel(Topology topology, Staging& local, Wire& wire, Staging& flat, const Kernels& kernels);

  Task run(const Job& job);

 private:
  class Pipeline;

  Task allgather(const Job& job);
  Task reducescatter(const Job& job, PartialSums sums);
  Task run_pipeline(const Job& job, std::optional<PartialSums> sums);
  Task run_ring(const Job& job, PartialSums sums);
  Task redo(const Job& job, const std::vector<Range>& ranges);

  const Topology topology_;
  Staging& local_;
  Wire& wire_;
  Staging& flat_;
  const Kernels& kernels_;
  std::array<std::byte*, 3> buffers_{};  // two chunks, and scratch
};

}  // namespace hvd
