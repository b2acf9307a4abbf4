#include "kernels/reduce.h"

#include <algorithm>
#include <cmath>

#include "kernels/float_mode.h"
#include "kernels/implementations.h"

#if defined(HVD_HAS_AVX2)
#include <cpuid.h>
#endif

namespace hvd {
namespace {

bool is_scaled(const Reduction& reduction) {
  return reduction.prescale != 1.0 || reduction.postscale != 1.0;
}

bool needs_scalar_integers(const ReduceArguments& args) {
  const Reduction& reduction = args.reduction;
  if (!is_integer(reduction.dtype)) return false;
  if (is_scaled(reduction)) return true;
  return reduction.op == ReduceOp::kAverage &&
         (size_of(reduction.dtype) == 8 || args.source_count > kMaxSimdAverageSources ||
          args.source_count > static_cast<size_t>(reduction.ranks));
}

// On AMD's processors, claiming a line that the loop reads anyway only costs time.
bool gains_from_claiming([[maybe_unused]] std::span<const std::byte* const> sources,
                         [[maybe_unused]] const std::byte* copy) {
#if defined(HVD_HAS_AVX2)
  if (__builtin_cpu_is("amd")) return std::ranges::find(sources, copy) == sources.end();
#endif
  return true;
}

// Zen 5's `rep movsb` takes whole cache lines without fetching them first, at any alignment, and so
// beats a loop. Zen 3's is several times slower at some alignments.
bool copies_strings_fast() {
#if defined(HVD_HAS_AVX2)
  // Older compilers cannot name Zen 5, but it is AMD's first with this extension.
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vp2intersect");
#else
  return false;
#endif
}

bool suit_strings(std::span<const Copy> copies) {
  constexpr size_t kLeast = 2048;
  const auto streams = [](const Copy& copy) { return copy.stores == Stores::kStreaming; };
  return !copies.empty() && copies.front().bytes >= kLeast && copies_strings_fast() &&
         std::ranges::none_of(copies, streams);
}

void copy_strings(std::span<const Copy> copies) {
  for (Copy copy : copies) {
#if defined(HVD_HAS_AVX2) && !defined(HVD_SANITIZED)
    asm volatile("rep movsb" : "+D"(copy.to), "+S"(copy.from), "+c"(copy.bytes) : : "memory");
#else
    std::copy_n(copy.from, copy.bytes, copy.to);  // which a sanitizer can follow
#endif
  }
}

template <const SimdKernels& Simd>
void copy_all(std::span<const Copy> copies) {
  if (suit_strings(copies)) return copy_strings(copies);
  Simd.copy(copies.data(), copies.size());
}

template <const SimdKernels& Simd>
void reduce_and_copy(const Reduction& reduction, std::span<const std::byte* const> sources,
                     std::byte* out, std::byte* copy, size_t count, std::span<const Copy> copies) {
  // One loop overlaps the waits for main memory.
  if (suit_strings(copies) && std::ranges::none_of(copies, &Copy::cold)) {
    reduce_and_copy<Simd>(reduction, sources, out, copy, count, {});
    return copy_strings(copies);
  }
  const DefaultFloatMode mode;
  ReduceArguments args{reduction,     sources.data(), sources.size(),
                       out,           copy,           count,
                       copies.data(), copies.size(),  gains_from_claiming(sources, copy)};
  if (is_bitwise(reduction.op)) {
    scalar::combine_bits(args);
  } else if (needs_scalar_integers(args)) {
    scalar::reduce_integers(args);
  } else if (!is_complex(reduction.dtype)) {
    return Simd.reduce(args);
  } else if (reduction.op == ReduceOp::kProduct) {
    scalar::multiply_complex(args);
  } else {
    args.reduction.dtype = part_of(reduction.dtype);
    args.count *= 2;
    return Simd.reduce(args);
  }
  for (const Copy& one : copies) Simd.copy(&one, 1);
}

template <const SimdKernels& Simd>
constexpr Kernels kernels_of(std::string_view name) {
  return {
      name,
      [](const Reduction& reduction, std::span<const std::byte* const> sources, std::byte* out,
         std::byte* copy,
         size_t count) { reduce_and_copy<Simd>(reduction, sources, out, copy, count, {}); },
      reduce_and_copy<Simd>,
      copy_all<Simd>,
      [](DType dtype, const std::byte* data, size_t count) {
        const DefaultFloatMode mode;
        return Simd.all_finite(dtype, data, count);
      },
      [](DType dtype, const std::byte* data, double* out, size_t count) {
        const DefaultFloatMode mode;
        Simd.widen(dtype, data, out, count);
      },
      [](DType dtype, const double* data, std::byte* out, size_t count) {
        const DefaultFloatMode mode;
        Simd.narrow(dtype, data, out, count);
      },
      [](const std::byte* data, size_t bytes) { return Simd.checksum(data, bytes); },
  };
}

#if defined(HVD_HAS_AVX2)
bool has_avx2() {
  // Older compilers' __builtin_cpu_supports does not know F16C.
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 &&
         (ecx & bit_F16C) != 0;
}

bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

}  // namespace

std::string_view name_of(ReduceOp op) {
  constexpr std::array<std::string_view, 9> kNames{"Average",     "Sum",        "Adasum",
                                                   "Min",         "Max",        "Product",
                                                   "bitwise and", "bitwise or", "bitwise xor"};
  return kNames[static_cast<size_t>(op)];
}

std::string_view why_undefined(const Reduction& reduction) {
  const ReduceOp op = reduction.op;
  if (!std::isfinite(reduction.prescale) || !std::isfinite(reduction.postscale)) {
    return "scale factors must be finite";
  }
  if (op == ReduceOp::kAdasum && !is_real_float(reduction.dtype)) {
    return "Adasum needs real floating-point numbers";
  }
  if (is_bitwise(op) && !is_integer(reduction.dtype) && reduction.dtype != DType::kBool) {
    return "bitwise ops need integers or booleans";
  }
  if (reduction.dtype == DType::kBool) {
    if (op == ReduceOp::kAverage) return "booleans have no average";
    if (is_scaled(reduction)) return "booleans cannot be scaled";
  }
  if (is_complex(reduction.dtype) && (op == ReduceOp::kMin || op == ReduceOp::kMax)) {
    return "complex numbers have no order";
  }
  if (op == ReduceOp::kAverage && reduction.ranks < 1) return "an average needs at least one rank";
  return {};
}

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#if defined(HVD_HAS_AVX2)
  static constexpr Kernels kAvx512 = kernels_of<avx512::kSimd>("avx512");
  static constexpr Kernels kAvx2 = kernels_of<avx2::kSimd>("avx2");
  __builtin_cpu_init();
  if (has_avx512()) usable.push_back(&kAvx512);
  if (has_avx2()) usable.push_back(&kAvx2);
#elif defined(HVD_HAS_NEON)
  static constexpr Kernels kNeon = kernels_of<neon::kSimd>("neon");
  usable.push_back(&kNeon);
#endif
  static constexpr Kernels kPortable = kernels_of<portable::kSimd>("portable");
  usable.push_back(&kPortable);
  return usable;
}

}  // namespace hvd
