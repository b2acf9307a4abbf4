#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "backends/backend.h"
#include "backends/nccl_thread.h"

namespace hvd {

// What the process sets of one rank share for GPU tensors. Nothing of CUDA is loaded until the
// first one comes. It must outlive the backends.
class GpuResources {
 public:
  // `nccl_paths` are for load_nccl. Without any, on all ranks, everything goes through the host.
  // `doorbell` wakes whoever drives the engine.
  GpuResources(int rank, std::vector<std::string> nccl_paths, const Kernels& kernels,
               std::shared_ptr<Doorbell> doorbell)
      : rank_(rank),
        nccl_paths_(std::move(nccl_paths)),
        kernels_(kernels),
        doorbell_(std::move(doorbell)) {}

  // Any thread. Returns an event behind the work that the program has put on `stream` so far.
  // Throws std::invalid_argument for a second GPU, and for a stream that is being captured.
  // Null after `close`, when the engine fails every operation.
  std::unique_ptr<GpuEvent> admit(int ordinal, cuda::Stream stream);
  // Waits a few seconds at most for the communicators of the backends that are gone.
  void await_aborts();
  // The same, once all are gone. What is still in use keeps its GPU.
  void close();

  // Any thread holds the result while it waits for the end of a GPU operation.
  std::shared_ptr<void> add_waiter();

  // Adds GPU tensors to what `host` can carry.
  std::unique_ptr<Backend> extend(std::unique_ptr<Backend> host, std::vector<int> ranks);

 private:
  class SetBackend;
  std::shared_ptr<NcclThread> thread();

  const int rank_;
  const std::vector<std::string> nccl_paths_;
  const Kernels& kernels_;
  const std::shared_ptr<Doorbell> doorbell_;

  // The rest is set together, once. A collective with a GPU tensor may read it freely.
  std::mutex mutex_;
  std::shared_ptr<const Gpu> gpu_;
  std::shared_ptr<NcclThread> thread_;
  std::optional<nccl::Library> nccl_;
  NcclSharing sharing_;
  std::string why_no_nccl_;
  bool is_closed_ = false;
};

}  // namespace hvd
