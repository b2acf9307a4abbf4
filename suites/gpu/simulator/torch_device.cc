// The streams, events and memory of torch's "cuda" device.

#include "torch_device.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/library.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

namespace {

using sim::InContext;

constexpr c10::DeviceIndex kDevices = 8;
thread_local c10::DeviceIndex device_now = 0;
thread_local std::array<c10::StreamId, kDevices> streams_now{};

CUstream handle(c10::StreamId id) { return reinterpret_cast<CUstream>(id); }

// As with torch's pool, memory is free once its own stream, and those recorded, are done with it.
struct Block {
  CUdeviceptr data = 0;
  std::vector<c10::Stream> streams;
  std::mutex mutex = {};
  at::Tensor uploaded = {};

  static void release(void* pointer) {
    const std::unique_ptr<Block> block(static_cast<Block*>(pointer));
    if (block->data == 0) return;
    if (sim::is_timed()) return sim::release(block->data);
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
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    float milliseconds = 0;
    TORCH_CHECK(cuEventElapsedTime(&milliseconds, static_cast<CUevent>(start),
                                   static_cast<CUevent>(end)) == CUDA_SUCCESS,
                "both events must be complete");
    return milliseconds;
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

void record_stream(at::Tensor& tensor, c10::Stream stream) {
  Block::record(tensor.storage().data_ptr(), stream);
}

// DDP needs one for its statistics.
struct DdpTimer final : c10d::Timer {
  explicit DdpTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

}  // namespace

namespace c10d {
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, ::DdpTimer)
}  // namespace c10d

namespace sim {

CUstream current_stream(c10::Device device) { return handle(Guard().getStream(device).id()); }

std::shared_ptr<char[]> pinned_block(const void* data) { return PinnedAllocator::find(data); }

at::Tensor& uploaded_to(const at::Tensor& tensor) {
  return tensor.storage().data_ptr().cast_context<Block>(Block::release)->uploaded;
}

}  // namespace sim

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

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("record_stream", record_stream);
}
