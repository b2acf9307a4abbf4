#pragma once

// What the simulated driver offers beyond CUDA's interface, to the simulated NCCL and the tests.
//
// With SIMULATED_TIMING=1, work has a duration instead of values. Each piece is stamped with its
// start and end as soon as they are known, and is complete once the real clock has passed its end.
// So a busy machine slows the host, but not the device.

#include <cuda.h>

#include <functional>
#include <string>

namespace sim {

// Ends the process: the caller has done what real hardware would punish only now and then.
[[noreturn]] void violation(const std::string& what);
void count(const std::string& counter, long change = 1);
CUresult injected_failure(const char* call);
std::string variable(const char* name);
CUcontext current_context();
int current_device();

// Of a duration, or of the monotonic clock, which all processes share.
using Nanoseconds = long;
Nanoseconds now();
bool is_timed();

// The model of an H100. Bytes per nanosecond are GB/s.
constexpr Nanoseconds kLeastKernelTime = 2000;
constexpr long kMemoryBytesPerNanosecond = 3000;
constexpr long kPcieBytesPerNanosecond = 50;

// The readable twin of device memory. The range must lie within one live allocation.
char* resolve(const void* device_address, size_t bytes);
// Frees device memory at once.
void release(CUdeviceptr address);

void enqueue(CUstream stream, std::function<void()> work);
// The work is given its start, and returns its end.
void enqueue_timed(CUstream stream, std::function<Nanoseconds(Nanoseconds)> work);
void enqueue_traffic(CUstream stream, size_t bytes, long bytes_per_nanosecond);
int device_of(CUstream stream);
// Like cudaFree and its kin, waits for all streams.
void wait_for_device();

// The work that a stream has been given so far.
struct Position {
  CUstream stream = nullptr;
  long queued = 0;
};
Position position_of(CUstream stream);
// Whether that work is complete, or must be before anything new starts on `stream`.
bool precedes(Position position, CUstream stream);

// A call by which a real GPU would make the host wait. Its scope adds to the counters "host waits"
// and "host wait nanoseconds", unless it lies within another or `counts` is false, as it is for
// waits that only the simulation needs.
class HostWait {
 public:
  explicit HostWait(bool counts = true);
  HostWait(const HostWait&) = delete;
  ~HostWait();

 private:
  bool counts_;
  Nanoseconds start_;
};

}  // namespace sim
