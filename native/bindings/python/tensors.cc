#include "bindings/python/tensors.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <array>
#include <bit>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "bindings/python/dlpack.h"

namespace py = pybind11;

namespace hvd {
namespace {

// By DType.
constexpr std::array<dlpack::Code, kDTypes.size()> kCodes{
    dlpack::kBool,   dlpack::kInt,   dlpack::kUInt,  dlpack::kInt,     dlpack::kUInt,
    dlpack::kInt,    dlpack::kUInt,  dlpack::kInt,   dlpack::kUInt,    dlpack::kFloat,
    dlpack::kBFloat, dlpack::kFloat, dlpack::kFloat, dlpack::kComplex, dlpack::kComplex};

std::optional<DType> dtype_with(unsigned code, size_t bytes) {
  for (size_t index = 0; index < kCodes.size(); ++index) {
    const auto dtype = static_cast<DType>(index);
    if (kCodes[index] == code && size_of(dtype) == bytes) return dtype;
  }
  return std::nullopt;
}

std::optional<DType> dtype_of(const py::dtype& dtype) {
  const auto bytes = static_cast<size_t>(dtype.itemsize());
  constexpr int kFirstUserType = 256;
  if (dtype.num() >= kFirstUserType) {
    // ml_dtypes registers its types at run time, and gives some of them the kind of a float.
    const py::object name = dtype.attr("type").attr("__name__");
    return name.equal(py::str("bfloat16")) ? std::optional(DType::kBFloat16) : std::nullopt;
  }
  switch (dtype.kind()) {
    case 'b':
      return DType::kBool;
    case 'i':
      return dtype_with(dlpack::kInt, bytes);
    case 'u':
      return dtype_with(dlpack::kUInt, bytes);
    case 'f':
      return dtype_with(dlpack::kFloat, bytes);
    case 'c':
      return dtype_with(dlpack::kComplex, bytes);
    default:
      return std::nullopt;
  }
}

[[noreturn]] void refuse_dtype(const std::string& name) {
  std::string supported;
  for (const DTypeInfo& info : kDTypes) {
    supported += (supported.empty() ? "" : ", ") + std::string(info.name);
  }
  throw std::invalid_argument("dtype " + name + " is not supported; use one of " + supported);
}

bool is_on_gpu(py::handle tensor) { return PyTuple_CheckExact(tensor.ptr()); }
bool has_capsule(py::handle tensor) { return is_capsule(tensor) || is_on_gpu(tensor); }

const dlpack::Tensor& in_capsule(py::handle native) {
  PyObject* const capsule = is_on_gpu(native) ? PyTuple_GetItem(native.ptr(), 0) : native.ptr();
  const void* const pointer = PyCapsule_GetPointer(capsule, dlpack::kCapsuleName);
  if (pointer == nullptr) throw py::error_already_set();
  const auto& tensor = *static_cast<const dlpack::Tensor*>(pointer);
  const int32_t type = tensor.device_type;
  if (is_on_gpu(native) ? type != dlpack::kCuda && type != dlpack::kCudaManaged
                        : type != dlpack::kCpu && type != dlpack::kPinnedHost) {
    throw std::invalid_argument("only tensors in host memory or on a CUDA device are supported");
  }
  return tensor;
}

struct Exported {
  dlpack::Tensor tensor;
  std::vector<int64_t> shape;
  ResultMemory memory;
};

py::object export_capsule(TensorType type, Gathered& gathered) {
  auto owner = std::make_unique<Exported>();
  owner->shape = std::move(type.shape);
  owner->memory = std::move(gathered.memory);
  owner->tensor = {
      .data = owner->memory.get(),
      .device_type = dlpack::kCpu,
      .device_id = 0,
      .ndim = static_cast<int32_t>(owner->shape.size()),
      .code = kCodes[static_cast<size_t>(type.dtype)],
      .bits = static_cast<uint8_t>(8 * size_of(type.dtype)),
      .lanes = 1,
      .shape = owner->shape.data(),
      .strides = nullptr,
      .byte_offset = 0,
      .manager = owner.get(),
      .deleter = [](dlpack::Tensor* tensor) { delete static_cast<Exported*>(tensor->manager); }};
  // A consumer renames the capsule when it takes the tensor over.
  const auto free_unless_consumed = [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, dlpack::kCapsuleName) == 0) return;
    auto* tensor =
        static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(capsule, dlpack::kCapsuleName));
    tensor->deleter(tensor);
  };
  return py::capsule(&owner.release()->tensor, dlpack::kCapsuleName, +free_unless_consumed);
}

}  // namespace

bool is_plain_array(py::handle tensor) {
  using Numpy = py::detail::npy_api;
  if (Py_TYPE(tensor.ptr()) != Numpy::get().PyArray_Type_) return false;
  constexpr unsigned kFlags = unsigned{Numpy::NPY_ARRAY_C_CONTIGUOUS_} |
                              unsigned{Numpy::NPY_ARRAY_ALIGNED_} |
                              unsigned{Numpy::NPY_ARRAY_WRITEABLE_};
  const auto array = py::reinterpret_borrow<py::array>(tensor);
  const py::dtype dtype = array.dtype();
  const bool is_native = dtype.byteorder() == '=' || dtype.byteorder() == '|';
  return (static_cast<unsigned>(array.flags()) & kFlags) == kFlags && is_native && dtype_of(dtype);
}

std::byte* data_of(py::handle tensor) {
  if (has_capsule(tensor)) {
    const dlpack::Tensor& view = in_capsule(tensor);
    return static_cast<std::byte*>(view.data) + view.byte_offset;
  }
  if (!py::isinstance<py::array>(tensor)) throw py::type_error("expected an array or a capsule");
  const auto array = py::reinterpret_borrow<py::array>(tensor);
  return static_cast<std::byte*>(const_cast<void*>(array.data()));
}

std::byte* view_tensor(py::handle tensor, TensorType& type) {
  std::byte* const data = data_of(tensor);
  if (has_capsule(tensor)) {
    const dlpack::Tensor& view = in_capsule(tensor);
    const std::optional<DType> dtype = dtype_with(view.code, view.bits / 8U);
    if (!dtype || view.lanes != 1) refuse_dtype("with DLPack code " + std::to_string(view.code));
    type.dtype = *dtype;
    type.shape.assign(view.shape, view.shape + view.ndim);
  } else {
    const auto array = py::reinterpret_borrow<py::array>(tensor);
    const std::optional<DType> dtype = dtype_of(array.dtype());
    if (!dtype) refuse_dtype(py::str(array.dtype()));
    type.dtype = *dtype;
    type.shape.assign(array.shape(), array.shape() + array.ndim());
  }
  return data;
}

std::optional<GpuLocation> gpu_location_of(py::handle tensor) {
  if (!is_on_gpu(tensor)) return std::nullopt;
  const auto stream = py::reinterpret_borrow<py::tuple>(tensor)[1].cast<uintptr_t>();
  return GpuLocation{.ordinal = in_capsule(tensor).device_id,
                     .stream = std::bit_cast<cuda::Stream>(stream)};
}

py::object export_gathered(py::handle like, TensorType type, Gathered& gathered) {
  type.shape.front() = std::accumulate(gathered.rows.begin(), gathered.rows.end(), int64_t{0});
  if (gathered.gpu_memory) {
    return py::make_tuple(std::move(gathered.gpu_memory), type.shape, like[py::int_(2)]);
  }
  if (is_capsule(like)) return export_capsule(std::move(type), gathered);
  const py::capsule owner(gathered.memory.get(),
                          [](void* memory) { FreeResult()(static_cast<std::byte*>(memory)); });
  const std::byte* const data = gathered.memory.release();
  return py::array(py::reinterpret_borrow<py::array>(like).dtype(), type.shape, data, owner);
}

std::shared_ptr<SharedHeap> process_heap() {
  // Heaps are never destroyed: a child's descriptor may since have got its parent's number.
  static auto* const heaps = new std::vector<std::shared_ptr<SharedHeap>>;
  if (heaps->empty() || heaps->back()->inherited())
    heaps->push_back(std::make_shared<SharedHeap>());
  return heaps->back();
}

py::object shared_bytes(size_t bytes) {
  struct Block {
    SharedHeap& heap;
    std::byte* data;
  };
  SharedHeap& heap = *process_heap();
  auto* const block = new Block{.heap = heap, .data = heap.allocate(bytes)};
  const py::capsule owner(block, [](void* pointer) {
    const std::unique_ptr<Block> freed(static_cast<Block*>(pointer));
    freed->heap.release(freed->data);
  });
  return py::array_t<uint8_t>(static_cast<py::ssize_t>(bytes),
                              reinterpret_cast<uint8_t*>(block->data), owner);
}

}  // namespace hvd
