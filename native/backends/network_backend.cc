#include "backends/network_backend.h"

#include <utility>

#include "algorithms/network/two_level.h"
#include "backends/routed_streams.h"
#include "transport/network_channel.h"

namespace hvd {
namespace {

// For a member that is alone on its host. Of its buffers, only the first byte is ever used.
class SingleMemberChannel final : public DataChannel {
 public:
  SingleMemberChannel()
      : DataChannel({.members = 1, .self = 0, .peer_bytes = kAll, .shared_bytes = kAll}) {}

  std::byte* to(size_t /*member*/) override { return &byte_; }
  std::byte* to_all() override { return &byte_; }
  Pollable& exchange(const StepSizes& /*sizes*/) override { return *this; }
  bool arrived() override { return true; }
  const std::byte* from(size_t /*member*/) const override { return &byte_; }
  const std::byte* shared_by(size_t /*member*/) const override { return &byte_; }

 private:
  static constexpr size_t kAll = size_t{1} << 30;
  std::byte byte_{};
};

class NetworkBackend final : public Backend {
 public:
  NetworkBackend(Network network, const Kernels& kernels)
      : transport_(std::move(network.transport)),
        local_(network.local.data ? network.local.data : std::make_shared<SingleMemberChannel>()),
        streams_(std::move(network.streams), network.local.streams, network.topology.local(),
                 kernels),
        control_(std::move(network.control_transport),
                 TreeNeighbours::of(network.topology.host_of, network.topology.self)),
        flat_(*transport_, network.topology.members(), network.topology.self),
        algorithms_(std::move(network.topology), *local_, *transport_, flat_, kernels) {}

  ~NetworkBackend() override {
    if (!control_.idle()) transport_->abandon();
  }

  ControlChannel& control() override { return control_; }
  ByteStreams& streams() override { return streams_; }
  Task run(const Collective& collective) override { return algorithms_.run(collective); }
  void abandon() override { transport_->abandon(); }

  // A rank that is killed leaves no record of its progress, so whatever is in flight then fails.
  void record(Progress /*progress*/) override {}
  Progress recorded_by(size_t /*member*/) const override { return {}; }

 private:
  const std::unique_ptr<DataTransport> transport_;
  const std::shared_ptr<DataChannel> local_;
  RoutedStreams streams_;
  TreeControlChannel control_;
  NetworkDataChannel flat_;
  TwoLevel algorithms_;
};

}  // namespace

std::unique_ptr<Backend> open_network_backend(Network network, const Kernels& kernels) {
  return std::make_unique<NetworkBackend>(std::move(network), kernels);
}

}  // namespace hvd
