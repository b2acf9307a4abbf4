#pragma once

#include <atomic>
#include <chrono>
#include <stdexcept>
#include <string>
#include <utility>

#include "transport/cuda/gpu.h"

namespace hvd {

// What one collective puts on the launch stream. One thread moves it on, and any may look.
// It arrives once it is launched, or never will be.
class GpuWork final : public Pollable {
 public:
  using Clock = std::chrono::steady_clock;

  explicit GpuWork(std::shared_ptr<const Gpu> gpu) : end_(std::move(gpu)) {}

  bool arrived() override {
    check();
    return state_.load() != State::kQueued;
  }
  // It touches no memory any more. That its result is right does not follow.
  bool has_ended() const { return state_.load() == State::kEnded; }
  // Throws the error of NCCL or the GPU, if there was one.
  void check() const {
    if (has_error_.load()) throw std::runtime_error(error_);
  }
  // Once it has arrived: what is queued on `stream` from now on runs after it.
  void hold_up(cuda::Stream stream) const {
    if (!has_ended()) end_.hold_up(stream);
  }
  // Before the tensors of a failed collective go back to the program. An aborted kernel may be
  // behind other work, so if it has not ended by the deadline, `stream` waits for it instead.
  void await_end(cuda::Stream stream, Clock::time_point deadline) const noexcept;

  // For the thread that moves it on.
  void mark_launched();
  // Whether the stream has come past it.
  bool is_past() { return end_.arrived(); }
  void mark_ended() { state_.store(State::kEnded); }
  void fail(const std::string& error);

 private:
  enum class State : uint8_t { kQueued, kLaunched, kEnded };

  GpuEvent end_;
  std::atomic<State> state_{State::kQueued};
  std::atomic<bool> has_error_{false};
  std::string error_;  // constant once that is set
};

}  // namespace hvd
