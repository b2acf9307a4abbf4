#include "bindings/torch/group_call.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "engine/operations/describe.h"

namespace hvd::torch {
namespace {

int64_t elements_of(const TensorType& type) {
  return static_cast<int64_t>(type.bytes() / size_of(type.dtype));
}

void check_holds(const char* role, const TensorType& type, DType dtype, int64_t elements) {
  if (type.dtype == dtype && elements_of(type) == elements) return;
  throw std::invalid_argument(std::string(role) + " is " + describe(type) + ", but must hold " +
                              std::to_string(elements) + " elements of " +
                              std::string(name_of(dtype)));
}

int64_t sum_of(std::span<const int64_t> counts) {
  return std::accumulate(counts.begin(), counts.end(), int64_t{0});
}

bool views_overlap(const TensorView& one, const TensorView& other) {
  return overlap(Layout::contiguous(one.data, one.type.bytes()),
                 Layout::contiguous(other.data, other.type.bytes()));
}

// `rows` rows, each of which is the tensor.
TensorType stacked(TensorType type, int64_t rows) {
  drop_unit_dimensions(type);
  type.shape.insert(type.shape.begin(), rows);
  return type;
}

class Describer {
 public:
  Describer(GroupCall& call, const ProcessSetInfo& set, Operation& operation,
            std::vector<Layout>& also_writes)
      : call_(call),
        set_(set),
        operation_(operation),
        signature_(operation.signature),
        also_writes_(also_writes),
        members_(std::ssize(set.ranks)),
        self_(set.index.value_or(0)),
        is_root_(std::cmp_equal(call.peer, self_)) {}

  bool in_place(size_t index) {
    auto& [type, data] = call_.inputs[index];
    drop_unit_dimensions(type);
    signature_.tensors[index] = type;
    const bool writes = call_.kind == Kind::kReduce ? is_root_ : call_.kind != Kind::kSend;
    operation_.buffers[index] = {.in = data, .out = writes ? data : nullptr};
    return true;
  }

  // Reducescatter and scatter, of which only the root has an input.
  bool scatter(size_t index) {
    const TensorView& output = call_.outputs[index];
    Buffer& buffer = operation_.buffers[index];
    buffer = {.in = nullptr, .out = output.data, .out_bytes = output.type.bytes()};
    const bool reduces = call_.kind == Kind::kReducescatter;
    signature_.tensors[index] = stacked(output.type, reduces ? members_ : TensorType::kAnyRows);
    if (!reduces) operation_.row_counts.assign(set_.ranks.size(), is_root_ ? 1 : 0);
    if (!reduces && !is_root_) return true;
    require(index < call_.inputs.size());
    const TensorView& input = call_.inputs[index];
    check_holds("the input", input.type, output.type.dtype, members_ * elements_of(output.type));
    buffer.in = input.data;
    return !views_overlap(input, output);
  }

  // Allgather, gather and alltoall.
  bool gather(size_t index) {
    const TensorView& input = call_.inputs[index];
    operation_.buffers[index].in = input.data;
    std::vector<int64_t> expected;
    if (call_.counts.empty()) {
      require(call_.kind != Kind::kAlltoall);
      signature_.tensors[index] = stacked(input.type, TensorType::kAnyRows);
      if (call_.kind == Kind::kAllgather) operation_.row_counts.push_back(1);
      if (call_.kind == Kind::kGather) operation_.row_counts = rows_for(signature_.root, 1, set_);
      if (call_.kind == Kind::kGather && !is_root_) return true;
      expected.assign(set_.ranks.size(), elements_of(input.type));
    } else {
      const int64_t sent = call_.kind == Kind::kAlltoall ? members_ : 1;
      require(call_.inputs.size() == 1 && std::ssize(call_.counts) == sent + members_ &&
              std::ranges::min(call_.counts) >= 0);
      check_holds("the input", input.type, input.type.dtype,
                  sum_of(std::span(call_.counts).first(static_cast<size_t>(sent))));
      signature_.tensors[index] = {.dtype = input.type.dtype, .shape = {TensorType::kAnyRows}};
      signature_.expected_counts = static_cast<uint32_t>(members_);
      operation_.row_counts = call_.counts;
      expected.assign(call_.counts.begin() + sent, call_.counts.end());
    }
    return call_.outputs.size() > call_.inputs.size() ? gather_apart(input, expected)
                                                      : gather_in_a_row(index, expected);
  }

 private:
  static void require(bool condition) {
    if (!condition)
      throw std::invalid_argument("the call has the wrong number of tensors or sizes");
  }

  bool is_own_part(const TensorView& input, const std::byte* part, int64_t elements) const {
    return call_.kind != Kind::kAlltoall && input.data == part &&
           elements == elements_of(input.type);
  }

  bool gather_in_a_row(size_t index, std::span<const int64_t> expected) {
    require(index < call_.outputs.size());
    const TensorView& input = call_.inputs[index];
    const TensorView& output = call_.outputs[index];
    check_holds("the output", output.type, input.type.dtype, sum_of(expected));
    operation_.buffers[index].out = output.data;
    operation_.buffers[index].out_bytes = output.type.bytes();
    const size_t before =
        static_cast<size_t>(sum_of(expected.first(self_))) * size_of(input.type.dtype);
    return !views_overlap(input, output) ||
           is_own_part(input, output.data + before, expected[self_]);
  }

  bool gather_apart(const TensorView& input, std::span<const int64_t> expected) {
    require(call_.inputs.size() == 1 && call_.outputs.size() == expected.size());
    bool is_clear = !signature_.on_gpu;
    for (size_t member = 0; member < expected.size(); ++member) {
      const TensorView& part = call_.outputs[member];
      check_holds("a tensor of the output list", part.type, input.type.dtype, expected[member]);
      is_clear &= !views_overlap(input, part) ||
                  (member == self_ && is_own_part(input, part.data, expected[member]));
      operation_.parts.push_back(part.data);
      if (expected[member] != 0) {
        also_writes_.push_back(Layout::contiguous(part.data, part.type.bytes()));
      }
    }
    std::vector<Layout> by_address = also_writes_;
    std::ranges::sort(by_address, {}, &Layout::begin);
    return is_clear && std::ranges::adjacent_find(by_address, overlap) == by_address.end();
  }

  GroupCall& call_;
  const ProcessSetInfo& set_;
  Operation& operation_;
  Signature& signature_;
  std::vector<Layout>& also_writes_;
  const int64_t members_;
  const size_t self_;
  const bool is_root_;
};

int32_t rank_of_peer(const GroupCall& call, const ProcessSetInfo& set) {
  if (call.peer == -1 && call.kind == Kind::kRecv) return Signature::kAnyRank;
  if (static_cast<size_t>(call.peer) < set.ranks.size()) {
    return set.ranks[static_cast<size_t>(call.peer)];
  }
  throw std::invalid_argument(std::string(has_root(call.kind) ? "invalid root" : "invalid") +
                              " rank " + std::to_string(call.peer) + ": the group has " +
                              std::to_string(set.ranks.size()) + " ranks");
}

}  // namespace

bool describe_group_call(GroupCall& call, const ProcessSetInfo& set, Operation& operation,
                         std::vector<Layout>& also_writes) {
  Signature& signature = operation.signature;
  const Kind kind = signature.kind = call.kind;
  operation.set = set.key;
  operation.tag = call.tag;
  operation.synchronous = true;  // as on Gloo, so that both sides hear of a mismatch
  if (has_root(kind) || is_message(kind)) signature.root = rank_of_peer(call, set);
  const bool scatters = kind == Kind::kScatter || kind == Kind::kReducescatter;
  const size_t count = scatters ? call.outputs.size() : call.inputs.size();
  if (count != 1 && (has_root(kind) || is_message(kind))) {
    throw std::invalid_argument("it takes a list of one tensor, not of " + std::to_string(count));
  }
  signature.tensors.resize(count);
  operation.buffers.resize(count);

  Describer describer(call, set, operation, also_writes);
  for (size_t index = 0; index < count; ++index) {
    const bool fits = scatters                     ? describer.scatter(index)
                      : signature.has_row_counts() ? describer.gather(index)
                                                   : describer.in_place(index);
    if (!fits) return false;
  }
  if (reduces(kind)) {
    signature.op = call.op;
    check_reduction(signature, set);
  }
  return true;
}

}  // namespace hvd::torch
