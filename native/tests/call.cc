#include "tests/call.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "tests/check.h"

namespace hvd::test {
namespace {

std::byte* bytes_of(std::pmr::vector<double>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

}  // namespace

Call::Call(const CallSpec& spec, const std::vector<int>& ranks, int rank,
           std::pmr::memory_resource* memory)
    : spec_(spec),
      ranks_(ranks),
      self_(static_cast<size_t>(std::ranges::find(ranks, rank) - ranks.begin())) {
  Operation& operation = *operation_;
  Signature& signature = operation.signature;
  operation.set = spec.set;
  operation.name = spec.name;
  signature.kind = spec.kind;
  if (spec.adasum) signature.op = ReduceOp::kAdasum;
  if (spec.kind == Kind::kBroadcast) signature.root = ranks[root()];
  if (spec.kind == Kind::kBarrier || spec.kind == Kind::kJoin) return;

  for (size_t tensor = 0; tensor < spec.tensors; ++tensor) {
    Values& in = inputs_.emplace_back(input(self_, tensor), memory);
    const auto rows = static_cast<int64_t>(in.size());
    Buffer& buffer = operation.buffers.emplace_back();
    buffer.in = bytes_of(in);
    const bool gathers = signature.has_row_counts();
    signature.tensors.push_back(
        {.dtype = DType::kFloat64, .shape = {gathers ? TensorType::kAnyRows : rows}});
    if (spec.kind == Kind::kAllgather) operation.row_counts.push_back(rows);
    if (gathers) continue;
    buffer.out =
        bytes_of(spec.in_place ? in : outputs_.emplace_back(expected(tensor).size(), -1.0, memory));
  }
  for (size_t to = 0; spec.kind == Kind::kAlltoall && to < ranks.size(); ++to) {
    operation.row_counts.push_back(static_cast<int64_t>(split(self_, to)));
  }
}

// Uneven, and sometimes none.
size_t Call::split(size_t from, size_t to) const {
  return spec_.length * ((from + (2 * to) + spec_.salt) % 3) / 2;
}

// Integers, so that sums are exact. Adasum gets equal inputs, which it leaves as they are.
Call::Values Call::input(size_t member, size_t tensor) const {
  if (std::ranges::count(spec_.joined, ranks_[member]) != 0) return {};
  size_t length = spec_.length;
  if (spec_.kind == Kind::kAllgather) length = split(member, tensor);
  if (spec_.kind == Kind::kAlltoall) {
    length = 0;
    for (size_t to = 0; to < ranks_.size(); ++to) length += split(member, to);
  }
  const size_t own = spec_.adasum ? 0 : size_t{100000} << member;
  Values values(length);
  std::iota(values.begin(), values.end(), own + (31 * spec_.salt) + (7 * tensor));
  return values;
}

Call::Values Call::reduced(size_t tensor) const {
  if (spec_.adasum) return input(self_, tensor);
  Values sum(spec_.length);
  for (size_t member = 0; member < ranks_.size(); ++member) {
    const Values values = input(member, tensor);
    std::transform(values.begin(), values.end(), sum.begin(), sum.begin(), std::plus());
  }
  return sum;
}

Call::Values Call::expected(size_t tensor) const {
  if (spec_.kind == Kind::kAllreduce) return reduced(tensor);
  if (spec_.kind == Kind::kBroadcast) return input(root(), tensor);
  const size_t members = ranks_.size();
  if (spec_.kind == Kind::kReducescatter) {
    const auto start = [&](size_t member) {
      return (member * (spec_.length / members)) + std::min(member, spec_.length % members);
    };
    const Values sum = reduced(tensor);
    return {sum.data() + start(self_), sum.data() + start(self_ + 1)};
  }
  Values gathered;
  for (size_t from = 0; from < members; ++from) {
    const Values values = input(from, tensor);
    const double* first = values.data();
    size_t count = values.size();
    if (spec_.kind == Kind::kAlltoall) {
      for (size_t to = 0; to < self_; ++to) first += split(from, to);
      count = split(from, self_);
    }
    gathered.insert(gathered.end(), first, first + count);
  }
  return gathered;
}

Call::Values Call::result(size_t tensor) const {
  if (!operation_->signature.has_row_counts()) {
    return (spec_.in_place ? inputs_ : outputs_)[tensor];
  }
  const Gathered& gathered = operation_->gathered.at(tensor);
  const auto* const first = reinterpret_cast<const double*>(gathered.memory.get());
  return {first, first + std::accumulate(gathered.rows.begin(), gathered.rows.end(), int64_t{0})};
}

std::string Call::outcome() const {
  if (!operation_->done()) return "pending";
  if (const auto& failure = operation_->failure) {
    constexpr std::array kWords{"mismatch ", "lost ", "stall ", "aborted "};
    return kWords.at(static_cast<size_t>(failure->kind)) + show(failure->ranks);
  }
  for (size_t tensor = 0; tensor < inputs_.size(); ++tensor) {
    if (result(tensor) != expected(tensor)) return "wrong";
    if (!spec_.in_place && inputs_[tensor] != input(self_, tensor)) return "wrong";
  }
  return "right";
}

void Call::discard_tensors() {
  for (std::vector<Values>* const tensors : {&inputs_, &outputs_}) {
    for (Values& values : *tensors) {
      for (volatile double& value : values) value = -2;
    }
    tensors->clear();
  }
}

}  // namespace hvd::test
