#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <string_view>
#include <thread>

#include "common/descriptor.h"

namespace hvd {

// Writes to a file on a thread of its own, so that a stalled file system or a full pipe holds up
// nothing else. Any thread may call it.
class LineWriter {
 public:
  // If the file fails or falls 64 MiB behind, writing ends and stderr gets `failure_prefix` and the
  // cause.
  LineWriter(Descriptor file, std::string failure_prefix);
  LineWriter(const LineWriter&) = delete;
  LineWriter& operator=(const LineWriter&) = delete;
  // Drops what is not written yet. A thread that is stuck in the file is left behind.
  ~LineWriter();

  // Never waits. `lines` go into one write, so they stay whole among other processes' appends.
  void append(std::string_view lines);
  // Waits for what has been appended, at most until `timeout` after the file last took any, so a
  // file that has stalled costs only one wait. Returns whether the writer is done with it.
  bool flush(std::chrono::milliseconds timeout);

 private:
  struct State;

  const std::shared_ptr<State> state_;
  std::thread thread_;
};

}  // namespace hvd
