#include "backends/nccl_thread.h"

#include <deque>
#include <optional>
#include <utility>

#include "common/backoff.h"
#include "common/thread.h"

namespace hvd {
namespace {

using Clock = GpuWork::Clock;
using std::chrono_literals::operator""us;
using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

// An aborted kernel runs to its end on whatever data it has, and so lets a peer's kernel end with a
// wrong result. By then the peer must have heard that the set has lost a member.
constexpr auto kTimeToSpreadLoss = 200ms;
// A call that takes longer is waiting for a kernel, and only the abort can end it.
constexpr auto kTimeForCall = 1s;
constexpr auto kTimeForAbort = 5s;
constexpr Backoff::Policy kPolicy{.spin = 0us, .yield = 200us, .longest_sleep = 3600s};
// While no thread waits, polling only frees tensors and finds errors.
constexpr Backoff::Duration kIdlePollPeriod = 2ms;

bool await(Clock::time_point deadline, auto condition) {
  for (; !condition(); std::this_thread::sleep_for(200us)) {
    if (Clock::now() >= deadline) return false;
  }
  return true;
}

// Returns false, without calling `body`, once the communicator has been dropped.
bool use(SharedComm* comm, auto body) {
  if (comm == nullptr) return body(), true;
  struct InCall {
    std::atomic<bool>& flag;
    ~InCall() { flag.store(false); }
  } const in_call{comm->is_in_call};
  comm->is_in_call.store(true);
  if (comm->is_dropped.load()) return false;
  body();
  return true;
}

}  // namespace

class NcclThread::Worker {
 public:
  Worker(std::shared_ptr<const Gpu> gpu, std::shared_ptr<Doorbell> listener)
      : gpu_(std::move(gpu)), listener_(std::move(listener)) {}

  std::shared_ptr<GpuWork> post(std::shared_ptr<SharedComm> comm, Task task, Inputs inputs) {
    auto work = std::make_shared<GpuWork>(gpu_);
    if (comm) comm->unfinished.fetch_add(1);
    {
      const std::scoped_lock lock(mutex_);
      posted_.push_back({.kernel = {std::move(comm), work},
                         .task = std::move(task),
                         .inputs = std::move(inputs)});
      has_posted_.store(true);
    }
    doorbell_.ring();
    return work;
  }

  void run() {
    Backoff backoff(kPolicy);
    while (true) {
      const bool is_idle = !job_ && running_.empty();
      if (is_idle && stopping_.load() && !has_posted_.load()) break;
      const bool launched = advance_job();
      if (advance_kernel() || launched) {
        backoff.reset();
      } else if (const bool hurries = job_ || waiters_.load() != 0; !hurries || !backoff.pause()) {
        const auto has_no_news = [&] {
          if (job_) return true;
          if (has_posted_.load()) return false;
          return running_.empty() ? !stopping_.load() : hurries || waiters_.load() == 0;
        };
        const bool polls = job_ || !running_.empty();
        doorbell_.sleep_if(has_no_news, polls && !hurries ? kIdlePollPeriod : backoff.sleep(polls));
      }
    }
    has_stopped_.store(true);
  }

  void add_waiters(int count) {
    if (waiters_.fetch_add(count) == 0) doorbell_.ring();
  }

  // Once nothing is left to do.
  void stop() {
    stopping_.store(true);
    doorbell_.ring();
  }
  bool has_stopped() const { return has_stopped_.load(); }

 private:
  struct Kernel {
    std::shared_ptr<SharedComm> comm;
    std::shared_ptr<GpuWork> work;
  };
  struct Job {
    Kernel kernel;
    Task task;
    Inputs inputs;
    bool has_begun = false;
    bool has_failed = false;
    std::optional<Clock::time_point> give_up_at = std::nullopt;
  };

  void take_job() {
    const std::scoped_lock lock(mutex_);
    job_.emplace(std::move(posted_.front()));
    posted_.pop_front();
    has_posted_.store(!posted_.empty());
  }

  bool advance_job() {
    if (!job_ && has_posted_.load()) take_job();
    if (!job_) return false;
    Job& job = *job_;
    SharedComm* const comm = job.kernel.comm.get();
    bool moved = false;
    try {
      // Outside `use`, because a stream that is full makes this wait.
      for (const std::shared_ptr<GpuEvent>& input : std::exchange(job.inputs, {})) {
        if (comm == nullptr || !comm->is_dropped.load()) input->hold_up(gpu_->launch_stream());
      }
      const auto step = [&] {
        job.has_begun = true;
        moved = job.task.advance();
      };
      const bool goes_on = !job.has_failed && use(comm, step);
      if (goes_on ? !job.task.done() : awaits_abort(job)) return moved;
    } catch (const std::exception& error) {
      job.has_failed = true;
      job.kernel.work->fail(error.what());
      listener_->ring();
      return true;
    }
    Kernel kernel = std::move(job.kernel);
    const bool has_begun = job.has_begun;
    job_.reset();
    if (!has_begun) return end(kernel), true;
    try {
      kernel.work->mark_launched();
      running_.push_back(std::move(kernel));
      listener_->ring();
    } catch (const std::exception& error) {
      kernel.work->fail(error.what());
      end(kernel);
    }
    return true;
  }

  // Until the abort has returned, NCCL's own thread may still launch what was begun.
  static bool awaits_abort(Job& job) {
    if (!job.has_begun || !job.kernel.comm || job.kernel.comm->is_aborted.load()) return false;
    if (!job.give_up_at) job.give_up_at = Clock::now() + kTimeForAbort;
    return Clock::now() < *job.give_up_at;
  }

  // They share one stream, so only the oldest can have ended.
  bool advance_kernel() {
    if (running_.empty()) return false;
    const auto& [comm, work] = running_.front();
    bool is_past = !comm || comm->is_aborted.load();  // all that is known if the GPU has failed
    bool is_settled = true;
    try {
      is_past = work->is_past();
      // After the event, since NCCL vouches for no result of a communicator that has an error.
      if (comm) use(comm.get(), [&] { is_settled = comm->nccl->arrived(); });
    } catch (const std::exception& error) {
      work->fail(error.what());
      listener_->ring();
    }
    if (!is_past || !is_settled) return false;
    end(running_.front());
    running_.pop_front();
    return true;
  }

  void end(const Kernel& kernel) {
    if (kernel.comm) kernel.comm->unfinished.fetch_sub(1);
    kernel.work->mark_ended();
    listener_->ring();
  }

  const std::shared_ptr<const Gpu> gpu_;
  const std::shared_ptr<Doorbell> listener_;
  Doorbell doorbell_;
  std::atomic<bool> has_posted_{false};
  std::atomic<int> waiters_{0};
  std::atomic<bool> stopping_{false};
  std::atomic<bool> has_stopped_{false};

  std::mutex mutex_;
  std::deque<Job> posted_;  // under it

  // The thread's own.
  std::optional<Job> job_;
  std::deque<Kernel> running_;
};

NcclThread::NcclThread(std::shared_ptr<const Gpu> gpu, std::shared_ptr<Doorbell> doorbell)
    : worker_(std::make_shared<Worker>(std::move(gpu), std::move(doorbell))),
      thread_(start_thread("hvdlib-nccl", [worker = worker_] {
        const sched_param no_priority{};
        pthread_setschedparam(pthread_self(), SCHED_OTHER, &no_priority);
        worker->run();
      })) {}

NcclThread::~NcclThread() {
  const Clock::time_point deadline = Clock::now() + kTimeForAbort;
  await_aborts();
  worker_->stop();
  await(deadline, [this] { return worker_->has_stopped(); }) ? thread_.join() : thread_.detach();
}

std::shared_ptr<GpuWork> NcclThread::post(std::shared_ptr<SharedComm> comm, Task task,
                                          Inputs inputs) {
  return worker_->post(std::move(comm), std::move(task), std::move(inputs));
}

void NcclThread::abort(const std::shared_ptr<SharedComm>& comm) {
  if (comm->is_dropped.exchange(true)) return;
  const std::scoped_lock lock(mutex_);
  std::thread thread = start_thread("hvdlib-abort", [comm] {
    await(Clock::now() + kTimeToSpreadLoss, [&] { return comm->unfinished.load() == 0; });
    await(Clock::time_point::max(), [&, stuck_at = Clock::now() + kTimeForCall] {
      return !comm->is_in_call.load() || (comm->nccl->exists() && Clock::now() > stuck_at);
    });
    comm->nccl->abort();
    comm->is_aborted.store(true);
  });
  aborts_.push_back({comm, std::move(thread), Clock::now() + kTimeForAbort});
}

std::shared_ptr<void> NcclThread::add_waiter() {
  worker_->add_waiters(1);
  return {nullptr, [worker = worker_](void*) { worker->add_waiters(-1); }};
}

void NcclThread::await_aborts() {
  std::list<Abort> aborts;
  {
    const std::scoped_lock lock(mutex_);
    aborts.swap(aborts_);
  }
  for (Abort& abort : aborts) {
    const bool has_returned = await(abort.deadline, [&] { return abort.comm->is_aborted.load(); });
    has_returned ? abort.thread.join() : abort.thread.detach();
  }
}

}  // namespace hvd
