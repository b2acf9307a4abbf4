#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bindings/tensorflow/job_state.h"
#include "bindings/tensorflow/tensors.h"

namespace hvd::tf {

// The kernel of a collective's node. The adapter's schema describes the attributes.
class CollectiveKernel {
 public:
  CollectiveKernel(Kind kind, const Attributes& attributes);

  // Several runs may be under way at once.
  void compute(Context* context, DoneCallback* done) const;

 private:
  std::shared_ptr<Operation> describe_run(const Tensors& tensors) const;
  Arguments read_arguments(const Tensors& tensors) const;
  void skip(const Operation& operation, const Tensors& tensors) const;

  Signature signature_;  // only the kind and the scale factors
  int op_ = 0;
  int root_ = 0;
  std::optional<std::string> key_;
  CallSite site_;
  std::vector<int> ranks_;
  bool per_iteration_ = false;
  bool skip_alone_ = false;
  bool even_ = false;
};

// The kernel that reads this rank's number, or a process set's size.
class QueryKernel {
 public:
  explicit QueryKernel(const Attributes& attributes);

  void compute(Context* context) const;

 private:
  enum class What : uint8_t { kRank, kLocalRank, kLocalSize, kSize, kIncluded, kIndex, kPeers };

  static What parse(const std::string& what);
  int64_t answer() const;

  const What what_;
  const int set_id_;
  const std::vector<int> ranks_;
};

}  // namespace hvd::tf
