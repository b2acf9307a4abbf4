#pragma once

#include <optional>
#include <span>
#include <vector>

#include "algorithms/store_choice.h"
#include "engine/operations/operation.h"
#include "transport/channel.h"

// If every member has just one small operation pending, the inputs travel with the round. Each
// member then makes its result from those payloads, and there is no collective.
namespace hvd {

class Payloads {
 public:
  Payloads(const std::vector<int>& ranks, size_t self, ControlChannel& control,
           const Kernels& kernels)
      : ranks_(ranks), self_(self), control_(control), kernels_(kernels), sources_(ranks.size()) {}

  // What this member sends, if the operation's one tensor is small enough.
  std::optional<ByteView> of(const Operation& operation);
  // Once the round has matched the operation, and all members have sent theirs.
  void deliver(Operation& operation, const RowCounts* row_counts);

 private:
  void copy(std::byte* to, const std::byte* from, size_t bytes) const;
  ByteView write_for_others(ByteView input);
  const std::byte* part_of(size_t member, size_t offset, size_t bytes) const;
  void reduce(const Operation& operation);
  void gather(Operation& operation, const RowCounts& row_counts) const;

  const std::vector<int>& ranks_;
  size_t self_;
  ControlChannel& control_;
  const Kernels& kernels_;
  std::vector<const std::byte*> sources_;
  Bytes sent_;  // as the peers see it, even if the program writes to its tensor meanwhile
  StoreChoice choice_;
};

}  // namespace hvd
