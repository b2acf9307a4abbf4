// The simulated driver's memory. It faults when the host touches it, and is checked when queued
// work runs, so a tensor that was freed too early is noticed. In the timed mode it holds nothing.

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "simulator.h"

namespace {

using Lock = std::unique_lock<std::mutex>;

struct Allocation {
  std::vector<char> twin;
  bool usable = true;
};

// Never destroyed, as the streams' threads run until the process ends.
struct State {
  std::mutex mutex;
  std::map<CUdeviceptr, Allocation> memory;
  std::map<char*, size_t> pinned;
}& state = *new State;

const void* pointer(CUdeviceptr address) { return reinterpret_cast<const void*>(address); }

CUdeviceptr reserve(size_t bytes) {
  return reinterpret_cast<CUdeviceptr>(
      mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

// A framework's caching allocator makes no system call either.
CUdeviceptr reserve_quickly(size_t bytes) {
  constexpr size_t kStretch = size_t{16} << 30;
  thread_local CUdeviceptr next = 0;
  thread_local size_t room = 0;
  bytes += 512 - bytes % 512;
  if (bytes > room) next = reserve(room = std::max(bytes, kStretch));
  room -= bytes;
  return std::exchange(next, next + bytes);
}

CUdeviceptr allocate(size_t bytes, bool usable) {
  sim::current_context();
  if (bytes == 0) sim::violation("an allocation of no bytes");
  const CUdeviceptr address = sim::is_timed() ? reserve_quickly(bytes) : reserve(bytes);
  sim::count("allocations");
  std::vector<char> twin(sim::is_timed() ? 0 : bytes, '\xCD');
  const Lock lock(state.mutex);
  state.memory[address] = {.twin = std::move(twin), .usable = usable};
  return address;
}

bool is_pinned(const void* host, size_t bytes) {
  const Lock lock(state.mutex);
  for (const auto& [start, size] : state.pinned) {
    if (host < start || host >= start + size) continue;
    if (static_cast<const char*>(host) + bytes > start + size) sim::violation("past pinned memory");
    return true;
  }
  return false;
}

void transfer(CUstream stream, size_t bytes, long speed, std::function<void()> copy) {
  if (sim::is_timed()) return sim::enqueue_traffic(stream, bytes, speed);
  sim::enqueue(stream, std::move(copy));
}

}  // namespace

namespace sim {

char* resolve(const void* device_address, size_t bytes) {
  if (bytes == 0) return nullptr;
  const auto address = reinterpret_cast<CUdeviceptr>(device_address);
  const Lock lock(state.mutex);
  auto found = state.memory.upper_bound(address);
  if (found == state.memory.begin() ||
      (--found, address + bytes > found->first + found->second.twin.size())) {
    violation("access to memory that is freed, or not on the device");
  }
  if (!found->second.usable) violation("access to memory before its allocation has run");
  return found->second.twin.data() + (address - found->first);
}

// The address range stays reserved, so that a stale pointer never becomes valid again.
void release(CUdeviceptr address) {
  count("allocations", -1);
  const Lock lock(state.mutex);
  if (state.memory.erase(address) == 0) violation("freeing what is not allocated");
}

}  // namespace sim

extern "C" {

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  *address = allocate(bytes, true);
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  sim::wait_for_device();
  sim::release(address);
  return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
  if (const CUresult failure = sim::injected_failure("cuMemAllocAsync")) return failure;
  *address = allocate(bytes, false);
  sim::enqueue(stream, [at = *address] {
    const Lock lock(state.mutex);
    state.memory.at(at).usable = true;
  });
  return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  sim::enqueue(stream, [address] { sim::release(address); });
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** host, size_t bytes, unsigned) {
  sim::current_context();
  sim::wait_for_device();
  sim::count("pinned");
  const Lock lock(state.mutex);
  *host = state.pinned.emplace(new char[bytes], bytes).first->first;
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* host) {
  sim::wait_for_device();
  sim::count("pinned", -1);
  const Lock lock(state.mutex);
  state.pinned.erase(static_cast<char*>(host));
  delete[] static_cast<char*>(host);
  return CUDA_SUCCESS;
}

// With pageable memory, the host's side of a copy is done when the call returns.
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  const bool pinned = is_pinned(to, bytes);
  if (pinned) sim::count("bytes to pinned memory", static_cast<long>(bytes));
  if (sim::is_timed()) std::memset(to, 0, bytes);
  transfer(stream, bytes, sim::kPcieBytesPerNanosecond,
           [=] { std::memcpy(to, sim::resolve(pointer(from), bytes), bytes); });
  return pinned ? CUDA_SUCCESS : cuStreamSynchronize(stream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  std::shared_ptr<std::string> staged;
  if (!is_pinned(from, bytes) && !sim::is_timed()) {
    staged = std::make_shared<std::string>(static_cast<const char*>(from), bytes);
  }
  transfer(stream, bytes, sim::kPcieBytesPerNanosecond, [=] {
    std::memcpy(sim::resolve(pointer(to), bytes), staged ? staged->data() : from, bytes);
  });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  transfer(stream, 2 * bytes, sim::kMemoryBytesPerNanosecond, [=] {
    std::memcpy(sim::resolve(pointer(to), bytes), sim::resolve(pointer(from), bytes), bytes);
  });
  return CUDA_SUCCESS;
}

// For the stand-in for CuPy. Queues a copy of `count` elements, between the given addresses.
void simCopyElements(const CUdeviceptr* to, const CUdeviceptr* from, size_t count, size_t bytes,
                     CUstream stream) {
  transfer(stream, 2 * count * bytes, sim::kMemoryBytesPerNanosecond,
           [=, to = std::vector(to, to + count), from = std::vector(from, from + count)] {
             for (size_t index = 0; index < count; ++index) {
               std::memcpy(sim::resolve(pointer(to[index]), bytes),
                           sim::resolve(pointer(from[index]), bytes), bytes);
             }
           });
}

}  // extern "C"
