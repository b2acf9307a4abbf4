#include "bindings/python/plain_tensors.h"

#include <pybind11/numpy.h>

#include <utility>

#include "bindings/python/calls.h"
#include "bindings/python/dlpack.h"

namespace py = pybind11;

namespace hvd {
namespace {

class PlainArrays final : public PlainTensors {
 public:
  explicit PlainArrays(bool to_capsules) : to_capsules_(to_capsules) {}

  bool view(py::handle tensor, bool writes, TensorType& type, std::byte*& data) const override {
    if (Py_TYPE(tensor.ptr()) != array_type_) return false;
    const auto& array = *py::detail::array_proxy(tensor.ptr());
    const unsigned needed = unsigned{Numpy::NPY_ARRAY_C_CONTIGUOUS_} |
                            (writes ? unsigned{Numpy::NPY_ARRAY_WRITEABLE_} : 0U);
    const char order = py::detail::array_descriptor_proxy(array.descr)->byteorder;
    const std::optional<DType> dtype = dtype_of_array(tensor);
    if ((static_cast<unsigned>(array.flags) & needed) != needed || (order != '=' && order != '|') ||
        !dtype) {
      return false;
    }
    type.dtype = *dtype;
    type.shape.assign(array.dimensions, array.dimensions + array.nd);
    data = reinterpret_cast<std::byte*>(array.data);
    return true;
  }

  std::pair<py::object, std::byte*> empty(py::handle like, const TensorType& type,
                                          bool /*reshaped*/) const override {
    if (to_capsules_) {
      ResultMemory memory = allocate_result(type.bytes());
      std::byte* const data = memory.get();
      return {new_capsule(type.dtype, type.shape, std::move(memory)), data};
    }
    py::object array = new_array(like, type.shape, nullptr);
    char* const data = py::detail::array_proxy(array.ptr())->data;
    return {std::move(array), reinterpret_cast<std::byte*>(data)};
  }

  py::object adopt(py::handle like, const TensorType& type, Gathered& gathered) const override {
    return to_capsules_ ? export_capsule(type, gathered) : export_gathered(like, type, gathered);
  }

 private:
  using Numpy = py::detail::npy_api;

  const bool to_capsules_;
  const PyTypeObject* const array_type_ = Numpy::get().PyArray_Type_;
};

// No `strides` stand for those of row-major order.
bool has_strides(const dlpack::Tensor& tensor, std::span<const int64_t> strides) {
  if (!strides.empty() && std::cmp_not_equal(strides.size(), tensor.ndim)) return false;
  int64_t row_major = 1;
  for (int32_t axis = tensor.ndim - 1; axis >= 0; --axis) {
    const int64_t own = tensor.strides == nullptr ? row_major : tensor.strides[axis];
    const int64_t wanted = strides.empty() ? row_major : strides[static_cast<size_t>(axis)];
    if (tensor.shape[axis] != 1 && own != wanted) return false;
    row_major *= tensor.shape[axis];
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
      : torch_(std::move(functions)), view_(view_function_in(torch_.exchange)) {
    if (Py_TYPE(requires_grad_.ptr())->tp_descr_get == nullptr) {
      throw py::type_error("Tensor.requires_grad is no property");
    }
  }

  bool view(py::handle tensor, bool /*writes*/, TensorType& type, std::byte*& data) const override {
    return !is_recorded() && view_memory(tensor, type, data) && !is_lazy(tensor, type.dtype);
  }

  bool view_as(py::handle tensor, const TensorType& type, std::span<const int64_t> strides,
               std::byte*& data) const override {
    TensorType found = std::move(made_);
    bool is_alike = false;
    try {
      is_alike = view_memory(tensor, found, data, strides) && found == type;
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) throw;
    }
    made_ = std::move(found);
    return is_alike && !is_lazy(tensor, type.dtype);
  }

  bool needs_gradient(py::handle tensor) const override {
    PyObject* const property = requires_grad_.ptr();
    return owned(Py_TYPE(property)->tp_descr_get(property, tensor.ptr(), nullptr)).ptr() !=
               Py_False &&
           owned(PyObject_CallNoArgs(torch_.is_grad_enabled.ptr())).ptr() != Py_False;
  }

  void note_write(py::handle tensor) const override {
    call_on(torch_.increment_versions, owned(PyTuple_Pack(1, tensor.ptr())));
  }

  // The program may rebind tensor.data.
  py::object alias(py::handle tensor) const override { return call_on(detach_, tensor); }
  void write_back(py::handle tensor, py::handle alias) const override {
    torch_.write_back(tensor, alias);
  }

  std::pair<py::object, std::byte*> empty(py::handle like, const TensorType& type,
                                          bool reshaped) const override {
    py::object tensor;
    if (reshaped) {
      // torch reads separate sizes sooner than a tuple of them.
      const py::tuple arguments(type.shape.size() + 1);
      arguments[0] = like;
      for (size_t axis = 0; axis < type.shape.size(); ++axis) {
        arguments[axis + 1] = py::int_(type.shape[axis]);
      }
      tensor = owned(PyObject_Call(new_empty_.ptr(), arguments.ptr(), nullptr));
    } else {
      tensor = call_on(torch_.empty_like, like);
    }
    // A mode of the program's may have made something else, such as a fake tensor.
    std::byte* data = nullptr;
    if (!view_memory(tensor, made_, data) || made_ != type) return {};
    return {std::move(tensor), data};
  }

  py::object adopt(py::handle /*like*/, const TensorType& type, Gathered& gathered) const override {
    return call_on(torch_.from_dlpack, export_capsule(type, gathered));
  }

 private:
  // DLPack does not tell that the values in memory are still to be negated or conjugated.
  bool is_lazy(py::handle tensor, DType dtype) const {
    const bool is_complex = dtype == DType::kComplex64 || dtype == DType::kComplex128;
    return call_on(is_neg_, tensor).ptr() != Py_False ||
           (is_complex && call_on(is_conj_, tensor).ptr() != Py_False);
  }

  // Either way of asking gives a copy-on-write tensor memory of its own, and raises for one that is
  // sparse, nested or quantized.
  bool view_memory(py::handle tensor, TensorType& type, std::byte*& data,
                   std::span<const int64_t> strides = {}) const {
    const py::handle own_type = py::type::handle_of(tensor);
    if (!own_type.is(torch_.tensor_type) && !own_type.is(torch_.parameter_type)) return false;
    py::object capsule;
    dlpack::Tensor found{};
    if (view_ == nullptr) {
      capsule = call_on(torch_.to_dlpack, tensor);
      const void* const pointer = PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsuleName);
      if (pointer == nullptr) throw py::error_already_set();
      found = *static_cast<const dlpack::Tensor*>(pointer);
    } else if (view_(tensor.ptr(), &found) != 0) {
      throw py::error_already_set();
    }
    const std::optional<DType> dtype = dtype_of(found);
    const bool on_host =
        found.device_type == dlpack::kCpu || found.device_type == dlpack::kPinnedHost;
    if (!on_host || !dtype || !has_strides(found, strides)) return false;
    type.dtype = *dtype;
    type.shape.assign(found.shape, found.shape + found.ndim);
    data = static_cast<std::byte*>(found.data) + found.byte_offset;
    return (type.bytes() == 0 || has_storage(tensor, data, *dtype)) && is_really(tensor, *dtype);
  }

  // The general path refuses what a tracer or forward-mode autograd would miss.
  bool is_recorded() const {
    const py::object level = owned(PyObject_GetAttr(torch_.forward_ad.ptr(), dual_level_.ptr()));
    return PyLong_AsLong(level.ptr()) >= 0 ||
           owned(PyObject_CallNoArgs(torch_.is_tracing.ptr())).ptr() != Py_False;
  }

  // Once a storage has been freed, the address of a view of it is just the view's offset.
  bool has_storage(py::handle tensor, const std::byte* data, DType dtype) const {
    const size_t offset = PyLong_AsSize_t(call_on(storage_offset_, tensor).ptr());
    return reinterpret_cast<uintptr_t>(data) != offset * size_of(dtype);
  }

  // torch exports its integers of under 8 bits as whole bytes.
  bool is_really(py::handle tensor, DType dtype) const {
    if (dtype != DType::kInt8 && dtype != DType::kUInt8) return true;
    const py::object own = tensor.attr("dtype");
    return own.is(dtype == DType::kInt8 ? int8_ : uint8_);
  }

  const TorchFunctions torch_;
  const dlpack::Exchange::View view_;
  const py::object detach_ = torch_.tensor_type.attr("detach");
  const py::object is_neg_ = torch_.tensor_type.attr("is_neg");
  const py::object is_conj_ = torch_.tensor_type.attr("is_conj");
  const py::object new_empty_ = torch_.tensor_type.attr("new_empty");
  const py::object requires_grad_ = torch_.tensor_type.attr("requires_grad");
  const py::object storage_offset_ = torch_.tensor_type.attr("storage_offset");
  const py::object dual_level_ = interned("_current_level");
  const py::object int8_ = py::module_::import("torch").attr("int8");
  const py::object uint8_ = py::module_::import("torch").attr("uint8");
  mutable TensorType made_;  // kept for its capacity; under the GIL
};

}  // namespace

bool PlainTensors::is_plain(py::handle tensor) const {
  TensorType type;
  std::byte* data = nullptr;
  return try_view(tensor, type, data);
}

bool PlainTensors::try_view(py::handle tensor, TensorType& type, std::byte*& data) const {
  try {
    return view(tensor, true, type, data);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return false;
  }
}

std::shared_ptr<PlainTensors> plain_arrays(bool to_capsules) {
  return std::make_shared<PlainArrays>(to_capsules);
}

std::shared_ptr<PlainTensors> plain_torch_tensors(TorchFunctions functions) {
  return std::make_shared<PlainTorchTensors>(std::move(functions));
}

}  // namespace hvd
