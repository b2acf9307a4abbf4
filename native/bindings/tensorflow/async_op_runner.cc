#include "bindings/tensorflow/async_op_runner.h"

#include <utility>

#include "bindings/tensorflow/c_api.h"
#include "bindings/tensorflow/interrupts.h"
#include "common/thread.h"

namespace hvd::tf {
namespace {

// Longer than a hand-over and the return from it take, so that ranks which fell out of step by one
// get back in step.
constexpr std::chrono::microseconds kInlineWait{200};

// Without a thread pool TensorFlow runs the rest of the graph from within `resume`, so a loop would
// use up the stack.
constexpr int kMostNesting = 8;
thread_local int nesting = 0;

}  // namespace

struct AsyncOpRunner::PendingOp {
  std::function<void()> resume;
  uint64_t earlier_interrupts = interrupts();
  bool done = false;
  bool handed_over = false;
};

void AsyncOpRunner::run(const std::shared_ptr<Operation>& operation, std::function<void()> resume) {
  if (only_thread_ != 0) {
    throw Error(Code::kFailedPrecondition,
                "MPI was initialised for one thread, and TensorFlow runs graphs on others; ask "
                "mpi4py for thread_level='multiple'");
  }
  const auto op = std::make_shared<PendingOp>(PendingOp{.resume = std::move(resume)});
  enter();
  try {
    operation->on_done = [this, op](Operation&) { note_done(op); };
    engine_.submit(operation, true);
  } catch (const std::exception&) {
    operation->on_done = nullptr;
    leave();
    throw;
  }
  // Behind another operation, this thread is better spent on submitting more to be fused.
  if (handed_over_.load() == 0 && kernels_.load() == 1) {
    const auto deadline = Backoff::Clock::now() + kInlineWait;
    engine_.drive([&] { return operation->done() || Backoff::Clock::now() > deadline; }, nullptr);
  }
  const bool handed_over = hand_over(op);
  leave();
  if (handed_over) return;
  ++nesting;
  std::exchange(op->resume, nullptr)();
  --nesting;
}

void AsyncOpRunner::enter() {
  const std::scoped_lock lock(mutex_);
  if (closed_.load()) throw Error(Code::kFailedPrecondition, kNotInitialised);
  if (!completion_thread_.joinable()) {
    completion_thread_ =
        start_thread("hvdlib-graphs", [self = shared_from_this()] { self->run_completions(); });
  }
  kernels_.fetch_add(1);
}

void AsyncOpRunner::leave() {
  if (kernels_.fetch_sub(1) == 1 && closed_.load()) kernels_.notify_all();
}

void AsyncOpRunner::note_done(const std::shared_ptr<PendingOp>& op) {
  const std::scoped_lock lock(mutex_);
  op->done = true;
  if (!op->handed_over) return;
  finished_.push_back(op);
  has_finished_.store(true);
  engine_.wake();
}

bool AsyncOpRunner::hand_over(const std::shared_ptr<PendingOp>& op) {
  bool done = false;
  {
    const std::scoped_lock lock(mutex_);
    done = op->done;
    if (done && nesting < kMostNesting) return false;
    op->handed_over = true;
    if (handed_over_.fetch_add(1) == 0) known_interrupts_.store(op->earlier_interrupts);
  }
  if (done) note_done(op);
  doorbell_.ring();
  return true;
}

void AsyncOpRunner::run_completions() {
  const auto has_work = [this] { return handed_over_.load() != 0; };
  const auto ends = [&] { return closed_.load() && kernels_.load() == 0 && !has_work(); };
  while (!ends()) {
    if (!has_work()) {
      doorbell_.sleep_if([&] { return !has_work() && !ends(); }, std::chrono::hours(1));
    } else if (!deliver() && !engine_.drive([this] { return has_finished_.load(); },
                                            [this] { return interrupted(); })) {
      engine_.abort("was interrupted by KeyboardInterrupt in a TensorFlow graph");
    }
  }
}

// Only a signal during this wait counts, because the program may have handled an earlier one.
bool AsyncOpRunner::interrupted() {
  const uint64_t now = interrupts();
  return known_interrupts_.exchange(now) != now && holds_up_keyboard_interrupt();
}

bool AsyncOpRunner::deliver() {
  if (!has_finished_.load()) return false;
  std::vector<std::shared_ptr<PendingOp>> ops;
  {
    const std::scoped_lock lock(mutex_);
    ops.swap(finished_);
    has_finished_.store(false);
    handed_over_.fetch_sub(ops.size());
  }
  for (const auto& op : ops) std::exchange(op->resume, nullptr)();
  return true;
}

void AsyncOpRunner::close() {
  std::thread thread;
  {
    const std::scoped_lock lock(mutex_);
    closed_.store(true);
    thread.swap(completion_thread_);
  }
  for (size_t count = 0; (count = kernels_.load()) != 0;) kernels_.wait(count);
  doorbell_.ring();
  if (thread.get_id() == std::this_thread::get_id()) {
    // An op that it has resumed is shutting down. All that it finds afterwards is finished.
    thread.detach();
  } else if (thread.joinable()) {
    thread.join();
  }
}

}  // namespace hvd::tf
