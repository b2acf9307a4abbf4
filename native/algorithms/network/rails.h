#pragma once

#include "algorithms/collective.h"
#include "algorithms/network/topology.h"
#include "algorithms/task.h"
#include "transport/transport.h"

namespace hvd {

// A buffer cut into *rails*, each of which has one *owner* on every host. There are as many rails
// as the largest host has members, so all members have a share, and those of a smaller host own
// several rails. A small buffer is one rail.
class Rails {
 public:
  Rails(const Topology& topology, size_t bytes);

  // What each member of this host owns.
  const std::vector<Range>& shares() const { return shares_; }

  // In both, `data` holds this member's share alone, and all owners end with the same bits.
  // `scratch` is as large. The reduction must be associative and unscaled.
  Task allreduce(DataTransport& transport, const Kernels& kernels, Reduction reduction,
                 std::byte* data, std::byte* scratch) const;
  Task broadcast(DataTransport& transport, size_t root_host, std::byte* data) const;

 private:
  struct Rail {
    size_t index;
    Range range;  // within the share
  };

  size_t position_on(size_t host, size_t rail) const;
  size_t owner(size_t host, const Rail& rail) const;
  Task ring(DataTransport& transport, const Kernels& kernels, Reduction reduction, std::byte* data,
            std::byte* scratch) const;
  Task recursive_doubling(DataTransport& transport, const Kernels& kernels, Reduction reduction,
                          std::byte* data, std::byte* scratch) const;

  const Topology& topology_;
  const bool is_small_;
  const size_t count_;
  std::vector<Range> shares_;
  std::vector<Rail> own_;
};

}  // namespace hvd
