#pragma once

// A rule is the arithmetic of one reduction on one format's lanes. Each source goes through
// `prepare` and is folded in with `combine`; the total goes through `finish`. A rule that sets
// kRedoesOverflow also has `redo`, which replaces the results whose totals were not finite.

#include <type_traits>

#include "kernels/formats.h"
#include "kernels/job.h"

namespace hvd::HVD_ISA {

template <class F, ReduceOp Op>
struct Unscaled {
  using Format = F;
  using Lanes = typename F::Lanes;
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
struct FloatAverage : Unscaled<F, ReduceOp::kSum> {
  using Lanes = typename F::Lanes;
  using Real = std::conditional_t<sizeof(typename F::Element) == 8, double, float>;
  static constexpr bool kRedoesOverflow = !std::is_same_v<F, Float16>;

  explicit FloatAverage(const Reduction& reduction)
      : Unscaled<F, ReduceOp::kSum>(reduction),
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
  static constexpr bool kRedoesOverflow = requires(Rule rule) { rule.operand; };

  explicit Scaled(const Reduction& reduction)
      : Rule(reduction), prescale(reduction.prescale), postscale(reduction.postscale) {}

  HVD_INLINE Lanes prepare(Lanes values) const { return scale(values, prescale); }
  HVD_INLINE Lanes finish(Lanes total) const { return scale(Rule::finish(total), postscale); }

  HVD_INLINE static Lanes scale(Lanes values, double factor) {
    if constexpr (std::is_same_v<Lanes, Doubles>) {
      return values * factor;
    } else {
      return convert<Floats>(convert<WideFloats>(values) * factor);
    }
  }

  double prescale;
  double postscale;
};

// One part of the average at `offset`, computed with room to spare. Equal inputs give themselves.
template <class Format, Extent E>
[[gnu::noinline]] typename Format::Lanes roomy_average(const ReduceJob& job, size_t offset,
                                                       size_t part) {
  const Reduction& reduction = job.reduction;
  const double ranks = reduction.ranks;
  if constexpr (sizeof(typename Format::Element) < 8) {
    WideFloats sum{};
    for (size_t s = 0; s < job.source_count; ++s) {
      const Floats values = Format::unpack(load<Format, E>(job.sources[s] + offset), part);
      sum += convert<WideFloats>(values) * reduction.prescale;
    }
    return narrow_lanes<Format>(sum / ranks * reduction.postscale);
  } else {
    // Nothing is wider than float64, so this shrinks the terms by a power of two and carries the
    // sum's rounding errors along (Knuth's two-sum).
    constexpr double kRoom = 0x1p128;
    Doubles sum{};
    Doubles error{};
    for (size_t s = 0; s < job.source_count; ++s) {
      const Doubles term = load<Format, E>(job.sources[s] + offset) / kRoom * reduction.prescale;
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
