#pragma once

#include <array>
#include <memory>
#include <utility>

#include "engine/operations/operation.h"

namespace hvd {

// An operation with one tensor, and room for the type of its output.
struct SingleOperation : Operation {
  TensorType output_type;
};

// As new, but the vectors of an earlier call keep their capacity. Needs the GIL.
inline std::shared_ptr<SingleOperation> next_operation() {
  // More than the engine remembers for its reports. Never destroyed, like the functions.
  static auto& pool = *new std::array<std::shared_ptr<SingleOperation>, 12>;
  static size_t next = 0;
  std::shared_ptr<SingleOperation>& operation = pool[next];
  next = next + 1 == pool.size() ? 0 : next + 1;
  if (operation.use_count() != 1) {
    operation = std::make_shared<SingleOperation>();
    operation->signature.tensors.resize(1);
    operation->buffers.resize(1);
    return operation;
  }
  // The copy also orders this thread after the one that dropped the last other reference.
  std::shared_ptr<SingleOperation> reused = operation;
  auto tensors = std::move(reused->signature.tensors);
  auto row_counts = std::move(reused->row_counts);
  auto buffers = std::move(reused->buffers);
  auto gathered = std::move(reused->gathered);
  auto output_type = std::move(reused->output_type);
  std::destroy_at(reused.get());
  new (reused.get()) SingleOperation;
  row_counts.clear();
  gathered.clear();
  buffers.front() = {};
  reused->signature.tensors = std::move(tensors);
  reused->row_counts = std::move(row_counts);
  reused->buffers = std::move(buffers);
  reused->gathered = std::move(gathered);
  reused->output_type = std::move(output_type);
  return reused;
}

}  // namespace hvd
