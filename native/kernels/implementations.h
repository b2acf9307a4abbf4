#pragma once

#include <cstddef>

#include "kernels/reduce.h"

namespace hvd {

// The arguments of Kernels::reduce_and_copy. It has no member functions, for the reason given
// below.
struct ReduceArguments {
  Reduction reduction;
  const std::byte* const* sources;
  size_t source_count;
  std::byte* out;
  std::byte* copy;
  size_t count;
  const Copy* copies;
  size_t copy_count;
  bool claims_copy;  // its cache lines are fetched for writing early
};

// Up to here the sums of 16-bit integers are exact in float32.
inline constexpr size_t kMaxSimdAverageSources = 256;

// What simd.cc exports each time it is compiled. Every function needs a DefaultFloatMode.
//
// The linker keeps one copy of an inline function, and may pick one that uses AVX-512. So simd.cc
// and its headers call only builtins, intrinsics and functions in their own instruction set's
// namespace: nothing from std, and nothing from dtype.h.
struct SimdKernels {
  // Takes no complex dtype, and nothing that the scalar functions take.
  void (*reduce)(const ReduceArguments& args);
  void (*copy)(const Copy* copies, size_t count);  // needs no DefaultFloatMode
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

// The reductions that every instruction set shares. They need a DefaultFloatMode.
namespace scalar {

// Those that need 128 bits: integers with scale factors, and averages whose sums outgrow a lane.
void reduce_integers(const ReduceArguments& args);

void multiply_complex(const ReduceArguments& args);

void combine_bits(const ReduceArguments& args);

}  // namespace scalar

}  // namespace hvd
