#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "engine/operations/request.h"
#include "engine/operations/result_memory.h"
#include "transport/cuda/gpu_work.h"

namespace hvd {

// Identifies a process set for the life of an engine; numbers are never reused. 0 is the whole job.
using SetKey = uint32_t;

// Contiguous memory of one tensor. The submitter keeps it valid until the operation is done.
struct Buffer {
  const std::byte* in = nullptr;
  std::byte* out = nullptr;  // may equal `in`
  // The kinds that gather use `out` only if it is not null and their result has these many bytes.
  size_t out_bytes = 0;
};

// The output of allgather or alltoall, whose size is known only once the ranks have matched.
struct Gathered {
  ResultMemory memory;        // on a GPU, the framework allocates instead
  std::vector<int64_t> rows;  // by sending member
  bool in_output = false;     // it went to Buffer::out, and has no memory of its own
};

// The part of an operation that only GPU tensors have.
struct GpuState {
  cuda::Stream stream = nullptr;    // the program's, when it submitted
  std::shared_ptr<GpuEvent> ready;  // that stream is done with the tensors

  // The operation gathers into memory that Registry::give_memory has yet to bring.
  std::atomic<bool> lacks_memory{false};
  std::vector<std::byte*> results;      // by tensor
  std::shared_ptr<GpuEvent> allocated;  // the stream that allocated those is done with them

  // All that is left of it is on the launch stream, and ends with `work`.
  std::atomic<bool> is_launched{false};
  // A stream waits for it, and the program does not.
  std::atomic<bool> is_followed{false};
  std::shared_ptr<GpuWork> work;  // after a failure, the submitter's to wait for

  // The driving thread's.
  size_t launches = 0;
  std::shared_ptr<const Failure> failure;  // of any of its collectives
  GpuWork::Clock::time_point failed_at;
};

// An adapter may wait for the other members at a point that their programs can miss, such as the
// end of a backward pass. That wait is a *sync request*. If a member waits in the program's next
// collective instead, its wait ends early, so that its adapter can answer first.
enum class Role : uint8_t {
  kProgram,
  kAdapter,
  kSyncRequest,  // an adapter's, and its thread submits nothing more until this is done
  kTransfer,     // an adapter's that may stay pending across a sync request
};

struct Operation : Request {
  enum class State : uint8_t { kPending, kMatched, kDone };

  SetKey set = 0;
  Role role = Role::kProgram;
  bool has_handle = false;  // the program may never ask for its end
  // It ends only after all that was matched with it or before it.
  bool ends_last = false;
  std::vector<Buffer> buffers;
  // In place of the one buffer's `out`, for a kind that gathers: where each member's rows go. The
  // signature and the expected counts must make sure that they fit. Not on a GPU.
  std::vector<std::byte*> parts;
  // A send ends only once a receive has taken it, however small it is.
  bool synchronous = false;
  // Seconds, or 0. A wait that gets nowhere for so long makes this rank leave the process set.
  double timeout = 0;
  std::unique_ptr<GpuState> gpu;
  // Runs on the thread that drives progress or, after shutdown, inside submit. It may submit, but
  // must not wait or throw.
  std::function<void(Operation&)> on_done;

  std::atomic<State> state{State::kPending};
  std::atomic<int> waiters{0};
  mutable std::atomic<bool> polled{false};  // since the watchdog last looked
  // A thread may listen for messages while the program goes on, so its wait proves no deadlock.
  std::atomic<bool> has_listener{false};
  std::atomic<bool> watched{false};  // its end rings Registry::completions
  bool done() const { return state.load() == State::kDone; }
  bool is_launched() const { return done() || (gpu && gpu->is_launched.load()); }
  bool has_failed() const { return done() && failure; }
  // Whether the program is held up by it.
  bool blocks() const { return has_callback || (waiters.load() != 0 && !has_listener.load()); }

  // The driving thread's until the operation is done, and then the submitter's.
  std::shared_ptr<const Failure> failure;
  std::vector<Gathered> gathered;
  int last_joined = -1;
  int source = -1;     // of a message that was received
  uint64_t round = 0;  // that matched it
  // Named operations that all members submitted before it may have been left for a later round.
  bool may_have_overtaken = false;
  size_t collectives_left = 0;
  bool needs_staging = false;  // it has a large tensor that the peers cannot read in place

  // The Registry's, under its lock.
  uint64_t id = 0;
  size_t index = 0;
  bool holds_name = false;
  bool has_callback = false;
};

}  // namespace hvd
