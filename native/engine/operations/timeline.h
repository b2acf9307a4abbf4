#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "common/line_writer.h"
#include "engine/operations/operation.h"

namespace hvd {

// This rank's part of a timeline in Chrome's trace format. All ranks append to one file, whole
// lines at a time. Events come under the engine's locks, so recording one never waits for the file.
class Timeline {
 public:
  explicit Timeline(int rank) : rank_(rank) {}

  // An empty descriptor ends the timeline. Returns false if the earlier file has stalled.
  // `prefix` tells this job's numbers from those of others in the file.
  bool write_to(Descriptor file, std::string prefix);
  // Waits a moment for the events so far, so that they are in the file if the program then crashes.
  void flush() {
    if (enabled_.load(std::memory_order_relaxed)) await_writer();
  }

  void submitted(const Operation& operation) {
    if (enabled_.load(std::memory_order_relaxed)) write_submitted(operation);
  }
  // All ranks give a matched operation the same `ordinal` within its set.
  void matched(const Operation& operation, uint64_t ordinal) {
    if (enabled_.load(std::memory_order_relaxed)) write_matched(operation, ordinal);
  }
  void finished(const Operation& operation) {
    if (enabled_.load(std::memory_order_relaxed)) write_finished(operation);
  }

 private:
  void await_writer();
  void write_submitted(const Operation& operation);
  void write_matched(const Operation& operation, uint64_t ordinal);
  void write_finished(const Operation& operation);
  std::string prefixed(const std::string& number) const;
  std::string event(char phase, int64_t now, const Operation& operation, const std::string& name,
                    const std::string& arguments = "") const;
  void append(const Operation& operation, const std::string& lines, bool begins = false);

  int rank_;
  std::atomic<bool> enabled_{false};
  mutable std::mutex mutex_;  // guards the rest
  std::string prefix_;
  std::shared_ptr<LineWriter> writer_;
  uint64_t first_id_ = 0;  // earlier operations began before the timeline did
};

}  // namespace hvd
