#pragma once

// What the simulated driver offers beyond CUDA's interface, to the simulated NCCL and the tests.

#include <cuda.h>

#include <functional>
#include <string>

namespace sim {

// Ends the process: the caller has done what real hardware would punish only now and then.
[[noreturn]] void violation(const std::string& what);
// The readable twin of device memory. The range must lie within one live allocation.
char* resolve(const void* device_address, size_t bytes);
void enqueue(CUstream stream, std::function<void()> work);
int device_of(CUstream stream);
int current_device();
// Like cudaFree and its kin, waits for all streams.
void wait_for_device();
void count(const std::string& counter, long change = 1);
// Frees device memory at once.
void release(CUdeviceptr address);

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
  long start_;
};

}  // namespace sim
