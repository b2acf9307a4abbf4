#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace hvd {

// The unused ranges of a file. Both calls take time logarithmic in their number.
class GapList {
 public:
  // The offset of `bytes` bytes from the smallest gap that has them.
  std::optional<size_t> take(size_t bytes) {
    const auto best = by_size_.lower_bound({bytes, 0});
    if (best == by_size_.end()) return std::nullopt;
    const auto [available, offset] = *best;
    erase(offset, available);
    if (available > bytes) insert(offset + bytes, available - bytes);
    return offset;
  }

  void add(size_t offset, size_t bytes) {
    if (const auto next = by_offset_.find(offset + bytes); next != by_offset_.end()) {
      bytes += next->second;
      erase(next->first, next->second);
    }
    if (const auto after = by_offset_.lower_bound(offset); after != by_offset_.begin()) {
      const auto [start, length] = *std::prev(after);
      if (start + length == offset) {
        erase(start, length);
        offset = start;
        bytes += length;
      }
    }
    insert(offset, bytes);
  }

 private:
  void insert(size_t offset, size_t bytes) {
    by_offset_.emplace(offset, bytes);
    by_size_.emplace(bytes, offset);
  }
  void erase(size_t offset, size_t bytes) {
    by_offset_.erase(offset);
    by_size_.erase({bytes, offset});
  }

  std::map<size_t, size_t> by_offset_;  // to bytes; no two touch
  std::set<std::pair<size_t, size_t>> by_size_;
};

}  // namespace hvd
