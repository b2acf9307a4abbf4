#pragma once

#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "engine/operations/operation.h"

// The rules for a collective's arguments, and their messages. The general path, the fast path and
// TensorFlow's kernels all come here. A broken rule throws std::invalid_argument or Unsupported.
namespace hvd {

struct ProcessSetInfo {
  int id;  // the program's number for the set; 0 is the global one
  SetKey key;
  std::vector<int> ranks;
  std::optional<size_t> index;  // of this rank
};

// The call has a meaning, but hvdlib does not implement it.
struct Unsupported : std::logic_error {
  using logic_error::logic_error;
};

// An argument as the program wrote it.
template <typename Value>
struct Given {
  std::optional<Value> value;  // empty if it has another type, or does not fit this one
  std::string text;            // shows it in that case
};

// Each is read only for the kinds that have it.
struct Arguments {
  Given<int64_t> op;
  std::optional<Given<int64_t>> root;  // or a message's peer, which a receive may leave out
  std::optional<Given<int64_t>> tag;
  std::optional<Given<std::vector<int64_t>>> splits;  // without them, the parts are equal
};

// Checks a member's operation, which has its name, kind, tensors and scale factors, and gives it
// its process set, op, root and row counts.
void check_and_complete(Operation& operation, const ProcessSetInfo& set,
                        const Arguments& arguments);

// Makes the program's `out` the output of a completed operation with one tensor, if it fits. For
// the kinds that gather, its rows can be checked only once the operation is done.
void set_output(Operation& operation, const ProcessSetInfo& set, const TensorType& type,
                std::byte* data);
// If they do not fit, it frees the result, for which the engine has used memory of its own.
void check_gathered_rows(Operation& operation, int64_t output_rows);
void check_output(const TensorType& result, const TensorType& output);
// Whether `out` overlaps the input in a way that the engine does not allow.
bool overwrites(Kind kind, std::span<const std::byte> input, std::span<const std::byte> out);
std::vector<int64_t> gathered_shape(const TensorType& type, const Gathered& gathered);

// Parts of check_and_complete, for callers that need an answer before there is an operation.
ReduceOp checked_op(const Given<int64_t>& op);
void check_reduction(const Signature& signature, const ProcessSetInfo& set);
void check_adasum(Kind kind, bool on_global_set, std::span<const int> ranks);
// The row counts that give `rows` rows to the member with this rank, and none to any other.
std::vector<int64_t> rows_for(int rank, int64_t rows, const ProcessSetInfo& set);
// The shape of this member's result of a reducescatter.
std::vector<int64_t> scattered_shape(std::vector<int64_t> shape, const ProcessSetInfo& set);

// "[1, 2]", as Python prints a list.
template <typename Integers>
std::string list_text(const Integers& values) {
  std::string text;
  for (const auto value : values) text += (text.empty() ? "" : ", ") + std::to_string(value);
  return "[" + text + "]";
}

}  // namespace hvd
