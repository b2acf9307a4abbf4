#pragma once

// What the kernels must compute, one element at a time and sharing no code with them.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "kernels/reduce.h"

namespace hvd::reference {

// One element, or one part of a complex element, in the low bytes.
using Bits = uint64_t;
__extension__ using Int128 = __int128;

inline Bits mask_of(DType dtype) { return ~Bits{0} >> (64 - 8 * size_of(dtype)); }
inline Bits sign_of(DType dtype) { return mask_of(dtype) / 2 + 1; }

inline unsigned fraction_bits(DType dtype) {
  if (size_of(dtype) == 2) return dtype == DType::kFloat16 ? 10 : 7;
  return dtype == DType::kFloat32 ? 23 : 52;
}

inline Bits infinity_of(DType dtype) { return sign_of(dtype) - (Bits{1} << fraction_bits(dtype)); }

inline bool is_nan(DType dtype, Bits bits) {
  return is_real_float(dtype) && (bits & ~sign_of(dtype)) > infinity_of(dtype);
}

inline double decode(DType dtype, Bits bits) {
  if (dtype == DType::kFloat64) return std::bit_cast<double>(bits);
  if (dtype == DType::kFloat32) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  if (dtype == DType::kBFloat16) return decode(DType::kFloat32, bits << 16U);
  if (is_nan(dtype, bits)) return NAN;
  const auto exponent = static_cast<int>(bits >> 10U & 31U);
  const auto fraction = static_cast<int>(bits & 1023U);
  double size =
      exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
  if (exponent == 31) size = INFINITY;
  return bits >= 0x8000 ? -size : size;
}

inline Bits encode(DType dtype, double value) {
  if (dtype == DType::kFloat64) return std::bit_cast<Bits>(value);
  if (dtype == DType::kFloat32) return std::bit_cast<uint32_t>(static_cast<float>(value));
  if (std::isnan(value)) return 0x7fff;
  const Bits sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isinf(value)) return sign | infinity_of(dtype);
  const int lowest = dtype == DType::kFloat16 ? -14 : -126;
  const int exponent = value == 0 ? lowest : std::max(std::ilogb(value), lowest);
  const double steps = std::nearbyint(
      std::ldexp(std::abs(value), static_cast<int>(fraction_bits(dtype)) - exponent));
  const Bits size =
      (static_cast<Bits>(exponent - lowest) << fraction_bits(dtype)) + static_cast<Bits>(steps);
  return sign | std::min(size, infinity_of(dtype));
}

inline bool is_signed(DType dtype) { return name_of(dtype).starts_with("int"); }

inline Int128 integer_of(DType dtype, Bits bits) {
  bits &= mask_of(dtype);
  return is_signed(dtype) && bits >= sign_of(dtype) ? bits - 2 * Int128{sign_of(dtype)} : bits;
}

// Right for factors that are small multiples of 1/8.
inline Int128 scale(DType dtype, Int128 value, double factor, int divisor) {
  const Int128 lowest = is_signed(dtype) ? -Int128{sign_of(dtype)} : 0;
  const double product = static_cast<double>(value) * factor;
  const bool small = std::abs(static_cast<double>(value)) < 0x1p53 && std::abs(product) < 0x1p53;
  const Int128 scaled = small ? static_cast<Int128>(product / divisor)
                              : value * static_cast<int>(factor * 8) / 8 / divisor;
  return std::clamp(scaled, lowest, lowest + mask_of(dtype));
}

inline Bits reduce_integers(const Reduction& r, const std::vector<Bits>& inputs) {
  Int128 total = 0;
  for (size_t s = 0; s < inputs.size(); ++s) {
    const Int128 x = scale(r.dtype, integer_of(r.dtype, inputs[s]), r.prescale, 1);
    if (s == 0 || r.op == ReduceOp::kAverage) {
      total += x;
    } else if (r.op == ReduceOp::kSum) {
      total = integer_of(r.dtype, static_cast<Bits>(total + x));
    } else if (r.op == ReduceOp::kProduct) {
      total = integer_of(r.dtype, static_cast<Bits>(total) * static_cast<Bits>(x));
    } else {
      total = r.op == ReduceOp::kMin ? std::min(total, x) : std::max(total, x);
    }
  }
  const int divisor = r.op == ReduceOp::kAverage ? r.ranks : 1;
  return static_cast<Bits>(scale(r.dtype, total, r.postscale, divisor)) & mask_of(r.dtype);
}

inline Bits reduce_bools(ReduceOp op, const std::vector<Bits>& inputs) {
  const auto zeros = static_cast<size_t>(std::count(inputs.begin(), inputs.end(), 0));
  return (op == ReduceOp::kSum || op == ReduceOp::kMax ? zeros < inputs.size() : zeros == 0) ? 1
                                                                                             : 0;
}

// Any result from `low` to `high` is right. They differ only for an average that had to be redone.
struct Expected {
  Bits low;
  Bits high;
};

inline Expected roomy_average(const Reduction& r, const std::vector<Bits>& inputs) {
  static_assert(std::numeric_limits<long double>::max_exponent > 1024);
  long double sum = 0;
  long double slack = 0;
  for (const Bits bits : inputs) {
    const long double x = static_cast<long double>(decode(r.dtype, bits)) * r.prescale;
    sum += x;
    if (std::isfinite(x)) slack += std::abs(x) * 0x1p-50L;
  }
  if (r.postscale < 0) slack = -slack;
  return {encode(r.dtype, static_cast<double>((sum - slack) / r.ranks * r.postscale)),
          encode(r.dtype, static_cast<double>((sum + slack) / r.ranks * r.postscale))};
}

template <class Real>
Expected reduce_floats(const Reduction& r, const std::vector<Bits>& inputs) {
  Real total = 0;
  for (size_t s = 0; s < inputs.size(); ++s) {
    const auto x = static_cast<Real>(decode(r.dtype, inputs[s]) * r.prescale);
    if (s == 0) {
      total = x;
    } else if (r.op == ReduceOp::kSum || r.op == ReduceOp::kAverage) {
      total += x;
    } else if (r.op == ReduceOp::kProduct) {
      total *= x;
    } else if (!std::isnan(total)) {
      total = r.op == ReduceOp::kMin ? std::min(x, total) : std::max(x, total);
    }
  }
  if (r.op == ReduceOp::kAverage) {
    if (!std::isfinite(total)) return roomy_average(r, inputs);
    total /= static_cast<Real>(r.ranks);
  }
  const Bits bits = encode(r.dtype, static_cast<Real>(total * r.postscale));
  return {bits, bits};
}

template <class Real>
Bits multiply_complex(const Reduction& r, const std::vector<std::vector<Bits>>& sources,
                      size_t index) {
  const DType part = part_of(r.dtype);
  Real real = 0;
  Real imag = 0;
  for (size_t s = 0; s < sources.size(); ++s) {
    const auto x = static_cast<Real>(decode(part, sources[s][index / 2 * 2]) * r.prescale);
    const auto y = static_cast<Real>(decode(part, sources[s][index / 2 * 2 + 1]) * r.prescale);
    // Volatile, so that no compiler fuses a product into its sum.
    const volatile Real products[] = {real * x, imag * y, real * y, imag * x};
    real = s == 0 ? x : products[0] - products[1];
    imag = s == 0 ? y : products[2] + products[3];
  }
  return encode(part, (index % 2 == 0 ? real : imag) * r.postscale);
}

inline Expected reduce(Reduction r, const std::vector<std::vector<Bits>>& sources, size_t index) {
  const auto exactly = [](Bits bits) { return Expected{bits, bits}; };
  if (is_complex(r.dtype) && r.op == ReduceOp::kProduct) {
    return exactly(r.dtype == DType::kComplex64 ? multiply_complex<float>(r, sources, index)
                                                : multiply_complex<double>(r, sources, index));
  }
  std::vector<Bits> inputs(sources.size());
  for (size_t s = 0; s < sources.size(); ++s) inputs[s] = sources[s][index];
  r.dtype = part_of(r.dtype);
  if (r.dtype == DType::kBool) return exactly(reduce_bools(r.op, inputs));
  if (is_integer(r.dtype)) return exactly(reduce_integers(r, inputs));
  return r.dtype == DType::kFloat64 ? reduce_floats<double>(r, inputs)
                                    : reduce_floats<float>(r, inputs);
}

// Equal bits, except that NaNs are all alike.
inline bool same(DType part, Bits a, Bits b) {
  return a == b || (is_nan(part, a) && is_nan(part, b));
}

inline bool accepts(DType part, Expected expected, Bits bits) {
  if (expected.low == expected.high || is_nan(part, expected.low))
    return same(part, expected.low, bits);
  const double value = decode(part, bits);
  return decode(part, expected.low) <= value && value <= decode(part, expected.high);
}

}  // namespace hvd::reference
