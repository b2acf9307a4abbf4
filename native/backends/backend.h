#pragma once

#include <cstdint>

#include "algorithms/collective.h"
#include "algorithms/task.h"
#include "transport/channel.h"

namespace hvd {

// How far a member has come in one process set. All members number rounds and jobs alike.
struct Mark {
  uint64_t rounds = 0;
  uint64_t jobs = 0;
};

// What the engine needs to serve one process set. Only the thread that drives progress calls it.
//
// Once a member has finished a round or a job, its peers can finish it too without that member.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual Mailbox& mailbox() = 0;
  // Jobs run one at a time, in the same order on every member. `job` outlives the task.
  virtual Task run(const Job& job) = 0;
  // Whether the peers can read this memory where it lies.
  virtual bool shares(ByteView /*memory*/) const { return false; }
  // A job was dropped, and its tensors are about to go back to the program.
  virtual void abandon() = 0;

  // Leaves this member's mark where the others find it if the process is killed.
  virtual void record(Mark mark) = 0;
  virtual Mark recorded_by(size_t member) const = 0;
};

}  // namespace hvd
