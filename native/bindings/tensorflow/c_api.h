#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>

// The part of TensorFlow's C API that the ops use, found at run time in the copy that Python has
// loaded. Its ABI is stable, so one build serves every release.

namespace hvd::tf {

struct Status;
struct Tensor;
struct Construction;
struct Context;
struct DoneCallback;
struct KernelBuilder;
struct OpBuilder;
struct ShapeContext;
struct Shape;

struct StringView {
  const char* data;
  size_t size;
};

enum class Code : int {
  kOk = 0,
  kUnknown = 2,
  kInvalidArgument = 3,
  kFailedPrecondition = 9,
  kUnimplemented = 12,
};

using Create = void*(Construction*);
using Destroy = void(void*);
using InferShapes = void(ShapeContext*, Status*);
using Deallocate = void(void*, size_t, void*);

// clang-format off
#define HVD_TF_FUNCTIONS(X) \
  X(NewStatus, Status*()) \
  X(DeleteStatus, void(Status*)) \
  X(SetStatus, void(Status*, Code, const char*)) \
  X(GetCode, Code(const Status*)) \
  X(Message, const char*(const Status*)) \
  X(NewTensor, Tensor*(int, const int64_t*, int, void*, size_t, Deallocate*, void*)) \
  X(DeleteTensor, void(Tensor*)) \
  X(TensorType, int(const Tensor*)) \
  X(NumDims, int(const Tensor*)) \
  X(Dim, int64_t(const Tensor*, int)) \
  X(TensorData, void*(const Tensor*)) \
  X(NewOpDefinitionBuilder, OpBuilder*(const char*)) \
  X(OpDefinitionBuilderAddAttr, void(OpBuilder*, const char*)) \
  X(OpDefinitionBuilderAddInput, void(OpBuilder*, const char*)) \
  X(OpDefinitionBuilderAddOutput, void(OpBuilder*, const char*)) \
  X(OpDefinitionBuilderSetIsStateful, void(OpBuilder*, bool)) \
  X(OpDefinitionBuilderSetShapeInferenceFunction, void(OpBuilder*, InferShapes*)) \
  X(RegisterOpDefinition, void(OpBuilder*, Status*)) \
  X(NewShapeHandle, Shape*()) \
  X(DeleteShapeHandle, void(Shape*)) \
  X(ShapeInferenceContextNumInputs, int64_t(ShapeContext*)) \
  X(ShapeInferenceContextGetInput, void(ShapeContext*, int, Shape*, Status*)) \
  X(ShapeInferenceContextSetOutput, void(ShapeContext*, int, Shape*, Status*)) \
  X(ShapeInferenceContextScalar, Shape*(ShapeContext*)) \
  X(ShapeInferenceContextVectorFromSize, Shape*(ShapeContext*, size_t)) \
  X(ShapeInferenceContextSubshape, void(ShapeContext*, Shape*, int64_t, int64_t, Shape*, Status*)) \
  X(ShapeInferenceContextConcatenateShapes, void(ShapeContext*, Shape*, Shape*, Shape*, Status*)) \
  X(NewKernelBuilder, \
    KernelBuilder*(const char*, const char*, Create*, void (*)(void*, Context*), Destroy*)) \
  X(NewAsyncKernelBuilder, \
    KernelBuilder*(const char*, const char*, Create*, void (*)(void*, Context*, DoneCallback*), \
                   Destroy*)) \
  X(RegisterKernelBuilder, void(const char*, KernelBuilder*, Status*)) \
  X(OpKernelConstruction_GetName, StringView(Construction*)) \
  X(OpKernelConstruction_GetAttrSize, void(Construction*, const char*, int32_t*, int32_t*, Status*)) \
  X(OpKernelConstruction_GetAttrInt32, void(Construction*, const char*, int32_t*, Status*)) \
  X(OpKernelConstruction_GetAttrInt32List, void(Construction*, const char*, int32_t*, int, Status*)) \
  X(OpKernelConstruction_GetAttrBool, void(Construction*, const char*, unsigned char*, Status*)) \
  X(OpKernelConstruction_GetAttrString, void(Construction*, const char*, char*, size_t, Status*)) \
  X(OpKernelConstruction_Failure, void(Construction*, Status*)) \
  X(NumInputs, int(Context*)) \
  X(GetInput, void(Context*, int, Tensor**, Status*)) \
  X(SetOutput, void(Context*, int, const Tensor*, Status*)) \
  X(AllocateOutput, Tensor*(Context*, int, int, const int64_t*, int, size_t, Status*)) \
  X(ForwardInputOrAllocateOutput, \
    Tensor*(Context*, const int*, int, int, const int64_t*, int, int*, Status*)) \
  X(GetFrameId, uint64_t(Context*)) \
  X(GetIterId, int64_t(Context*)) \
  X(OpKernelContext_Failure, void(Context*, Status*)) \
  X(RunAsyncOpKernelDoneCallback, void(DoneCallback*))
// clang-format on

struct Api {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are a declarator and a type
#define HVD_TF_MEMBER(name, ...) std::add_pointer_t<__VA_ARGS__> name = nullptr;
  HVD_TF_FUNCTIONS(HVD_TF_MEMBER)
#undef HVD_TF_MEMBER
};

// Written once, by load_api, before any op exists.
extern Api api;

// `library` is loaded already, and has or depends on the C API. Throws if a function is missing.
void load_api(const std::string& library);

// Fails the op with this class of tf.errors.
struct Error : std::runtime_error {
  Error(Code error_code, const std::string& message)
      : std::runtime_error(message), code(error_code) {}
  Code code;
};

// A status for one call, which throws Error if the call has failed.
class Checked {
 public:
  Checked() = default;
  Checked(const Checked&) = delete;
  Checked& operator=(const Checked&) = delete;
  ~Checked() { api.DeleteStatus(status_); }

  template <typename Result, typename... Parameters, typename... Arguments>
  Result operator()(Result (*function)(Parameters...), Arguments... arguments) const {
    if constexpr (std::is_void_v<Result>) {
      function(arguments..., status_);
      check();
    } else {
      const Result result = function(arguments..., status_);
      check();
      return result;
    }
  }

  // The status that stands for an exception.
  Status* from(const std::exception& error) const;

 private:
  void check() const;

  Status* const status_ = api.NewStatus();
};

// Ends an asynchronous kernel. The result may be called, once, after the kernel has returned.
std::function<void()> keep(DoneCallback* done);

}  // namespace hvd::tf
