#pragma once

#include <memory>

#include "algorithms/network/topology.h"
#include "backends/backend.h"
#include "transport/transport.h"

namespace hvd {

struct Network {
  Topology topology;
  std::unique_ptr<ControlTransport> control_transport;
  std::unique_ptr<DataTransport> transport;
  std::unique_ptr<DataChannel>
      local;  // joins the members of this host; null if there is only this one
};

// Shared memory within hosts, and TCP or MPI between them. With one member on each host it is the
// `tcp` backend.
std::unique_ptr<Backend> open_network_backend(Network network, const Kernels& kernels);

}  // namespace hvd
