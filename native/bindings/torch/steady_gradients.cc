#include "bindings/torch/steady_gradients.h"

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <utility>

#include "bindings/python/call_site.h"
#include "bindings/python/handles.h"

namespace py = pybind11;

namespace hvd::torch {
namespace {

class BucketWork final : public Work {
 public:
  using Work::Work;

 private:
  py::object finish() override {
    session().raise_if_failed(operation());
    return py::none();
  }
};

}  // namespace

SteadyGradients::SteadyGradients(std::shared_ptr<PlainTensors> library, py::object set,
                                 py::tuple reduction, size_t mark_bytes)
    : library_(std::move(library)),
      set_(std::move(set)),
      reduction_(std::move(reduction)),
      mark_bytes_(mark_bytes) {}

void SteadyGradients::add_gradient(py::object parameter, py::object hooks, py::handle like,
                                   std::vector<int64_t> shape, std::vector<int64_t> strides) {
  Gradient gradient;
  view_tensor(like, gradient.type);
  gradient.type.shape = std::move(shape);
  gradient.strides = std::move(strides);
  gradient.parameter = std::move(parameter);
  gradient.hooks = &GradientHooks::in(hooks);
  gradient.hooks_capsule = std::move(hooks);
  gradients_.push_back(std::move(gradient));
}

// The tensors are those of Bucket.launch, which another rank may run for the same bucket.
void SteadyGradients::add_bucket(py::object name, py::list blocks,
                                 const std::vector<std::pair<size_t, uintptr_t>>& members) {
  Bucket& bucket = buckets_.emplace_back();
  bucket.name = std::move(name);
  bucket.blocks = std::move(blocks);
  for (const py::handle block : bucket.blocks) {
    std::byte* const data = view_tensor(block, bucket.types.emplace_back());
    bucket.block_buffers.push_back({.in = data, .out = data});
  }
  for (const auto& [index, place] : members) {
    Gradient& gradient = gradients_.at(index);
    gradient.bucket = buckets_.size() - 1;
    gradient.place = std::bit_cast<std::byte*>(place);
    bucket.members.push_back(index);
    if (place != 0) continue;
    const auto count = static_cast<int64_t>(gradient.type.bytes() / size_of(gradient.type.dtype));
    bucket.types.push_back({.dtype = gradient.type.dtype, .shape = {count}});
  }
}

void SteadyGradients::take_over(size_t first) {
  for (size_t index = 0; index < gradients_.size(); ++index) {
    gradients_[index].state = State::kEmpty;
    gradients_[index].is_fresh = index == first;
    GradientHooks& hooks = *gradients_[index].hooks;
    hooks.steady = this;
    hooks.index = index;
  }
}

void SteadyGradients::unhook() {
  for (const Gradient& gradient : gradients_) {
    if (gradient.hooks->steady == this) gradient.hooks->steady = nullptr;
  }
}

std::tuple<std::vector<SteadyGradients::Held>, std::vector<size_t>, bool>
SteadyGradients::hand_back() {
  unhook();
  std::vector<Held> held;
  held.reserve(gradients_.size());
  for (Gradient& gradient : gradients_) {
    py::object pending = std::move(gradient.pending);
    held.emplace_back(static_cast<uint8_t>(std::exchange(gradient.state, State::kEmpty)),
                      gradient.is_fresh, pending ? std::move(pending) : py::none(),
                      gradient.detector);
  }
  entered_ = kNone;
  undelivered_ = 0;
  on_full_ = {};
  return {std::move(held), std::exchange(order_, {}), has_filled_};
}

bool SteadyGradients::before_gradient(size_t index) {
  Gradient& gradient = gradients_[index];
  const bool is_used_up = gradient.state == State::kEmpty || gradient.state == State::kStepped;
  if (!is_used_up || !grad_of(gradient.parameter).is_none()) return false;
  gradient.state = State::kEmpty;
  entered_ = index;
  return true;
}

bool SteadyGradients::after_gradient(size_t index) {
  Gradient& gradient = gradients_[index];
  if (std::exchange(entered_, kNone) != index) return false;
  gradient.is_fresh = true;
  if (!is_in_window() || gradient.bucket == kNone || PyThread_get_thread_ident() != thread_) {
    return false;
  }
  const size_t full = std::exchange(full_, kNone);
  arrive(index);
  has_filled_ |= full != kNone;
  if (full == kNone || on_full_.is_none()) return true;
  const py::object on_full = on_full_;  // which may hand back
  on_full(full);
  return true;
}

void SteadyGradients::arrive(size_t index) {
  Gradient& gradient = gradients_[index];
  gradient.state = State::kLocal;
  order_.push_back(index);
  if (--buckets_[gradient.bucket].missing == 0) full_ = gradient.bucket;
}

bool SteadyGradients::begin_window(size_t first, py::object on_full) {
  const Gradient& gradient = gradients_.at(first);
  if (is_in_window() || !gradient.is_fresh || gradient.bucket == kNone) return false;
  for (Bucket& bucket : buckets_) bucket.missing = bucket.members.size();
  undelivered_ = buckets_.size();
  thread_ = PyThread_get_thread_ident();
  full_ = kNone;
  has_filled_ = false;
  on_full_ = std::move(on_full);
  arrive(first);
  return true;
}

bool SteadyGradients::is_complete() const {
  return std::ranges::all_of(gradients_, [this](const Gradient& gradient) {
    if (gradient.state == State::kLocal) return true;
    if (!grad_of(gradient.parameter).is_none()) return false;
    // No gradient would show that such a parameter has been cast.
    if (gradient.bucket == kNone) return memory_of(gradient, gradient.parameter).has_value();
    return gradient.state == State::kPending;
  });
}

std::optional<std::span<std::byte>> SteadyGradients::memory_of(const Gradient& gradient,
                                                               py::handle tensor) const {
  std::byte* data = nullptr;
  if (!library_->view_as(tensor, gradient.type, gradient.strides, data)) return std::nullopt;
  return std::span(data, gradient.type.bytes());
}

py::object SteadyGradients::launch(size_t index, bool is_early) {
  const Bucket& bucket = buckets_.at(index);
  for (const size_t member : bucket.members) {
    Gradient& gradient = gradients_[member];
    const py::object tensor = grad_of(gradient.parameter);
    const auto memory = is_bare(tensor) ? memory_of(gradient, tensor) : std::nullopt;
    if (!memory || gradient.state != State::kLocal) return py::none();
    gradient.data = memory->data();
  }

  const BoundSet& set = BoundSet::in(set_);
  auto work = std::make_shared<BucketWork>(set.session);
  Operation& operation = *(work->reservation().operation = std::make_shared<Operation>());
  operation.signature.kind = Kind::kAllreduce;
  operation.signature.tensors = bucket.types;
  operation.role = Role::kTransfer;
  operation.buffers = bucket.block_buffers;
  py::list large;
  for (const size_t member : bucket.members) {
    Gradient& gradient = gradients_[member];
    py::object tensor = grad_of(gradient.parameter);
    const PyObject* const made = tensor.ptr();
    // Without `.grad`, autograd cannot write into what is being reduced.
    gradient.state = State::kPending;
    set_grad(gradient.parameter, py::none());
    // A hook may have kept it. Autograd, too, may have made it a view of a gradient that the rest
    // of the pass still needs.
    tensor = unshared(std::move(tensor));
    if (tensor.ptr() != made &&
        !library_->view_as(tensor, gradient.type, gradient.strides, gradient.data)) {
      throw std::runtime_error("the clone of a gradient is not a plain tensor of its form");
    }
    if (gradient.place != nullptr) {
      copy_bytes(gradient.place, gradient.data, gradient.type.bytes());
    } else {
      operation.buffers.push_back({.in = gradient.data, .out = gradient.data});
      large.append(tensor);
    }
    gradient.pending = std::move(tensor);
  }
  read_arguments(operation, set.info,
                 {.name = bucket.name,
                  .op = reduction_[0].ptr(),
                  .prescale = reduction_[1].ptr(),
                  .postscale = reduction_[2].ptr(),
                  .root = {},
                  .tag = {},
                  .splits = {}});
  locate(operation, set.info.ranks.size());
  notify_observer("submit");
  set.session->submit(work->reservation(), is_early ? Wait::kLater : Wait::kSoon);
  work->hold(bucket.blocks, std::move(large));
  return add_handle(std::move(work), false);
}

void SteadyGradients::deliver(size_t index) {
  for (const size_t member : buckets_.at(index).members) {
    Gradient& gradient = gradients_[member];
    const py::object tensor = std::move(gradient.pending);
    if (!tensor) throw std::logic_error("a bucket was delivered that was not launched");
    const size_t bytes = gradient.type.bytes();
    if (gradient.place != nullptr) copy_bytes(gradient.data, gradient.place, bytes);
    gradient.detector = ChangeDetector(tensor, bytes >= mark_bytes_);
    set_grad(gradient.parameter, tensor);
    gradient.state = State::kReduced;
    gradient.is_fresh = false;
  }
  if (--undelivered_ != 0) return;
  order_.clear();
  on_full_ = {};
}

// Takes the tensor as it is now for unchanged.
bool SteadyGradients::read(Gradient& gradient, py::handle tensor) const {
  const auto memory = is_bare(tensor) ? memory_of(gradient, tensor) : std::nullopt;
  if (memory) gradient.detector.reset(tensor, checksum_of(*memory));
  return memory.has_value();
}

std::optional<py::tuple> SteadyGradients::digest_changes() {
  py::tuple digest(gradients_.size());
  for (size_t index = 0; index < gradients_.size(); ++index) {
    Gradient& gradient = gradients_[index];
    const py::object tensor = grad_of(gradient.parameter);
    if (gradient.state != (tensor.is_none() ? State::kEmpty : State::kReduced)) return std::nullopt;
    if (tensor.is_none()) {
      digest[index] = py::int_(-1);
    } else if (gradient.detector.is_unchanged(tensor)) {
      digest[index] = py::int_(0);
    } else if (read(gradient, tensor)) {
      digest[index] = py::int_(gradient.detector.checksum.value_or(0));
    } else {
      return std::nullopt;
    }
  }
  return digest;
}

bool SteadyGradients::note_step(bool is_exact) {
  if (is_in_window()) return false;
  for (Gradient& gradient : gradients_) {
    if (!has_result(gradient)) continue;
    const py::object tensor = grad_of(gradient.parameter);
    gradient.state = tensor.is_none() ? State::kEmpty : State::kStepped;
    if (tensor.is_none()) continue;
    if (is_exact) {
      if (!read(gradient, tensor)) return false;
    } else if (!gradient.detector.checksum || gradient.detector.was_overwritten(tensor)) {
      gradient.detector.reset(tensor, std::nullopt);
    }
  }
  return true;
}

bool SteadyGradients::clear() {
  if (is_in_window()) return false;
  for (Gradient& gradient : gradients_) {
    if (gradient.state == State::kReduced) return false;
    gradient.state = State::kEmpty;
  }
  return true;
}

std::optional<bool> SteadyGradients::observe() {
  std::vector<Gradient*> cleared;
  bool keeps_local = false;
  for (Gradient& gradient : gradients_) {
    if (gradient.state == State::kEmpty || gradient.state == State::kPending) continue;
    const py::object tensor = grad_of(gradient.parameter);
    if (tensor.is_none()) {
      if (gradient.state != State::kStepped) return std::nullopt;
      cleared.push_back(&gradient);
    } else if (has_result(gradient) && gradient.detector.was_overwritten(tensor)) {
      return std::nullopt;
    }
    keeps_local |= gradient.state == State::kLocal;
  }
  for (Gradient* const gradient : cleared) gradient->state = State::kEmpty;
  return !cleared.empty() && !keeps_local;
}

int SteadyGradients::traverse(visitproc visit, void* arg) const {
  Py_VISIT(on_full_.ptr());
  for (const Gradient& gradient : gradients_) Py_VISIT(gradient.parameter.ptr());
  return 0;
}

}  // namespace hvd::torch
