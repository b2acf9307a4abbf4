// An operator copies its arguments to the host, runs there, and queues the copy of its result on
// the current stream. So it cannot wait behind a stream that is held, except in the timed mode.

#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <algorithm>

#include "torch_device.h"

void sim::resize(const at::Tensor& tensor, c10::IntArrayRef shape) {
  if (tensor.sizes() == shape) return;
  const at::Tensor room = at::empty(shape, tensor.options());
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(room.storage());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(room.sizes(), room.strides(), 0);
}

namespace {

using namespace sim;

// The stretch of device memory that a tensor spans, on the host, and the tensor within it.
struct Mirror {
  explicit Mirror(const at::Tensor& tensor, bool read = true)
      : context(tensor.device().index()),
        data(address(tensor.const_data_ptr())),
        stream(current_stream(tensor.device())),
        span(at::empty(at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), 1),
                       tensor.scalar_type())),
        view(span.as_strided(tensor.sizes(), tensor.strides())) {
    if (read) cuMemcpyDtoHAsync(span.data_ptr(), data, span.nbytes(), stream);
  }
  void write() const { cuMemcpyHtoDAsync(data, span.const_data_ptr(), span.nbytes(), stream); }

  InContext context;
  CUdeviceptr data;
  CUstream stream;
  at::Tensor span;
  at::Tensor view;
};

// Without the host's help, a copy can wait behind a stream that is held.
bool queue_plain_copy(at::Tensor& to, const at::Tensor& from) {
  if (to.dtype() != from.dtype() || to.sizes() != from.sizes() || to.strides() != from.strides() ||
      !to.is_non_overlapping_and_dense()) {
    return false;
  }
  const c10::Device device = (to.is_cuda() ? to : from).device();
  const InContext context(device.index());
  const CUstream stream = current_stream(device);
  void* const target = to.data_ptr();
  const void* const source = from.const_data_ptr();
  const size_t bytes = to.nbytes();
  if (to.device() == from.device()) {
    cuMemcpyDtoDAsync(address(target), address(source), bytes, stream);
    return true;
  }
  const auto pinned = pinned_block(to.is_cuda() ? source : target);
  if (pinned == nullptr) return false;
  sim::enqueue(stream, [pinned, target, source, bytes, upward = to.is_cuda()] {
    std::memcpy(upward ? sim::resolve(target, bytes) : target,
                upward ? source : sim::resolve(source, bytes), bytes);
  });
  return true;
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.numel() == 0) return to;
  const bool crosses = to.is_cuda() != from.is_cuda();
  const bool blocks = crosses && (!non_blocking || (!to.is_cuda() && !pinned_block(to.data_ptr())));
  const sim::HostWait wait(blocks);
  if (is_timed()) {
    time_copy(to, from, blocks);
    return to;
  }
  if (!blocks && queue_plain_copy(to, from)) return to;
  const at::Tensor source = from.is_cuda() ? Mirror(from).view : from;
  if (!to.is_cuda()) return to.copy_(source);
  const Mirror target(to, !to.is_non_overlapping_and_dense());
  target.view.copy_(source);
  target.write();
  return to;
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  at::Tensor target = to;
  if (to.is_sparse()) return target.copy_(from);
  resize(target, from.sizes());
  return copy(target, from, false);
}

// Whether the host needs a value from the device, for the operator's result or for its shape.
bool reads_values(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  const std::string& name = op.schema().name();
  const auto arguments = torch::jit::last(stack, op.schema().arguments().size());
  if (name == "aten::index" || name == "aten::_index_put_impl_") {
    return std::ranges::any_of(arguments[1].toListRef(), [](const c10::IValue& index) {
      return index.isTensor() && index.toTensor().defined() && index.toTensor().is_cuda() &&
             index.toTensor().scalar_type() == at::kBool;
    });
  }
  if (name == "aten::repeat_interleave") return arguments.back().isNone();
  return name == "aten::_coalesce" || op.hasTag(at::Tag::data_dependent_output) ||
         op.hasTag(at::Tag::dynamic_output_shape);
}

void run_dense(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const bool blocks = reads_values(op, *stack);
  const HostWait wait(blocks);
  if (is_timed()) return time_operator(op, *stack, blocks);
  at::native::cpu_fallback(op, stack, true);
}

void run_sparse_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const sim::HostWait wait(reads_values(op, *stack));
  at::native::cpu_fallback(op, stack, true, c10::DispatchKey::SparseCPU);
}

// These only arrange a sparse tensor's two dense parts, so their CPU kernels serve any device.
constexpr const char* kSparseStructure[] = {"_coalesced_",
                                            "_indices",
                                            "_nnz",
                                            "_sparse_coo_tensor_with_dims",
                                            "_sparse_coo_tensor_with_dims_and_tensors",
                                            "_values",
                                            "clone",
                                            "copy_",
                                            "copy_sparse_to_sparse_",
                                            "dense_dim",
                                            "empty.memory_format",
                                            "empty_like",
                                            "indices",
                                            "is_coalesced",
                                            "resize_as_sparse_",
                                            "sparse_dim",
                                            "values",
                                            "zero_"};

void run_as_sparse_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::SparseCPU, *stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_dense>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("copy_", copy);
  library.impl("_copy_from_and_resize", copy_and_resize);
  if (!is_timed()) return;
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    if (!op.name.starts_with("aten::_foreach_")) continue;
    library.impl(c10::toString(op).c_str(),
                 torch::CppFunction::makeFromBoxedFunction<time_foreach>());
  }
}

TORCH_LIBRARY_IMPL(_, SparseCUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_sparse_on_host>());
}

TORCH_LIBRARY_IMPL(aten, SparseCUDA, library) {
  for (const char* name : kSparseStructure) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_as_sparse_cpu>());
  }
  library.impl("_copy_from_and_resize", copy_and_resize);
}
