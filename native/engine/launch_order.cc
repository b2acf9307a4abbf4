#include "engine/launch_order.h"

#include <algorithm>
#include <span>

#include "transport/cuda/gpu.h"

namespace hvd {

// One collective's place in the order. It holds later ones back until it is destroyed. A time only
// grows, and a new one is above the clock, so none can get ahead of one that has arrived.
class LaunchOrder::PendingLaunch final : public Pollable {
 public:
  PendingLaunch(LaunchOrder& order, uint32_t set) : order_(order), position_(++order.clock_, set) {
    order_.pending_.push_back(this);
  }
  ~PendingLaunch() override { std::erase(order_.pending_, this); }

  uint64_t proposal() const { return position_.first; }
  void accept(uint64_t agreed) {
    position_.first = agreed;
    order_.clock_ = std::max(order_.clock_, agreed);
  }

  // Only after `accept`.
  bool arrived() override {
    return std::ranges::none_of(order_.pending_, [this](const PendingLaunch* other) {
      return other->position_ < position_;
    });
  }

 private:
  LaunchOrder& order_;
  std::pair<uint64_t, uint32_t> position_;
};

Task LaunchOrder::run(Backend& backend, const Collective& collective, uint32_t set,
                      size_t members) {
  Until may_propose([&] {
    return !awaits_unordered_ &&
           (launches_early_.load() || std::ranges::all_of(collective.ready, &GpuEvent::arrived));
  });
  co_await may_propose;

  PendingLaunch launch(*this, set);
  uint64_t time = launch.proposal();
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(&time, 1));
  Collective latest;
  latest.reduction = {
      .dtype = DType::kUInt64, .op = ReduceOp::kMax, .ranks = static_cast<int>(members)};
  latest.data.append(bytes.data(), bytes.data(), bytes.size());
  Task agreement = backend.run(latest);
  co_await agreement;
  launch.accept(time);
  co_await launch;

  Task task = backend.run(collective);
  co_await task;
}

}  // namespace hvd
