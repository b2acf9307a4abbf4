// Compiled once for each instruction set; implementations.h says what it may call.
//
// A reduction makes one pass. A step reads the same few vectors of every source into registers,
// and stores only after the last read, so an output may be a source. Steps cover a block of
// vectors while they can, then one vector, then one element.

#include "kernels/copies.h"
#include "kernels/implementations.h"
#include "kernels/prefetch.h"
#include "kernels/rules.h"

namespace hvd::HVD_ISA {
namespace {

// Adds pairwise, because a long chain of dependent additions would hold up the step.
template <size_t Count, class Lanes>
HVD_INLINE Lanes sum_of(const Lanes* values) {
  if constexpr (Count == 1) {
    return values[0];
  } else {
    return sum_of<Count / 2>(values) + sum_of<Count - Count / 2>(values + Count / 2);
  }
}

// In registers, where the stores cannot be taken to have changed them.
struct FirstSources {
  const std::byte* first;
  const std::byte* second;  // null if there is none
};

// Whether the step was done: one of several vectors leaves non-finite totals to smaller steps.
// `Pair` says that there are two sources, where a loop over them would be half of the work.
// `args` is a copy of `original` whose address is never taken, so that it can live in registers.
template <size_t Vectors, Extent E, bool Pair = false, class Rule>
// NOLINTNEXTLINE(bugprone-easily-swappable-parameters)
HVD_INLINE bool step(const Rule& rule, const ReduceArguments& args, const ReduceArguments& original,
                     FirstSources known, size_t offset) {
  using Format = typename Rule::Format;
  using Lanes = typename Format::Lanes;
  constexpr size_t kParts = Format::kParts;
  constexpr size_t kTotals = Vectors * kParts;
  constexpr size_t kStride = sizeof(typename Format::Packed);

  const auto read = [&](const std::byte* source, size_t t) __attribute__((always_inline)) {
    const auto packed = load<Format, E>(source + offset + t / kParts * kStride);
    return rule.prepare(Format::unpack(packed, t % kParts));
  };
  Lanes totals[kTotals];
  if constexpr (Pair) {
    HVD_UNROLL
    for (size_t t = 0; t < kTotals; ++t) {
      totals[t] = rule.combine(read(known.first, t), read(known.second, t));
    }
  } else {
    HVD_UNROLL
    for (size_t t = 0; t < kTotals; ++t) totals[t] = read(known.first, t);
    for (size_t s = 1; s < args.source_count; ++s) {
      const std::byte* const source = args.sources[s];
      HVD_UNROLL
      for (size_t t = 0; t < kTotals; ++t) totals[t] = rule.combine(totals[t], read(source, t));
    }
  }

  // This sum can raise a false alarm, which costs time and changes no result.
  const bool redo = Rule::kRedoesOverflow && any_bit(nan_unless_finite(sum_of<kTotals>(totals)));
  if (Vectors > 1 && redo) return false;

  typename Format::Packed packed[Vectors];
  HVD_UNROLL
  for (size_t v = 0; v < Vectors; ++v) {
    Lanes results[kParts];
    HVD_UNROLL
    for (size_t p = 0; p < kParts; ++p) {
      results[p] = rule.finish(totals[v * kParts + p]);
      if constexpr (Rule::kRedoesOverflow && Vectors == 1) {
        if (redo) [[unlikely]] {
          const Lanes roomy = roomy_average<Format, E>(original, offset, p);
          results[p] = is_finite(totals[p]) ? results[p] : roomy;
        }
      }
    }
    packed[v] = Format::pack(results);
    store<Format, E>(args.out + offset + v * kStride, packed[v]);
  }
  if (args.copy != nullptr) {
    if (Vectors > 1 && args.claims_copy &&
        offset + kPrefetchAhead < args.count * sizeof(typename Format::Element)) {
      prefetch_for_writing(args.copy + offset, kPrefetchAhead, Vectors * kStride);
    }
    HVD_UNROLL
    for (size_t v = 0; v < Vectors; ++v)
      store<Format, E>(args.copy + offset + v * kStride, packed[v]);
  }
  return true;
}

template <class Rule>
[[gnu::noinline]] void run(const ReduceArguments& original) {
  using Format = typename Rule::Format;
  constexpr size_t kElement = sizeof(typename Format::Element);
  constexpr size_t kVector = sizeof(typename Format::Packed);
  // Floats get a loop for two sources. For all types, the code would be huge.
  constexpr bool kIsWideFloat = std::is_floating_point_v<typename Format::Element>;
  constexpr bool kIsUsual =
      kIsWideFloat || std::is_same_v<Format, Float16> || std::is_same_v<Format, BFloat16>;
  constexpr size_t kBlockVectors = kIsWideFloat
                                       ? (kVector == 64 ? 4 : 8)
                                       : (Format::kParts == 4 ? 2 : 4 * kVectorBytes / kVector);
  constexpr size_t kBlock = kBlockVectors * kVector;
  static_assert(kCopyBlock % kBlock == 0);  // Longer ones are slower on another core's lines.

  const ReduceArguments args = original;
  const FirstSources known{args.sources[0], args.source_count > 1 ? args.sources[1] : nullptr};
  const Rule rule(args.reduction);
  const size_t bytes = args.count * kElement;
  size_t offset = 0;
  size_t copied = 0;
  size_t cold_sources = 0;
  for (size_t c = 0; c < args.copy_count; ++c) {
    if (args.copies[c].cold) cold_sources = args.source_count;
  }
  const auto run_blocks = [&]<bool Pair>() __attribute__((always_inline)) {
    while (bytes - offset >= kBlock &&
           step<kBlockVectors, Extent::kVector, Pair>(rule, args, original, known, offset)) {
      offset += kBlock;
      if (args.copy_count == 0 || offset - copied < kCopyBlock) continue;
      for (size_t s = 0; s < cold_sources; ++s) {
        prefetch_for_reading(args.sources[s] + offset, kCopyBlock);
      }
      copy_block_of_each<kCopyBlock>(args.copies, args.copy_count, copied);
      copied += kCopyBlock;
    }
  };
  while (bytes - offset >= kVector) {
    if constexpr (kIsUsual) {
      if (args.source_count == 2) run_blocks.template operator()<true>();
    }
    if (!kIsUsual || args.source_count != 2) run_blocks.template operator()<false>();
    for (size_t v = 0; v < kBlockVectors && bytes - offset >= kVector; ++v, offset += kVector) {
      step<1, Extent::kVector>(rule, args, original, known, offset);
    }
  }
  for (; offset < bytes; offset += kElement)
    step<1, Extent::kElement>(rule, args, original, known, offset);
  for (size_t c = 0; c < args.copy_count; ++c) copy_part(args.copies[c], copied, bytes);
}

void reduce_bools(const ReduceArguments& args) {
  if (args.reduction.op == ReduceOp::kSum || args.reduction.op == ReduceOp::kMax) {
    run<Logical<ReduceOp::kMax>>(args);
  } else {
    run<Logical<ReduceOp::kMin>>(args);
  }
}

template <class T>
void reduce_integers(const ReduceArguments& args) {
  using Wrapping = Plain<std::make_unsigned_t<T>>;
  switch (args.reduction.op) {
    case ReduceOp::kAverage:
      if constexpr (sizeof(T) < 8) run<IntegerAverage<T>>(args);
      return;
    case ReduceOp::kMin:
      return run<Unscaled<Plain<T>, ReduceOp::kMin>>(args);
    case ReduceOp::kMax:
      return run<Unscaled<Plain<T>, ReduceOp::kMax>>(args);
    case ReduceOp::kProduct:
      return run<Unscaled<Wrapping, ReduceOp::kProduct>>(args);
    default:
      return run<Unscaled<Wrapping, ReduceOp::kSum>>(args);
  }
}

template <class Rule>
void run_scaled(const ReduceArguments& args) {
  if (args.reduction.prescale == 1.0 && args.reduction.postscale == 1.0) {
    run<Rule>(args);
  } else {
    run<Scaled<Rule>>(args);
  }
}

template <class Format>
void reduce_floats(const ReduceArguments& args) {
  const Reduction& reduction = args.reduction;
  const auto ranks = static_cast<unsigned>(reduction.ranks);
  switch (reduction.op) {
    case ReduceOp::kAverage:
      if (reduction.prescale == 1.0 && reduction.postscale == 1.0 && (ranks & (ranks - 1)) == 0) {
        return run<FloatAverage<Format, Division::kByReciprocal>>(args);
      }
      return run_scaled<FloatAverage<Format, Division::kTrue>>(args);
    case ReduceOp::kMin:
      return run_scaled<Unscaled<Format, ReduceOp::kMin>>(args);
    case ReduceOp::kMax:
      return run_scaled<Unscaled<Format, ReduceOp::kMax>>(args);
    case ReduceOp::kProduct:
      return run_scaled<Unscaled<Format, ReduceOp::kProduct>>(args);
    default:
      return run_scaled<Unscaled<Format, ReduceOp::kSum>>(args);
  }
}

void reduce(const ReduceArguments& args) {
  switch (args.reduction.dtype) {
    case DType::kBool:
      return reduce_bools(args);
    case DType::kInt8:
      return reduce_integers<int8_t>(args);
    case DType::kUInt8:
      return reduce_integers<uint8_t>(args);
    case DType::kInt16:
      return reduce_integers<int16_t>(args);
    case DType::kUInt16:
      return reduce_integers<uint16_t>(args);
    case DType::kInt32:
      return reduce_integers<int32_t>(args);
    case DType::kUInt32:
      return reduce_integers<uint32_t>(args);
    case DType::kInt64:
      return reduce_integers<int64_t>(args);
    case DType::kUInt64:
      return reduce_integers<uint64_t>(args);
    case DType::kFloat16:
      return reduce_floats<Float16>(args);
    case DType::kBFloat16:
      return reduce_floats<BFloat16>(args);
    case DType::kFloat32:
      return reduce_floats<Plain<float>>(args);
    default:
      return reduce_floats<Plain<double>>(args);
  }
}

// Calls visit.operator()<Format, Extent>(index) for each vector, then for each element left.
template <class Format, class Visit>
HVD_INLINE void walk_as(size_t count, Visit visit) {
  constexpr size_t kLanes = sizeof(typename Format::Packed) / sizeof(typename Format::Element);
  size_t i = 0;
  for (; count - i >= kLanes; i += kLanes) visit.template operator()<Format, Extent::kVector>(i);
  for (; i < count; ++i) visit.template operator()<Format, Extent::kElement>(i);
}

template <class Visit>
HVD_INLINE void walk(DType dtype, size_t count, Visit visit) {
  switch (dtype) {
    case DType::kFloat16:
      return walk_as<Float16>(count, visit);
    case DType::kBFloat16:
      return walk_as<OrderedBFloat16>(count, visit);
    case DType::kFloat32:
      return walk_as<Plain<float>>(count, visit);
    default:
      return walk_as<Plain<double>>(count, visit);
  }
}

bool all_finite(DType dtype, const std::byte* data, size_t count) {
  Words seen{};
  walk(dtype, count, [&]<class Format, Extent E>(size_t i) {
    const auto packed = load<Format, E>(data + i * sizeof(typename Format::Element));
    seen |= bits_as<Words>(nan_unless_finite(Format::unpack(packed, 0)));
  });
  return !any_bit(seen);
}

void copy_doubles(void* out, const void* data, size_t count) {
  if (count != 0) __builtin_memmove(out, data, count * sizeof(double));
}

void widen(DType dtype, const std::byte* data, double* out, size_t count) {
  if (dtype == DType::kFloat64) return copy_doubles(out, data, count);
  walk(dtype, count, [=]<class Format, Extent E>(size_t i) {
    if constexpr (std::is_same_v<typename Format::Lanes, Floats>) {
      const auto packed = load<Format, E>(data + i * sizeof(typename Format::Element));
      const WideFloats wide = to_float64(Format::unpack(packed, 0));
      auto* target = reinterpret_cast<std::byte*>(out + i);
      store<Plain<double>, E>(target, wide.low);
      if constexpr (E == Extent::kVector) store<Plain<double>>(target + kVectorBytes, wide.high);
    }
  });
}

void narrow(DType dtype, const double* data, std::byte* out, size_t count) {
  if (dtype == DType::kFloat64) return copy_doubles(out, data, count);
  walk(dtype, count, [=]<class Format, Extent E>(size_t i) {
    if constexpr (std::is_same_v<typename Format::Lanes, Floats>) {
      const auto* source = reinterpret_cast<const std::byte*>(data + i);
      WideFloats wide{load<Plain<double>, E>(source), {}};
      if constexpr (E == Extent::kVector) wide.high = load<Plain<double>>(source + kVectorBytes);
      const Floats lanes = narrow_lanes<Format>(wide);
      store<Format, E>(out + i * sizeof(typename Format::Element), Format::pack(&lanes));
    }
  });
}

// Each word of a stripe has a lane of its own, whatever the vector width. Every step is a bijection
// of the lane, so a change to a single word always shows.
uint64_t checksum(const std::byte* data, size_t bytes) {
  constexpr size_t kStripe = 512;
  constexpr size_t kVectors = kStripe / kVectorBytes;
  Words lanes[kVectors] = {};  // NOLINT(modernize-avoid-c-arrays)
  const auto absorb = [&](const std::byte* stripe) {
    _Pragma("GCC unroll 32") for (size_t i = 0; i < kVectors; ++i) {
      Words word;
      __builtin_memcpy(&word, stripe + i * kVectorBytes, kVectorBytes);
      word = (lanes[i] ^ word) * 0x9E3779B1U;
      lanes[i] = (word ^ (word >> 15U)) * 0x85EBCA6BU + 1U;
    }
  };
  size_t offset = 0;
  for (; offset + kStripe <= bytes; offset += kStripe) absorb(data + offset);
  if (offset < bytes) {
    std::byte tail[kStripe] = {};  // NOLINT(modernize-avoid-c-arrays)
    __builtin_memcpy(tail, data + offset, bytes - offset);
    absorb(tail);
  }
  uint64_t pairs[kStripe / sizeof(uint64_t)];  // NOLINT(modernize-avoid-c-arrays)
  __builtin_memcpy(pairs, lanes, kStripe);
  uint64_t sum = bytes;
  for (const uint64_t pair : pairs) {
    sum = (sum ^ pair) * 0x9E3779B97F4A7C15U;
    sum ^= sum >> 32U;
  }
  return sum;
}

}  // namespace

constinit const SimdKernels kSimd{reduce, copy_together, all_finite, widen, narrow, checksum};

}  // namespace hvd::HVD_ISA
