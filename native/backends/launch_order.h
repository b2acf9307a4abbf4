#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "transport/channel.h"

// A process runs one GPU collective at a time, since NCCL kernels that ranks launch in different
// orders wait for each other for ever. The collectives of overlapping process sets are ordered by
// timestamps (Skeen's algorithm): each member proposes one above all that it has seen, the largest
// counts, and a collective may launch when no other could still get a smaller one.

namespace hvd {

class PendingLaunch;

// One for each process. Only the thread that drives progress uses it.
class LaunchOrder {
 public:
  bool taken() const { return holder_ != nullptr; }

 private:
  friend class PendingLaunch;
  uint64_t clock_ = 0;
  std::vector<const PendingLaunch*> pending_;
  const PendingLaunch* holder_ = nullptr;
};

// One collective's place in the order. It arrives when the collective may launch, and holds the
// others back until it is destroyed.
class PendingLaunch final : public Pollable {
 public:
  // What the members reduce with Max.
  struct Proposal {
    uint64_t time;
    uint64_t contested;
  };

  // `set` breaks ties, and is the same on all members.
  PendingLaunch(LaunchOrder& order, uint32_t set) : order_(order), position_(++order.clock_, set) {
    // If no member has another collective, all may launch already and need no second agreement.
    if (order_.pending_.empty()) order_.holder_ = this;
    order_.pending_.push_back(this);
  }
  ~PendingLaunch() override {
    std::erase(order_.pending_, this);
    stand_back();
  }

  Proposal proposal() const {
    return {.time = position_.first, .contested = order_.holder_ == this ? 0U : 1U};
  }

  void accept(Proposal agreed) {
    position_.first = agreed.time;
    order_.clock_ = std::max(order_.clock_, agreed.time);
    if (agreed.contested != 0) stand_back();
  }

  // Only after `accept`.
  bool arrived() override {
    const auto is_earlier = [this](const PendingLaunch* other) {
      return other->position_ < position_;
    };
    if (!order_.taken() && std::ranges::none_of(order_.pending_, is_earlier)) order_.holder_ = this;
    return order_.holder_ == this;
  }

 private:
  void stand_back() {
    if (order_.holder_ == this) order_.holder_ = nullptr;
  }

  LaunchOrder& order_;
  std::pair<uint64_t, uint32_t> position_;
};

}  // namespace hvd
