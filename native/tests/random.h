#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace hvd::test {

// Seeded choices that are the same with every standard library, unlike <random>'s distributions.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  size_t below(size_t bound) {
    state_ = (state_ * 6364136223846793005U) + 1442695040888963407U;
    return ((state_ ^ (state_ >> 29U)) >> 32U) % bound;
  }
  bool one_in(size_t times) { return below(times) == 0; }

  template <typename T>
  T pick(const std::vector<T>& items) {
    return items[below(items.size())];
  }
  template <typename T>
  void shuffle(std::vector<T>& items) {
    for (size_t left = items.size(); left > 1; --left) {
      std::swap(items[left - 1], items[below(left)]);
    }
  }

 private:
  uint64_t state_;
};

}  // namespace hvd::test
