#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace hvd {

// The bytes that a tensor occupies: a run of `run` bytes at each sum of its axes' steps.
struct Layout {
  struct Axis {
    int64_t stride;
    int64_t last;  // index
  };

  static Layout contiguous(const std::byte* data, size_t bytes);
  // `strides` count bytes, and may be negative or zero.
  static Layout strided(int64_t address, int64_t item_bytes, std::span<const int64_t> shape,
                        std::span<const int64_t> strides);

  int64_t end() const;

  int64_t begin = 0;
  int64_t run = 0;         // 0 for an empty tensor
  std::vector<Axis> axes;  // by falling stride
  bool repeats = false;    // it had an axis of stride 0
};

// Both are exact, so the columns of a matrix do not overlap. Addresses are never read.
bool overlap(const Layout& a, const Layout& b);
bool overlaps_itself(const Layout& layout);

}  // namespace hvd
