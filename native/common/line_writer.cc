#include "common/line_writer.h"

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <tuple>
#include <utility>

#include "common/thread.h"

namespace hvd {
namespace {

constexpr size_t kLongestBacklog = size_t{64} << 20;

// Returns the cause of a failure, or nothing.
std::string write_all(int fd, std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = write(fd, text.data(), text.size());
    if (count >= 0) {
      text.remove_prefix(static_cast<size_t>(count));
    } else if (errno == EAGAIN) {
      pollfd writable{.fd = fd, .events = POLLOUT, .revents = 0};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return std::generic_category().message(errno);
    }
  }
  return "";
}

}  // namespace

struct LineWriter::State {
  using Clock = std::chrono::steady_clock;

  void run(const Descriptor& file, const std::string& failure_prefix);

  std::mutex mutex;  // guards the rest
  std::condition_variable changed;
  std::deque<std::string> batches;
  size_t appended = 0;  // bytes
  size_t written = 0;
  Clock::time_point moved_at;  // when the last write ended, or the thread was given work
  std::string failure;
  bool closing = false;
  bool finished = false;
};

void LineWriter::State::run(const Descriptor& file, const std::string& failure_prefix) {
  std::unique_lock lock(mutex);
  while (true) {
    changed.wait(lock, [this] { return closing || !batches.empty() || !failure.empty(); });
    if (closing || batches.empty()) break;
    const std::string batch = std::move(batches.front());
    batches.pop_front();
    lock.unlock();
    std::string cause = write_all(file.get(), batch);
    lock.lock();
    if (!cause.empty()) {
      failure = std::move(cause);
      break;
    }
    written += batch.size();
    moved_at = Clock::now();
    if (failure.empty()) changed.notify_all();
  }
  const std::string message = failure.empty() ? "" : failure_prefix + ": " + failure + "\n";
  batches.clear();
  lock.unlock();
  if (!failure_prefix.empty()) std::ignore = write_all(STDERR_FILENO, message);
  lock.lock();
  finished = true;
  changed.notify_all();
}

LineWriter::LineWriter(Descriptor file, std::string failure_prefix)
    : state_(std::make_shared<State>()),
      thread_(start_thread("hvdlib-writer", [state = state_, file = std::move(file),
                                             failure_prefix = std::move(failure_prefix)] {
        state->run(file, failure_prefix);
      })) {}

LineWriter::~LineWriter() {
  std::unique_lock lock(state_->mutex);
  const bool idle =
      state_->finished || (state_->written == state_->appended && state_->failure.empty());
  state_->closing = true;
  state_->changed.notify_all();
  lock.unlock();
  if (idle) {
    thread_.join();
  } else {
    thread_.detach();
  }
}

void LineWriter::append(std::string_view lines) {
  State& state = *state_;
  {
    const std::scoped_lock lock(state.mutex);
    if (!state.failure.empty()) return;
    if (state.appended == state.written) state.moved_at = State::Clock::now();
    if (state.appended - state.written > kLongestBacklog) {
      state.failure = "the file has fallen 64 MiB behind";
      return;
    }
    // A pipe mixes longer writes with those of other processes.
    if (state.batches.empty() || state.batches.back().size() + lines.size() > PIPE_BUF) {
      state.batches.emplace_back();
    }
    state.batches.back() += lines;
    state.appended += lines.size();
  }
  state.changed.notify_all();
}

bool LineWriter::flush(std::chrono::milliseconds timeout) {
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  const size_t target = state.appended;
  return state.changed.wait_until(lock, state.moved_at + timeout, [&] {
    return state.finished || (state.written >= target && state.failure.empty());
  });
}

}  // namespace hvd
