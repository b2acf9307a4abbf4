#include <cfenv>
#include <random>
#include <set>
#include <string>

#include "kernels/reduce.h"
#include "tests/check.h"
#include "tests/kernels_reference.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace hvd {
namespace {

using namespace reference;
using enum DType;
using enum ReduceOp;
using Column = std::vector<Bits>;
using Random = std::mt19937_64;

constexpr std::array kFloats{kFloat16, kBFloat16, kFloat32, kFloat64};
// Whole blocks, single vectors and a tail, in every set and dtype.
constexpr size_t kLong = 359;

Random seeded() { return Random(1); }  // NOLINT(bugprone-random-generator-seed)

// Ends where its allocation ends, so that a sanitizer sees any overrun.
class Buffer {
 public:
  Buffer(DType part, const Column& values, size_t misalignment = 1)
      : size_(size_of(part)), start_(misalignment), bytes_(start_ + values.size() * size_) {
    for (size_t i = 0; i < values.size(); ++i) std::memcpy(data() + i * size_, &values[i], size_);
  }

  std::byte* data() { return bytes_.data() + start_; }

  Column values() {
    Column all((bytes_.size() - start_) / size_);
    for (size_t i = 0; i < all.size(); ++i) std::memcpy(&all[i], data() + i * size_, size_);
    return all;
  }

 private:
  size_t size_;
  size_t start_;
  std::vector<std::byte> bytes_;
};

// `layout` picks the alignments, whether there is a copy, and which outputs are also sources.
Column run(const Kernels& kernels, const Reduction& r, const std::vector<Column>& columns,
           size_t layout = 0) {
  const DType part = part_of(r.dtype);
  const size_t n = columns.size();
  std::vector<Buffer> buffers;
  buffers.reserve(n + 2);
  std::vector<const std::byte*> sources(n);
  for (size_t s = 0; s < n; ++s) {
    sources[s] = buffers.emplace_back(part, columns[s], (layout + s) % 17).data();
  }
  buffers.emplace_back(part, Column(columns[0].size(), 0x55), layout % 7);
  buffers.emplace_back(part, Column(columns[0].size(), 0x55), layout % 5);
  Buffer& out = buffers[layout % 2 == 0 ? n : layout / 6 % n];
  Buffer& copy = buffers[layout % 3 == 1 ? n + 1 : layout / 66 % n];
  const bool copies = layout % 3 != 0;
  kernels.reduce(r, sources, out.data(), copies ? copy.data() : nullptr,
                 columns[0].size() * size_of(part) / size_of(r.dtype));
  if (copies) CHECK(copy.values() == out.values());
  for (size_t s = 0; s < n; ++s) {
    const bool written = &buffers[s] == &out || (copies && &buffers[s] == &copy);
    CHECK(written || buffers[s].values() == columns[s]);
  }
  return out.values();
}

void fail(const Kernels& kernels, const Reduction& r, size_t sources, const std::string& what) {
  std::ostringstream text;
  text << kernels.name << ' ' << name_of(r.dtype) << ' ' << name_of(r.op) << " of " << sources
       << " sources, " << r.ranks << " ranks, scales " << r.prescale << " and " << r.postscale
       << ": " << what;
  test::check(false, text.str(), __FILE__, __LINE__);
}

// Each column keeps to one kind, or else one NaN or zero among many sources would hide the rest.
Bits draw(DType part, size_t kind, Random& random) {
  const Bits noise = random() & mask_of(part);
  const Bits sign = sign_of(part);
  if (part == kBool) return kind % 2 == 0 ? noise | 2U : noise & random() & random() & random();
  if (kind == 0) return noise;
  if (is_integer(part)) {
    const std::array<Bits, 6> edges{0, 1, sign, sign - 1, mask_of(part), mask_of(part) - 1};
    return kind == 1 ? edges[noise % edges.size()] : (noise % 41 - 20) & mask_of(part);
  }
  const Bits infinity = infinity_of(part);
  const std::array<Bits, 6> edges{0, 1, infinity - 1, infinity - 1, infinity, infinity + 1};
  const Bits fraction = noise % (Bits{1} << fraction_bits(part));
  if (kind == 1) return (noise & sign) | edges[noise % edges.size()];
  if (kind == 2) return (noise & sign) | (infinity - 1 - fraction);
  if (kind == 3) return (noise & sign) | fraction;
  return encode(part, std::uniform_real_distribution<>(-3, 3)(random));
}

std::vector<Column> draw_sources(DType dtype, size_t sources, size_t count, Random& random) {
  const DType part = part_of(dtype);
  std::vector<Column> columns(sources, Column(count * size_of(dtype) / size_of(part)));
  // Only the second half is wild, so that some blocks stay on the fast path.
  for (size_t i = 0; i < columns[0].size(); ++i) {
    const size_t kind = is_real_float(part) && i < count / 2 ? 3 + random() % 4 : random() % 6;
    for (Column& column : columns) column[i] = draw(part, kind, random);
  }
  return columns;
}

void check_against_reference(const Reduction& r, const std::vector<Column>& columns,
                             Random& random) {
  static const auto sets = usable_kernels();
  const DType part = part_of(r.dtype);
  std::vector<Expected> expected(columns[0].size());
  for (size_t i = 0; i < expected.size(); ++i) expected[i] = reduce(r, columns, i);
  Column first;
  for (const Kernels* kernels : sets) {
    const Column got = run(*kernels, r, columns, random());
    if (kernels == sets[0]) first = got;
    for (size_t i = 0; i < got.size(); ++i) {
      if (accepts(part, expected[i], got[i]) && same(part, got[i], first[i])) continue;
      return fail(*kernels, r, columns.size(),
                  "element " + test::show(i) + " has bits " + test::show(got[i]) +
                      "; the reference and the first set have " +
                      test::show(Column{expected[i].low, first[i]}));
    }
  }
}

std::vector<Reduction> defined_reductions(double prescale, double postscale) {
  std::vector<Reduction> all;
  for (size_t dtype = 0; dtype < kDTypes.size(); ++dtype) {
    for (const ReduceOp op : {kAverage, kSum, kMin, kMax, kProduct}) {
      const Reduction r{static_cast<DType>(dtype), op, prescale, postscale};
      if (why_undefined(r).empty()) all.push_back(r);
    }
  }
  return all;
}

// Checks that one input from each source gives `expected`, wherever in a buffer it stands.
void check_gives(const Reduction& r, const Column& inputs, Bits expected) {
  const size_t count = is_complex(r.dtype) ? 2 * kLong : kLong;
  std::vector<Column> columns;
  for (const Bits input : inputs) columns.emplace_back(count, input);
  for (const Kernels* kernels : usable_kernels()) {
    const Column got = run(*kernels, r, columns, 1);
    if (got == Column(count, expected & mask_of(part_of(r.dtype)))) continue;
    fail(*kernels, r, inputs.size(), test::show(inputs) + " gave " + test::show(got[0]));
  }
}

Column narrowed(const Kernels& kernels, DType dtype, const std::vector<double>& values) {
  Buffer buffer(dtype, Column(values.size()));
  kernels.narrow(dtype, values.data(), buffer.data(), values.size());
  return buffer.values();
}

// Rounds upward, flushes denormals and, on x86-64, traps on invalid operations.
struct HostileFloatMode {
  HostileFloatMode() {
    std::fegetenv(&saved);
    std::fesetround(FE_UPWARD);
#if defined(__x86_64__)
    _mm_setcsr((_mm_getcsr() | 0x8040U) & ~0xbfU);
#elif defined(__aarch64__)
    asm volatile("msr fpcr, %0" : : "r"(control() | 1U << 24U));
#endif
  }
  ~HostileFloatMode() { std::fesetenv(&saved); }

  static uint64_t control() {
    auto mode = static_cast<uint64_t>(std::fegetround());
#if defined(__x86_64__)
    mode = _mm_getcsr() & ~0x3fU;
#elif defined(__aarch64__)
    asm volatile("mrs %0, fpcr" : "=r"(mode));
#endif
    return mode;
  }

  std::fenv_t saved{};
};

TEST(kernels_end_with_portable) { CHECK_EQ(usable_kernels().back()->name, "portable"); }

TEST(kernels_name_undefined_reductions) {
  CHECK_EQ(defined_reductions(1, 1).size(), 15 * 5 - 1 - 2 * 2);
  CHECK_EQ(why_undefined({kComplex64, kMin}), "complex numbers have no order");
  for (const Reduction& r : std::vector<Reduction>{{kBool, kAverage},
                                                   {kBool, kSum, 2},
                                                   {kBool, kMin, 1, 2},
                                                   {kInt32, kAdasum},
                                                   {kComplex64, kAdasum},
                                                   {kFloat32, kSum, NAN},
                                                   {kInt8, kSum, 1, INFINITY},
                                                   {kFloat32, kAverage, 1, 1, 0}}) {
    CHECK(!why_undefined(r).empty());
  }
  for (const DType dtype : kFloats) CHECK(why_undefined({dtype, kAdasum}).empty());
}

TEST(kernels_match_the_reference) {
  Random random = seeded();
  for (Reduction r : defined_reductions(1, 1)) {
    for (const int sources : {1, 2, 3, 4, 7, 33}) {
      for (const size_t count : Column{0, 1, 2, 17, 64, kLong}) {
        r.ranks = sources + (random() % 3 == 0 ? 3 : 0);
        check_against_reference(
            r, draw_sources(r.dtype, static_cast<size_t>(sources), count, random), random);
      }
    }
  }
}

TEST(kernels_match_the_reference_when_scaling) {
  Random random = seeded();
  for (const auto& [prescale, postscale] : {std::pair{0.375, 1.0},
                                            {1.0, -2.5},
                                            {3.0, 0.125},
                                            {0.0, 1.0},
                                            {0.1, 1.0 / 3},
                                            {1e-50, 1e50}}) {
    for (Reduction r : defined_reductions(prescale, postscale)) {
      if (is_integer(r.dtype) && std::fmod(prescale, 0.125) != 0) continue;
      for (const size_t sources : {1U, 2U, 5U}) {
        r.ranks = static_cast<int>(sources + random() % 2);
        check_against_reference(r, draw_sources(r.dtype, sources, 151, random), random);
      }
    }
  }
}

TEST(kernels_average_over_many_ranks) {
  Random random = seeded();
  for (Reduction r : defined_reductions(1, 1)) {
    if (r.op != kAverage) continue;
    for (const int ranks : {49, 256, 257, 0x40000000, std::numeric_limits<int>::max()}) {
      r.ranks = ranks;
      const size_t sources = ranks == 49 ? 1 : std::min<size_t>(static_cast<size_t>(ranks), 257);
      check_against_reference(r, draw_sources(r.dtype, ranks > 257 ? 3 : sources, 71, random),
                              random);
    }
  }
}

TEST(kernels_average_extremes_to_themselves) {
  std::vector<std::pair<DType, Bits>> cases{{kInt32, 2'000'000'000},
                                            {kInt64, (Bits{1} << 53U) + 1},
                                            {kFloat16, encode(kFloat16, 60000)},
                                            {kBFloat16, encode(kBFloat16, 3e38)},
                                            {kFloat32, encode(kFloat32, 3e38)},
                                            {kComplex64, encode(kFloat32, -3e38)},
                                            {kFloat64, encode(kFloat64, 1.7e308)},
                                            {kComplex128, encode(kFloat64, -1.7e308)}};
  for (const DType dtype : kFloats) {
    for (const Bits bits : Column{1, 101, infinity_of(dtype) - 1, infinity_of(dtype)})
      cases.emplace_back(dtype, bits);
  }
  for (const DType dtype : {kInt8, kUInt8, kInt16, kUInt16, kInt32, kUInt32, kInt64, kUInt64}) {
    for (const Bits bits : {sign_of(dtype), sign_of(dtype) - 1, mask_of(dtype)})
      cases.emplace_back(dtype, bits);
  }
  for (const auto& [dtype, bits] : cases) {
    for (const int ranks : {1, 2, 3, 4, 5, 6, 7, 11, 37}) {
      check_gives({dtype, kAverage, 1, 1, ranks}, Column(static_cast<size_t>(ranks), bits), bits);
    }
  }
  check_gives({kUInt16, kAverage, 1, 1, 256}, Column(256, 65535), 65535);
  check_gives({kUInt16, kAverage, 1, 1, 301}, Column(301, 65535), 65535);
  for (const DType dtype : kFloats) {
    const Bits largest = infinity_of(dtype) - 1;
    const Bits minus_infinity = sign_of(dtype) | infinity_of(dtype);
    check_gives({dtype, kAverage, 4, 0.25, 3}, Column(3, largest), largest);
    check_gives({dtype, kAverage, 1, 1, 3}, {largest, largest, minus_infinity}, minus_infinity);
  }
}

TEST(kernels_scale_integers) {
  for (const DType dtype : {kInt8, kInt32, kInt64}) {
    check_gives({dtype, kSum, 0.3}, {10}, 3);
    check_gives({dtype, kSum, 0.5}, {3, 3}, 2);
    check_gives({dtype, kSum, 1, -0.5}, {3, 4}, -Bits{3});
    check_gives({dtype, kAverage, 1, 2, 2}, {1, 2}, 3);
    check_gives({dtype, kSum, 1e308}, {100}, sign_of(dtype) - 1);
    check_gives({dtype, kSum, 1, -1e308}, {100}, sign_of(dtype));
    check_gives({dtype, kSum, 5e-324}, {sign_of(dtype)}, 0);
  }
  const Bits largest = ~Bits{0};
  check_gives({kUInt64, kSum, -1}, {5}, 0);
  check_gives({kUInt64, kSum, 0x1p60}, {15}, Bits{15} << 60U);
  check_gives({kUInt64, kSum, 0x1p-60}, {largest}, 15);
  check_gives({kUInt64, kAverage, 1, 1 - 0x1p-53, 3}, Column(3, largest), largest - 2048);
}

TEST(kernels_results_ignore_position_and_neighbours) {
  Random random = seeded();
  for (const DType dtype : kFloats) {
    const Reduction r{dtype, kAverage, 1, 1, 3};
    const auto columns = draw_sources(dtype, 3, kLong, random);
    for (const Kernels* kernels : usable_kernels()) {
      const Column together = run(*kernels, r, columns);
      for (size_t i = 0; i < kLong; ++i) {
        const Column alone = run(*kernels, r, {{columns[0][i]}, {columns[1][i]}, {columns[2][i]}});
        CHECK(same(dtype, alone[0], together[i]));
      }
    }
  }
}

TEST(kernels_ignore_and_restore_the_float_mode) {
  Random random = seeded();
  const std::vector<double> awkward{1e-40, 6e-8, 1 + 0x1p-30, 5e-324};
  for (const Kernels* kernels : usable_kernels()) {
    for (const Reduction& r : defined_reductions(0.3, 1)) {
      const auto columns = draw_sources(r.dtype, 3, 71, random);
      const Column usual = run(*kernels, r, columns);
      const HostileFloatMode mode;
      const uint64_t control = HostileFloatMode::control();
      CHECK(run(*kernels, r, columns) == usual);
      CHECK_EQ(HostileFloatMode::control(), control);
    }
    for (const DType dtype : kFloats) {
      const Column usual = narrowed(*kernels, dtype, awkward);
      const HostileFloatMode mode;
      CHECK_EQ(narrowed(*kernels, dtype, awkward), usual);
      double smallest = 0;
      kernels->widen(dtype, Buffer(dtype, {1}).data(), &smallest, 1);
      CHECK(std::bit_cast<Bits>(smallest) != 0);
      CHECK(!kernels->all_finite(dtype, Buffer(dtype, {infinity_of(dtype)}).data(), 1));
    }
  }
}

TEST(kernels_round_trip_every_half) {
  Random random = seeded();
  for (const DType dtype : kFloats) {
    Column all(65536 + 3);
    for (size_t i = 0; i < all.size(); ++i)
      all[i] = (size_of(dtype) == 2 ? i : random()) & mask_of(dtype);
    for (const Kernels* kernels : usable_kernels()) {
      std::vector<double> wide(all.size());
      kernels->widen(dtype, Buffer(dtype, all).data(), wide.data(), all.size());
      const Column back = narrowed(*kernels, dtype, wide);
      const Column averaged = run(*kernels, {dtype, kAverage, 1, 1, 2}, {all, all});
      for (size_t i = 0; i < all.size(); ++i) {
        CHECK(same(kFloat64, encode(kFloat64, wide[i]), encode(kFloat64, decode(dtype, all[i]))));
        CHECK(same(dtype, back[i], all[i]) && same(dtype, averaged[i], all[i]));
      }
    }
  }
}

TEST(kernels_narrow_with_one_rounding) {
  for (const DType dtype : {kFloat16, kBFloat16}) {
    std::vector<double> values{1e300, -1e-300, std::bit_cast<double>(~Bits{0}),
                               std::bit_cast<double>(infinity_of(kFloat64) + 1)};
    for (Bits bits = 1; bits < infinity_of(dtype); ++bits) {
      const double value = decode(dtype, bits);
      const double half_step = (value - decode(dtype, bits - 1)) / 2;
      for (const double tie : {value - half_step, -value - half_step}) {
        values.insert(values.end(), {tie, std::nextafter(tie, 0), std::nextafter(tie, 2 * tie)});
      }
    }
    for (const Kernels* kernels : usable_kernels()) {
      const Column got = narrowed(*kernels, dtype, values);
      for (size_t i = 0; i < got.size(); ++i) CHECK(same(dtype, got[i], encode(dtype, values[i])));
    }
  }
}

TEST(kernels_agree_on_checksums_that_depend_on_every_bit_and_position) {
  Random random = seeded();
  const Kernels& portable = *usable_kernels().back();
  for (const size_t size : {0U, 1U, 511U, 512U, 513U, 1600U}) {
    std::vector<std::byte> bytes(size);
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
    std::set<uint64_t> seen;
    const auto is_new = [&](const std::vector<std::byte>& data) {
      const uint64_t sum = portable.checksum(data.data(), data.size());
      for (const Kernels* kernels : usable_kernels()) {
        CHECK(kernels->checksum(data.data(), data.size()) == sum);
      }
      return seen.insert(sum).second;
    };
    CHECK(is_new(bytes));
    for (size_t i = 0; i < size; ++i) {
      std::vector<std::byte> changed = bytes;
      changed[i] ^= static_cast<std::byte>(1U << (i / 4 % 8));
      CHECK(is_new(changed));
      if (i < 512) continue;
      changed[i - 512] ^= static_cast<std::byte>(1U << (i / 4 % 8));  // in the same lane
      CHECK(is_new(changed));
    }
    bytes.push_back(std::byte{0});
    CHECK(is_new(bytes));
  }
}

TEST(kernels_find_any_non_finite_element) {
  for (const Kernels* kernels : usable_kernels()) {
    for (const DType dtype : kFloats) {
      const Column finite(71, infinity_of(dtype) - 1);
      CHECK(kernels->all_finite(dtype, nullptr, 0));
      CHECK(kernels->all_finite(dtype, Buffer(dtype, finite).data(), finite.size()));
      for (size_t i = 0; i < 2 * finite.size(); ++i) {
        Column values = finite;
        values[i / 2] = i % 2 == 0 ? infinity_of(dtype) : mask_of(dtype);
        CHECK(!kernels->all_finite(dtype, Buffer(dtype, values).data(), values.size()));
      }
    }
  }
}

}  // namespace
}  // namespace hvd
