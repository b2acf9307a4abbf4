#include "transport/cuda/gpu_work.h"

#include <thread>

namespace hvd {

void GpuWork::await_end(cuda::Stream stream, Clock::time_point deadline) const noexcept {
  // A launch that was cut short has its event only once the NcclThread has given up on the abort.
  constexpr auto kTimeForEvent = std::chrono::seconds(10);
  const auto limit = [&] {
    return state_.load() == State::kQueued ? deadline + kTimeForEvent : deadline;
  };
  while (!has_ended() && Clock::now() < limit()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  try {
    if (state_.load() == State::kLaunched) end_.hold_up(stream);
  } catch (const std::exception&) {
    return;  // A GPU that has failed runs nothing more.
  }
}

void GpuWork::mark_launched() {
  end_.record(end_.gpu()->launch_stream());
  state_.store(State::kLaunched);
}

void GpuWork::fail(const std::string& error) {
  if (has_error_.load()) return;
  error_ = error;
  has_error_.store(true);
}

}  // namespace hvd
