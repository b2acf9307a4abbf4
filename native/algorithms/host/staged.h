#pragma once

#include <functional>
#include <span>

#include "algorithms/collective.h"
#include "algorithms/task.h"

namespace hvd {

// The *staged* algorithms copy every byte through the data channel's buffers. They can run any
// collective, so backends use them wherever they have nothing faster.
Task run_staged(DataChannel& channel, const Kernels& kernels, const Collective& collective);

// Turns `bytes` bytes of each contributing member's input, in member order, into a result. It
// stores that in `out` and in `copy`, each of which may be null.
using Combine = std::function<void(std::span<const std::byte* const> sources, std::byte* out,
                                   std::byte* copy, size_t bytes)>;

// Both arguments must outlive the result.
Combine combine_with(const Kernels& kernels, const Reduction& reduction);

// Near-equal shares of `range`, one for each member, that split no element or cache line.
std::vector<Range> even_shares(Range range, size_t members);

enum class Results : uint8_t {
  kDiscard,    // `combine` runs for its side effects
  kScatter,    // each owner's output is its share alone
  kAllgather,  // every member's output is the whole
};

Task staged_reduce(DataChannel& channel, const Collective& collective, std::vector<Range> shares,
                   Combine combine, Results results);

// Allreduce of one tensor with ReduceOp::kAdasum.
Task adasum(DataChannel& channel, const Kernels& kernels, const Collective& collective);

}  // namespace hvd
