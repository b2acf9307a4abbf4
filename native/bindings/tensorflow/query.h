#pragma once

#include <string>
#include <vector>

#include "bindings/tensorflow/tensors.h"

namespace hvd::tf {

// The kernel that reads this rank's place in the job.
class Query {
 public:
  explicit Query(const Attributes& attributes);

  void compute(Context* context) const;

 private:
  int64_t answer() const;

  const std::string what_;
  const int set_id_;
  const std::vector<int> ranks_;
};

}  // namespace hvd::tf
