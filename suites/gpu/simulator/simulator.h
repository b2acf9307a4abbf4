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

}  // namespace sim
