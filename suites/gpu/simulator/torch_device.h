#pragma once

// Gives a CPU build of torch a "cuda" device on the simulated driver. Tensors, streams and
// autograd's device threads are torch's own.

#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>

#include "simulator.h"

namespace sim {

struct InContext {
  explicit InContext(c10::DeviceIndex device) {
    cuInit(0);
    cuDevicePrimaryCtxRetain(&context, device);
    cuCtxPushCurrent(context);
  }
  ~InContext() { cuCtxPopCurrent(&context); }
  CUcontext context = nullptr;
};

inline CUdeviceptr address(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }
CUstream current_stream(c10::Device device);
// The block that holds it, or null for pageable memory.
std::shared_ptr<char[]> pinned_block(const void* data);
// For the timed mode to keep with the tensor's memory.
at::Tensor& uploaded_to(const at::Tensor& tensor);
void resize(const at::Tensor& tensor, c10::IntArrayRef shape);

// The timed mode's operators.
void time_copy(at::Tensor& to, const at::Tensor& from, bool blocks);
void time_operator(const c10::OperatorHandle& op, torch::jit::Stack& stack, bool blocks);
void time_foreach(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace sim
