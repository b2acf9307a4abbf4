#pragma once

#include <span>
#include <string>
#include <vector>

#include "bindings/tensorflow/c_api.h"
#include "engine/operations/operation.h"

namespace hvd::tf {

// The attributes of a node, while its kernel is being made.
class Attributes {
 public:
  explicit Attributes(Construction* construction) : construction_(construction) {}

  std::string node_name() const;
  bool flag(const char* name) const;
  int integer(const char* name) const;
  std::vector<int> integers(const char* name) const;
  std::string text(const char* name) const;
  // Held as text, because a float attribute has only 32 bits.
  double real(const char* name) const;

 private:
  Construction* const construction_;
  Checked call_;
};

// The inputs and outputs of one run of a kernel. Their memory is valid until that run is done.
class Tensors {
 public:
  explicit Tensors(Context* context) : context_(context) {}

  size_t inputs() const { return static_cast<size_t>(api.NumInputs(context_)); }
  const std::byte* input(size_t index, TensorType& type) const;

  std::byte* allocate(size_t index, const TensorType& type) const;
  // Takes over the memory of the input with this index, if nothing else refers to it.
  std::byte* reuse_or_allocate(size_t index, const TensorType& type) const;
  void pass_through(size_t index) const;
  void adopt(size_t index, const TensorType& type, Gathered& gathered) const;

  template <typename Integer>
  void set(size_t index, std::vector<int64_t> shape, std::span<const int64_t> values) const {
    const DType dtype = sizeof(Integer) == sizeof(int32_t) ? DType::kInt32 : DType::kInt64;
    auto* out = reinterpret_cast<Integer*>(allocate(index, {dtype, std::move(shape)}));
    for (const int64_t value : values) *out++ = static_cast<Integer>(value);
  }

  void fail(const std::exception& error) const;
  Context* context() const { return context_; }

 private:
  Context* const context_;
  Checked call_;
};

}  // namespace hvd::tf
