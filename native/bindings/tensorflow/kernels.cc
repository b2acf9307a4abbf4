#include "bindings/tensorflow/kernels.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <sstream>
#include <utility>

#include "bindings/tensorflow/async_op_runner.h"
#include "engine/operations/describe.h"

namespace hvd::tf {
namespace {

bool reduces(Kind kind) { return kind == Kind::kAllreduce || kind == Kind::kReducescatter; }

int64_t total(const std::vector<int64_t>& counts) {
  return std::accumulate(counts.begin(), counts.end(), int64_t{0});
}

// Inlining adds parts such as "_12" to a name, whose numbers depend on the rest of the graph.
std::string without_serial_numbers(const std::string& node_name) {
  std::istringstream parts(node_name);
  std::string kept;
  for (std::string part; std::getline(parts, part, '/');) {
    if (part.starts_with('_') && part.find_first_not_of("0123456789", 1) == std::string::npos) {
      continue;
    }
    kept += (kept.empty() ? "" : "/") + part;
  }
  return kept;
}

TensorType scattered(TensorType type, const ProcessSetInfo& set) {
  const auto members = static_cast<int64_t>(set.ranks.size());
  int64_t& rows = type.shape.front();
  rows = (rows / members) + (std::cmp_less(set.index.value_or(0), rows % members) ? 1 : 0);
  return type;
}

void set_results(Operation& operation, const Tensors& tensors) {
  if (operation.failure) {
    const bool mismatch = operation.failure->kind == FailureKind::kMismatch;
    throw Error(mismatch ? Code::kFailedPrecondition : Code::kUnknown,
                describe_call(operation) + " failed: " + operation.failure->message);
  }
  const Signature& signature = operation.signature;
  if (signature.kind == Kind::kJoin) tensors.set<int32_t>(0, {}, {{operation.last_joined}});
  if (!signature.has_row_counts()) return;

  const size_t count = operation.gathered.size();
  std::vector<int64_t> rows;
  for (size_t index = 0; index < count; ++index) {
    Gathered& gathered = operation.gathered[index];
    TensorType type = signature.tensors[index];
    type.shape.front() = total(gathered.rows);
    tensors.adopt(index, type, gathered);
    rows.insert(rows.end(), gathered.rows.begin(), gathered.rows.end());
  }
  if (signature.kind == Kind::kAlltoall) {
    tensors.set<int32_t>(count, {std::ssize(rows)}, rows);
  } else {
    tensors.set<int64_t>(count, {std::ssize(rows)}, rows);
  }
}

// Horovod's answers from process_set_included_op.
constexpr int kBeforeInit = -1;
constexpr int kUnknownSet = -3;

}  // namespace

CollectiveKernel::CollectiveKernel(Kind kind, const Attributes& attributes)
    : site_(std::make_shared<const std::string>(attributes.text("site"))) {
  signature_.kind = kind;
  if (kind == Kind::kJoin) return;
  key_ = attributes.text("key");
  if (key_->empty()) key_ = without_serial_numbers(attributes.node_name());
  ranks_ = attributes.integers("ranks");
  per_iteration_ = attributes.flag("per_iteration");
  if (reduces(kind)) {
    const int op = attributes.integer("reduce_op");
    if (op < 0 || op > static_cast<int>(ReduceOp::kProduct)) {
      throw std::invalid_argument("there is no reduce_op " + std::to_string(op));
    }
    signature_.op = static_cast<ReduceOp>(op);
    signature_.prescale = attributes.real("prescale");
    signature_.postscale = attributes.real("postscale");
  }
  if (kind == Kind::kAllreduce || kind == Kind::kAllgather) {
    skip_alone_ = attributes.flag("skip_alone");
  }
  if (kind == Kind::kBroadcast) signature_.root = attributes.integer("root_rank");
  if (kind == Kind::kAlltoall) even_ = attributes.flag("even");
}

void CollectiveKernel::compute(Context* context, DoneCallback* done) const {
  struct Run {
    Tensors tensors;
    std::function<void()> done;
  };
  const std::shared_ptr<Run> run(new Run{.tensors = Tensors(context), .done = keep(done)});
  const Tensors& tensors = run->tensors;
  try {
    const std::shared_ptr<const JobState> job = require_job();
    const ProcessSetInfo& set = job->rank_info.find(ranks_);
    const std::shared_ptr<Operation> operation = describe_run(tensors);
    if (!skip_alone_ || (set.index && set.ranks.size() > 1)) {
      if (!set.index) {
        throw std::invalid_argument("rank " + std::to_string(job->rank_info.rank) +
                                    " is not in the process set of " + describe_ranks(set.ranks));
      }
      check(operation->signature, set);
      bind(*operation, tensors, set);
      job->runner->run(operation, [run, operation] {
        try {
          set_results(*operation, run->tensors);
        } catch (const std::exception& error) {
          run->tensors.fail(error);
        }
        run->done();
      });
      return;
    }
    skip(*operation, tensors);
  } catch (const std::exception& error) {
    tensors.fail(error);
  }
  run->done();
}

std::shared_ptr<Operation> CollectiveKernel::describe_run(const Tensors& tensors) const {
  auto operation = std::make_shared<Operation>();
  operation->signature = signature_;
  operation->name = key_;
  operation->site = site_;
  if (key_ && per_iteration_) {
    if (const uint64_t frame = api.GetFrameId(tensors.context()); frame != 0) {
      operation->name = *key_ + " (loop " + std::to_string(frame) + ", iteration " +
                        std::to_string(api.GetIterId(tensors.context())) + ")";
    }
  }
  const size_t count = signature_.kind == Kind::kAlltoall ? 1 : tensors.inputs();
  operation->signature.tensors.resize(count);
  operation->buffers.resize(count);
  for (size_t index = 0; index < count; ++index) {
    operation->buffers[index].in = tensors.input(index, operation->signature.tensors[index]);
  }
  return operation;
}

void CollectiveKernel::check(const Signature& signature, const ProcessSetInfo& set) const {
  const Kind kind = signature.kind;
  const size_t members = set.ranks.size();
  if (kind == Kind::kBroadcast && std::ranges::count(set.ranks, signature.root) == 0) {
    throw std::invalid_argument("root_rank must be one of " + describe_ranks(set.ranks) + ", not " +
                                std::to_string(signature.root));
  }
  if (signature.op == ReduceOp::kAdasum &&
      (kind != Kind::kAllreduce || set.id != 0 || !std::has_single_bit(members))) {
    throw Error(Code::kUnimplemented,
                "Adasum needs an allreduce, the global process set and a number of ranks that is a "
                "power of two, not " +
                    describe_ranks(set.ranks));
  }
  for (const TensorType& type : signature.tensors) {
    if ((kind == Kind::kAlltoall || kind == Kind::kReducescatter) && type.shape.empty()) {
      throw std::invalid_argument(std::string(name_of(kind)) +
                                  " splits the first dimension, which a 0-d tensor lacks");
    }
    if (!reduces(kind)) continue;
    const std::string_view why = why_undefined(signature.reduction(type.dtype, members));
    if (!why.empty()) throw std::invalid_argument(describe(signature) + ": " + std::string(why));
  }
}

void CollectiveKernel::bind(Operation& operation, const Tensors& tensors,
                            const ProcessSetInfo& set) const {
  operation.set = set.key;
  Signature& signature = operation.signature;
  for (size_t index = 0; index < signature.tensors.size(); ++index) {
    TensorType& type = signature.tensors[index];
    if (signature.has_row_counts()) {
      if (type.shape.empty()) type.shape.push_back(1);
      operation.row_counts.push_back(std::exchange(type.shape.front(), TensorType::kAnyRows));
    } else if (signature.kind == Kind::kReducescatter) {
      operation.buffers[index].out = tensors.allocate(index, scattered(type, set));
    } else {
      operation.buffers[index].out = tensors.reuse_or_allocate(index, type);
    }
  }
  if (signature.kind == Kind::kAlltoall) {
    operation.row_counts = read_splits(tensors, operation.row_counts.front(), set.ranks.size());
  }
}

std::vector<int64_t> CollectiveKernel::read_splits(const Tensors& tensors, int64_t rows,
                                                   size_t members) const {
  const auto parts = static_cast<int64_t>(members);
  if (even_) {
    if (rows % parts == 0) return std::vector(members, rows / parts);
    throw std::invalid_argument("alltoall cannot divide " + std::to_string(rows) +
                                " rows evenly among " + std::to_string(members) +
                                " ranks; pass splits");
  }
  TensorType type;
  const auto* const data = reinterpret_cast<const int32_t*>(tensors.input(1, type));
  std::string given = describe(type);
  if (type.shape == std::vector{parts}) {
    std::vector<int64_t> counts(data, data + members);
    if (std::ranges::min(counts) >= 0 && total(counts) <= rows) return counts;
    given.clear();
    for (const int64_t count : counts) given += (given.empty() ? "" : ", ") + std::to_string(count);
  }
  throw std::invalid_argument("splits must hold " + std::to_string(members) +
                              " counts, none negative, that add up to at most the " +
                              std::to_string(rows) + " rows of the tensor: " + given);
}

void CollectiveKernel::skip(const Operation& operation, const Tensors& tensors) const {
  std::vector<int64_t> rows;
  for (const TensorType& type : operation.signature.tensors) {
    tensors.pass_through(rows.size());
    rows.push_back(type.shape.empty() ? 1 : type.shape.front());
  }
  if (signature_.has_row_counts()) tensors.set<int64_t>(rows.size(), {std::ssize(rows)}, rows);
}

QueryKernel::QueryKernel(const Attributes& attributes)
    : what_(attributes.text("what")),
      set_id_(attributes.integer("process_set_id")),
      ranks_(attributes.integers("ranks")) {}

void QueryKernel::compute(Context* context) const {
  const Tensors tensors(context);
  try {
    tensors.set<int32_t>(0, {}, {{answer()}});
  } catch (const std::exception& error) {
    tensors.fail(error);
  }
}

int64_t QueryKernel::answer() const {
  if (what_ == "included" && !current_job()) return kBeforeInit;
  const std::shared_ptr<const JobState> job = require_job();
  const RankInfo& rank_info = job->rank_info;
  if (what_ == "rank") return rank_info.rank;
  if (what_ == "local_rank") return rank_info.local_rank;
  if (what_ == "local_size") return rank_info.local_size;

  const int id = ranks_.empty() ? set_id_ : rank_info.find(ranks_).id;
  const auto set = std::ranges::find(rank_info.sets, id, &ProcessSetInfo::id);
  if (set == rank_info.sets.end()) {
    if (what_ == "included") return kUnknownSet;
    throw std::invalid_argument("no process set has the id " + std::to_string(id));
  }
  if (what_ == "included") return set->index ? 1 : 0;
  if (what_ == "index") return static_cast<int64_t>(set->index.value_or(0));
  return what_ == "peers" && !set->index ? 1 : std::ssize(set->ranks);
}

}  // namespace hvd::tf
