#pragma once

#include <cstdint>
#include <memory>

#include "algorithms/collective.h"
#include "algorithms/task.h"
#include "transport/channel.h"
#include "transport/streams.h"

namespace hvd {

class GpuWork;

// How far a member has come in one process set. All members number rounds and collectives alike.
struct Progress {
  uint64_t rounds = 0;
  uint64_t collectives = 0;
};

// What the engine needs to serve one process set. Only the thread that drives progress calls it.
//
// Once a member has finished a round or a collective, its peers can finish it too without that
// member. One that goes on as GpuWork is the exception.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual ControlChannel& control() = 0;
  virtual ByteStreams& streams() = 0;
  // Collectives run one at a time, in the same order on every member. `collective` outlives the
  // task.
  virtual Task run(const Collective& collective) = 0;
  // What the latest task has left to the GPU, if anything, even if it is not done.
  virtual std::shared_ptr<GpuWork> take_gpu_work() { return nullptr; }
  // Cancels all such work, now and from now on, without waiting. Every member must do so.
  virtual void stop_gpu_work() {}
  // Whether the peers can reach this memory where it lies.
  virtual bool shares(ByteView /*memory*/) const { return false; }
  // Lets them do so for an allreduce, while no collective is queued. Returns what to tell them, or
  // nothing if they cannot. The offer stands until that allreduce has run, `retract` or `abandon`.
  virtual ByteView offer(const std::byte* /*in*/, std::span<std::byte> /*out*/) { return {}; }
  // No member takes up the offer.
  virtual void retract() {}
  // Lets a broadcast's root use its wait for the round, while no collective is queued. Copies a
  // little more of `input`, from `done` on, to where it would send it, and returns how far that is.
  // The peers see nothing of it, so it needs no undoing if another collective runs next.
  virtual size_t write_ahead(ByteView /*input*/, size_t done) { return done; }
  // A collective or an offer was dropped, and its tensors are about to go back to the program.
  virtual void abandon() = 0;

  // Leaves this member's progress where the others find it if the process is killed.
  virtual void record(Progress progress) = 0;
  virtual Progress recorded_by(size_t member) const = 0;
};

}  // namespace hvd
