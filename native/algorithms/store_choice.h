#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cstddef>
#include <cstdint>

#include "kernels/reduce.h"

namespace hvd {

// Learns, for each power of two in size, whether to write into a buffer that other cores read with
// streaming stores. Ordinary stores must first take each line back from those cores. That is quick
// if they share a cache and several times slower if not, which a virtual machine does not reveal
// and may change at any time. The readers need not know the choice.
class StoreChoice {
 public:
  // Calls write(stores) for `bytes` bytes of a message of `total`. Short pieces would seem slow, so
  // only those that count are timed.
  void write(size_t total, size_t bytes, bool counts, auto write) {
    using Clock = std::chrono::steady_clock;
    const bool streams = should_stream(total);
    const Clock::time_point start = Clock::now();
    write(streams ? Stores::kStreaming : Stores::kShared);
    const std::chrono::duration<double> time = Clock::now() - start;
    if (counts) note(total, streams, time.count() / static_cast<double>(bytes));
  }

  // Each way gets a few trials, because its first pays for page faults. After that the loser is
  // retried now and then.
  bool should_stream(size_t bytes) {
    constexpr uint64_t kTrials = 6;
    constexpr uint64_t kRetryPeriod = 128;
    constexpr double kReadersCost = 2;  // they fetch streamed data from memory
    Record& record = record_for(bytes);
    const uint64_t run = record.runs++;
    if (run < kTrials) return run % 2 != 0;
    return (record.streaming * kReadersCost < record.cached) != (run % kRetryPeriod == 0);
  }

  void note(size_t bytes, bool streamed, double seconds_a_byte) {
    // Disturbances only add time, so a slow run counts for little.
    constexpr double kMostGrowth = 1.1;
    double& cost = streamed ? record_for(bytes).streaming : record_for(bytes).cached;
    cost = std::min(seconds_a_byte, cost * kMostGrowth);
  }

 private:
  struct Record {
    uint64_t runs = 0;
    double streaming = 1;  // seconds a byte
    double cached = 1;
  };

  Record& record_for(size_t bytes) {
    return records_.at(static_cast<size_t>(std::bit_width(bytes)));
  }

  std::array<Record, 65> records_{};
};

}  // namespace hvd
