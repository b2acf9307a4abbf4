#pragma once

#include <functional>
#include <span>
#include <utility>

#include "algorithms/collective.h"
#include "algorithms/task.h"

namespace hvd {

// The *staged* algorithms copy every byte through the data channel's buffers. They can run any
// collective, so backends use them wherever they have nothing faster.
Task run_staged(DataChannel& channel, const Kernels& kernels, const Collective& collective);

// Turns `bytes` bytes of each contributing member's input, in member order, into a result. It
// stores that in `out` and in `copy`, each of which may be null, and makes the `copies` of
// Kernels::reduce_and_copy.
class Combine {
 public:
  using Function = std::function<void(std::span<const std::byte* const> sources, std::byte* out,
                                      std::byte* copy, size_t bytes)>;

  // The kernels and the reduction must outlive it.
  Combine(const Kernels& kernels, const Reduction& reduction)
      : kernels_(&kernels), reduction_(&reduction) {}
  Combine(const Kernels& kernels, Function function)
      : kernels_(&kernels), function_(std::move(function)) {}

  void operator()(std::span<const std::byte* const> sources, std::byte* out, std::byte* copy,
                  size_t bytes, std::span<const Copy> copies = {}) const;
  const Kernels& kernels() const { return *kernels_; }

 private:
  const Kernels* kernels_;
  const Reduction* reduction_ = nullptr;
  Function function_;
};

// Near-equal shares of `range`, one for each member, that split no element or cache line.
inline Range even_share(Range range, size_t members, size_t member) {
  return range.piece(member, round_up(pieces_in(range.size(), members), 64));
}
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
