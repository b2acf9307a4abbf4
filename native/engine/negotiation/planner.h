#pragma once

#include <deque>
#include <vector>

#include "engine/negotiation/matcher.h"
#include "engine/operations/operation.h"

namespace hvd {

struct PlannedCollective {
  Collective collective;
  std::vector<Operation*> operations;  // once for each of their tensors in the collective
};

// Whether the tensor is better reduced where it lies than fused and staged, if it is shared.
bool worth_sharing(const Signature& signature, const TensorType& type);

// Where a gathered result of `bytes` bytes goes: the buffer's `out` if that fits, or new memory.
std::byte* place_result(Gathered& gathered, const Operation& operation, const Buffer& buffer,
                        size_t bytes);

// Turns the matches of one round into collectives, fusing small tensors that can travel together.
// The collectives depend only on what all members know, so all plan alike.
class Planner {
 public:
  Planner(const std::vector<int>& ranks, size_t self, size_t fusion_threshold,
          std::deque<PlannedCollective>& queue)
      : ranks_(ranks),
        self_(self),
        fusion_threshold_(fusion_threshold),
        queue_(queue),
        earlier_collectives_(queue.size()) {}

  // Counts the collectives in the operation's `collectives_left`, and allocates what it gathers.
  // `all_shared` says that each tensor that is `worth_sharing` lies in shared memory, on all
  // members.
  void add(const Match& match, bool all_shared = false);

 private:
  PlannedCollective& fuse_or_append(Collective collective, size_t bytes);
  void split_rows(Collective& collective, const TensorType& type) const;
  Gathered lay_out_gather(Collective& collective, const Match& match, size_t tensor) const;

  const std::vector<int>& ranks_;
  size_t self_;
  size_t fusion_threshold_;
  std::deque<PlannedCollective>& queue_;
  size_t earlier_collectives_;
};

}  // namespace hvd
