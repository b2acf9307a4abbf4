#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "algorithms/task.h"
#include "common/doorbell.h"
#include "transport/cuda/gpu_work.h"
#include "transport/cuda/nccl_comm.h"

namespace hvd {

// A communicator, as it passes from the NcclThread to the thread that aborts it.
struct SharedComm {
  explicit SharedComm(std::unique_ptr<NcclComm> made) : nccl(std::move(made)) {}

  const std::unique_ptr<NcclComm> nccl;
  std::atomic<bool> is_dropped{false};  // the NcclThread makes no further call
  std::atomic<bool> is_in_call{false};
  std::atomic<bool> is_aborted{false};
  std::atomic<size_t> unfinished{0};  // tasks, until their kernels have ended
};

// Makes this rank's NCCL calls, one task after another, and finds the ends and errors of their
// kernels. Before 2.27, NCCL keeps a call that is in progress in the state of the calling thread.
// Its own threads also inherit that thread's scheduling.
//
// Only aborts run elsewhere, each on its own thread: one may wait for the peers and for the whole
// GPU, and may be what ends a call that this thread is stuck in.
class NcclThread {
 public:
  using Inputs = std::vector<std::shared_ptr<GpuEvent>>;

  // `doorbell` rings whenever a GpuWork has changed.
  NcclThread(std::shared_ptr<const Gpu> gpu, std::shared_ptr<Doorbell> doorbell);
  NcclThread(const NcclThread&) = delete;
  NcclThread& operator=(const NcclThread&) = delete;
  // Waits for the aborts and the kernels, and leaves behind what is stuck at the deadline.
  ~NcclThread();

  // Any thread may call these. `task` queues work on the launch stream, behind `inputs`, and must
  // own its data. `comm` is what it uses, or null.
  std::shared_ptr<GpuWork> post(std::shared_ptr<SharedComm> comm, Task task, Inputs inputs = {});
  // Cancels the communicator's tasks and ends its kernels, without waiting for either.
  void abort(const std::shared_ptr<SharedComm>& comm);
  // The ends of kernels are polled for more often, for as long as the result lives.
  std::shared_ptr<void> add_waiter();
  // Gives up at a deadline.
  void await_aborts();

 private:
  class Worker;
  struct Abort {
    std::shared_ptr<SharedComm> comm;
    std::thread thread;
    GpuWork::Clock::time_point deadline;
  };

  const std::shared_ptr<Worker> worker_;
  std::thread thread_;
  std::mutex mutex_;
  std::list<Abort> aborts_;  // under it
};

}  // namespace hvd
