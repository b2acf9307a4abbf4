#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace hvd {

// How a thread passes the time while nothing moves: it spins, then yields, then sleeps.
class Backoff {
 public:
  using Clock = std::chrono::steady_clock;
  using Duration = std::chrono::nanoseconds;

  struct Policy {
    Duration spin;
    Duration yield;  // counted from the same start
    Duration longest_sleep;
  };

  explicit Backoff(const Policy& policy) : policy_(policy) {}
  explicit Backoff(Policy&&) = delete;

  void reset() { pauses_ = 0; }

  // Returns false once it is time to sleep instead.
  bool pause() {
    // The clock is slower than a short wait, so the first spins go without it.
    constexpr uint32_t kSpinsPerReading = 32;
    const uint32_t first_reading = policy_.spin == Duration::zero() ? 1 : kSpinsPerReading;
    if (++pauses_ == first_reading) began_ = Clock::now();
    if (pauses_ <= first_reading) {
      idle_ = {};
    } else if (idle_ >= policy_.spin || pauses_ % kSpinsPerReading == 0) {
      idle_ = Clock::now() - began_;
    }
    if (idle_ < policy_.spin) {
      relax();
    } else if (idle_ < policy_.yield) {
      sched_yield();
    } else {
      return false;
    }
    return true;
  }

  // `polls`: nobody will ring the doorbell, so sleeps are short, and grow with the wait.
  Duration sleep(bool polls) const {
    constexpr Duration kShortest = std::chrono::microseconds(20);
    constexpr Duration kLongest = std::chrono::milliseconds(1);
    return polls ? std::clamp(idle_ / 8, kShortest, kLongest) : policy_.longest_sleep;
  }

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

 private:
  const Policy& policy_;
  uint64_t pauses_ = 0;
  Clock::time_point began_;
  Duration idle_{};
};

}  // namespace hvd
