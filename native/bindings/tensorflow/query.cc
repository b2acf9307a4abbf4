#include "bindings/tensorflow/query.h"

#include <algorithm>

#include "bindings/tensorflow/async_op_runner.h"

namespace hvd::tf {
namespace {

// Horovod's answers from process_set_included_op.
constexpr int kBeforeInit = -1;
constexpr int kUnknownSet = -3;

}  // namespace

Query::Query(const Attributes& attributes)
    : what_(attributes.text("what")),
      set_id_(attributes.integer("process_set_id")),
      ranks_(attributes.integers("ranks")) {}

void Query::compute(Context* context) const {
  const Tensors tensors(context);
  try {
    tensors.set<int32_t>(0, {}, {{answer()}});
  } catch (const std::exception& error) {
    tensors.fail(error);
  }
}

int64_t Query::answer() const {
  if (what_ == "included" && !current_job()) return kBeforeInit;
  const std::shared_ptr<const Job> job = require_job();
  const Roster& roster = job->roster;
  if (what_ == "rank") return roster.rank;
  if (what_ == "local_rank") return roster.local_rank;
  if (what_ == "local_size") return roster.local_size;

  const int id = ranks_.empty() ? set_id_ : roster.find(ranks_).id;
  const auto set = std::ranges::find(roster.sets, id, &Members::id);
  if (set == roster.sets.end()) {
    if (what_ == "included") return kUnknownSet;
    throw std::invalid_argument("no process set has the id " + std::to_string(id));
  }
  if (what_ == "included") return set->index ? 1 : 0;
  if (what_ == "index") return static_cast<int64_t>(set->index.value_or(0));
  return what_ == "peers" && !set->index ? 1 : std::ssize(set->ranks);
}

}  // namespace hvd::tf
