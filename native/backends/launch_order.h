#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "transport/channel.h"

// A process runs one GPU job at a time, since NCCL kernels that ranks launch in different orders
// wait for each other for ever. The jobs of overlapping process sets are ordered by timestamps
// (Skeen's algorithm): each member proposes one above all that it has seen, the largest counts, and
// a job's turn comes when no other could still get a smaller one.

namespace hvd {

class Ticket;

// One for each process. Only the thread that drives progress uses it.
class Turns {
 public:
  bool taken() const { return holder_ != nullptr; }

 private:
  friend class Ticket;
  uint64_t clock_ = 0;
  std::vector<const Ticket*> tickets_;
  const Ticket* holder_ = nullptr;
};

// One job's place in the order. It arrives when the job has the turn, which it keeps until the end.
class Ticket final : public Pollable {
 public:
  // What the members reduce with Max.
  struct Proposal {
    uint64_t time;
    uint64_t contested;
  };

  // `set` breaks ties, and is the same on all members.
  Ticket(Turns& turns, uint32_t set) : turns_(turns), place_(++turns.clock_, set) {
    // If no member has another job, all hold the turn already and need not meet again.
    if (turns_.tickets_.empty()) turns_.holder_ = this;
    turns_.tickets_.push_back(this);
  }
  ~Ticket() override {
    std::erase(turns_.tickets_, this);
    give_up_turn();
  }

  Proposal proposal() const {
    return {.time = place_.first, .contested = turns_.holder_ == this ? 0U : 1U};
  }

  void settle(Proposal agreed) {
    place_.first = agreed.time;
    turns_.clock_ = std::max(turns_.clock_, agreed.time);
    if (agreed.contested != 0) give_up_turn();
  }

  // Only after `settle`.
  bool arrived() override {
    const auto is_earlier = [this](const Ticket* other) { return other->place_ < place_; };
    if (!turns_.taken() && std::ranges::none_of(turns_.tickets_, is_earlier)) turns_.holder_ = this;
    return turns_.holder_ == this;
  }

 private:
  void give_up_turn() {
    if (turns_.holder_ == this) turns_.holder_ = nullptr;
  }

  Turns& turns_;
  std::pair<uint64_t, uint32_t> place_;
};

}  // namespace hvd
