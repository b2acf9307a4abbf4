// The kernels that copy, against one byte at a time, with guard bytes around every range.

#include <algorithm>
#include <array>

#include "common/bytes.h"
#include "kernels/reduce.h"
#include "tests/check.h"
#include "tests/random.h"

namespace hvd::test {
namespace {

constexpr size_t kStride = 4096;

Bytes random_bytes(Random& random, size_t count) {
  Bytes bytes(count);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random.below(256));
  return bytes;
}

TEST(copies_of_any_lengths_and_alignments_share_a_loop) {
  constexpr size_t kMost = 7;
  Random random(1);
  for (const Kernels* const kernels : usable_kernels()) {
    for (size_t trial = 0; trial < 600; ++trial) {
      const bool may_stream = trial % 2 == 0;
      const Bytes from = random_bytes(random, kStride);
      Bytes to(kMost * kStride);
      Bytes expected = to;
      std::vector<Copy> copies;
      for (size_t index = random.below(kMost + 1); index < kMost; ++index) {
        const size_t begin = (index * kStride) + random.below(130);
        const std::byte* const source = from.data() + random.below(130);
        const size_t bytes = random.below(random.pick<size_t>({1, 70, 600, 3900}));
        copies.push_back({&to[begin], source, bytes,
                          random.pick<Stores>({Stores::kPlain, Stores::kShared,
                                               may_stream ? Stores::kStreaming : Stores::kPlain}),
                          random.below(2) == 0});
        std::copy_n(source, bytes, &expected[begin]);
      }
      kernels->copy(copies);
      CHECK(to == expected);
    }
  }
}

// As in a pipeline: the result is copied, and a buffer is emptied and then filled again. Random
// bits hold NaNs, which take the reduction out of its fast loop.
TEST(copies_beside_a_reduction_follow_it_in_order) {
  Random random(2);
  for (const Kernels* const kernels : usable_kernels()) {
    for (size_t trial = 0; trial < 200; ++trial) {
      const Reduction reduction{
          .dtype = random.pick<DType>(
              {DType::kFloat32, DType::kFloat16, DType::kInt64, DType::kComplex64}),
          .op = random.pick<ReduceOp>({ReduceOp::kAverage, ReduceOp::kSum, ReduceOp::kProduct}),
          .ranks = 2};
      const size_t count = random.below(4000 / size_of(reduction.dtype));
      const size_t bytes = count * size_of(reduction.dtype);
      const size_t shift = random.below(64);
      Bytes together = random_bytes(random, 5 * kStride);
      Bytes apart = together;
      for (Bytes* const memory : {&together, &apart}) {
        const auto part = [&](size_t index) { return memory->data() + (index * kStride) + shift; };
        const std::array<const std::byte*, 2> sources{part(0), part(1)};
        const std::array copies{Copy{part(1), part(0), bytes}, Copy{part(2), part(3), bytes},
                                Copy{part(3), part(4), bytes, Stores::kShared, trial % 2 == 0}};
        if (memory == &together) {
          kernels->reduce_and_copy(reduction, sources, part(0), nullptr, count, copies);
          continue;
        }
        kernels->reduce(reduction, sources, part(0), nullptr, count);
        for (const Copy& copy : copies) std::copy_n(copy.from, bytes, copy.to);
      }
      CHECK(together == apart);
    }
  }
}

}  // namespace
}  // namespace hvd::test
