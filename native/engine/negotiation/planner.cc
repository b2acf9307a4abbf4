#include "engine/negotiation/planner.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace hvd {
namespace {

// A tensor of this size fills the pipeline by itself, and alone it can take the pull path.
constexpr size_t kTravelsAlone = size_t{4} << 20;
// How many of the newest jobs a tensor may fuse with, which keeps planning linear.
constexpr size_t kFusionReach = 16;

bool fusable(const Job& job) {
  return job.kind == Kind::kBroadcast ||
         (job.kind == Kind::kAllreduce && job.reduction.op != ReduceOp::kAdasum && !job.shared);
}

std::byte* allocate_for(Gathered& gathered, const Operation& operation, size_t bytes) {
  if (operation.ready) {
    gathered.gpu_memory = std::make_unique<GpuMemory>(operation.ready->gpu(), bytes);
    return gathered.gpu_memory->data();
  }
  gathered.memory = allocate_result(bytes);
  return gathered.memory.get();
}

}  // namespace

bool worth_sharing(const Signature& signature, const TensorType& type) {
  return signature.kind == Kind::kAllreduce && signature.op != ReduceOp::kAdasum &&
         !signature.on_gpu && type.bytes() >= (size_t{32} << 10);
}

void Planner::add(const Match& match, bool all_shared) {
  const Signature& signature = match.signature();
  auto* const operation = static_cast<Operation*>(match.request);
  for (size_t index = 0; index < signature.tensors.size(); ++index) {
    const TensorType& type = signature.tensors[index];
    Buffer buffer = operation != nullptr ? operation->buffers[index] : Buffer{};
    Job job;
    job.kind = signature.kind;
    job.absent = match.absent;
    job.on_gpu = signature.on_gpu;
    job.shared = all_shared && job.absent.empty() && worth_sharing(signature, type);
    size_t bytes = 0;
    if (signature.has_extents()) {
      Gathered gathered = lay_out_gather(job, match, index);
      bytes = job.outgoing.back().end;
      if (operation != nullptr) {
        buffer.out = allocate_for(gathered, *operation, job.incoming.back().end);
        operation->gathered.push_back(std::move(gathered));
      }
    } else if (job.kind == Kind::kBroadcast) {
      bytes = type.bytes();
      job.root = static_cast<size_t>(std::ranges::find(ranks_, signature.root) - ranks_.begin());
    } else {
      bytes = type.bytes();
      job.reduction = signature.reduction(type.dtype, ranks_.size());
      if (job.kind == Kind::kReducescatter) split_rows(job, type);
    }
    PlannedJob& planned = place(std::move(job), bytes);
    planned.job.data.append(buffer.in, buffer.out, bytes);
    if (operation == nullptr) continue;
    if (operation->ready &&
        (planned.operations.empty() || planned.operations.back() != operation)) {
      planned.job.ready.push_back(operation->ready.get());
    }
    planned.operations.push_back(operation);
    ++operation->jobs_left;
  }
}

PlannedJob& Planner::place(Job job, size_t bytes) {
  if (fusable(job) && bytes < kTravelsAlone && fusion_threshold_ != 0) {
    const size_t reach = std::min(kFusionReach, queue_.size() - earlier_jobs_);
    for (size_t age = 1; age <= reach; ++age) {
      PlannedJob& planned = queue_[queue_.size() - age];
      const Job& other = planned.job;
      if (!other.shared && other.kind == job.kind && other.reduction == job.reduction &&
          other.on_gpu == job.on_gpu && other.root == job.root && other.absent == job.absent &&
          other.data.size() + bytes <= fusion_threshold_ &&
          other.data.segments().front().range.size() < kTravelsAlone) {
        return planned;
      }
    }
  }
  return queue_.emplace_back(PlannedJob{.job = std::move(job), .operations = {}});
}

// The first members get one row more when the rows do not divide evenly.
void Planner::split_rows(Job& job, const TensorType& type) const {
  const auto rows = static_cast<size_t>(type.shape.front());
  const size_t members = ranks_.size();
  for (size_t member = 0; member < members; ++member) {
    append_range(job.outgoing,
                 ((rows / members) + (member < rows % members ? 1 : 0)) * type.row_bytes());
  }
}

Gathered Planner::lay_out_gather(Job& job, const Match& match, size_t tensor) const {
  const size_t row_bytes = match.signature().tensors[tensor].row_bytes();
  const auto bytes_of = [row_bytes](int64_t rows) { return static_cast<size_t>(rows) * row_bytes; };
  const bool all_to_all = job.kind == Kind::kAlltoall;
  Gathered gathered;
  for (size_t member = 0; member < ranks_.size(); ++member) {
    const std::vector<int64_t>& extents = match.extents[member];
    const int64_t rows = job.contributes(member) ? extents[all_to_all ? self_ : tensor] : 0;
    gathered.rows.push_back(rows);
    append_range(job.incoming, bytes_of(rows));
    job.longest = std::max(job.longest, bytes_of(all_to_all ? std::ranges::max(extents) : rows));
    if (all_to_all) append_range(job.outgoing, bytes_of(match.extents[self_][member]));
  }
  if (!all_to_all) append_range(job.outgoing, job.incoming[self_].size());
  return gathered;
}

}  // namespace hvd
