#pragma once

#include <chrono>
#include <thread>

#include "tests/check.h"

namespace hvd::test {

// No test waits this long unless it has hung.
constexpr std::chrono::seconds kTimeout{10};

// A doorbell's sleeps are short, so a lost wake-up would only cost time. While one of these exists
// they last for kTimeout, and one that runs out fails the test.
class LongSleeps {
 public:
  LongSleeps();
  LongSleeps(const LongSleeps&) = delete;
  LongSleeps& operator=(const LongSleeps&) = delete;
  ~LongSleeps();

  // The threads in such a sleep. An idle background thread is not among them.
  static int sleepers();
};

template <typename Condition>
bool eventually(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + (2 * kTimeout);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

}  // namespace hvd::test
