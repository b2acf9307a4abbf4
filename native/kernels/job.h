#pragma once

#include <cstddef>

#include "kernels/reduce.h"

namespace hvd {

// The arguments of Kernels::reduce. It has no member functions, for the reason given in simd.h.
struct ReduceJob {
  Reduction reduction;
  const std::byte* const* sources;
  size_t source_count;
  std::byte* out;
  std::byte* copy;
  size_t count;
};

}  // namespace hvd
