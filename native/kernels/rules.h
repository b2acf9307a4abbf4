#pragma once

// A rule is the arithmetic of one reduction on one format's lanes. Each source goes through
// `prepare` and is folded in with `combine`; the total goes through `finish`. If a rule sets
// kRedoesOverflow, the results whose totals are not finite come from `roomy_average` instead.

#include <type_traits>

#include "kernels/formats.h"
#include "kernels/implementations.h"

namespace hvd::HVD_ISA {

template <class F, ReduceOp Op>
struct Unscaled {
  using Format = F;
  using Lanes = typename F::Lanes;
  static constexpr ReduceOp kOp = Op;
  static constexpr bool kRedoesOverflow = false;

  explicit Unscaled(const Reduction& /*reduction*/) {}

  HVD_INLINE static Lanes prepare(Lanes values) { return values; }
  HVD_INLINE static Lanes finish(Lanes total) { return total; }

  // A comparison with NaN is false, which passes on b's; a's needs its own test.
  HVD_INLINE static Lanes combine(Lanes a, Lanes b) {
    if constexpr (Op == ReduceOp::kMin) {
      return is_nan(a) ? a : (a < b ? a : b);
    } else if constexpr (Op == ReduceOp::kMax) {
      return is_nan(a) ? a : (a > b ? a : b);
    } else if constexpr (Op == ReduceOp::kProduct) {
      return a * b;
    } else {
      return a + b;
    }
  }
};

// Max of the bytes is "or", and Min is "and".
template <ReduceOp Op>
struct Logical : Unscaled<Plain<uint8_t>, Op> {
  using Lanes = Vec<uint8_t>;
  using Unscaled<Plain<uint8_t>, Op>::Unscaled;

  HVD_INLINE static Lanes finish(Lanes total) { return bits_as<Lanes>(total != 0) & 1; }
};

// Where the dividend is exact in floating point, the quotient never rounds up to an integer, so
// truncating it is exact.
template <class T>
struct IntegerAverage
    : Unscaled<std::conditional_t<sizeof(T) == 4, IntegerAsDouble<T>, SmallInteger<T>>,
               ReduceOp::kSum> {
  using Lanes = typename IntegerAverage::Format::Lanes;

  explicit IntegerAverage(const Reduction& reduction)
      : IntegerAverage::Unscaled(reduction), ranks(reduction.ranks) {}

  HVD_INLINE Lanes finish(Lanes total) const {
    if constexpr (sizeof(T) == 4) {
      return total / ranks;
    } else {
      return convert<Lanes>(convert<Floats>(total) / static_cast<float>(ranks));
    }
  }

  double ranks;
};

// For ranks that are a power of two, multiplying gives the quotient's bits in less time.
enum class Division : uint8_t { kTrue, kByReciprocal };

template <class F, Division D>
struct FloatAverage : Unscaled<F, ReduceOp::kAverage> {
  using Lanes = typename F::Lanes;
  using Real = std::conditional_t<sizeof(typename F::Element) == 8, double, float>;
  // No sum of unscaled float16 values overflows float32.
  static constexpr bool kRedoesOverflow = !std::is_same_v<F, Float16>;

  explicit FloatAverage(const Reduction& reduction)
      : Unscaled<F, ReduceOp::kAverage>(reduction),
        operand(static_cast<Real>(D == Division::kTrue ? reduction.ranks : 1.0 / reduction.ranks)) {
  }

  HVD_INLINE Lanes finish(Lanes total) const {
    return D == Division::kTrue ? total / operand : total * operand;
  }

  Real operand;
};

// Adds the scale factors to a floating rule. They multiply in float64, because one may be outside
// float32's range while its products are not.
template <class Rule>
struct Scaled : Rule {
  using Lanes = typename Rule::Lanes;
  static constexpr bool kRedoesOverflow = Rule::kOp == ReduceOp::kAverage;

  explicit Scaled(const Reduction& reduction)
      : Rule(reduction), prescale(reduction.prescale), postscale(reduction.postscale) {}

  HVD_INLINE Lanes prepare(Lanes values) const { return scale(values, prescale); }
  HVD_INLINE Lanes finish(Lanes total) const { return scale(Rule::finish(total), postscale); }

  HVD_INLINE static Lanes scale(Lanes values, double factor) {
    if constexpr (std::is_same_v<Lanes, Doubles>) {
      return values * factor;
    } else {
      if (factor == 1.0) return values;
      const WideFloats wide = to_float64(values);
      return from_float64({wide.low * factor, wide.high * factor});
    }
  }

  double prescale;
  double postscale;
};

// One part of the average at `offset`, computed with room to spare. Equal inputs give themselves.
// The room suffices for any prescale below 2^96.
template <class Format, Extent E>
[[gnu::noinline]] typename Format::Lanes roomy_average(const ReduceArguments& args, size_t offset,
                                                       size_t part) {
  const Reduction& reduction = args.reduction;
  const double ranks = reduction.ranks;
  if constexpr (sizeof(typename Format::Element) < 8) {
    WideFloats sum{};
    for (size_t s = 0; s < args.source_count; ++s) {
      const WideFloats wide =
          to_float64(Format::unpack(load<Format, E>(args.sources[s] + offset), part));
      sum.low += wide.low * reduction.prescale;
      sum.high += wide.high * reduction.prescale;
    }
    return narrow_lanes<Format>(
        {sum.low / ranks * reduction.postscale, sum.high / ranks * reduction.postscale});
  } else {
    // Nothing is wider than float64, so this shrinks the terms by a power of two and carries the
    // sum's rounding errors along (Knuth's two-sum).
    constexpr double kRoom = 0x1p128;
    Doubles sum{};
    Doubles error{};
    for (size_t s = 0; s < args.source_count; ++s) {
      const Doubles term = load<Format, E>(args.sources[s] + offset) / kRoom * reduction.prescale;
      const Doubles next = sum + term;
      const Doubles added = next - sum;
      error += (sum - (next - added)) + (term - added);
      sum = next;
    }
    // A quotient cut to 22 bits times any int is exact, and so is the remainder.
    const auto head = bits_as<Doubles>(bits_as<Vec<uint64_t>>(sum / ranks) >> 31 << 31);
    const Doubles mean = head + ((sum - head * ranks) + error) / ranks;
    return (is_finite(sum) ? mean : sum) * reduction.postscale * kRoom;
  }
}

}  // namespace hvd::HVD_ISA
