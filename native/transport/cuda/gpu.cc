#include "transport/cuda/gpu.h"

#include <bit>
#include <fstream>
#include <stdexcept>
#include <string>
#include <utility>

#include "common/shared_library.h"

namespace hvd {
namespace {

const cuda::Driver& loaded_driver() {
  static const cuda::Driver driver = [] {
    const SharedLibrary library("libcuda.so.1");
    cuda::Driver bound;
#define HVD_BIND(name, symbol, type) library.bind(bound.name, #symbol);
    HVD_CUDA_FUNCTIONS(HVD_BIND)
#undef HVD_BIND
    return bound;
  }();
  return driver;
}

cuda::Address address_of(const std::byte* pointer) { return std::bit_cast<cuda::Address>(pointer); }

}  // namespace

Gpu::Scope::Scope(const Gpu& gpu) : gpu_(gpu), entered_(gpu.driver_.context_push(gpu.context_)) {
  gpu_.driver_.exchange_capture_mode(&capture_mode_);
}

Gpu::Scope::~Scope() {
  gpu_.driver_.exchange_capture_mode(&capture_mode_);
  cuda::Context left = nullptr;
  if (entered_ == cuda::kSuccess) gpu_.driver_.context_pop(&left);
}

Gpu::Gpu(int ordinal) : driver_(loaded_driver()), ordinal_(ordinal) {
  try {
    acquire();
  } catch (const std::exception&) {
    release();
    throw;
  }
}

void Gpu::acquire() {
  check(driver_.init(0), "cuInit");
  check(driver_.device_get(&device_, ordinal_), "cuDeviceGet");
  constexpr int kBootIdBytes = 36;
  std::ifstream("/proc/sys/kernel/random/boot_id").read(identity_.data(), kBootIdBytes);
  check(driver_.device_bus_id(identity_.data() + kBootIdBytes, sizeof(Identity) - kBootIdBytes,
                              device_),
        "cuDeviceGetPCIBusId");
  check(driver_.context_retain(&context_, device_), "cuDevicePrimaryCtxRetain");
  const Scope scope(*this);
  // With the highest priority, gradients travel while backward's kernels still fill the device.
  int lowest = 0;
  int highest = 0;
  check(driver_.priority_range(&lowest, &highest), "cuCtxGetStreamPriorityRange");
  for (cuda::Stream* const stream : {&launch_stream_, &copy_stream_}) {
    check(driver_.stream_create(stream, cuda::kStreamNonBlocking, highest), "cuStreamCreate");
  }
  // Now, because this call may wait for the whole device, which the engine must never do.
  void* pinned = nullptr;
  check(driver_.allocate_pinned(&pinned, kPinnedBytes, 0), "cuMemHostAlloc");
  pinned_ = static_cast<std::byte*>(pinned);
}

// Errors are ignored here and in the other destructors: at exit the driver may have gone first.
void Gpu::release() noexcept {
  if (context_ == nullptr) return;
  {
    const Scope scope(*this);
    if (pinned_ != nullptr) driver_.free_pinned(pinned_);
    if (launch_stream_ != nullptr) driver_.stream_destroy(launch_stream_);
    if (copy_stream_ != nullptr) driver_.stream_destroy(copy_stream_);
  }
  driver_.context_release(device_);
}

void Gpu::check(cuda::Result result, const char* call) const {
  if (result == cuda::kSuccess) return;
  const char* name = nullptr;
  driver_.error_name(result, &name);
  throw std::runtime_error(std::string(call) + " on GPU " + std::to_string(ordinal_) + " gave " +
                           (name != nullptr ? name : "error " + std::to_string(result)));
}

void Gpu::copy_to_host(std::byte* to, const std::byte* from, size_t bytes) const {
  if (bytes == 0) return;
  const Scope scope(*this);
  check(driver_.copy_to_host(to, address_of(from), bytes, copy_stream_), "cuMemcpyDtoHAsync");
}

void Gpu::copy_to_device(std::byte* to, const std::byte* from, size_t bytes) const {
  if (bytes == 0) return;
  const Scope scope(*this);
  check(driver_.copy_to_device(address_of(to), from, bytes, copy_stream_), "cuMemcpyHtoDAsync");
}

void Gpu::copy_on_device(std::byte* to, const std::byte* from, size_t bytes) const {
  if (bytes == 0 || to == from) return;
  const Scope scope(*this);
  check(driver_.copy_on_device(address_of(to), address_of(from), bytes, launch_stream_),
        "cuMemcpyDtoDAsync");
}

void Gpu::synchronize() const noexcept {
  const Scope scope(*this);
  driver_.stream_synchronize(copy_stream_);
}

bool Gpu::is_capturing(cuda::Stream stream) const {
  const Scope scope(*this);
  int status = cuda::kNotCapturing;
  check(driver_.stream_is_capturing(stream, &status), "cuStreamIsCapturing");
  return status != cuda::kNotCapturing;
}

GpuEvent::GpuEvent(std::shared_ptr<const Gpu> gpu) : gpu_(std::move(gpu)) {
  const Gpu::Scope scope(*gpu_);
  gpu_->check(gpu_->driver_.event_create(&event_, cuda::kEventDisableTiming), "cuEventCreate");
}

GpuEvent::~GpuEvent() {
  const Gpu::Scope scope(*gpu_);
  gpu_->driver_.event_destroy(event_);
}

GpuEvent& GpuEvent::record(cuda::Stream stream) {
  const Gpu::Scope scope(*gpu_);
  gpu_->check(gpu_->driver_.event_record(event_, stream), "cuEventRecord");
  return *this;
}

bool GpuEvent::arrived() {
  const Gpu::Scope scope(*gpu_);
  const cuda::Result result = gpu_->driver_.event_query(event_);
  if (result == cuda::kNotReady) return false;
  gpu_->check(result, "cuEventQuery");
  return true;
}

void GpuEvent::hold_up(cuda::Stream stream) const {
  const Gpu::Scope scope(*gpu_);
  gpu_->check(gpu_->driver_.stream_wait(stream, event_, 0), "cuStreamWaitEvent");
}

}  // namespace hvd
