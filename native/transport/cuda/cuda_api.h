#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

// The part of the CUDA driver's interface that hvdlib calls, so that it builds without CUDA.
// suites/gpu compiles this against cuda.h. Drivers for CUDA 11.4 and later have all of it.

struct CUctx_st;
struct CUstream_st;
struct CUevent_st;

namespace hvd::cuda {

using Result = int;
using Device = int;
using Address = unsigned long long;
using Context = CUctx_st*;
using Stream = CUstream_st*;
using Event = CUevent_st*;

constexpr Result kSuccess = 0;
constexpr Result kNotReady = 600;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventDisableTiming = 2;
constexpr uintptr_t kStreamPerThread = 2;
constexpr int kNotCapturing = 0;
constexpr int kCaptureModeRelaxed = 2;

#define HVD_CUDA_FUNCTIONS(X)                                                           \
  X(init, cuInit, Result(unsigned))                                                     \
  X(error_name, cuGetErrorName, Result(Result, const char**))                           \
  X(device_get, cuDeviceGet, Result(Device*, int))                                      \
  X(device_bus_id, cuDeviceGetPCIBusId, Result(char*, int, Device))                     \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, Result(int*))             \
  X(context_retain, cuDevicePrimaryCtxRetain, Result(Context*, Device))                 \
  X(context_release, cuDevicePrimaryCtxRelease_v2, Result(Device))                      \
  X(context_push, cuCtxPushCurrent_v2, Result(Context))                                 \
  X(context_pop, cuCtxPopCurrent_v2, Result(Context*))                                  \
  X(priority_range, cuCtxGetStreamPriorityRange, Result(int*, int*))                    \
  X(stream_create, cuStreamCreateWithPriority, Result(Stream*, unsigned, int))          \
  X(stream_destroy, cuStreamDestroy_v2, Result(Stream))                                 \
  X(stream_synchronize, cuStreamSynchronize, Result(Stream))                            \
  X(stream_is_capturing, cuStreamIsCapturing, Result(Stream, int*))                     \
  X(event_create, cuEventCreate, Result(Event*, unsigned))                              \
  X(event_destroy, cuEventDestroy_v2, Result(Event))                                    \
  X(event_record, cuEventRecord, Result(Event, Stream))                                 \
  X(event_query, cuEventQuery, Result(Event))                                           \
  X(stream_wait, cuStreamWaitEvent, Result(Stream, Event, unsigned))                    \
  X(allocate_pinned, cuMemHostAlloc, Result(void**, size_t, unsigned))                  \
  X(free_pinned, cuMemFreeHost, Result(void*))                                          \
  X(copy_to_host, cuMemcpyDtoHAsync_v2, Result(void*, Address, size_t, Stream))         \
  X(copy_to_device, cuMemcpyHtoDAsync_v2, Result(Address, const void*, size_t, Stream)) \
  X(copy_on_device, cuMemcpyDtoDAsync_v2, Result(Address, Address, size_t, Stream))

struct Driver {
#define HVD_DECLARE(name, symbol, type) std::add_pointer_t<type> name = nullptr;
  HVD_CUDA_FUNCTIONS(HVD_DECLARE)
#undef HVD_DECLARE
};

}  // namespace hvd::cuda
