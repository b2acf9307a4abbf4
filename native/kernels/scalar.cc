#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <type_traits>

#include "kernels/implementations.h"

namespace hvd::scalar {
namespace {

__extension__ using Int128 = __int128;
__extension__ using UInt128 = unsigned __int128;

template <class T>
T load(const std::byte* data, size_t index) {
  T value;
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void store(const ReduceArguments& args, size_t index, T value) {
  std::memcpy(args.out + index * sizeof(T), &value, sizeof(T));
  if (args.copy != nullptr) std::memcpy(args.copy + index * sizeof(T), &value, sizeof(T));
}

template <class T, class Wide>
T saturate(Wide value) {
  using Limits = std::numeric_limits<T>;
  return static_cast<T>(std::clamp<Wide>(value, Limits::min(), Limits::max()));
}

UInt128 magnitude(Int128 value) { return static_cast<UInt128>(value < 0 ? -value : value); }

// NOLINTBEGIN(bugprone-signed-bitwise): C++20 defines these as two's complement.

// Divides by multiplying with a reciprocal, and truncates toward zero.
class Divisor {
 public:
  explicit Divisor(int divisor)
      : divisor_(static_cast<uint64_t>(divisor)), reciprocal_(~uint64_t{0} / divisor_) {}

  // Needs |value| < 2^96.
  Int128 divide(Int128 value) const {
    // Signs are as good as random, so they are removed and restored without a branch.
    const Int128 sign = value >> 127;
    const Int128 dividend = (value ^ sign) - sign;
    if (dividend >> 64 == 0) return (divide_word(static_cast<uint64_t>(dividend)) ^ sign) - sign;
    const auto top = static_cast<uint64_t>(dividend >> 32);
    const uint64_t high = divide_word(top);
    const uint64_t rest = (top - high * divisor_) << 32 | static_cast<uint32_t>(dividend);
    return ((Int128{high} << 32 | divide_word(rest)) ^ sign) - sign;
  }

 private:
  uint64_t divide_word(uint64_t value) const {
    // The estimate is right, or one too small.
    const auto estimate = static_cast<uint64_t>(UInt128{value} * reciprocal_ >> 64);
    return estimate + (value - estimate * divisor_ >= divisor_ ? 1 : 0);
  }

  uint64_t divisor_;
  uint64_t reciprocal_;
};

// floor(value * factor) without rounding, for a factor >= 0 and a product below 2^127.
// NOLINTNEXTLINE(bugprone-easily-swappable-parameters)
UInt128 multiply_exactly(UInt128 value, double factor) {
  int exponent = 0;
  const auto mantissa = static_cast<uint64_t>(std::frexp(factor, &exponent) * 0x1p53);
  const int shift = 53 - exponent;
  if (shift <= 0) return value * mantissa << -shift;
  const UInt128 low = UInt128{static_cast<uint64_t>(value)} * mantissa;
  const UInt128 high = (value >> 64) * mantissa + (low >> 64);
  if (shift < 64) return high << (64 - shift) | static_cast<uint64_t>(low) >> shift;
  return shift < 192 ? high >> (shift - 64) : 0;
}

// Returns something beyond 64 bits where the true result is.
[[gnu::noinline]] Int128 scale_exactly(Int128 value, double factor, int divisor) {
  const double estimate = std::abs(static_cast<double>(value) * factor) / divisor;
  const Int128 result =
      estimate >= 0x1p65
          ? Int128{1} << 65
          : static_cast<Int128>(multiply_exactly(magnitude(value), std::abs(factor))) / divisor;
  return (value < 0) == (factor < 0) ? result : -result;
}

// NOLINTEND(bugprone-signed-bitwise)

// value * factor / divisor, truncated and saturated. Float64 serves as far as it holds every
// integer, so that 10 * 0.3 is 3 for all dtypes; beyond that the arithmetic is exact.
template <class T>
[[gnu::always_inline]] inline T scale(Int128 value, double factor, int divisor) {
  constexpr int64_t kLimit = uint64_t{1} << 53U;
  if (value > -kLimit && value < kLimit) {
    const double product = static_cast<double>(static_cast<int64_t>(value)) * factor;
    if (std::abs(product) < 0x1p53) {
      using Wide = std::conditional_t<std::is_same_v<T, uint64_t>, Int128, int64_t>;
      return saturate<T, Wide>(static_cast<int64_t>(divisor == 1 ? product : product / divisor));
    }
  }
  return saturate<T>(scale_exactly(value, factor, divisor));
}

// The arguments come by value here and below, so that stores to `out` cannot alias them.
template <class T>
void average(const ReduceArguments args) {
  const Divisor ranks(args.reduction.ranks);
  for (size_t i = 0; i < args.count; ++i) {
    Int128 sum = 0;
    for (size_t s = 0; s < args.source_count; ++s) sum += load<T>(args.sources[s], i);
    store(args, i, saturate<T>(ranks.divide(sum)));
  }
}

template <class T>
Int128 combine(ReduceOp op, Int128 a, T b) {
  switch (op) {
    case ReduceOp::kAverage:
      return a + b;
    case ReduceOp::kMin:
      return std::min<Int128>(a, b);
    case ReduceOp::kMax:
      return std::max<Int128>(a, b);
    case ReduceOp::kProduct:
      return static_cast<T>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
    default:
      return static_cast<T>(a + b);
  }
}

template <class T>
void reduce_scaled(const ReduceArguments args) {
  const Reduction& reduction = args.reduction;
  const int divisor = reduction.op == ReduceOp::kAverage ? reduction.ranks : 1;
  const Divisor exact(divisor);
  for (size_t i = 0; i < args.count; ++i) {
    Int128 total = 0;
    for (size_t s = 0; s < args.source_count; ++s) {
      T value = load<T>(args.sources[s], i);
      if (reduction.prescale != 1.0) value = scale<T>(value, reduction.prescale, 1);
      total = s == 0 ? value : combine(reduction.op, total, value);
    }
    if (reduction.postscale != 1.0) {
      store(args, i, scale<T>(total, reduction.postscale, divisor));
    } else {
      store(args, i, saturate<T>(divisor == 1 ? total : exact.divide(total)));
    }
  }
}

template <class T>
void reduce_as(const ReduceArguments& args) {
  const Reduction& reduction = args.reduction;
  if (reduction.op == ReduceOp::kAverage && reduction.prescale == 1.0 &&
      reduction.postscale == 1.0) {
    average<T>(args);
  } else {
    reduce_scaled<T>(args);
  }
}

template <class T>
struct Complex {
  T real;
  T imag;

  Complex scaled(double factor) const {
    if (factor == 1.0) return *this;
    return {static_cast<T>(real * factor), static_cast<T>(imag * factor)};
  }
};

// The textbook formula, as in NumPy; std::complex would call a library to recover infinities.
template <class T>
void multiply_as(const ReduceArguments args) {
  const Reduction& reduction = args.reduction;
  for (size_t i = 0; i < args.count; ++i) {
    auto a = load<Complex<T>>(args.sources[0], i).scaled(reduction.prescale);
    for (size_t s = 1; s < args.source_count; ++s) {
      const auto b = load<Complex<T>>(args.sources[s], i).scaled(reduction.prescale);
      a = {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
    }
    store(args, i, a.scaled(reduction.postscale));
  }
}

// By blocks, because `out` may be any of the sources.
void combine_bytes(const ReduceArguments& args, auto combine) {
  const size_t total = args.count * size_of(args.reduction.dtype);
  std::array<std::byte, 1024> block;
  for (size_t at = 0; at < total; at += block.size()) {
    const size_t bytes = std::min(block.size(), total - at);
    std::memcpy(block.data(), args.sources[0] + at, bytes);
    for (size_t s = 1; s < args.source_count; ++s) {
      const std::byte* const source = args.sources[s] + at;
      std::transform(source, source + bytes, block.data(), block.data(), combine);
    }
    std::memcpy(args.out + at, block.data(), bytes);
    if (args.copy != nullptr) std::memcpy(args.copy + at, block.data(), bytes);
  }
}

}  // namespace

void combine_bits(const ReduceArguments& args) {
  if (args.reduction.op == ReduceOp::kAnd) return combine_bytes(args, std::bit_and());
  if (args.reduction.op == ReduceOp::kOr) return combine_bytes(args, std::bit_or());
  combine_bytes(args, std::bit_xor());
}

void reduce_integers(const ReduceArguments& args) {
  switch (args.reduction.dtype) {
    case DType::kInt8:
      return reduce_as<int8_t>(args);
    case DType::kUInt8:
      return reduce_as<uint8_t>(args);
    case DType::kInt16:
      return reduce_as<int16_t>(args);
    case DType::kUInt16:
      return reduce_as<uint16_t>(args);
    case DType::kInt32:
      return reduce_as<int32_t>(args);
    case DType::kUInt32:
      return reduce_as<uint32_t>(args);
    case DType::kInt64:
      return reduce_as<int64_t>(args);
    default:
      return reduce_as<uint64_t>(args);
  }
}

void multiply_complex(const ReduceArguments& args) {
  if (args.reduction.dtype == DType::kComplex64) {
    multiply_as<float>(args);
  } else {
    multiply_as<double>(args);
  }
}

}  // namespace hvd::scalar
