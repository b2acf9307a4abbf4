#include "bindings/tensorflow/kernels.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <sstream>
#include <utility>

#include "engine/operations/describe.h"

namespace hvd::tf {
namespace {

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

Given<int64_t> given_integer(int value) { return {.value = value, .text = {}}; }

Given<std::vector<int64_t>> given_splits(const Tensors& tensors) {
  TensorType type;
  const auto* const data = reinterpret_cast<const int32_t*>(tensors.input(1, type));
  if (type.shape.size() != 1) {
    return {.value = std::nullopt, .text = describe(type)};
  }
  const std::span counts(data, static_cast<size_t>(type.shape.front()));
  return {.value = std::vector<int64_t>(counts.begin(), counts.end()), .text = {}};
}

// The kinds that gather get theirs once the ranks have matched.
void allocate_outputs(Operation& operation, const Tensors& tensors, const ProcessSetInfo& set) {
  const Signature& signature = operation.signature;
  if (signature.has_row_counts()) return;
  for (size_t index = 0; index < signature.tensors.size(); ++index) {
    const TensorType& type = signature.tensors[index];
    operation.buffers[index].out =
        signature.kind == Kind::kReducescatter
            ? tensors.allocate(index, {type.dtype, scattered_shape(type.shape, set)})
            : tensors.reuse_or_allocate(index, type);
  }
}

void set_results(Operation& operation, const Tensors& tensors) {
  if (operation.failure) {
    const bool mismatch = operation.failure->kind == FailureKind::kMismatch;
    // hvdrun looks for this name, so as not to blame a rank that has only lost a peer.
    const bool lost_peer = operation.failure->kind == FailureKind::kPeerLost;
    throw Error(mismatch ? Code::kFailedPrecondition : Code::kUnknown,
                describe_call(operation) + " failed: " + operation.failure->message +
                    (lost_peer ? " (PeerLostError)" : ""));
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
    op_ = attributes.integer("reduce_op");
    signature_.prescale = attributes.real("prescale");
    signature_.postscale = attributes.real("postscale");
  }
  if (kind == Kind::kAllreduce || kind == Kind::kAllgather) {
    skip_alone_ = attributes.flag("skip_alone");
  }
  if (kind == Kind::kBroadcast) root_ = attributes.integer("root_rank");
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
      check_and_complete(*operation, set, read_arguments(tensors));
      allocate_outputs(*operation, tensors, set);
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

Arguments CollectiveKernel::read_arguments(const Tensors& tensors) const {
  Arguments arguments{
      .op = given_integer(op_), .root = given_integer(root_), .tag = {}, .splits = {}};
  if (signature_.kind == Kind::kAlltoall && !even_) arguments.splits = given_splits(tensors);
  return arguments;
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
    : what_(parse(attributes.text("what"))),
      set_id_(attributes.integer("process_set_id")),
      ranks_(attributes.integers("ranks")) {}

QueryKernel::What QueryKernel::parse(const std::string& what) {
  // By What.
  constexpr std::array<std::string_view, 7> kNames{"rank",     "local_rank", "local_size", "size",
                                                   "included", "index",      "peers"};
  const auto* const found = std::ranges::find(kNames, what);
  if (found == kNames.end()) throw std::invalid_argument("there is no query for " + what);
  return static_cast<What>(found - kNames.begin());
}

void QueryKernel::compute(Context* context) const {
  const Tensors tensors(context);
  try {
    tensors.set<int32_t>(0, {}, {{answer()}});
  } catch (const std::exception& error) {
    tensors.fail(error);
  }
}

int64_t QueryKernel::answer() const {
  if (what_ == What::kIncluded && !current_job()) return kBeforeInit;
  const std::shared_ptr<const JobState> job = require_job();
  const RankInfo& rank_info = job->rank_info;
  if (what_ == What::kRank) return rank_info.rank;
  if (what_ == What::kLocalRank) return rank_info.local_rank;
  if (what_ == What::kLocalSize) return rank_info.local_size;

  const int id = ranks_.empty() ? set_id_ : rank_info.find(ranks_).id;
  const auto set = std::ranges::find(rank_info.sets, id, &ProcessSetInfo::id);
  if (set == rank_info.sets.end()) {
    if (what_ == What::kIncluded) return kUnknownSet;
    throw std::invalid_argument("no process set has the id " + std::to_string(id));
  }
  if (what_ == What::kIncluded) return set->index ? 1 : 0;
  if (what_ == What::kIndex) return static_cast<int64_t>(set->index.value_or(0));
  return what_ == What::kPeers && !set->index ? 1 : std::ssize(set->ranks);
}

}  // namespace hvd::tf
