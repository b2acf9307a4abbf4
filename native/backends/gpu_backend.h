#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "backends/backend.h"
#include "backends/launch_order.h"
#include "transport/cuda/nccl_comm.h"

namespace hvd {

// What the process sets of one rank share for GPU tensors. Nothing of CUDA is loaded until the
// first one comes. It must outlive the backends.
class GpuResources {
 public:
  // `nccl_paths` are for load_nccl. Without any, on all ranks, everything goes through the host.
  GpuResources(int rank, std::vector<std::string> nccl_paths, const Kernels& kernels)
      : rank_(rank), nccl_paths_(std::move(nccl_paths)), kernels_(kernels) {}

  // Any thread. Returns an event behind the work that the program has put on `stream` so far.
  // Throws std::invalid_argument for a second GPU, and for a stream that is being captured.
  std::unique_ptr<GpuEvent> admit(int ordinal, cuda::Stream stream);
  // Once the backends are gone. What is still in use, such as a result, keeps its GPU.
  void close();

  // Adds GPU tensors to what `host` can carry.
  std::unique_ptr<Backend> extend(std::unique_ptr<Backend> host, uint32_t set,
                                  std::vector<int> ranks);

 private:
  class SetBackend;

  const int rank_;
  const std::vector<std::string> nccl_paths_;
  const Kernels& kernels_;

  // The next four are set together, once. A collective with a GPU tensor may read NCCL's three
  // freely.
  std::mutex mutex_;
  std::shared_ptr<const Gpu> gpu_;
  std::optional<nccl::Library> nccl_;
  NcclSharing sharing_;
  std::string why_no_nccl_;

  // The driving thread's.
  LaunchOrder launch_order_;
  std::vector<std::unique_ptr<NcclComm>> retired_;  // wait until no kernel is running
};

}  // namespace hvd
