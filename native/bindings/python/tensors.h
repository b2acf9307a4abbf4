#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <span>

#include "bindings/python/dlpack.h"
#include "engine/operations/operation.h"
#include "transport/shm/shared_heap.h"

// Tensors cross as C-contiguous NumPy arrays or DLPack capsules, without a copy. A capsule is only
// read, never consumed, so it keeps its tensor alive for as long as it is referenced. A GPU tensor
// is a tuple: its capsule, the handle of the program's current stream, the tensor itself, and
// allocate(tensor, shape), which gives a new tensor for that stream and its native form.

namespace hvd {

// Fills `type` and returns the data. Throws std::invalid_argument for a dtype that is not
// supported.
std::byte* view_tensor(pybind11::handle tensor, TensorType& type);
std::byte* data_of(pybind11::handle tensor);
std::span<const std::byte> bytes_of(pybind11::handle tensor);
uint64_t checksum_of(std::span<const std::byte> bytes);

// Empty for a dtype that is not supported.
std::optional<DType> dtype_of_array(pybind11::handle array);
std::optional<DType> dtype_of(const dlpack::Tensor& tensor);

// An ndarray of `like`'s dtype, which takes over `memory`, or allocates if that is null.
pybind11::object new_array(pybind11::handle like, std::span<const int64_t> shape,
                           ResultMemory memory);
pybind11::object new_capsule(DType dtype, std::vector<int64_t> shape, ResultMemory memory);
inline bool is_capsule(pybind11::handle tensor) { return PyCapsule_CheckExact(tensor.ptr()); }

struct GpuLocation {
  int ordinal;
  cuda::Stream stream;

  bool operator==(const GpuLocation&) const = default;
};
std::optional<GpuLocation> gpu_location_of(pybind11::handle tensor);

// Hands the memory over to a new array or capsule, whichever `like` is.
pybind11::object export_gathered(pybind11::handle like, const TensorType& type, Gathered& gathered);
pybind11::object export_capsule(const TensorType& type, Gathered& gathered);

// Needs the GIL. A forked child gets a heap of its own.
std::shared_ptr<SharedHeap> process_heap();
// A uint8 array in that heap.
pybind11::object shared_bytes(size_t bytes);

}  // namespace hvd
