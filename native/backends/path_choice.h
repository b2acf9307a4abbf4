#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace hvd {

// Learns, for each power of two in size, whether reading the peers' tensors beats staging them.
// That depends on whether the ranks' cores share a cache, which a virtual machine does not reveal
// and may change at any time. Both paths give the same bits.
class PathChoice {
 public:
  // Each path gets a few trials, because its first pays for page faults. After that the loser is
  // retried now and then.
  bool should_read(size_t bytes) {
    constexpr uint64_t kTrials = 6;
    constexpr uint64_t kRetryPeriod = 64;
    Record& record = record_for(bytes);
    const uint64_t run = record.runs++;
    if (run < kTrials) return run % 2 == 0;
    return (record.reading < record.staging) != (run % kRetryPeriod == 0);
  }

  void note(size_t bytes, bool read, double seconds) {
    // Disturbances only add time, so a slow run counts for little.
    constexpr double kMostGrowth = 1.1;
    double& cost = read ? record_for(bytes).reading : record_for(bytes).staging;
    cost = std::min(seconds / static_cast<double>(bytes), cost * kMostGrowth);
  }

 private:
  struct Record {
    uint64_t runs = 0;
    double reading = 1;  // seconds a byte
    double staging = 1;
  };

  Record& record_for(size_t bytes) {
    return records_.at(static_cast<size_t>(std::bit_width(bytes)));
  }

  std::array<Record, 65> records_{};
};

}  // namespace hvd
