#pragma once

#include <memory_resource>
#include <optional>
#include <string>
#include <vector>

#include "engine/operations/operation.h"

namespace hvd::test {

// A collective on float64 vectors, as all ranks see it.
struct CallSpec {
  Kind kind = Kind::kAllreduce;
  size_t length = 1;
  std::optional<std::string> name = std::nullopt;
  size_t salt = 0;  // varies the data and the root
  SetKey set = 0;
  size_t tensors = 1;
  bool in_place = false;
  bool adasum = false;
  std::vector<int> joined = {};
  std::vector<int> in_heap_on = {};  // the ranks whose tensors lie in their shared heap
};

// One rank's part in a collective: its tensors, and what they should hold afterwards.
class Call {
 public:
  Call(const CallSpec& spec, const std::vector<int>& ranks, int rank,
       std::pmr::memory_resource* memory);

  const std::shared_ptr<Operation>& operation() const { return operation_; }

  // "right", "wrong", "pending", or a failure such as "lost [1]".
  std::string outcome() const;
  // Overwrites and frees the tensors, as a program may once the operation is done.
  void discard_tensors();

 private:
  using Values = std::pmr::vector<double>;

  size_t root() const { return spec_.salt % ranks_.size(); }
  size_t split(size_t from, size_t to) const;
  Values input(size_t member, size_t tensor) const;
  Values expected(size_t tensor) const;
  Values reduced(size_t tensor) const;
  Values result(size_t tensor) const;

  CallSpec spec_;
  std::vector<int> ranks_;
  size_t self_;
  std::vector<Values> inputs_;
  std::vector<Values> outputs_;
  std::shared_ptr<Operation> operation_ = std::make_shared<Operation>();
};

}  // namespace hvd::test
