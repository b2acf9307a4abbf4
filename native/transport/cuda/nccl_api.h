#pragma once

#include <array>
#include <climits>
#include <cstddef>
#include <cstdint>

#include "transport/cuda/cuda_api.h"

// The part of NCCL's interface that hvdlib calls. suites/gpu compiles this against nccl.h.

struct ncclComm;

namespace hvd::nccl {

// The oldest whose source was read for how another thread can abort a call that is in progress.
constexpr int kOldestVersion = 22000;
// The first to know NCCL_MULTI_RANK_GPU_ENABLE.
constexpr int kOldestThatSharesGpus = 23000;

using Result = int;
using Comm = ncclComm*;
using UniqueId = std::array<char, 128>;
using DataType = int;
using Op = int;

constexpr Result kSuccess = 0;
constexpr Result kSystemError = 2;
constexpr Result kRemoteError = 6;
constexpr Result kInProgress = 7;

constexpr DataType kInt8 = 0, kUint8 = 1, kInt32 = 2, kUint32 = 3, kInt64 = 4, kUint64 = 5;
constexpr DataType kFloat16 = 6, kFloat32 = 7, kFloat64 = 8, kBfloat16 = 9;
constexpr Op kSum = 0, kProd = 1, kMax = 2, kMin = 3, kAvg = 4;
constexpr int kScalarHostImmediate = 1;

// As in version 2.18. Later ones read `size` bytes, and give newer fields their defaults.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21800;
  int blocking = 0;
  int cga_cluster_size = INT_MIN;
  int min_ctas = INT_MIN;
  int max_ctas = INT_MIN;
  const char* net_name = nullptr;
  int split_share = INT_MIN;
  // Where later versions have a field, which must read as unset.
  int padding = INT_MIN;
};

#define HVD_NCCL_FUNCTIONS(X)                                                                      \
  X(get_version, ncclGetVersion, Result(int*))                                                     \
  X(error_string, ncclGetErrorString, const char*(Result))                                         \
  X(last_error, ncclGetLastError, const char*(Comm))                                               \
  X(get_unique_id, ncclGetUniqueId, Result(UniqueId*))                                             \
  X(comm_init, ncclCommInitRankConfig, Result(Comm*, int, UniqueId, int, Config*))                 \
  X(comm_abort, ncclCommAbort, Result(Comm))                                                       \
  X(comm_count, ncclCommCount, Result(Comm, int*))                                                 \
  X(async_error, ncclCommGetAsyncError, Result(Comm, Result*))                                     \
  X(create_scaled_sum, ncclRedOpCreatePreMulSum, Result(Op*, void*, DataType, int, Comm))          \
  X(destroy_op, ncclRedOpDestroy, Result(Op, Comm))                                                \
  X(group_start, ncclGroupStart, Result())                                                         \
  X(group_end, ncclGroupEnd, Result())                                                             \
  X(all_reduce, ncclAllReduce,                                                                     \
    Result(const void*, void*, size_t, DataType, Op, Comm, cuda::Stream))                          \
  X(reduce, ncclReduce, Result(const void*, void*, size_t, DataType, Op, int, Comm, cuda::Stream)) \
  X(reduce_scatter, ncclReduceScatter,                                                             \
    Result(const void*, void*, size_t, DataType, Op, Comm, cuda::Stream))                          \
  X(broadcast, ncclBroadcast,                                                                      \
    Result(const void*, void*, size_t, DataType, int, Comm, cuda::Stream))                         \
  X(all_gather, ncclAllGather, Result(const void*, void*, size_t, DataType, Comm, cuda::Stream))   \
  X(send, ncclSend, Result(const void*, size_t, DataType, int, Comm, cuda::Stream))                \
  X(receive, ncclRecv, Result(void*, size_t, DataType, int, Comm, cuda::Stream))

struct Library {
#define HVD_DECLARE(name, symbol, type) std::add_pointer_t<type> name = nullptr;
  HVD_NCCL_FUNCTIONS(HVD_DECLARE)
#undef HVD_DECLARE
  int version = 0;
};

}  // namespace hvd::nccl
