// The simulated driver's streams and events. Each stream is a thread, and no stream waits for
// another unless it is told to. In the timed mode that thread runs ahead of the real clock, and is
// needed only for work whose start is not yet known.

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "simulator.h"

namespace {

using Lock = std::unique_lock<std::mutex>;
using sim::Nanoseconds;

struct Work {
  std::function<Nanoseconds(Nanoseconds)> run;
  Nanoseconds queued_at = 0;
};

// One record of an event.
struct Mark {
  sim::Position position;
  std::map<CUstream, long> awaited;
  Nanoseconds made_at = 0;
  std::optional<Nanoseconds> reached_at = std::nullopt;
};

}  // namespace

// Never deleted, so that its events outlive it.
struct CUstream_st {
  CUcontext context = nullptr;
  int device = 0;
  std::deque<Work> queue;
  std::deque<std::shared_ptr<Mark>> marks;  // not yet reached
  std::map<CUstream, long> awaited;         // how much of other streams' work comes before new work
  long queued = 0;
  long done = 0;
  Nanoseconds clock = 0;  // the end of the work that is done
  Nanoseconds released_at = 0;
  Nanoseconds kernel_time = 0;
  bool held = false;
  bool held_until_awaited = false;
  bool capturing = false;
  bool destroyed = false;
  std::condition_variable wakeup;
};

struct CUevent_st {
  CUcontext context = nullptr;
  std::shared_ptr<Mark> mark = nullptr;
};

namespace {

// Never destroyed, as the streams' threads run until the process ends.
struct State {
  std::mutex mutex;  // also of every stream, event and mark
  std::condition_variable progress;
  std::map<CUcontext, CUstream> legacy_streams;
  std::set<CUstream> streams;
}& state = *new State;

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void serve(CUstream stream) {
  Lock lock(state.mutex);
  while (true) {
    stream->wakeup.wait(lock,
                        [&] { return stream->queue.empty() ? stream->destroyed : !stream->held; });
    if (stream->queue.empty()) return;
    Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    const Nanoseconds start = std::max({stream->clock, stream->released_at, work.queued_at});
    lock.unlock();
    // What it has captured is destroyed off the lock.
    const Nanoseconds end = std::exchange(work.run, nullptr)(start);
    lock.lock();
    stream->clock = end;
    ++stream->done;
    for (auto& marks = stream->marks; !marks.empty() && marks[0]->position.queued == stream->done;
         marks.pop_front()) {
      marks[0]->reached_at = std::max(end, marks[0]->made_at);
      state.progress.notify_all();
    }
  }
}

// The functions from here to the namespace's end need the lock.

CUstream new_stream() {
  auto* const stream = new CUstream_st;
  stream->context = sim::current_context();
  stream->device = sim::current_device();
  state.streams.insert(stream);
  std::thread(serve, stream).detach();
  return stream;
}

CUstream checked(CUstream stream) {
  if (stream == nullptr || stream == CU_STREAM_LEGACY) {
    CUstream& legacy = state.legacy_streams[sim::current_context()];
    if (legacy == nullptr) legacy = new_stream();
    return legacy;
  }
  if (!state.streams.contains(stream)) sim::violation("an unknown or destroyed stream");
  if (stream->context != sim::current_context()) sim::violation("a stream of another context");
  return stream;
}

void push(CUstream stream, std::function<Nanoseconds(Nanoseconds)> work) {
  stream->queue.push_back({std::move(work), sim::now()});
  ++stream->queued;
  stream->wakeup.notify_one();
}

bool next_start_is_known(CUstream stream) {
  return sim::is_timed() && stream->done == stream->queued && !stream->held;
}

void set_held(CUstream stream, bool held) {
  if (std::exchange(stream->held, held) && !held) stream->released_at = sim::now();
  stream->wakeup.notify_one();
}

std::shared_ptr<Mark> new_mark(CUstream stream) {
  const auto mark =
      std::make_shared<Mark>(Mark{{stream, stream->queued}, stream->awaited, sim::now()});
  if (stream->done == stream->queued) {
    mark->reached_at = std::max(stream->clock, mark->made_at);
  } else {
    stream->marks.push_back(mark);
  }
  return mark;
}

std::shared_ptr<Mark> mark_of(CUevent event, const char* use) {
  if (!event->mark) sim::violation(use + std::string(" an event that was never recorded"));
  return event->mark;
}

bool is_complete(const Mark& mark) { return mark.reached_at && *mark.reached_at <= sim::now(); }

void await(Lock& lock, const Mark& mark) {
  state.progress.wait(lock, [&] { return mark.reached_at.has_value(); });
  const std::chrono::nanoseconds left(*mark.reached_at - sim::now());
  lock.unlock();
  std::this_thread::sleep_for(left);
  lock.lock();
}

void synchronize(Lock& lock, const Mark& mark) {
  const CUstream stream = mark.position.stream;
  if (std::exchange(stream->held_until_awaited, false)) set_held(stream, false);
  await(lock, mark);
}

void launch(CUstream stream, Nanoseconds duration) {
  stream->kernel_time += duration;
  if (next_start_is_known(stream)) {
    stream->clock = std::max(stream->clock, sim::now()) + duration;
  } else {
    push(stream, [duration](Nanoseconds start) { return start + duration; });
  }
}

}  // namespace

namespace sim {

void enqueue(CUstream stream, std::function<void()> work) {
  enqueue_timed(stream, [work = std::move(work)](Nanoseconds start) {
    work();
    return start;
  });
}

void enqueue_timed(CUstream stream, std::function<Nanoseconds(Nanoseconds)> work) {
  const Lock lock(state.mutex);
  push(checked(stream), std::move(work));
}

void enqueue_traffic(CUstream stream, size_t bytes, long bytes_per_nanosecond) {
  const Lock lock(state.mutex);
  launch(checked(stream), kLeastKernelTime + static_cast<long>(bytes) / bytes_per_nanosecond);
}

int device_of(CUstream stream) {
  const Lock lock(state.mutex);
  return checked(stream)->device;
}

void wait_for_device() {
  const HostWait wait;
  Lock lock(state.mutex);
  for (const CUstream stream : std::set(state.streams)) await(lock, *new_mark(stream));
}

Position position_of(CUstream stream) {
  const Lock lock(state.mutex);
  stream = checked(stream);
  return {stream, stream->queued};
}

bool precedes(Position position, CUstream stream) {
  const Lock lock(state.mutex);
  stream = checked(stream);
  return position.stream == stream || position.stream->done >= position.queued ||
         stream->awaited[position.stream] >= position.queued;
}

}  // namespace sim

extern "C" {

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  sim::current_context();
  *lowest = 0;
  *highest = -5;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  const sim::HostWait wait;
  const CUcontext context = sim::current_context();
  Lock lock(state.mutex);
  std::deque<std::shared_ptr<Mark>> marks;
  for (const CUstream stream : state.streams) {
    if (stream->context != context) continue;
    if (std::exchange(stream->held_until_awaited, false)) set_held(stream, false);
    marks.push_back(new_mark(stream));
  }
  for (const auto& mark : marks) await(lock, *mark);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  if (flags != CU_STREAM_NON_BLOCKING) sim::violation("a stream that waits for the default one");
  sim::count("streams");
  const Lock lock(state.mutex);
  *stream = new_stream();
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  sim::count("streams", -1);
  const Lock lock(state.mutex);
  state.streams.erase(checked(stream));
  stream->destroyed = true;
  stream->wakeup.notify_one();
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  const sim::HostWait wait;
  Lock lock(state.mutex);
  synchronize(lock, *new_mark(checked(stream)));
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  const Lock lock(state.mutex);
  stream = checked(stream);
  const bool idle = stream->done == stream->queued && stream->clock <= sim::now();
  return idle ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  const Lock lock(state.mutex);
  stream = checked(stream);
  const std::shared_ptr<Mark> mark = mark_of(event, "waiting for");
  const auto follow = [&](CUstream other, long queued) {
    stream->awaited[other] = std::max(stream->awaited[other], queued);
  };
  follow(mark->position.stream, mark->position.queued);
  for (const auto& [other, queued] : mark->awaited) follow(other, queued);
  if (mark->reached_at && next_start_is_known(stream)) {
    stream->clock = std::max(stream->clock, *mark->reached_at);
    return CUDA_SUCCESS;
  }
  push(stream, [mark](Nanoseconds start) {
    Lock lock(state.mutex);
    state.progress.wait(lock, [&] { return mark->reached_at.has_value(); });
    return std::max(start, *mark->reached_at);
  });
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  const Lock lock(state.mutex);
  *status =
      checked(stream)->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  sim::count("events");
  *event = new CUevent_st{.context = sim::current_context()};
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  sim::count("events", -1);
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  const Lock lock(state.mutex);
  stream = checked(stream);
  if (event->context != stream->context) sim::violation("an event of another context");
  event->mark = new_mark(stream);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  if (const CUresult failure = sim::injected_failure("cuEventQuery")) return failure;
  const Lock lock(state.mutex);
  for (const CUstream stream : state.streams) {
    if (stream->capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) {
      sim::violation("a query that spoils the capture of a graph");
    }
  }
  return is_complete(*mark_of(event, "querying")) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  const sim::HostWait wait;
  Lock lock(state.mutex);
  synchronize(lock, *mark_of(event, "waiting for"));
  return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  const Lock lock(state.mutex);
  const auto first = mark_of(start, "timing"), last = mark_of(end, "timing");
  if (!is_complete(*first) || !is_complete(*last)) return CUDA_ERROR_NOT_READY;
  *milliseconds =
      static_cast<float>(static_cast<double>(*last->reached_at - *first->reached_at) / 1e6);
  return CUDA_SUCCESS;
}

// The rest is for the tests.

// While it is held, a stream starts no work.
void simHold(CUstream stream, int held) {
  const Lock lock(state.mutex);
  set_held(stream != nullptr ? stream : checked(stream), held != 0);
}

void simHoldUntilSynchronized(CUstream stream) {
  const Lock lock(state.mutex);
  stream->held = stream->held_until_awaited = true;
}

void simCapture(CUstream stream, int capturing) {
  const Lock lock(state.mutex);
  stream->capturing = capturing != 0;
}

// A kernel that only takes time.
void simCompute(CUstream stream, Nanoseconds duration) {
  const Lock lock(state.mutex);
  launch(checked(stream), duration);
}

// Of the kernels and copies that the stream has been given, without NCCL's.
Nanoseconds simKernelTime(CUstream stream) {
  const Lock lock(state.mutex);
  return checked(stream)->kernel_time;
}

}  // extern "C"
