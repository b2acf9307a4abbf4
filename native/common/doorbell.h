#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <ctime>

namespace hvd {

// Wakes the sleeping threads of one rank. It may lie in shared memory, where zeros are its initial
// state. No wake-up is lost if the ringer makes its change with a sequentially consistent store and
// the sleeper's `idle` looks for it with such a load.
class alignas(128) Doorbell {
 public:
  // Costs one load unless somebody sleeps.
  void ring() {
    if (sleepers_.load() == 0) return;
    rings_.fetch_add(1);
    syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // For a burst of changes: a thread that has been woken may take a while to run, and needs no more
  // system calls meanwhile. Not for a peer, which could be stopped before it has made the first.
  void ring_once() {
    if (sleepers_.load() != 0 && rung_.exchange(1) == 0) ring();
  }

  // Sleeps until a ring, a signal or the time limit, unless `idle()` is false. Returns `idle()`.
  template <typename Idle>
  bool sleep_if(Idle idle, std::chrono::nanoseconds limit) {
    sleepers_.fetch_add(1);
    const uint32_t seen = rings_.load();
    rung_.store(0);
    const bool sleeps = idle();
    if (sleeps) {
      const timespec timeout{.tv_sec = limit.count() / std::nano::den,
                             .tv_nsec = limit.count() % std::nano::den};
      syscall(SYS_futex, &rings_, FUTEX_WAIT, seen, &timeout, nullptr, 0);
    }
    sleepers_.fetch_sub(1);
    return sleeps;
  }

 private:
  std::atomic<uint32_t> rings_{0};
  std::atomic<uint32_t> sleepers_{0};
  std::atomic<uint32_t> rung_{0};  // by `ring_once`, since a thread last began to sleep
};

// A number that threads can wait to see change.
class EventCount {
 public:
  void add() {
    count_.fetch_add(1);
    doorbell_.ring();
  }
  uint64_t count() const { return count_.load(); }
  // Returns the number, once it differs from `seen` or after the time limit, and perhaps sooner.
  uint64_t await(uint64_t seen, std::chrono::nanoseconds limit) {
    doorbell_.sleep_if([&] { return count_.load() == seen; }, limit);
    return count_.load();
  }

 private:
  Doorbell doorbell_;
  std::atomic<uint64_t> count_{0};
};

}  // namespace hvd
