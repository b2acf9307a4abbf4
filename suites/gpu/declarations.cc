// Compiles only if hvdlib's declarations agree with NVIDIA's headers.

#include <cuda.h>
#include <nccl.h>

#include <string_view>

#include "transport/cuda/nccl_api.h"

namespace {

namespace cuda = hvd::cuda;
namespace nccl = hvd::nccl;

// A type as hvdlib spells it: an enumeration as int, and the two structures by their stand-ins.
template <typename T>
struct Ours {
  static_assert(!std::is_enum_v<T> || sizeof(std::conditional_t<std::is_enum_v<T>, T, int>) == 4);
  using Type = std::conditional_t<std::is_enum_v<T>, int, T>;
};
template <typename T>
struct Ours<T*> {
  using Type = typename Ours<T>::Type*;
};
template <typename Result, typename... Arguments>
struct Ours<Result(Arguments...)> {
  using Type = typename Ours<Result>::Type(typename Ours<Arguments>::Type...);
};
template <>
struct Ours<ncclUniqueId> {
  using Type = nccl::UniqueId;
};
template <>
struct Ours<ncclConfig_t> {
  using Type = nccl::Config;
};

// A header that renames a symbol, as to one with _v2, has a newer function of that name.
#define EXPANDED(symbol) #symbol
#define CHECK(name, symbol, type)                                             \
  static_assert(std::is_same_v<Ours<decltype(symbol)>::Type, type>, #symbol); \
  static_assert(std::string_view(#symbol) == EXPANDED(symbol), #symbol);

namespace of_cuda {
using namespace cuda;
HVD_CUDA_FUNCTIONS(CHECK)
static_assert(kCaptureModeRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kSuccess == CUDA_SUCCESS && kNotReady == CUDA_ERROR_NOT_READY);
static_assert(kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(kEventDisableTiming == CU_EVENT_DISABLE_TIMING);
static_assert(kNotCapturing == CU_STREAM_CAPTURE_STATUS_NONE);
}  // namespace of_cuda

namespace of_nccl {
using namespace nccl;
HVD_NCCL_FUNCTIONS(CHECK)
static_assert(sizeof(UniqueId) == sizeof(ncclUniqueId));
static_assert(alignof(UniqueId) == alignof(ncclUniqueId) && std::is_trivially_copyable_v<UniqueId>);
static_assert(kOldestVersion == NCCL_VERSION(2, 20, 0) &&
              Config().version == NCCL_VERSION(2, 18, 0));
static_assert(kSuccess == ncclSuccess && kInProgress == ncclInProgress);
static_assert(kSystemError == ncclSystemError && kRemoteError == ncclRemoteError);
static_assert(kInt8 == ncclInt8 && kInt32 == ncclInt32 && kInt64 == ncclInt64);
static_assert(kUint8 == ncclUint8 && kUint32 == ncclUint32 && kUint64 == ncclUint64);
static_assert(kFloat16 == ncclFloat16 && kBfloat16 == ncclBfloat16);
static_assert(kFloat32 == ncclFloat32 && kFloat64 == ncclFloat64);
static_assert(kSum == ncclSum && kProd == ncclProd && kAvg == ncclAvg);
static_assert(kMin == ncclMin && kMax == ncclMax);
static_assert(kScalarHostImmediate == ncclScalarHostImmediate);

constexpr ncclConfig_t kUnset = NCCL_CONFIG_INITIALIZER;
#define SAME_PLACE(ours, theirs)                                            \
  static_assert(offsetof(Config, ours) == offsetof(ncclConfig_t, theirs) && \
                std::is_same_v<decltype(Config::ours), decltype(ncclConfig_t::theirs)>);
#define SAME_VALUE(ours, theirs) \
  SAME_PLACE(ours, theirs) static_assert(Config().ours == kUnset.theirs);
SAME_PLACE(size, size)
SAME_PLACE(version, version)
SAME_PLACE(blocking, blocking)
SAME_VALUE(magic, magic)
SAME_VALUE(cga_cluster_size, cgaClusterSize)
SAME_VALUE(min_ctas, minCTAs)
SAME_VALUE(max_ctas, maxCTAs)
SAME_VALUE(net_name, netName)
SAME_VALUE(split_share, splitShare)
SAME_VALUE(padding, trafficClass)
}  // namespace of_nccl

}  // namespace
