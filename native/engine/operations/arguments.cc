#include "engine/operations/arguments.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "engine/operations/describe.h"

namespace hvd {
namespace {

constexpr size_t kMaxNameBytes = 65536;
constexpr size_t kMaxGroup = 100000;

std::string text_of(const Given<int64_t>& given) {
  return given.value ? std::to_string(*given.value) : given.text;
}

void check_has_rows(Kind kind, const std::vector<int64_t>& shape) {
  if (!shape.empty()) return;
  throw std::invalid_argument(std::string(name_of(kind)) +
                              " splits the first dimension, which a 0-d tensor lacks");
}

void check_reduction(const Signature& signature, const ProcessSetInfo& set) {
  if (signature.op == ReduceOp::kAdasum) check_adasum(signature.kind, set.id == 0, set.ranks);
  for (const TensorType& type : signature.tensors) {
    if (signature.kind == Kind::kReducescatter) check_has_rows(signature.kind, type.shape);
    const std::string_view why = why_undefined(signature.reduction(type.dtype, set.ranks.size()));
    if (!why.empty()) throw std::invalid_argument(describe(signature) + ": " + std::string(why));
  }
}

int32_t checked_root(const Given<int64_t>& root, const ProcessSetInfo& set) {
  if (root.value && std::ranges::find(set.ranks, *root.value) != set.ranks.end()) {
    return static_cast<int32_t>(*root.value);
  }
  throw std::invalid_argument("root_rank must be one of the ranks " + list_text(set.ranks) +
                              ", not " + text_of(root));
}

std::vector<int64_t> even_splits(int64_t rows, size_t members) {
  const auto parts = static_cast<int64_t>(members);
  if (rows % parts == 0) return std::vector(members, rows / parts);
  throw std::invalid_argument("alltoall cannot divide " + std::to_string(rows) +
                              " rows evenly among " + std::to_string(members) +
                              " ranks; pass splits");
}

// Counts down, because the sum could overflow.
bool fit_in(const std::vector<int64_t>& counts, int64_t rows) {
  for (const int64_t count : counts) {
    if (count < 0 || count > rows) return false;
    rows -= count;
  }
  return true;
}

std::vector<int64_t> checked_splits(const Given<std::vector<int64_t>>& splits, int64_t rows,
                                    size_t members) {
  if (splits.value && splits.value->size() == members && fit_in(*splits.value, rows)) {
    return *splits.value;
  }
  throw std::invalid_argument(
      "splits must hold " + std::to_string(members) +
      " counts, none negative, that add up to at most the " + std::to_string(rows) +
      " rows of the tensor: " + (splits.value ? list_text(*splits.value) : splits.text));
}

// Ranks may differ in their rows, so those leave the signature. A 0-d tensor counts as one row.
int64_t take_rows(TensorType& type) {
  if (type.shape.empty()) type.shape.push_back(1);
  return std::exchange(type.shape.front(), TensorType::kAnyRows);
}

}  // namespace

void check_and_complete(Operation& operation, const ProcessSetInfo& set,
                        const Arguments& arguments) {
  Signature& signature = operation.signature;
  if (operation.name && operation.name->size() > kMaxNameBytes) {
    throw std::invalid_argument("the name exceeds 65536 bytes");
  }
  if (signature.tensors.size() > kMaxGroup) {
    throw std::invalid_argument("a group holds at most 100000 tensors");
  }
  operation.set = set.key;
  switch (signature.kind) {
    case Kind::kAllreduce:
    case Kind::kReducescatter:
      signature.op = checked_op(arguments.op);
      check_reduction(signature, set);
      break;
    case Kind::kBroadcast:
      signature.root = checked_root(arguments.root, set);
      break;
    case Kind::kAllgather:
      for (TensorType& type : signature.tensors) operation.row_counts.push_back(take_rows(type));
      break;
    case Kind::kAlltoall: {
      TensorType& type = signature.tensors.at(0);
      check_has_rows(signature.kind, type.shape);
      const int64_t rows = take_rows(type);
      operation.row_counts = arguments.splits
                                 ? checked_splits(*arguments.splits, rows, set.ranks.size())
                                 : even_splits(rows, set.ranks.size());
      break;
    }
    case Kind::kBarrier:
    case Kind::kJoin:
      break;
  }
}

ReduceOp checked_op(const Given<int64_t>& op) {
  if (op.value && *op.value >= 0 && *op.value <= static_cast<int64_t>(ReduceOp::kProduct)) {
    return static_cast<ReduceOp>(*op.value);
  }
  throw std::invalid_argument("op must be Average, Sum, Adasum, Min, Max or Product, not " +
                              text_of(op));
}

void check_adasum(Kind kind, bool on_global_set, std::span<const int> ranks) {
  if (kind == Kind::kReducescatter) {
    throw std::invalid_argument(
        "reducescatter takes Average, Sum, Min, Max or Product, not Adasum");
  }
  if (on_global_set && std::has_single_bit(ranks.size())) return;
  throw Unsupported(
      "Adasum needs the global process set and a number of ranks that is a power of two, not "
      "ranks " +
      list_text(ranks));
}

std::vector<int64_t> scattered_shape(std::vector<int64_t> shape, const ProcessSetInfo& set) {
  check_has_rows(Kind::kReducescatter, shape);
  shape.front() = static_cast<int64_t>(
      scattered_rows(static_cast<size_t>(shape.front()), set.ranks.size(), set.index.value_or(0)));
  return shape;
}

}  // namespace hvd
