#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/dtype.h"

namespace hvd {

// The values up to kProduct are Horovod's. The bitwise ones are for torch.distributed.
enum class ReduceOp : uint8_t { kAverage, kSum, kAdasum, kMin, kMax, kProduct, kAnd, kOr, kXor };

constexpr bool is_bitwise(ReduceOp op) { return op >= ReduceOp::kAnd; }

std::string_view name_of(ReduceOp op);

// result = postscale * op(prescale * input), divided by `ranks` for kAverage.
struct Reduction {
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  double prescale = 1.0;
  double postscale = 1.0;
  int ranks = 1;

  bool operator==(const Reduction&) const = default;
};

// Why the reduction has no meaning, or an empty string if it has one.
std::string_view why_undefined(const Reduction& reduction);

enum class Stores : uint8_t {
  kPlain,
  kShared,     // another core may hold the cache lines, so they are fetched for writing early
  kStreaming,  // past the caches, straight to memory, where the instruction set can
};

struct Copy {
  std::byte* to;
  const std::byte* from;
  size_t bytes;
  Stores stores = Stores::kPlain;
  bool cold = false;  // `from` is probably in main memory, so it is fetched early
};

// The kernels of one instruction set. All sets give the same bits, whatever the calling thread's
// rounding and flush-to-zero modes. Pointers need no alignment.
struct Kernels {
  std::string_view name;

  // Combines `count` elements of one or more sources, in order, into `out` and, unless it is null,
  // into `copy`. Either may be one of the sources; no other overlap is allowed. Not for kAdasum.
  // Another core may hold the lines of the `copy`.
  void (*reduce)(const Reduction& reduction, std::span<const std::byte* const> sources,
                 std::byte* out, std::byte* copy, size_t count);

  // A loop that reads another core's cache mostly waits, so these two do other copies meanwhile.
  //
  // As `reduce` followed by each of the copies in turn. They are as long as a source, do not
  // stream, and any two ranges are the same or do not overlap. If one is cold, so are the
  // sources taken to be.
  void (*reduce_and_copy)(const Reduction& reduction, std::span<const std::byte* const> sources,
                          std::byte* out, std::byte* copy, size_t count,
                          std::span<const Copy> copies);
  // No range that is written may overlap another.
  void (*copy)(std::span<const Copy> copies);

  // The next three serve real floating dtypes.
  bool (*all_finite)(DType dtype, const std::byte* data, size_t count);
  void (*widen)(DType dtype, const std::byte* data, double* out, size_t count);
  void (*narrow)(DType dtype, const double* data, std::byte* out, size_t count);

  // Depends on every byte and its position, at the speed of memory. It is not cryptographic.
  uint64_t (*checksum)(const std::byte* data, size_t bytes);
};

// The sets that this processor can run, fastest first. The last is "portable".
std::vector<const Kernels*> usable_kernels();

}  // namespace hvd
