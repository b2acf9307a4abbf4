// The real rounds and matching, for many ranks whose messages travel in memory.

#include <deque>
#include <map>

#include "algorithms/network/topology.h"
#include "engine/set_runner.h"
#include "tests/check.h"
#include "tests/random.h"
#include "tests/requests.h"
#include "transport/network_channel.h"

namespace hvd::test {
namespace {

struct Traffic {
  size_t messages = 0;
  size_t to_other_hosts = 0;
  size_t largest = 0;
};

struct Ether {
  std::vector<size_t> hosts;
  std::map<std::pair<size_t, size_t>, std::deque<Bytes>> queues;
  std::vector<Traffic> sent;
};

class MemoryControlTransport final : public ControlTransport {
 public:
  MemoryControlTransport(Ether& ether, size_t self) : ether_(ether), self_(self) {}

  void send(size_t member, ByteView message) override {
    ether_.queues[{self_, member}].emplace_back(message.begin(), message.end());
    Traffic& traffic = ether_.sent[self_];
    ++traffic.messages;
    traffic.to_other_hosts += ether_.hosts[member] != ether_.hosts[self_] ? 1U : 0U;
    traffic.largest = std::max(traffic.largest, message.size());
  }
  bool flush() override { return true; }
  std::optional<ByteView> receive(size_t member, bool /*needed*/) override {
    std::deque<Bytes>& queue = ether_.queues[{member, self_}];
    if (queue.empty()) return std::nullopt;
    latest_ = std::move(queue.front());
    queue.pop_front();
    return latest_;
  }

 private:
  Ether& ether_;
  size_t self_;
  Bytes latest_;
};

class NoStreams final : public ByteStreams {
 public:
  size_t write(size_t /*member*/, ByteView /*head*/, ByteView /*data*/) override { return 0; }
  size_t read(size_t /*member*/, std::span<std::byte> /*into*/) override { return 0; }
};

class RoundsOnly final : public Backend {
 public:
  RoundsOnly(Ether& ether, size_t self)
      : control_(std::make_unique<MemoryControlTransport>(ether, self),
                 TreeNeighbours::of(ether.hosts, self)) {}

  ControlChannel& control() override { return control_; }
  ByteStreams& streams() override { return streams_; }
  Task run(const Collective& /*collective*/) override { co_return; }
  void abandon() override {}
  void record(Progress /*progress*/) override {}
  Progress recorded_by(size_t /*member*/) const override { return {}; }

 private:
  TreeControlChannel control_;
  NoStreams streams_;
};

class Simulation {
 public:
  explicit Simulation(const std::vector<int>& labels) {
    ether_.hosts = Topology(labels, 0).host_of;
    ether_.sent.resize(labels.size());
    const std::vector<int> ranks = first_ranks(labels.size());
    for (const int rank : ranks) {
      Registry& registry = registries_.emplace_back(rank, doorbell_);
      registry.open_set(0, {});
      runners_.emplace_back(0, ranks, rank,
                            std::make_unique<RoundsOnly>(ether_, static_cast<size_t>(rank)),
                            MatchingOptions(), *usable_kernels().back(), registry, launch_order_);
    }
  }

  void submit(size_t rank, const std::string& name, int64_t length = 0) {
    const auto operation = std::make_shared<Operation>();
    operation->name = name;
    operation->signature = allreduce_of(length);
    operation->buffers.resize(1);
    operation->on_done = [this](Operation& done) { ++(done.failure ? failed : succeeded); };
    registries_[rank].admit(operation);
    std::vector<Operation*> taken;
    registries_[rank].take_submitted(taken);
    runners_[rank].add(*operation);
  }

  // Until a pass over all ranks neither moves one nor sends anything.
  void run_rounds() {
    for (bool moved = true; moved;) {
      const size_t before = total_messages();
      moved = false;
      for (SetRunner& runner : runners_) moved |= runner.advance(0);
      moved |= total_messages() != before;
    }
  }

  // The most that any rank has sent since the last call.
  Traffic take_peak() {
    Traffic peak;
    for (Traffic& sent : ether_.sent) {
      peak = {std::max(peak.messages, sent.messages),
              std::max(peak.to_other_hosts, sent.to_other_hosts),
              std::max(peak.largest, sent.largest)};
      sent = {};
    }
    return peak;
  }

  size_t succeeded = 0;
  size_t failed = 0;

 private:
  size_t total_messages() const {
    size_t total = 0;
    for (const Traffic& sent : ether_.sent) total += sent.messages;
    return total;
  }

  Ether ether_;
  Doorbell doorbell_;
  std::deque<Registry> registries_;
  LaunchOrder launch_order_;
  std::deque<SetRunner> runners_;
};

Traffic cost_of_a_repeated_step(size_t hosts, size_t ranks_of_a_host) {
  std::vector<int> labels = first_ranks(hosts * ranks_of_a_host);
  for (int& label : labels) label /= static_cast<int>(ranks_of_a_host);
  Simulation simulation(labels);
  Traffic peak;
  for (size_t step = 1; step <= 2; ++step) {
    for (size_t rank = 0; rank < labels.size(); ++rank) simulation.submit(rank, "gradients");
    simulation.run_rounds();
    CHECK_EQ(simulation.succeeded, step * labels.size());
    peak = simulation.take_peak();
  }
  return peak;
}

TEST(tree_costs_a_repeated_step_log_hosts_messages_of_one_size) {
  for (const size_t hosts : {2U, 16U, 128U}) {
    const Traffic peak = cost_of_a_repeated_step(hosts, 8);
    const auto log_hosts = static_cast<size_t>(std::countr_zero(hosts));
    CHECK_EQ(peak.to_other_hosts, log_hosts);
    // A wake-up and a result for each of three children.
    CHECK(peak.messages <= log_hosts + 6);
    CHECK_EQ(peak.largest, 14);
  }
}

TEST(tree_matches_whoever_comes_last_on_hosts_of_any_shape) {
  Random random(3);
  for (size_t trial = 0; trial < 40; ++trial) {
    std::vector<int> labels(1 + random.below(14));
    const size_t hosts = 1 + random.below(7);
    for (int& label : labels) label = static_cast<int>(random.below(hosts));
    Simulation simulation(labels);
    for (size_t step = 0; step < 3; ++step) {
      // Ranks with something pending and no news must be woken, wherever they are in the tree.
      std::vector<std::pair<size_t, std::string>> calls;
      for (size_t rank = 0; rank < labels.size(); ++rank) {
        for (const char* name : {"a", "b", "odd"}) calls.emplace_back(rank, name);
      }
      random.shuffle(calls);
      for (const auto& [rank, name] : calls) {
        simulation.submit(rank, name, name == "odd" && rank == 1 ? 1 : 0);
        if (random.one_in(2)) simulation.run_rounds();
      }
      simulation.run_rounds();
      const size_t mismatched = labels.size() > 1 ? labels.size() : 0;
      CHECK_EQ(std::exchange(simulation.failed, 0), mismatched);
      CHECK_EQ(std::exchange(simulation.succeeded, 0), (3 * labels.size()) - mismatched);
    }
  }
}

}  // namespace
}  // namespace hvd::test
