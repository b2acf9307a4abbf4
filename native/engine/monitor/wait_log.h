#pragma once

#include <map>

#include "engine/monitor/stall.h"
#include "engine/operations/registry.h"

namespace hvd {

// Times this rank's waits by sampling the registry, so that operations never read a clock.
// Only the watchdog's thread uses it.
class WaitLog {
 public:
  explicit WaitLog(const Registry& registry) : registry_(registry) {}

  // Returns the longest wait in seconds.
  double sample(double now);
  Status status(double now) const;
  // All but how long it has been awaited.
  Status::Entry entry_of(const Operation& operation) const;

 private:
  const Registry& registry_;
  std::map<uint64_t, double> awaited_since_;  // by operation id
  uint64_t activity_ = 0;
  double quiet_since_ = 0;
};

}  // namespace hvd
