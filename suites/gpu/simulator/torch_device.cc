// Gives a CPU build of torch a "cuda" device on the simulated driver. Tensors, streams and
// autograd's device threads are torch's own. An operator copies its arguments to the host, runs
// there, and queues the copy of its result on the current stream.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <future>
#include <map>
#include <mutex>

#include "simulator.h"

namespace {

constexpr c10::DeviceIndex kDevices = 8;
thread_local c10::DeviceIndex device_now = 0;
thread_local std::array<c10::StreamId, kDevices> streams_now{};

struct InContext {
  explicit InContext(c10::DeviceIndex device) {
    cuInit(0);
    cuDevicePrimaryCtxRetain(&context, device);
    cuCtxPushCurrent(context);
  }
  ~InContext() { cuCtxPopCurrent(&context); }
  CUcontext context = nullptr;
};

CUstream handle(c10::StreamId id) { return reinterpret_cast<CUstream>(id); }
CUdeviceptr address(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Event = std::shared_future<void>;

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {c10::kCUDA, device_now}; }
  void setDevice(c10::Device device) const override { device_now = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {c10::kCUDA, std::exchange(device_now, device.index())};
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getStream(c10::Device device) const override {
    const c10::Device exact = device.has_index() ? device : getDevice();
    return c10::Stream(c10::Stream::UNSAFE, exact, streams_now.at(exact.index()));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = getStream(stream.device());
    streams_now.at(stream.device_index()) = stream.id();
    return before;
  }
  c10::Stream getNewStream(c10::Device device, int) const override {
    const c10::Device exact = getStream(device).device();
    const InContext context(exact.index());
    CUstream stream = nullptr;
    cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0);
    return c10::Stream(c10::Stream::UNSAFE, exact, reinterpret_cast<c10::StreamId>(stream));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    const InContext context(stream.device_index());
    cuStreamSynchronize(handle(stream.id()));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    const auto reached = std::make_shared<std::promise<void>>();
    delete static_cast<Event*>(std::exchange(*event, new Event(reached->get_future())));
    const InContext context(stream.device_index());
    sim::enqueue(handle(stream.id()), [reached] { reached->set_value(); });
  }
  void block(void* event, const c10::Stream& stream) const override {
    const InContext context(stream.device_index());
    sim::enqueue(handle(stream.id()), [reached = *static_cast<Event*>(event)] { reached.wait(); });
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

// As with torch's pool, memory is free once its own stream, and those recorded, are done with it.
struct Block {
  CUdeviceptr data = 0;
  std::vector<c10::Stream> streams;

  static void release(void* pointer) {
    const std::unique_ptr<Block> block(static_cast<Block*>(pointer));
    const c10::Stream own = block->streams.front();
    for (const c10::Stream& user : block->streams) {
      void* event = nullptr;
      Guard().record(&event, user, 0, {});
      Guard().block(event, own);
      Guard().destroyEvent(event, 0);
    }
    const InContext context(own.device_index());
    if (block->data != 0) cuMemFreeAsync(block->data, handle(own.id()));
  }
};

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const InContext context(device_now);
    auto* const block = new Block{.streams = {Guard().getStream(Guard().getDevice())}};
    if (bytes != 0) cuMemAlloc(&block->data, bytes);
    return {reinterpret_cast<void*>(block->data), block, Block::release, Guard().getDevice()};
  }
  void copy_data(void*, const void*, size_t) const override { sim::violation("copy_data"); }
} allocator;

at::Tensor empty(c10::IntArrayRef shape, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout>, std::optional<c10::Device> device, std::optional<bool>,
                 std::optional<c10::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(shape, &allocator, c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef shape, c10::IntArrayRef strides,
                         std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                         std::optional<c10::Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(shape, strides, &allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

// The stretch of device memory that a tensor spans, on the host, and the tensor within it.
struct Mirror {
  explicit Mirror(const at::Tensor& tensor, bool read = true)
      : context(tensor.device().index()),
        data(address(tensor.const_data_ptr())),
        stream(handle(streams_now.at(tensor.device().index()))),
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

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool) {
  if (to.numel() == 0) return to;
  // Without the host in between, a copy can wait behind a stream that is held.
  if (to.device() == from.device() && to.dtype() == from.dtype() && to.sizes() == from.sizes() &&
      to.strides() == from.strides() && to.is_non_overlapping_and_dense()) {
    const InContext context(to.device().index());
    cuMemcpyDtoDAsync(address(to.data_ptr()), address(from.const_data_ptr()), to.nbytes(),
                      handle(streams_now.at(to.device().index())));
    return to;
  }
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
  if (to.sizes() != from.sizes()) {
    const at::Tensor room = at::empty(from.sizes(), to.options());
    target.unsafeGetTensorImpl()->set_storage_keep_dtype(room.storage());
    target.unsafeGetTensorImpl()->set_sizes_and_strides(room.sizes(), room.strides(), 0);
  }
  return copy(target, from, false);
}

void record_stream(at::Tensor& tensor, c10::Stream stream) {
  static_cast<Block*>(tensor.storage().data_ptr().get_context())->streams.push_back(stream);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::native::cpu_fallback(op, stack, true);
}

void run_sparse_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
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

namespace at {

struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex device) const override { return device == device_now; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return device_now; }
  void setCurrentDevice(DeviceIndex device) const override { device_now = device; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
REGISTER_ALLOCATOR(c10::kCUDA, &allocator)

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("copy_", copy);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("record_stream", record_stream);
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
