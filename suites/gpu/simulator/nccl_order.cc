// The rules for the order of kernels, whose breach may deadlock real GPUs.

#include <fstream>
#include <mutex>
#include <utility>

#include "nccl_kernels.h"

namespace sim {
namespace {

// The kernels that this process shares with another. Each appends its own to a file. One that only
// one of them launches proves nothing, since its communicator may yet be aborted.
class SharedLaunches {
 public:
  // It writes before it reads, so at least one of the two sees both launches.
  void add(const std::string& communicator, const std::string& own, const std::string& other) {
    const std::string kernel = communicator + " " + std::to_string(numbers_[communicator]++);
    std::ofstream(own, std::ios::app) << kernel + "\n";
    std::ifstream file(other);
    file.seekg(read_);
    for (std::string line; std::getline(file, line) && !file.eof();) {
      read_ += std::ssize(line) + 1;
      note(line, other_, own_);
    }
    note(kernel, own_, other_);
  }

 private:
  struct Side {
    long launches = 0;
    long latest_match = -1;
    std::map<std::string, long> unmatched;
  };

  static void note(const std::string& kernel, Side& launcher, Side& other) {
    const long place = launcher.launches++;
    const auto match = other.unmatched.extract(kernel);
    if (match.empty()) {
      launcher.unmatched[kernel] = place;
      return;
    }
    launcher.latest_match = place;
    if (std::exchange(other.latest_match, match.mapped()) > match.mapped()) {
      violation("two ranks launch kernels in different orders");
    }
  }

  std::map<std::string, long> numbers_;
  std::streamoff read_ = 0;
  Side own_;
  Side other_;
};

// Never destroyed, as a thread may launch while the process ends.
struct State {
  std::mutex mutex;
  std::map<std::string, SharedLaunches> by_process;
  std::map<int, std::pair<std::shared_ptr<Link>, Position>> latest_by_device;
}& state = *new State;

}  // namespace

void launch_in_order(const std::shared_ptr<Link>& link, std::vector<Call> calls, CUstream stream) {
  const std::scoped_lock lock(state.mutex);
  const std::string files = variable("SIMULATED_NCCL_FOLDER") + "/order.";
  const std::string& own = link->processes[link->rank];
  for (const int peer : peers_of(*link, calls)) {
    const std::string& other = link->processes[peer];
    state.by_process[other].add(link->prefix, files + own + "." + other, files + other + "." + own);
  }
  auto& [latest, position] = state.latest_by_device[link->device];
  if (latest && latest != link && !latest->aborted && !precedes(position, stream)) {
    violation("kernels of two communicators may run at the same time");
  }
  enqueue_timed(stream, [link, calls = std::move(calls)](Nanoseconds start) {
    if (is_timed()) return time_kernel(*link, calls, start);
    run_kernel(*link, calls);
    return start;
  });
  latest = link;
  position = position_of(stream);
}

}  // namespace sim
