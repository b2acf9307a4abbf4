#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <optional>
#include <span>

#include "bindings/python/tensors.h"

namespace hvd {

// What the fast path needs from an array library. A *plain* tensor is one that the engine can use
// as it lies: of the library's own type, contiguous, in host memory, and of a supported dtype.
class PlainTensors {
 public:
  virtual ~PlainTensors() = default;

  // Fills `type` and gives the data, unless the tensor is not plain. It may also throw for that.
  virtual std::optional<std::byte*> view(pybind11::handle tensor, bool writes,
                                         TensorType& type) const = 0;
  virtual bool needs_gradient(pybind11::handle /*tensor*/) const { return false; }
  virtual void note_write(pybind11::handle /*tensor*/) const {}
  // New tensors of `like`'s dtype. Without a shape, it has that of `like`.
  virtual pybind11::object empty(pybind11::handle like,
                                 std::optional<std::span<const int64_t>> shape) const = 0;
  virtual pybind11::object adopt(pybind11::handle like, const TensorType& type,
                                 Gathered& gathered) const = 0;
};

std::shared_ptr<PlainTensors> plain_arrays();

// Nothing is compiled against torch, so its adapter hands these over.
struct TorchFunctions {
  pybind11::tuple types;      // those whose instances behave as a Tensor does
  pybind11::object exchange;  // the capsule of DLPack's C exchange API, or None
  pybind11::object to_dlpack;
  pybind11::object from_dlpack;
  pybind11::object empty_like;
  pybind11::object is_grad_enabled;
  pybind11::object increment_versions;  // takes a tuple
};
std::shared_ptr<PlainTensors> plain_torch_tensors(TorchFunctions functions);

}  // namespace hvd
