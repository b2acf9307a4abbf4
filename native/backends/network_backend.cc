#include "backends/network_backend.h"

#include <utility>

#include "algorithms/network/two_level.h"
#include "transport/network_channel.h"

namespace hvd {
namespace {

// For a member that is alone on its host. Of its lanes, only the first byte is ever used.
class Solitude final : public Staging {
 public:
  Solitude() : Staging({.members = 1, .self = 0, .lane_bytes = kAll, .shared_bytes = kAll}) {}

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
      : wire_(std::move(network.wire)),
        local_(network.local ? std::move(network.local) : std::make_unique<Solitude>()),
        mailbox_(std::move(network.messenger),
                 TreePlace::of(network.topology.host_of, network.topology.self)),
        flat_(*wire_, network.topology.members(), network.topology.self),
        algorithms_(std::move(network.topology), *local_, *wire_, flat_, kernels) {}

  ~NetworkBackend() override {
    if (!mailbox_.idle()) wire_->abandon();
  }

  Mailbox& mailbox() override { return mailbox_; }
  Task run(const Job& job) override { return algorithms_.run(job); }
  void abandon() override { wire_->abandon(); }

  // A rank that is killed leaves no mark, so whatever is in flight then fails.
  void record(Mark /*mark*/) override {}
  Mark recorded_by(size_t /*member*/) const override { return {}; }

 private:
  const std::unique_ptr<Wire> wire_;
  const std::unique_ptr<Staging> local_;
  TreeMailbox mailbox_;
  WireStaging flat_;
  TwoLevel algorithms_;
};

}  // namespace

std::unique_ptr<Backend> open_network_backend(Network network, const Kernels& kernels) {
  return std::make_unique<NetworkBackend>(std::move(network), kernels);
}

}  // namespace hvd
