#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "algorithms/collective.h"
#include "engine/operations/call_stack.h"

namespace hvd {

// "path:line" of a call in the user's program. May be null.
using CallSite = std::shared_ptr<const std::string>;

struct TensorType {
  static constexpr int64_t kAnyRows = -1;  // as first dimension, where ranks may differ in it

  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;

  size_t row_bytes() const;
  size_t bytes() const;

  bool operator==(const TensorType&) const = default;
  static void fields(auto& self, auto visit) { visit(self.dtype, self.shape); }
};

// Everything about an operation that must be equal on all ranks.
struct Signature {
  static constexpr int32_t kAnyRank = -1;

  Kind kind = Kind::kBarrier;
  ReduceOp op = ReduceOp::kSum;
  int32_t root = 0;  // a rank of the job; for a message, the peer or kAnyRank
  double prescale = 1.0;
  double postscale = 1.0;
  std::vector<TensorType> tensors;
  bool on_gpu = false;
  // So many of the row counts, at their end, are the rows that the member expects from each member.
  uint32_t expected_counts = 0;
  std::string strict_site;  // empty unless call sites are always compared

  bool has_row_counts() const {
    return kind == Kind::kAllgather || runs_as(kind) == Kind::kAlltoall;
  }
  Reduction reduction(DType dtype, size_t ranks) const;

  bool operator==(const Signature&) const = default;
  static void fields(auto& self, auto visit) {
    visit(self.kind, self.op, self.root, self.prescale, self.postscale, self.tensors, self.on_gpu,
          self.expected_counts, self.strict_site);
  }
};

// The Request::row_counts of every member. Those of a member that has joined mean nothing.
using RowCounts = std::vector<std::vector<int64_t>>;

// One rank's side of an operation. Constant once submitted.
struct Request {
  Signature signature;
  std::optional<std::string> name;
  uint64_t sequence = 0;  // if unnamed: how many unnamed operations of the set came before
  // What ranks may differ in: the rows of each tensor (allgather), or for each member (alltoall,
  // gather and scatter).
  std::vector<int64_t> row_counts;
  int64_t tag = 0;  // of a message
  CallSite site;
  std::shared_ptr<const CallStack> stack;  // if unnamed and called from Python
  // Whether a line that a peer runs on this set can be taken to mean this set here too: it is the
  // global one, or this rank's only other.
  bool only_set = true;
  // The unnamed calls that this rank rejected since its last accepted one, and the latest of them.
  uint32_t rejected = 0;
  CallSite rejected_site;

  // What is sent of one tensor.
  size_t input_bytes(size_t tensor) const;
  uint64_t stack_digest() const { return stack ? stack->digest : 0; }
};

enum class FailureKind : uint8_t { kMismatch, kPeerLost, kStall, kAborted };

struct Failure {
  FailureKind kind = FailureKind::kAborted;
  std::string message;
  std::vector<int> ranks;

  static void fields(auto& self, auto visit) { visit(self.kind, self.message, self.ranks); }
};

}  // namespace hvd
