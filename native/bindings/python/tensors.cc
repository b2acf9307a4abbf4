#include "bindings/python/tensors.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <array>
#include <bit>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "engine/operations/arguments.h"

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

// By NumPy's number for the type.
constexpr auto kNumpyTypes = [] {
  static_assert(sizeof(long) == sizeof(int64_t));
  std::array<std::optional<DType>, 24> types{
      DType::kBool,    DType::kInt8,  DType::kUInt8,     DType::kInt16,
      DType::kUInt16,  DType::kInt32, DType::kUInt32,    DType::kInt64,
      DType::kUInt64,  DType::kInt64, DType::kUInt64,    DType::kFloat32,
      DType::kFloat64, std::nullopt,  DType::kComplex64, DType::kComplex128};
  types.back() = DType::kFloat16;
  return types;
}();

// ml_dtypes registers its types at run time.
bool is_bfloat16(py::handle dtype, int number) {
  constexpr int kFirstUserType = 256;
  static int known = 0;
  if (number < kFirstUserType) return false;
  if (number != known &&
      py::str("bfloat16").equal(py::object(dtype.attr("type").attr("__name__")))) {
    known = number;
  }
  return number == known;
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

}  // namespace

py::object new_capsule(DType dtype, std::vector<int64_t> shape, ResultMemory memory) {
  auto owner = std::make_unique<Exported>();
  owner->shape = std::move(shape);
  owner->memory = std::move(memory);
  owner->tensor = {
      .data = owner->memory.get(),
      .device_type = dlpack::kCpu,
      .device_id = 0,
      .ndim = static_cast<int32_t>(owner->shape.size()),
      .code = kCodes[static_cast<size_t>(dtype)],
      .bits = static_cast<uint8_t>(8 * size_of(dtype)),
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

std::optional<DType> dtype_of_array(py::handle array) {
  PyObject* const dtype = py::detail::array_proxy(array.ptr())->descr;
  const int number = py::detail::array_descriptor_proxy(dtype)->type_num;
  if (static_cast<size_t>(number) < kNumpyTypes.size()) {
    return kNumpyTypes[static_cast<size_t>(number)];
  }
  return is_bfloat16(dtype, number) ? std::optional(DType::kBFloat16) : std::nullopt;
}

std::optional<DType> dtype_of(const dlpack::Tensor& tensor) {
  return tensor.lanes == 1 ? dtype_with(tensor.code, tensor.bits / 8U) : std::nullopt;
}

py::object new_array(py::handle like, std::span<const int64_t> shape, ResultMemory memory) {
  using Numpy = py::detail::npy_api;
  const Numpy& numpy = Numpy::get();
  PyObject* const dtype = py::detail::array_proxy(like.ptr())->descr;
  auto array = py::reinterpret_steal<py::object>(numpy.PyArray_NewFromDescr_(
      numpy.PyArray_Type_, Py_NewRef(dtype), static_cast<int>(shape.size()), shape.data(), nullptr,
      memory.get(), memory ? Numpy::NPY_ARRAY_WRITEABLE_ : 0, nullptr));
  if (!array) throw py::error_already_set();
  if (!memory) return array;
  PyObject* const owner = PyCapsule_New(memory.get(), nullptr, [](PyObject* capsule) {
    FreeResult()(static_cast<std::byte*>(PyCapsule_GetPointer(capsule, nullptr)));
  });
  if (owner == nullptr) throw py::error_already_set();
  std::ignore = memory.release();
  numpy.PyArray_SetBaseObject_(array.ptr(), owner);
  return array;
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
    const std::optional<DType> dtype = dtype_of(view);
    if (!dtype) refuse_dtype("with DLPack code " + std::to_string(view.code));
    type.dtype = *dtype;
    type.shape.assign(view.shape, view.shape + view.ndim);
  } else {
    const auto array = py::reinterpret_borrow<py::array>(tensor);
    const std::optional<DType> dtype = dtype_of_array(array);
    if (!dtype) refuse_dtype(py::str(array.dtype()));
    type.dtype = *dtype;
    type.shape.assign(array.shape(), array.shape() + array.ndim());
  }
  return data;
}

std::span<const std::byte> bytes_of(py::handle tensor) {
  TensorType type;
  const std::byte* const data = view_tensor(tensor, type);
  return {data, type.bytes()};
}

uint64_t checksum_of(std::span<const std::byte> bytes) {
  static const Kernels* const kFastest = usable_kernels().front();
  return kFastest->checksum(bytes.data(), bytes.size());
}

std::optional<GpuLocation> gpu_location_of(py::handle tensor) {
  if (!is_on_gpu(tensor)) return std::nullopt;
  const auto stream = py::reinterpret_borrow<py::tuple>(tensor)[1].cast<uintptr_t>();
  return GpuLocation{.ordinal = in_capsule(tensor).device_id,
                     .stream = std::bit_cast<cuda::Stream>(stream)};
}

py::object export_capsule(const TensorType& type, Gathered& gathered) {
  return new_capsule(type.dtype, gathered_shape(type, gathered), std::move(gathered.memory));
}

py::object export_gathered(py::handle like, const TensorType& type, Gathered& gathered) {
  if (is_capsule(like)) return export_capsule(type, gathered);
  return new_array(like, gathered_shape(type, gathered), std::move(gathered.memory));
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
