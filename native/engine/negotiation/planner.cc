#include "engine/negotiation/planner.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace hvd {
namespace {

// A tensor of this size fills the pipeline by itself.
constexpr size_t kNeverFusedBytes = size_t{4} << 20;
// How many of the newest collectives a tensor may fuse with, which keeps planning linear.
constexpr size_t kFusionReach = 16;

bool fusable(const Collective& collective) {
  return collective.kind == Kind::kBroadcast ||
         (collective.kind == Kind::kAllreduce && collective.reduction.op != ReduceOp::kAdasum &&
          !collective.shared);
}

bool is_large_in_all(const Signature& signature) {
  size_t bytes = 0;
  if (signature.has_row_counts()) return false;
  for (const TensorType& type : signature.tensors) bytes += type.bytes();
  return bytes >= kNeverFusedBytes;
}

// Moves each member's range to its part, and returns the address from which the ranges then count.
std::byte* move_to_parts(std::vector<Range>& incoming, const std::vector<std::byte*>& parts) {
  std::byte* lowest = nullptr;
  for (size_t member = 0; member < parts.size(); ++member) {
    const bool is_lower = lowest == nullptr || std::less()(parts[member], lowest);
    if (incoming[member].size() != 0 && is_lower) lowest = parts[member];
  }
  for (size_t member = 0; member < parts.size(); ++member) {
    const size_t bytes = incoming[member].size();
    const size_t begin = bytes == 0 ? 0
                                    : reinterpret_cast<uintptr_t>(parts[member]) -
                                          reinterpret_cast<uintptr_t>(lowest);
    incoming[member] = {.begin = begin, .end = begin + bytes};
  }
  return lowest;
}

}  // namespace

Range share_of(const Signature& signature, const TensorType& type, const std::vector<int>& ranks,
               size_t member) {
  if (signature.kind == Kind::kReducescatter) {
    const auto rows = static_cast<size_t>(type.shape.front());
    return scattered_range(rows, type.row_bytes(), ranks.size(), member);
  }
  const bool gets_all = signature.kind == Kind::kAllreduce || ranks[member] == signature.root;
  return {.begin = 0, .end = gets_all ? type.bytes() : 0};
}

std::byte* place_result(Gathered& gathered, const Operation& operation, const Buffer& buffer,
                        size_t bytes) {
  gathered.in_output = buffer.out != nullptr && buffer.out_bytes == bytes;
  if (gathered.in_output) return buffer.out;
  if (operation.gpu) {
    if (bytes != 0) operation.gpu->lacks_memory.store(true);
    return nullptr;
  }
  gathered.memory = allocate_result(bytes);
  return gathered.memory.get();
}

bool worth_sharing(const Signature& signature, const TensorType& type) {
  return signature.kind == Kind::kAllreduce && signature.op != ReduceOp::kAdasum &&
         !signature.on_gpu && type.bytes() >= (size_t{32} << 10);
}

PlannedCollective& CollectiveQueue::draft() {
  if (spare_.empty()) return spare_.emplace_back();
  spare_.front().collective.clear();
  spare_.front().operations.clear();
  return spare_.front();
}

void Planner::add(const Match& match, bool all_shared) {
  const Signature& signature = match.signature();
  auto* const operation = static_cast<Operation*>(match.request);
  // A kernel waits for the inputs of all its operations, so a large one fuses only with itself.
  const bool is_large = signature.on_gpu && is_large_in_all(signature);
  if (is_large) earlier_collectives_ = queue_.size();
  for (size_t index = 0; index < signature.tensors.size(); ++index) {
    const TensorType& type = signature.tensors[index];
    Buffer buffer = operation != nullptr ? operation->buffers[index] : Buffer{};
    Collective& collective = queue_.draft().collective;
    collective.kind = runs_as(signature.kind);
    collective.absent = match.absent;
    collective.on_gpu = signature.on_gpu;
    collective.is_ordered = signature.on_gpu && is_ordered_;
    collective.shared = all_shared && collective.absent.empty() && worth_sharing(signature, type);
    size_t bytes = 0;
    if (signature.has_row_counts()) {
      Gathered gathered = lay_out_gather(collective, match, index);
      bytes = collective.outgoing.back().end;
      if (operation != nullptr) {
        buffer.out =
            operation->parts.empty()
                ? place_result(gathered, *operation, buffer, collective.incoming.back().end)
                : move_to_parts(collective.incoming, operation->parts);
        operation->gathered.push_back(std::move(gathered));
      }
    } else if (collective.kind == Kind::kBroadcast) {
      bytes = type.bytes();
      collective.root =
          static_cast<size_t>(std::ranges::find(ranks_, signature.root) - ranks_.begin());
    } else {
      bytes = type.bytes();
      collective.reduction = signature.reduction(type.dtype, ranks_.size());
      if (collective.kind == Kind::kReducescatter) {
        for (size_t member = 0; member < ranks_.size(); ++member) {
          append_range(collective.outgoing, share_of(signature, type, ranks_, member).size());
        }
      }
    }
    PlannedCollective& planned = fuse_or_append(collective, bytes, is_large);
    planned.tensor = index;
    planned.collective.data.append(buffer.in, buffer.out, bytes);
    queue_.count(bytes);
    if (operation == nullptr) continue;
    planned.operations.push_back(operation);
    ++operation->collectives_left;
  }
  if (is_large) earlier_collectives_ = queue_.size();
}

PlannedCollective& Planner::fuse_or_append(const Collective& collective, size_t bytes,
                                           bool is_large) {
  if (fusable(collective) && (is_large || bytes < kNeverFusedBytes) && fusion_threshold_ != 0) {
    const size_t reach = std::min(kFusionReach, queue_.size() - earlier_collectives_);
    auto older = queue_.newest();
    for (size_t age = 1; age <= reach; ++age) {
      PlannedCollective& planned = *older++;
      const Collective& other = planned.collective;
      if (!other.shared && other.kind == collective.kind &&
          other.reduction == collective.reduction && other.on_gpu == collective.on_gpu &&
          other.root == collective.root && other.absent == collective.absent &&
          (is_large || (other.data.size() + bytes <= fusion_threshold_ &&
                        other.data.segments().front().range.size() < kNeverFusedBytes))) {
        return planned;
      }
    }
  }
  return queue_.push();
}

Gathered Planner::lay_out_gather(Collective& collective, const Match& match, size_t tensor) const {
  const size_t row_bytes = match.signature().tensors[tensor].row_bytes();
  const auto bytes_of = [row_bytes](int64_t rows) { return static_cast<size_t>(rows) * row_bytes; };
  const bool all_to_all = collective.kind == Kind::kAlltoall;
  Gathered gathered;
  gathered.rows.reserve(ranks_.size());
  collective.incoming.reserve(ranks_.size());
  collective.outgoing.reserve(all_to_all ? ranks_.size() : 1);
  for (size_t member = 0; member < ranks_.size(); ++member) {
    const std::vector<int64_t>& row_counts = match.row_counts->at(member);
    const int64_t rows =
        collective.contributes(member) ? row_counts[all_to_all ? self_ : tensor] : 0;
    gathered.rows.push_back(rows);
    append_range(collective.incoming, bytes_of(rows));
    collective.longest =
        std::max(collective.longest, bytes_of(all_to_all ? std::ranges::max(row_counts) : rows));
    if (all_to_all)
      append_range(collective.outgoing, bytes_of(match.row_counts->at(self_)[member]));
  }
  if (!all_to_all) append_range(collective.outgoing, collective.incoming[self_].size());
  return gathered;
}

}  // namespace hvd
