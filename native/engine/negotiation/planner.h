#pragma once

#include <list>
#include <vector>

#include "engine/negotiation/matcher.h"
#include "engine/operations/operation.h"

namespace hvd {

struct PlannedCollective {
  Collective collective;
  std::vector<Operation*> operations;  // once for each of their tensors in the collective
  size_t tensor = 0;                   // of its operation, if it gathers
};

// The collectives of a set that have not finished, oldest first. It keeps the memory of one that
// has, so that a set which runs one at a time allocates nothing for them.
class CollectiveQueue {
 public:
  bool empty() const { return items_.empty(); }
  size_t size() const { return items_.size(); }
  PlannedCollective& front() { return items_.front(); }
  const PlannedCollective& front() const { return items_.front(); }
  PlannedCollective& back() { return items_.back(); }
  auto begin() const { return items_.begin(); }
  auto end() const { return items_.end(); }
  auto newest() { return items_.rbegin(); }

  // A blank one that is not in the queue until `push`. None moves while it is there.
  PlannedCollective& draft();
  PlannedCollective& push() {
    items_.splice(items_.end(), spare_);
    return back();
  }
  void pop() {
    spare_.clear();
    spare_.splice(spare_.end(), items_, items_.begin());
    if (empty()) burst_bytes_ = 0;
  }
  // Of all tensors since the queue was last empty.
  size_t burst_bytes() const { return burst_bytes_; }
  void count(size_t bytes) { burst_bytes_ += bytes; }

 private:
  std::list<PlannedCollective> items_;
  std::list<PlannedCollective> spare_;  // at most one
  size_t burst_bytes_ = 0;
};

// Whether the tensor is better reduced where it lies than fused and staged, if it is shared.
bool worth_sharing(const Signature& signature, const TensorType& type);

// The bytes of a reduction's result that a member gets.
Range share_of(const Signature& signature, const TensorType& type, const std::vector<int>& ranks,
               size_t member);

// Where a gathered result of `bytes` bytes goes: the buffer's `out` if that fits, or new memory.
// On a GPU that comes later, and this is null.
std::byte* place_result(Gathered& gathered, const Operation& operation, const Buffer& buffer,
                        size_t bytes);

// Turns the matches of one round into collectives, fusing small tensors that can travel together.
// The collectives depend only on what all members know, so all plan alike.
class Planner {
 public:
  Planner(const std::vector<int>& ranks, size_t self, size_t fusion_threshold,
          CollectiveQueue& queue, bool is_ordered)
      : ranks_(ranks),
        self_(self),
        fusion_threshold_(fusion_threshold),
        queue_(queue),
        is_ordered_(is_ordered),
        earlier_collectives_(queue.size()) {}

  // Counts the collectives in the operation's `collectives_left`, and allocates what it gathers.
  // `all_shared` says that each tensor that is `worth_sharing` lies in shared memory, on all
  // members.
  void add(const Match& match, bool all_shared = false);

 private:
  PlannedCollective& fuse_or_append(const Collective& collective, size_t bytes, bool is_large);
  Gathered lay_out_gather(Collective& collective, const Match& match, size_t tensor) const;

  const std::vector<int>& ranks_;
  size_t self_;
  size_t fusion_threshold_;
  CollectiveQueue& queue_;
  bool is_ordered_;
  size_t earlier_collectives_;
};

}  // namespace hvd
