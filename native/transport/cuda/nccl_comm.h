#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/cuda/gpu.h"
#include "transport/cuda/nccl_api.h"

namespace hvd {

// Loads the first of `paths` that exists, but prefers to all a name without a slash that the
// process has already loaded. Throws if there is none, or if it is too old.
nccl::Library load_nccl(const std::vector<std::string>& paths);
nccl::UniqueId new_unique_id(const nccl::Library& library, const Gpu& gpu);

// NCCL refuses two ranks on one GPU, unless their `host` differs or every member is `allowed`.
struct NcclSharing {
  uint64_t host = 0;     // a hash of NCCL_HOSTID, or 0 without one
  bool allowed = false;  // by NCCL_MULTI_RANK_GPU_ENABLE
};
NcclSharing sharing_from_environment(const nccl::Library& library);

// An NCCL communicator. It arrives when NCCL has finished with the latest call, which for a
// collective means that its kernel is on the stream. Polling throws NCCL's asynchronous errors.
class NcclComm final : public Pollable {
 public:
  NcclComm(const nccl::Library& library, std::shared_ptr<const Gpu> gpu, size_t members,
           size_t self)
      : library_(library), gpu_(std::move(gpu)), members_(members), self_(self) {}

  Pollable& connect(const nccl::UniqueId& id);
  // Any thread may ask whether `connect` has returned.
  bool exists() const { return exists_.load(); }
  // Ends its kernels. Every member must call it, and it may wait for them and for the whole GPU.
  void abort() const noexcept;

  const nccl::Library& library() const { return library_; }
  const Gpu& gpu() const { return *gpu_; }
  nccl::Comm handle() const { return comm_; }
  size_t members() const { return members_; }
  size_t self() const { return self_; }
  void check(nccl::Result result, const char* call) const;

  // Launches the NCCL calls that `calls` makes as one. Await the result before any other call.
  template <typename Calls>
  Pollable& group(Calls calls) {
    const Gpu::Scope scope(gpu());
    check(library_.group_start(), "ncclGroupStart");
    try {
      calls();
    } catch (const std::exception&) {
      library_.group_end();  // an open group would swallow this thread's later calls
      throw;
    }
    accept(library_.group_end(), "ncclGroupEnd");
    return *this;
  }
  bool arrived() override;

 private:
  using Clock = std::chrono::steady_clock;
  void accept(nccl::Result result, const char* call);

  const nccl::Library library_;
  const std::shared_ptr<const Gpu> gpu_;
  const size_t members_;
  const size_t self_;
  nccl::Comm comm_ = nullptr;
  std::atomic<bool> exists_{false};
  const char* latest_call_ = "";
  bool is_in_progress_ = false;
  nccl::Result error_ = nccl::kSuccess;
  Clock::time_point report_at_;
};

}  // namespace hvd
