#pragma once

#include <optional>
#include <span>
#include <vector>

#include "bindings/python/layout.h"
#include "engine/operations/arguments.h"

// Turns a call of torch.distributed into an Operation. There the program gives every output.
namespace hvd::torch {

struct TensorView {
  TensorType type;
  std::byte* data = nullptr;
};

// A kind that works in place has only inputs. If a kind that gathers has more outputs than inputs,
// there is one for each member. Any other output or input holds the members' parts in a row.
struct GroupCall {
  Kind kind;
  std::span<TensorView> inputs;
  std::span<TensorView> outputs;
  ReduceOp op;
  int peer;  // the root's or peer's index in the set, or -1 for any
  int64_t tag;
  // If the parts may differ in size: the elements that this member sends, to all or to each, and
  // then those that it expects from each.
  std::vector<int64_t> counts;
};

// Gloo sees only bytes, and programs rely on that to pair a scalar with torch.zeros(1).
inline void drop_unit_dimensions(TensorType& type) {
  std::erase(type.shape, 1);
  if (type.shape.empty()) type.shape.push_back(1);
}

// Returns false if the engine cannot write the outputs where they lie. Adds to `also_writes` what
// it writes besides its buffers. Throws std::invalid_argument if the tensors do not fit.
bool describe_group_call(GroupCall& call, const ProcessSetInfo& set, Operation& operation,
                         std::vector<Layout>& also_writes);

}  // namespace hvd::torch
