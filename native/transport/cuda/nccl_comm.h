#pragma once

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

// An NCCL communicator whose calls never block. It arrives when NCCL has finished with the latest
// call and, after `completion()`, when the GPU has too. Polling throws NCCL's asynchronous errors.
class NcclComm final : public Pollable {
 public:
  NcclComm(const nccl::Library& library, std::shared_ptr<const Gpu> gpu, const nccl::UniqueId& id,
           size_t members, size_t self);
  // Aborts, which needs no peer and ends this communicator's kernels. It frees device memory, and
  // so may wait for the kernels of another.
  ~NcclComm() override;

  const nccl::Library& library() const { return library_; }
  const Gpu& gpu() const { return *done_.gpu(); }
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
  Pollable& completion();
  bool arrived() override;

 private:
  using Clock = std::chrono::steady_clock;
  void accept(nccl::Result result, const char* call);

  const nccl::Library library_;
  const size_t members_;
  const size_t self_;
  GpuEvent done_;
  nccl::Comm comm_ = nullptr;
  const char* latest_call_ = "";
  bool awaits_gpu_ = false;
  nccl::Result error_ = nccl::kSuccess;
  Clock::time_point report_at_;
};

}  // namespace hvd
