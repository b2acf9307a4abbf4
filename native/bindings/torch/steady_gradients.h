#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "bindings/python/plain_tensors.h"
#include "bindings/torch/change_detector.h"
#include "bindings/torch/gradient_hooks.h"

namespace hvd::torch {

// An optimizer's CPU gradients, for as long as each step is like the last: a pass makes all of them
// anew, they are reduced, perhaps edited, stepped on and cleared. Its states are those of
// hvdlib/torch/_optimizer/gradient.py, and steady.py there is its other half. Needs the GIL.
//
// A method that returns false or nothing has met something else. It leaves every gradient in a
// state from which Python's version of that method can go on, after `hand_back`.
class SteadyGradients : public std::enable_shared_from_this<SteadyGradients> {
 public:
  enum class State : uint8_t { kEmpty = 1, kLocal, kPending, kReduced, kStepped };
  // A gradient's state, whether it is fresh, its tensor while it is pending, and then its detector.
  using Held = std::tuple<uint8_t, bool, pybind11::object, ChangeDetector>;

  // `set` is the capsule of a BoundSet, and `reduction` is (op, prescale, postscale). Gradients of
  // `mark_bytes` or more are marked copy-on-write.
  SteadyGradients(std::shared_ptr<PlainTensors> library, pybind11::object set,
                  pybind11::tuple reduction, size_t mark_bytes);
  SteadyGradients(const SteadyGradients&) = delete;
  SteadyGradients& operator=(const SteadyGradients&) = delete;
  ~SteadyGradients() { unhook(); }

  // `hooks` is the capsule of its GradientHooks, and `like` any tensor of the gradient's dtype.
  void add_gradient(pybind11::object parameter, pybind11::object hooks, pybind11::handle like,
                    std::vector<int64_t> shape, std::vector<int64_t> strides);
  // Each member is a gradient's index, and its address in one of the `blocks` or else 0.
  void add_bucket(pybind11::object name, pybind11::list blocks,
                  const std::vector<std::pair<size_t, uintptr_t>>& members);

  // All gradients are empty, and the `first` is fresh.
  void take_over(size_t first);
  // Also the order in which the gradients of an unfinished window came, and whether a bucket of it
  // could have left.
  std::tuple<std::vector<Held>, std::vector<size_t>, bool> hand_back();

  // The hooks. They return false to leave the gradient to Python.
  bool before_gradient(size_t index);
  bool after_gradient(size_t index);

  // Unless it is None, on_full(bucket) is called when that may leave during the pass.
  bool begin_window(size_t first, pybind11::object on_full);
  // From `begin_window` until all buckets are delivered.
  bool is_in_window() const { return undelivered_ != 0; }
  // Whether the pass has made every gradient of the buckets once, and no other.
  bool is_complete() const;
  // Returns the handle of a bucket's allreduce, or None. Unless it `is_early`, the pass is over.
  pybind11::object launch(size_t index, bool is_early);
  // Once that has succeeded.
  void deliver(size_t index);

  // These are `digest_changes` (before its hash) and `note_step` of parameters.py.
  std::optional<pybind11::tuple> digest_changes();
  bool note_step(bool is_exact);
  // For an optimizer's zero_grad().
  bool clear();
  // After a module's. Returns whether the program has cleared any, and kept no local one.
  std::optional<bool> observe();

  // For the garbage collector: a program's hook may lead from a parameter to its optimizer.
  int traverse(visitproc visit, void* arg) const;

 private:
  static constexpr size_t kNone = SIZE_MAX;

  struct Gradient {
    State state = State::kEmpty;
    bool is_fresh = false;
    size_t bucket = kNone;
    pybind11::object parameter;
    pybind11::object pending;  // the tensor that gets the result
    ChangeDetector detector;
    std::byte* data = nullptr;   // of `pending`
    std::byte* place = nullptr;  // through which it is copied, if it is small
    TensorType type;
    std::vector<int64_t> strides;
    GradientHooks* hooks = nullptr;
    pybind11::object hooks_capsule;
  };
  struct Bucket {
    size_t missing = 0;  // members, in this window
    std::vector<size_t> members;
    pybind11::object name;
    pybind11::list blocks;
    std::vector<TensorType> types;  // of the blocks, and then of the large members
    std::vector<Buffer> block_buffers;
  };

  static bool has_result(const Gradient& gradient) { return gradient.state >= State::kReduced; }
  void unhook();
  void arrive(size_t index);
  std::optional<std::span<std::byte>> memory_of(const Gradient& gradient,
                                                pybind11::handle tensor) const;
  bool read(Gradient& gradient, pybind11::handle tensor) const;

  const std::shared_ptr<PlainTensors> library_;
  const pybind11::object set_;
  const pybind11::tuple reduction_;
  const size_t mark_bytes_;
  std::vector<Gradient> gradients_;
  std::vector<Bucket> buckets_;

  size_t entered_ = kNone;  // the gradient that was absent before the latest hook
  size_t undelivered_ = 0;  // buckets
  unsigned long thread_ = 0;
  std::vector<size_t> order_;
  // It waits for the next gradient, by which time the program's hooks on its last have run.
  size_t full_ = kNone;
  bool has_filled_ = false;  // and such a gradient has come
  pybind11::object on_full_;
};

}  // namespace hvd::torch
