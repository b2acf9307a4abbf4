#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <span>
#include <utility>

#include "bindings/python/tensors.h"

namespace hvd {

// What the fast path needs from an array library. A *plain* tensor is one that the engine can use
// as it lies: of the library's own type, contiguous, in host memory, and of a supported dtype.
class PlainTensors {
 public:
  virtual ~PlainTensors() = default;

  // Fills `type` and `data`. If the tensor is not plain, it returns false or throws.
  virtual bool view(pybind11::handle tensor, bool writes, TensorType& type,
                    std::byte*& data) const = 0;
  // The same for writing, and it only returns false.
  bool try_view(pybind11::handle tensor, TensorType& type, std::byte*& data) const;
  // For the general path, which then need not look at the tensor itself.
  bool is_plain(pybind11::handle tensor) const;
  // Whether it would be plain but for its strides, and has this type and these strides.
  virtual bool view_as(pybind11::handle /*tensor*/, const TensorType& /*type*/,
                       std::span<const int64_t> /*strides*/, std::byte*& /*data*/) const {
    return false;
  }
  virtual bool needs_gradient(pybind11::handle /*tensor*/) const { return false; }
  virtual void note_write(pybind11::handle /*tensor*/) const {}
  // What keeps a tensor's memory alive, whatever the program does to the tensor.
  virtual pybind11::object alias(pybind11::handle tensor) const {
    return pybind11::reinterpret_borrow<pybind11::object>(tensor);
  }
  // In place of `note_write`, if the engine has written to such an alias.
  virtual void write_back(pybind11::handle /*tensor*/, pybind11::handle /*alias*/) const {}
  // A new tensor and its data. `like` is plain and of that dtype and, unless `reshaped`, that
  // shape. The tensor is empty if the library has made none that the engine can use.
  virtual std::pair<pybind11::object, std::byte*> empty(pybind11::handle like,
                                                        const TensorType& type,
                                                        bool reshaped) const = 0;
  virtual pybind11::object adopt(pybind11::handle like, const TensorType& type,
                                 Gathered& gathered) const = 0;
};

// With `to_capsules`, results are DLPack capsules, whose data begin at a cache line.
std::shared_ptr<PlainTensors> plain_arrays(bool to_capsules);

// Nothing is compiled against torch, so its adapter hands these over.
struct TorchFunctions {
  pybind11::object tensor_type;
  pybind11::object parameter_type;
  pybind11::object exchange;  // the capsule of DLPack's C exchange API, or None
  pybind11::object to_dlpack;
  pybind11::object from_dlpack;
  pybind11::object empty_like;
  pybind11::object is_grad_enabled;
  pybind11::object is_tracing;
  pybind11::object forward_ad;          // the module
  pybind11::object increment_versions;  // takes a tuple
  pybind11::object write_back;          // as in PlainTensors
};
std::shared_ptr<PlainTensors> plain_torch_tensors(TorchFunctions functions);

}  // namespace hvd
