#include "bindings/python/plain_tensors.h"

#include <pybind11/numpy.h>

#include <algorithm>
#include <utility>

#include "bindings/python/dlpack.h"

namespace py = pybind11;

namespace hvd {
namespace {

class PlainArrays final : public PlainTensors {
 public:
  std::optional<std::byte*> view(py::handle tensor, bool writes, TensorType& type) const override {
    if (Py_TYPE(tensor.ptr()) != array_type_) return std::nullopt;
    const auto& array = *py::detail::array_proxy(tensor.ptr());
    const unsigned needed = unsigned{Numpy::NPY_ARRAY_C_CONTIGUOUS_} |
                            (writes ? unsigned{Numpy::NPY_ARRAY_WRITEABLE_} : 0U);
    const char order = py::detail::array_descriptor_proxy(array.descr)->byteorder;
    const std::optional<DType> dtype = dtype_of_array(tensor);
    if ((static_cast<unsigned>(array.flags) & needed) != needed || (order != '=' && order != '|') ||
        !dtype) {
      return std::nullopt;
    }
    type.dtype = *dtype;
    type.shape.assign(array.dimensions, array.dimensions + array.nd);
    return reinterpret_cast<std::byte*>(array.data);
  }

  py::object empty(py::handle like, std::optional<std::span<const int64_t>> shape) const override {
    const auto& array = *py::detail::array_proxy(like.ptr());
    const std::span<const int64_t> own(array.dimensions, static_cast<size_t>(array.nd));
    return new_array(like, shape.value_or(own), nullptr);
  }

  py::object adopt(py::handle like, const TensorType& type, Gathered& gathered) const override {
    return export_gathered(like, type, gathered);
  }

 private:
  using Numpy = py::detail::npy_api;

  const PyTypeObject* const array_type_ = Numpy::get().PyArray_Type_;
};

py::object owned(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

bool is_row_major(const dlpack::Tensor& tensor) {
  int64_t stride = 1;
  for (int32_t axis = tensor.ndim - 1; tensor.strides != nullptr && axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return false;
    stride *= tensor.shape[axis];
  }
  return true;
}

// Null if torch lacks it, or has a later layout.
dlpack::Exchange::View view_function_in(py::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::kExchangeCapsuleName) == 0) return nullptr;
  const auto* const exchange = static_cast<const dlpack::Exchange*>(
      PyCapsule_GetPointer(capsule.ptr(), dlpack::kExchangeCapsuleName));
  return exchange->major == 1 ? exchange->view : nullptr;
}

class PlainTorchTensors final : public PlainTensors {
 public:
  explicit PlainTorchTensors(TorchFunctions functions)
      : torch_(std::move(functions)), view_(view_function_in(torch_.exchange)) {}

  // Either way of asking gives a copy-on-write tensor memory of its own, and raises for one that is
  // sparse, nested or quantized.
  std::optional<std::byte*> view(py::handle tensor, bool /*writes*/,
                                 TensorType& type) const override {
    const py::handle own_type = py::type::handle_of(tensor);
    if (std::ranges::none_of(torch_.types, [&](py::handle known) { return known.is(own_type); })) {
      return std::nullopt;
    }
    py::object capsule;
    dlpack::Tensor found{};
    if (view_ == nullptr) {
      capsule = owned(PyObject_CallOneArg(torch_.to_dlpack.ptr(), tensor.ptr()));
      const void* const pointer = PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsuleName);
      if (pointer == nullptr) throw py::error_already_set();
      found = *static_cast<const dlpack::Tensor*>(pointer);
    } else if (view_(tensor.ptr(), &found) != 0) {
      throw py::error_already_set();
    }
    const std::optional<DType> dtype = dtype_of(found);
    const bool on_host =
        found.device_type == dlpack::kCpu || found.device_type == dlpack::kPinnedHost;
    if (!on_host || !dtype || !is_row_major(found)) return std::nullopt;
    type.dtype = *dtype;
    type.shape.assign(found.shape, found.shape + found.ndim);
    if (found.data == nullptr && type.bytes() != 0) return std::nullopt;
    // DLPack does not tell that the values in memory are still to be negated or conjugated.
    if (ask(tensor, is_neg_) || (found.code == dlpack::kComplex && ask(tensor, is_conj_))) {
      return std::nullopt;
    }
    return static_cast<std::byte*>(found.data) + found.byte_offset;
  }

  bool needs_gradient(py::handle tensor) const override {
    return owned(PyObject_GetAttr(tensor.ptr(), requires_grad_.ptr())).ptr() != Py_False &&
           torch_.is_grad_enabled().ptr() != Py_False;
  }

  void note_write(py::handle tensor) const override {
    const py::object tensors = owned(PyTuple_Pack(1, tensor.ptr()));
    owned(PyObject_CallOneArg(torch_.increment_versions.ptr(), tensors.ptr()));
  }

  py::object empty(py::handle like, std::optional<std::span<const int64_t>> shape) const override {
    if (!shape) return owned(PyObject_CallOneArg(torch_.empty_like.ptr(), like.ptr()));
    const py::tuple sizes(shape->size());
    for (size_t axis = 0; axis < shape->size(); ++axis) sizes[axis] = py::int_((*shape)[axis]);
    return owned(PyObject_CallMethodOneArg(like.ptr(), new_empty_.ptr(), sizes.ptr()));
  }

  py::object adopt(py::handle /*like*/, const TensorType& type, Gathered& gathered) const override {
    const py::object capsule = export_capsule(type, gathered);
    return owned(PyObject_CallOneArg(torch_.from_dlpack.ptr(), capsule.ptr()));
  }

 private:
  static bool ask(py::handle tensor, py::handle method) {
    return owned(PyObject_CallMethodNoArgs(tensor.ptr(), method.ptr())).ptr() != Py_False;
  }

  const TorchFunctions torch_;
  const dlpack::Exchange::View view_;
  const py::object is_neg_ = owned(PyUnicode_InternFromString("is_neg"));
  const py::object is_conj_ = owned(PyUnicode_InternFromString("is_conj"));
  const py::object requires_grad_ = owned(PyUnicode_InternFromString("requires_grad"));
  const py::object new_empty_ = owned(PyUnicode_InternFromString("new_empty"));
};

}  // namespace

std::shared_ptr<PlainTensors> plain_arrays() { return std::make_shared<PlainArrays>(); }

std::shared_ptr<PlainTensors> plain_torch_tensors(TorchFunctions functions) {
  return std::make_shared<PlainTorchTensors>(std::move(functions));
}

}  // namespace hvd
