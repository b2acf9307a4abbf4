#pragma once

#include <memory>

#include "algorithms/network/topology.h"
#include "backends/backend.h"
#include "transport/transport.h"

namespace hvd {

// These join the members of one host, and are null if it has only one.
struct HostChannels {
  std::shared_ptr<DataChannel> data;
  std::shared_ptr<ByteStreams> streams;
};

struct Network {
  Topology topology;
  std::unique_ptr<ControlTransport> control_transport;
  std::unique_ptr<DataTransport> transport;
  std::unique_ptr<ByteStreams> streams;
  HostChannels local;
};

// Shared memory within hosts, and TCP or MPI between them. With one member on each host it is the
// `tcp` backend.
std::unique_ptr<Backend> open_network_backend(Network network, const Kernels& kernels);

}  // namespace hvd
