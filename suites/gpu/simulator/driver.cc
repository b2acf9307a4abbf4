// Adds strict memory, streams and events to hvdtest's stand-in for libcuda.so.1, which has the
// devices and contexts. Device memory faults when the host touches it, and is checked when queued
// work runs, so a tensor that was freed too early is noticed. Each stream is a thread, and no
// stream waits for another unless it is told to.

#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "simulator.h"

extern "C" int hvdtest_context_references();

// Never deleted, so that its events outlive it.
struct CUstream_st {
  CUcontext context = nullptr;
  int device = 0;
  std::deque<std::function<void()>> queue;
  long queued = 0;
  long done = 0;
  bool held = false;
  bool held_until_awaited = false;
  bool capturing = false;
  bool destroyed = false;
  std::condition_variable wakeup;
};

struct CUevent_st {
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  long position = 0;
};

namespace {

using Lock = std::unique_lock<std::mutex>;

struct Allocation {
  std::vector<char> twin;
  bool usable = true;
};

// Never destroyed, as the streams' threads run until the process ends.
struct State {
  std::mutex mutex;
  std::condition_variable progress;
  std::map<CUcontext, CUstream> legacy_streams;
  std::set<CUstream> streams;
  std::map<CUdeviceptr, Allocation> memory;
  std::map<char*, size_t> pinned;
  std::map<std::string, long> counters;
  std::map<std::string, int> failures;
}& state = *new State;

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local int host_wait_depth = 0;

long now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

CUcontext current() {
  CUcontext context = nullptr;
  if (cuCtxGetCurrent(&context) != CUDA_SUCCESS || context == nullptr) {
    sim::violation("a call without a current context");
  }
  return context;
}

void serve(CUstream stream) {
  Lock lock(state.mutex);
  while (true) {
    stream->wakeup.wait(lock,
                        [&] { return stream->queue.empty() ? stream->destroyed : !stream->held; });
    if (stream->queue.empty()) return;
    std::function<void()> work = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    std::exchange(work, nullptr)();  // What it has captured is destroyed off the lock.
    lock.lock();
    ++stream->done;
    state.progress.notify_all();
  }
}

CUstream new_stream() {
  auto* const stream = new CUstream_st;
  stream->context = current();
  stream->device = sim::current_device();
  state.streams.insert(stream);
  std::thread(serve, stream).detach();
  return stream;
}

// Needs the lock.
CUstream checked(CUstream stream) {
  if (stream == nullptr || stream == CU_STREAM_LEGACY) {
    CUstream& legacy = state.legacy_streams[current()];
    if (legacy == nullptr) legacy = new_stream();
    return legacy;
  }
  if (!state.streams.contains(stream)) sim::violation("an unknown or destroyed stream");
  if (stream->context != current()) sim::violation("a stream of another context");
  return stream;
}

CUresult injected_failure(const char* call) {
  const Lock lock(state.mutex);
  return static_cast<CUresult>(state.failures[call]);
}

const void* pointer(CUdeviceptr address) { return reinterpret_cast<const void*>(address); }

CUdeviceptr allocate(size_t bytes, bool usable) {
  current();
  if (bytes == 0) sim::violation("an allocation of no bytes");
  const auto address = reinterpret_cast<CUdeviceptr>(
      mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  sim::count("allocations");
  const Lock lock(state.mutex);
  state.memory[address] = {.twin = std::vector<char>(bytes, '\xCD'), .usable = usable};
  return address;
}

void synchronize(Lock& lock, CUstream stream, long position) {
  if (std::exchange(stream->held_until_awaited, false)) {
    stream->held = false;
    stream->wakeup.notify_one();
  }
  state.progress.wait(lock, [&] { return stream->done >= position; });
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

}  // namespace

namespace sim {

void violation(const std::string& what) {
  std::fprintf(stderr, "simulated GPU: %s\n", what.c_str());
  _exit(70);
}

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

void enqueue(CUstream stream, std::function<void()> work) {
  const Lock lock(state.mutex);
  stream = checked(stream);
  stream->queue.push_back(std::move(work));
  ++stream->queued;
  stream->wakeup.notify_one();
}

int device_of(CUstream stream) {
  const Lock lock(state.mutex);
  return checked(stream)->device;
}

int current_device() {
  CUdevice device = 0;
  if (cuCtxGetDevice(&device) != CUDA_SUCCESS) violation("a call without a current context");
  return device;
}

void wait_for_device() {
  const HostWait wait;
  Lock lock(state.mutex);
  for (const CUstream stream : std::set(state.streams)) {
    state.progress.wait(lock, [&, end = stream->queued] { return stream->done >= end; });
  }
}

void count(const std::string& counter, long change) {
  const Lock lock(state.mutex);
  state.counters[counter] += change;
}

// The address range stays reserved, so that a stale pointer never becomes valid again.
void release(CUdeviceptr address) {
  count("allocations", -1);
  const Lock lock(state.mutex);
  if (state.memory.erase(address) == 0) violation("freeing what is not allocated");
}

HostWait::HostWait(bool counts) : counts_(host_wait_depth++ == 0 && counts), start_(now()) {
  if (counts_) count("host waits");
}

HostWait::~HostWait() {
  --host_wait_depth;
  if (counts_) count("host wait nanoseconds", now() - start_);
}

}  // namespace sim

extern "C" {

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  current();
  *lowest = 0;
  *highest = -5;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  if (flags != CU_STREAM_NON_BLOCKING) sim::violation("a stream that waits for the default one");
  sim::count("streams");
  const Lock lock(state.mutex);
  *stream = new_stream();
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  sim::count("streams", -1);
  const Lock lock(state.mutex);
  state.streams.erase(checked(stream));
  stream->destroyed = true;
  stream->wakeup.notify_one();
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  const sim::HostWait wait;
  Lock lock(state.mutex);
  stream = checked(stream);
  synchronize(lock, stream, stream->queued);
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  const sim::HostWait wait;
  const CUcontext context = current();
  Lock lock(state.mutex);
  for (const CUstream stream : std::set(state.streams)) {
    if (stream->context == context) synchronize(lock, stream, stream->queued);
  }
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  const Lock lock(state.mutex);
  stream = checked(stream);
  return stream->done >= stream->queued ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  Lock lock(state.mutex);
  const CUevent_st record = *event;
  lock.unlock();
  if (record.stream == nullptr) sim::violation("waiting for an event that was never recorded");
  sim::enqueue(stream, [record] {
    Lock lock(state.mutex);
    state.progress.wait(lock, [&] { return record.stream->done >= record.position; });
  });
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  const Lock lock(state.mutex);
  *status =
      checked(stream)->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  sim::count("events");
  *event = new CUevent_st{.context = current()};
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  sim::count("events", -1);
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  const Lock lock(state.mutex);
  event->stream = checked(stream);
  if (event->context != event->stream->context) sim::violation("an event of another context");
  event->position = event->stream->queued;
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  if (const CUresult failure = injected_failure("cuEventQuery")) return failure;
  const Lock lock(state.mutex);
  for (const CUstream stream : state.streams) {
    if (stream->capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) {
      sim::violation("a query that spoils the capture of a graph");
    }
  }
  if (event->stream == nullptr) sim::violation("querying an event that was never recorded");
  return event->stream->done >= event->position ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  const sim::HostWait wait;
  Lock lock(state.mutex);
  if (event->stream == nullptr) sim::violation("waiting for an event that was never recorded");
  synchronize(lock, event->stream, event->position);
  return CUDA_SUCCESS;
}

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
  if (const CUresult failure = injected_failure("cuMemAllocAsync")) return failure;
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
  current();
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
  sim::enqueue(stream, [=] { std::memcpy(to, sim::resolve(pointer(from), bytes), bytes); });
  return pinned ? CUDA_SUCCESS : cuStreamSynchronize(stream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  std::shared_ptr<std::string> staged;
  if (!is_pinned(from, bytes)) {
    staged = std::make_shared<std::string>(static_cast<const char*>(from), bytes);
  }
  sim::enqueue(stream, [=] {
    std::memcpy(sim::resolve(pointer(to), bytes), staged ? staged->data() : from, bytes);
  });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  sim::enqueue(stream, [=] {
    std::memcpy(sim::resolve(pointer(to), bytes), sim::resolve(pointer(from), bytes), bytes);
  });
  return CUDA_SUCCESS;
}

// The rest is for the tests.

long simCounter(const char* name) {
  if (std::strcmp(name, "contexts") == 0) return hvdtest_context_references();
  const Lock lock(state.mutex);
  return state.counters[name];
}

void simFail(const char* call, int error) {
  const Lock lock(state.mutex);
  state.failures[call] = error;
}

// While it is held, a stream starts no work.
void simHold(CUstream stream, int held) {
  const Lock lock(state.mutex);
  stream->held = held != 0;
  stream->wakeup.notify_one();
}

void simHoldUntilSynchronized(CUstream stream) {
  const Lock lock(state.mutex);
  stream->held = stream->held_until_awaited = true;
}

void simCapture(CUstream stream, int capturing) {
  const Lock lock(state.mutex);
  stream->capturing = capturing != 0;
}

// Queues a copy of `count` elements, between the given addresses.
void simCopyElements(const CUdeviceptr* to, const CUdeviceptr* from, size_t count, size_t bytes,
                     CUstream stream) {
  sim::enqueue(stream,
               [=, to = std::vector(to, to + count), from = std::vector(from, from + count)] {
                 for (size_t index = 0; index < count; ++index) {
                   std::memcpy(sim::resolve(pointer(to[index]), bytes),
                               sim::resolve(pointer(from[index]), bytes), bytes);
                 }
               });
}

}  // extern "C"
