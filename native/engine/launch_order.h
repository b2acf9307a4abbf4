#pragma once

#include <atomic>
#include <cstdint>
#include <utility>
#include <vector>

#include "backends/backend.h"

// NCCL kernels that ranks launch in different orders wait for each other for ever. Within a process
// set, all members have one order anyway. Once a member has a second set, it says so in its rounds,
// and what they match is ordered by timestamps (Skeen's algorithm): each member proposes one above
// all that it has seen, the largest counts, and a collective may launch when no other could still
// get a smaller one.

namespace hvd {

// One for each engine. Only the thread that drives progress uses it, but for `launch_early`.
class LaunchOrder {
 public:
  // Whether this rank has ever had two sets.
  bool is_needed() const { return is_needed_; }
  // The first set may have collectives without a timestamp, which go before all that have one.
  void begin() { is_needed_ = awaits_unordered_ = true; }
  bool awaits_unordered() const { return awaits_unordered_; }
  void end_unordered() { awaits_unordered_ = false; }

  // All sets share one stream, so a collective whose input is late would hold up the others. It
  // therefore waits for its input before it takes its place, unless the program leaves waiting to
  // its streams.
  void launch_early() { launches_early_.store(true); }

  // Runs the collective in its turn. `set` breaks ties, and is the same on all members.
  Task run(Backend& backend, const Collective& collective, uint32_t set, size_t members);

 private:
  class PendingLaunch;

  bool is_needed_ = false;
  bool awaits_unordered_ = false;
  std::atomic<bool> launches_early_{false};
  uint64_t clock_ = 0;
  std::vector<const PendingLaunch*> pending_;
};

}  // namespace hvd
