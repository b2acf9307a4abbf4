#include "engine/operations/arguments.h"

#include <algorithm>
#include <bit>
#include <numeric>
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

int32_t checked_rank(const char* parameter, const std::optional<Given<int64_t>>& rank,
                     const ProcessSetInfo& set) {
  if (rank && rank->value && std::ranges::find(set.ranks, *rank->value) != set.ranks.end()) {
    return static_cast<int32_t>(*rank->value);
  }
  throw std::invalid_argument(std::string(parameter) + " must be one of the ranks " +
                              list_text(set.ranks) + ", not " + (rank ? text_of(*rank) : "None"));
}

// A negative one might be meant as MPI's wildcard.
int64_t checked_tag(const Given<int64_t>& tag) {
  if (tag.value && *tag.value >= 0) return *tag.value;
  throw std::invalid_argument("tag must be an integer from 0 to 2**63 - 1, not " + text_of(tag));
}

int64_t even_part(int64_t rows, size_t members) {
  const auto parts = static_cast<int64_t>(members);
  if (rows % parts == 0) return rows / parts;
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

int64_t own_rows(int64_t rows, const ProcessSetInfo& set) {
  return static_cast<int64_t>(
      scattered_rows(static_cast<size_t>(rows), set.ranks.size(), set.index.value_or(0)));
}

std::vector<int64_t> rows_to_scatter(Signature& signature, const ProcessSetInfo& set,
                                     const Arguments& arguments) {
  const size_t members = set.ranks.size();
  const bool is_root = signature.root == set.ranks[set.index.value_or(0)];
  check_has_rows(signature.kind, signature.tensors.at(0).shape);
  const int64_t rows = take_rows(signature.tensors.at(0));
  if (is_root && arguments.splits) return checked_splits(*arguments.splits, rows, members);
  std::vector<int64_t> counts(members);
  for (size_t member = 0; member < members && is_root; ++member) {
    counts[member] =
        static_cast<int64_t>(scattered_rows(static_cast<size_t>(rows), members, member));
  }
  return counts;
}

int64_t total_rows(const Gathered& gathered) {
  return std::accumulate(gathered.rows.begin(), gathered.rows.end(), int64_t{0});
}

std::string describe_misfit(const TensorType& result, const TensorType& output) {
  return "out is " + describe(output) + ", but the result is " + describe(result);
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
  if (has_root(signature.kind)) signature.root = checked_rank("root_rank", arguments.root, set);
  if (arguments.tag) operation.tag = checked_tag(*arguments.tag);
  switch (signature.kind) {
    case Kind::kAllreduce:
    case Kind::kReducescatter:
    case Kind::kReduce:
      signature.op = checked_op(arguments.op);
      check_reduction(signature, set);
      break;
    case Kind::kGather:
      operation.row_counts = rows_for(signature.root, take_rows(signature.tensors.at(0)), set);
      break;
    case Kind::kScatter:
      operation.row_counts = rows_to_scatter(signature, set, arguments);
      break;
    case Kind::kSend:
      signature.root = checked_rank("dst", arguments.root, set);
      break;
    case Kind::kRecv:
      signature.root =
          arguments.root ? checked_rank("src", arguments.root, set) : Signature::kAnyRank;
      break;
    case Kind::kAllgather:
      for (TensorType& type : signature.tensors) operation.row_counts.push_back(take_rows(type));
      break;
    case Kind::kAlltoall: {
      TensorType& type = signature.tensors.at(0);
      check_has_rows(signature.kind, type.shape);
      const int64_t rows = take_rows(type);
      const size_t members = set.ranks.size();
      if (arguments.splits) {
        operation.row_counts = checked_splits(*arguments.splits, rows, members);
      } else {
        operation.row_counts.assign(members, even_part(rows, members));
      }
      break;
    }
    case Kind::kBroadcast:
    case Kind::kBarrier:
    case Kind::kJoin:
      break;
  }
}

void set_output(Operation& operation, const ProcessSetInfo& set, const TensorType& type,
                std::byte* data) {
  const Signature& signature = operation.signature;
  const TensorType& input = signature.tensors.at(0);
  if (input.shape.empty()) {
    check_output(input, type);
  } else {
    const bool scatters = signature.kind == Kind::kReducescatter;
    const int64_t rows = scatters ? own_rows(input.shape.front(), set) : input.shape.front();
    if (type.dtype != input.dtype || type.shape.size() != input.shape.size() ||
        (rows != TensorType::kAnyRows && rows != type.shape.front()) ||
        !std::equal(type.shape.begin() + 1, type.shape.end(), input.shape.begin() + 1)) {
      TensorType result = input;
      result.shape.front() = rows;
      throw std::invalid_argument(describe_misfit(result, type));
    }
  }
  operation.buffers.front().out = data;
  operation.buffers.front().out_bytes = type.bytes();
}

void check_gathered_rows(Operation& operation, int64_t output_rows) {
  Gathered& gathered = operation.gathered.at(0);
  if (total_rows(gathered) == output_rows) return;
  gathered.memory.reset();
  TensorType result = operation.signature.tensors.front();
  TensorType output = result;
  result.shape.front() = total_rows(gathered);
  output.shape.front() = output_rows;
  throw std::invalid_argument(describe_call(operation) + ": " + describe_misfit(result, output) +
                              ", since the members sent " + list_text(gathered.rows) + " rows");
}

void check_output(const TensorType& result, const TensorType& output) {
  if (result != output) throw std::invalid_argument(describe_misfit(result, output));
}

bool overwrites(Kind kind, std::span<const std::byte> input, std::span<const std::byte> out) {
  const auto reads = reinterpret_cast<uintptr_t>(input.data());
  const auto writes = reinterpret_cast<uintptr_t>(out.data());
  if ((kind == Kind::kAllreduce || kind == Kind::kReduce) && reads == writes) return false;
  return std::max(reads, writes) < std::min(reads + input.size(), writes + out.size());
}

std::vector<int64_t> gathered_shape(const TensorType& type, const Gathered& gathered) {
  std::vector<int64_t> shape = type.shape;
  shape.front() = total_rows(gathered);
  return shape;
}

ReduceOp checked_op(const Given<int64_t>& op) {
  if (op.value && *op.value >= 0 && *op.value <= static_cast<int64_t>(ReduceOp::kProduct)) {
    return static_cast<ReduceOp>(*op.value);
  }
  throw std::invalid_argument("op must be Average, Sum, Adasum, Min, Max or Product, not " +
                              text_of(op));
}

void check_reduction(const Signature& signature, const ProcessSetInfo& set) {
  if (signature.op == ReduceOp::kAdasum) check_adasum(signature.kind, set.id == 0, set.ranks);
  for (const TensorType& type : signature.tensors) {
    if (signature.kind == Kind::kReducescatter) check_has_rows(signature.kind, type.shape);
    const std::string_view why = why_undefined(signature.reduction(type.dtype, set.ranks.size()));
    if (!why.empty()) throw std::invalid_argument(describe(signature) + ": " + std::string(why));
  }
}

void check_adasum(Kind kind, bool on_global_set, std::span<const int> ranks) {
  if (kind != Kind::kAllreduce) {
    throw std::invalid_argument(std::string(name_of(kind)) +
                                " takes Average, Sum, Min, Max or Product, not Adasum");
  }
  if (on_global_set && std::has_single_bit(ranks.size())) return;
  throw Unsupported(
      "Adasum needs the global process set and a number of ranks that is a power of two, not "
      "ranks " +
      list_text(ranks));
}

std::vector<int64_t> rows_for(int rank, int64_t rows, const ProcessSetInfo& set) {
  std::vector<int64_t> counts;
  counts.reserve(set.ranks.size());
  for (const int member : set.ranks) counts.push_back(member == rank ? rows : 0);
  return counts;
}

std::vector<int64_t> scattered_shape(std::vector<int64_t> shape, const ProcessSetInfo& set) {
  check_has_rows(Kind::kReducescatter, shape);
  shape.front() = own_rows(shape.front(), set);
  return shape;
}

}  // namespace hvd
