#pragma once

#include <pybind11/pybind11.h>

#include <deque>
#include <memory>
#include <unordered_map>

#include "engine/engine.h"

// What operations on GPU tensors need from Python after they are submitted. All needs the GIL.
namespace hvd {

// The size of a gathered result is known only once the ranks have matched. The framework then
// allocates it, on any thread that waits or else on one that Python keeps for this.
class GpuResults {
 public:
  // `results` gets one for each of the native tensors `inputs`, unless all are empty.
  void expect(const Operation& operation, pybind11::list inputs, pybind11::list results);
  void forget(const Operation& operation);
  // Serves the operations that lack memory. Raises what the framework raises.
  void allocate(Engine& engine);

 private:
  struct Expected {
    pybind11::list inputs;
    pybind11::list results;
  };
  std::unordered_map<const Operation*, Expected> expected_;
};

// A new tensor of the framework's, like the native tensor `like` and for its stream.
pybind11::tuple allocate_on_gpu(pybind11::handle like, const std::vector<int64_t>& shape);

// The operations that only a stream waits for, until they are known to have succeeded.
class FollowedOperations {
 public:
  // `tensors` stay alive as long.
  void add(std::shared_ptr<Operation> operation, pybind11::object tensors);
  // Forgets those that are done, but for the first that has failed.
  void sweep();
  // The oldest that is not done, or null.
  std::shared_ptr<Operation> running();
  bool has_failed() const { return failed_ != nullptr; }
  std::shared_ptr<Operation> take_failed() { return std::move(failed_); }

 private:
  struct Followed {
    std::shared_ptr<Operation> operation;
    pybind11::object tensors;
  };
  std::deque<Followed> followed_;
  std::shared_ptr<Operation> failed_;
};

// Before a failed operation's tensors are released. It needs no GIL.
void await_aborted_kernel(const GpuWork& work, const GpuState& gpu) noexcept;

}  // namespace hvd
