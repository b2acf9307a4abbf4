#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/engine.h"

namespace hvd::tf {

inline constexpr const char* kNotInitialised = "hvdlib is not initialised; call init() first";

// Takes kernels' operations to the engine of one init, without holding up their threads.
//
// A kernel drives its operation for a moment, which is enough when the peers are in step. After
// that the *completion thread* drives it and resumes the graph. The engine's own callback cannot do
// so: it runs under the engine's lock, and TensorFlow may run any op from within it.
class AsyncOpRunner : public std::enable_shared_from_this<AsyncOpRunner> {
 public:
  // `only_thread` is the one that MPI allows, or 0.
  AsyncOpRunner(Engine& engine, unsigned long only_thread)
      : engine_(engine), only_thread_(only_thread) {}

  // Unless it throws, `resume` is called once the operation is done, with no lock held.
  void run(const std::shared_ptr<Operation>& operation, std::function<void()> resume);
  // After the engine's shutdown. On return, nothing here uses the engine.
  void close();

 private:
  struct PendingOp;

  void enter();
  void leave();
  void note_done(const std::shared_ptr<PendingOp>& op);
  bool hand_over(const std::shared_ptr<PendingOp>& op);
  void run_completions();
  bool interrupted();
  bool deliver();

  Doorbell doorbell_;  // wakes the completion thread when it has nothing to drive
  Engine& engine_;
  const unsigned long only_thread_;
  std::atomic<size_t> kernels_{0};  // that are using the engine
  std::atomic<size_t> handed_over_{0};
  std::atomic<uint64_t> known_interrupts_{0};
  std::atomic<bool> has_finished_{false};
  std::atomic<bool> closed_{false};

  std::mutex mutex_;  // guards the next two, and every PendingOp
  std::vector<std::shared_ptr<PendingOp>> finished_;
  std::thread completion_thread_;
};

}  // namespace hvd::tf
