#pragma once

#include <cstddef>

#include "kernels/job.h"

namespace hvd {

// Up to here the sums of 16-bit integers are exact in float32.
inline constexpr size_t kMaxSimdAverageSources = 256;

// What simd.cc exports each time it is compiled. Every function needs a DefaultFloatMode.
//
// The linker keeps one copy of an inline function, and may pick one that uses AVX-512. So simd.cc
// and its headers call only builtins, intrinsics and functions in their own instruction set's
// namespace: nothing from std, and nothing from dtype.h.
struct SimdKernels {
  // Takes no complex dtype, and nothing that scalar.h takes.
  void (*reduce)(const ReduceJob& job);
  decltype(Kernels::all_finite) all_finite;
  decltype(Kernels::widen) widen;
  decltype(Kernels::narrow) narrow;
  decltype(Kernels::checksum) checksum;
};

namespace avx512 {
extern const SimdKernels kSimd;
}
namespace avx2 {
extern const SimdKernels kSimd;
}
namespace neon {
extern const SimdKernels kSimd;
}
namespace portable {
extern const SimdKernels kSimd;
}

}  // namespace hvd
