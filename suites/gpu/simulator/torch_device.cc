// Gives a CPU build of torch a "cuda" device on the simulated driver. Tensors, streams and
// autograd's device threads are torch's own. An operator copies its arguments to the host, runs
// there, and queues the copy of its result on the current stream.

#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <algorithm>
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

// As with torch's pool, memory is free once its own stream, and those recorded, are done with it.
struct Block {
  CUdeviceptr data = 0;
  std::vector<c10::Stream> streams;
  std::mutex mutex = {};

  static void release(void* pointer) {
    const std::unique_ptr<Block> block(static_cast<Block*>(pointer));
    if (block->data == 0) return;
    const std::shared_ptr<void> memory(nullptr, [at = block->data](void*) { sim::release(at); });
    for (const c10::Stream& user : block->streams) {
      const InContext context(user.device_index());
      sim::enqueue(handle(user.id()), [memory] {});
    }
  }

  static void record(const c10::DataPtr& data, const c10::Stream& stream) {
    Block* const block = data.cast_context<Block>(release);
    if (block == nullptr) return;  // torch ignores memory that is not from its pool.
    const std::scoped_lock lock(block->mutex);
    if (std::ranges::count(block->streams, stream) == 0) block->streams.push_back(stream);
  }
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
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
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    constexpr size_t kPoolSize = 32;
    static std::mutex mutex;
    static std::map<c10::DeviceIndex, std::pair<size_t, std::vector<c10::Stream>>> pools;
    const std::scoped_lock lock(mutex);
    auto& [taken, pool] = pools[getStream(device).device_index()];
    if (pool.size() < kPoolSize) pool.push_back(getNewStream(device, 0));
    return pool[taken++ % kPoolSize];
  }
  bool queryStream(const c10::Stream& stream) const override {
    const InContext context(stream.device_index());
    return cuStreamQuery(handle(stream.id())) == CUDA_SUCCESS;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    const InContext context(stream.device_index());
    cuStreamSynchronize(handle(stream.id()));
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    const InContext context(device < 0 ? device_now : device);
    cuCtxSynchronize();
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    Block::record(data, stream);
  }

  // torch makes an event at its first record, and takes it for complete until then.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    const InContext context(stream.device_index());
    if (*event == nullptr) cuEventCreate(reinterpret_cast<CUevent*>(event), 0);
    cuEventRecord(static_cast<CUevent>(*event), handle(stream.id()));
  }
  void block(void* event, const c10::Stream& stream) const override {
    const InContext context(stream.device_index());
    if (event != nullptr) cuStreamWaitEvent(handle(stream.id()), static_cast<CUevent>(event), 0);
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || cuEventQuery(static_cast<CUevent>(event)) == CUDA_SUCCESS;
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) cuEventSynchronize(static_cast<CUevent>(event));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    if (event != nullptr) cuEventDestroy(static_cast<CUevent>(event));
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

// As with torch's pool, taking pinned memory does not wait, and a queued copy keeps it alive.
struct PinnedAllocator final : at::HostAllocator {
  using Memory = std::shared_ptr<char[]>;

  c10::DataPtr allocate(size_t bytes) override {
    Memory memory(new char[bytes + 1]);
    std::memset(memory.get(), 0xCD, bytes);
    const std::scoped_lock lock(mutex);
    blocks[memory.get()] = {memory, bytes};
    return {memory.get(), memory.get(), release, c10::kCPU};
  }
  static void release(void* data) {
    const std::scoped_lock lock(mutex);
    blocks.erase(static_cast<char*>(data));
  }
  // Null for pageable memory.
  static Memory find(const void* data) {
    const std::scoped_lock lock(mutex);
    auto found = blocks.upper_bound(static_cast<const char*>(data));
    if (found == blocks.begin()) return nullptr;
    const auto& [memory, bytes] = (--found)->second;
    return data <= memory.get() + bytes ? memory : nullptr;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

  static inline std::mutex mutex;
  static inline auto& blocks = *new std::map<const char*, std::pair<Memory, size_t>>;
} pinned_allocator;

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

// Without the host's help, a copy can wait behind a stream that is held.
bool queue_plain_copy(at::Tensor& to, const at::Tensor& from) {
  if (to.dtype() != from.dtype() || to.sizes() != from.sizes() || to.strides() != from.strides() ||
      !to.is_non_overlapping_and_dense()) {
    return false;
  }
  const c10::DeviceIndex device = (to.is_cuda() ? to : from).device().index();
  const InContext context(device);
  const CUstream stream = handle(streams_now.at(device));
  void* const target = to.data_ptr();
  const void* const source = from.const_data_ptr();
  const size_t bytes = to.nbytes();
  if (to.device() == from.device()) {
    cuMemcpyDtoDAsync(address(target), address(source), bytes, stream);
    return true;
  }
  const auto pinned = PinnedAllocator::find(to.is_cuda() ? source : target);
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
  const bool blocks =
      crosses && (!non_blocking || (!to.is_cuda() && !PinnedAllocator::find(to.data_ptr())));
  const sim::HostWait wait(blocks);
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
  if (to.sizes() != from.sizes()) {
    const at::Tensor room = at::empty(from.sizes(), to.options());
    target.unsafeGetTensorImpl()->set_storage_keep_dtype(room.storage());
    target.unsafeGetTensorImpl()->set_sizes_and_strides(room.sizes(), room.strides(), 0);
  }
  return copy(target, from, false);
}

void record_stream(at::Tensor& tensor, c10::Stream stream) {
  Block::record(tensor.storage().data_ptr(), stream);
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

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const sim::HostWait wait(reads_values(op, *stack));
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

namespace at {

struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex device) const override { return device == device_now; }
  bool isPinnedPtr(const void* data) const override { return !!PinnedAllocator::find(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return device_now; }
  void setCurrentDevice(DeviceIndex device) const override { device_now = device; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
REGISTER_ALLOCATOR(c10::kCUDA, &allocator)
REGISTER_HOST_ALLOCATOR(c10::kCUDA, &pinned_allocator)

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
