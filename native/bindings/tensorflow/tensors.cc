#include "bindings/tensorflow/tensors.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <memory>

namespace hvd::tf {
namespace {

// TF_DataType, by DType.
constexpr std::array<int, kDTypes.size()> kDataTypes{10, 6,  4,  5, 17, 3, 22, 9,
                                                     23, 19, 14, 1, 2,  8, 18};

int data_type(const TensorType& type) { return kDataTypes[static_cast<size_t>(type.dtype)]; }
int rank_of(const TensorType& type) { return static_cast<int>(type.shape.size()); }

struct DeleteTensor {
  void operator()(Tensor* tensor) const { api.DeleteTensor(tensor); }
};
using Reference = std::unique_ptr<Tensor, DeleteTensor>;

std::byte* data_of(const Reference& tensor) {
  return static_cast<std::byte*>(api.TensorData(tensor.get()));
}

Reference get_input(const Checked& call, Context* context, size_t index) {
  Tensor* tensor = nullptr;
  call(api.GetInput, context, static_cast<int>(index), &tensor);
  return Reference(tensor);
}

}  // namespace

std::string Attributes::node_name() const {
  const StringView name = api.OpKernelConstruction_GetName(construction_);
  return {name.data, name.size};
}

bool Attributes::flag(const char* name) const {
  unsigned char value = 0;
  call_(api.OpKernelConstruction_GetAttrBool, construction_, name, &value);
  return value != 0;
}

int Attributes::integer(const char* name) const {
  int32_t value = 0;
  call_(api.OpKernelConstruction_GetAttrInt32, construction_, name, &value);
  return value;
}

std::vector<int> Attributes::integers(const char* name) const {
  int32_t count = 0;
  int32_t bytes = 0;
  call_(api.OpKernelConstruction_GetAttrSize, construction_, name, &count, &bytes);
  if (count <= 0) return {};
  std::vector<int> values(static_cast<size_t>(count));
  call_(api.OpKernelConstruction_GetAttrInt32List, construction_, name, values.data(), count);
  return values;
}

std::string Attributes::text(const char* name) const {
  int32_t count = 0;
  int32_t bytes = 0;
  call_(api.OpKernelConstruction_GetAttrSize, construction_, name, &count, &bytes);
  if (bytes <= 0) return {};
  std::string value(static_cast<size_t>(bytes), '\0');
  call_(api.OpKernelConstruction_GetAttrString, construction_, name, value.data(), value.size());
  return value;
}

double Attributes::real(const char* name) const {
  const std::string digits = text(name);
  const char* const end = digits.data() + digits.size();
  double value = 0;
  const auto [stop, error] = std::from_chars(digits.data(), end, value);
  if (error != std::errc() || stop != end) {
    throw std::invalid_argument(std::string(name) + " must be a number, not '" + digits + "'");
  }
  return value;
}

const std::byte* Tensors::input(size_t index, TensorType& type) const {
  const Reference tensor = get_input(call_, context_, index);
  const auto* const known = std::ranges::find(kDataTypes, api.TensorType(tensor.get()));
  if (known == kDataTypes.end()) throw std::invalid_argument("the dtype is not supported");
  type.dtype = static_cast<DType>(known - kDataTypes.begin());
  type.shape.resize(static_cast<size_t>(api.NumDims(tensor.get())));
  for (int axis = 0; axis < rank_of(type); ++axis) {
    type.shape[static_cast<size_t>(axis)] = api.Dim(tensor.get(), axis);
  }
  return data_of(tensor);
}

std::byte* Tensors::allocate(size_t index, const TensorType& type) const {
  return data_of(Reference(call_(api.AllocateOutput, context_, static_cast<int>(index),
                                 data_type(type), type.shape.data(), rank_of(type), type.bytes())));
}

std::byte* Tensors::reuse_or_allocate(size_t index, const TensorType& type) const {
  const auto position = static_cast<int>(index);
  int reused = -1;
  return data_of(Reference(call_(api.ForwardInputOrAllocateOutput, context_, &position, 1, position,
                                 type.shape.data(), rank_of(type), &reused)));
}

void Tensors::pass_through(size_t index) const {
  call_(api.SetOutput, context_, static_cast<int>(index), get_input(call_, context_, index).get());
}

void Tensors::adopt(size_t index, const TensorType& type, Gathered& gathered) const {
  const Reference tensor(api.NewTensor(
      data_type(type), type.shape.data(), rank_of(type), gathered.memory.release(), type.bytes(),
      [](void* memory, size_t, void*) { FreeResult()(static_cast<std::byte*>(memory)); }, nullptr));
  call_(api.SetOutput, context_, static_cast<int>(index), tensor.get());
}

void Tensors::fail(const std::exception& error) const {
  api.OpKernelContext_Failure(context_, call_.from(error));
}

}  // namespace hvd::tf
