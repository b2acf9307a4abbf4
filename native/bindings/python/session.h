#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/gpu_backend.h"
#include "backends/mpi_backend.h"
#include "backends/shm_backend.h"
#include "bindings/python/call.h"
#include "bindings/python/gpu_calls.h"
#include "bindings/python/in_flight.h"
#include "engine/engine.h"
#include "transport/tcp/transport.h"

namespace hvd {

struct SessionOptions {
  EngineOptions engine;
  std::string simd;
  std::vector<int> hosts;       // as in Neighbours
  std::map<size_t, int> links;  // likewise; the session uses copies
  ConnectorOptions connector;
  // For shared memory.
  int memfd = -1;
  std::vector<pid_t> pids;
  std::vector<int> heaps;  // by rank, -1 for this one
  ShmTuning tuning{};
  std::vector<std::string> nccl_paths;
  unsigned long main_thread = 0;  // the one that runs signal handlers
  unsigned long only_thread = 0;  // the one that MPI allows, if it allows only one
  bool in_order = false;          // see InFlight
};

// Where the members of a set that spans hosts are.
struct Placement {
  std::vector<int> labels;  // by member; equal for those of one host
  std::vector<int> local_ranks;
  size_t offset;  // of their shared memory
};

// handler(set) runs on a waiting thread that gets a sync request (see Role), and returns whether it
// has answered. If it raises, the wait ends as on Ctrl-C.
void set_sync_request_handler(pybind11::object handler);
// The observer gets "submit" before a call on the fast path, and "wait" before any wait
// for an operation. None removes it.
void set_observer(pybind11::object observer);
void notify_observer(const char* event);

// An Engine as Python sees it: it releases the GIL to wait, runs signal handlers, and raises.
class Session {
 public:
  // `errors` maps each FailureKind to an exception class, built from a message and ranks.
  Session(const SessionOptions& options, pybind11::dict errors);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  // See ShmResources::reserve.
  size_t reserve_memory(size_t members, bool alone);
  void add_shm_set(SetKey key, const std::vector<int>& ranks, size_t offset);
  // Without a placement, no two members share memory.
  void add_mpi_set(SetKey key, const MpiLibrary& mpi, const MpiSet& set,
                   const std::optional<Placement>& placement);
  void add_tcp_set(SetKey key, const std::vector<int>& ranks,
                   const std::optional<Placement>& placement);
  void remove_set(SetKey key);
  void leave_set(SetKey key, const std::string& how);
  void abort_set(SetKey key, const std::string& how);

  // Orders the operation after the work that the program has put on that stream so far.
  void place_on_gpu(Operation& operation, const GpuLocation& location);
  // The program is about to get its tensors back.
  void release_gpu(Operation& operation) noexcept;
  // Before that, so that other threads can run while a failed operation's kernel ends.
  void await_if_aborted(const Operation& operation) const;
  void submit(InFlight::Reservation& reservation, const Call& call, Wait when);
  // Returns false, with the exception set, if a signal or sync request handler raised one.
  bool wait(Operation& operation, bool until_launched = false);
  // The same, but once a GPU operation is launched, only `stream` waits. `tensors` are kept alive
  // if the stream on which it was submitted could reuse their memory too soon.
  bool follow(const std::shared_ptr<Operation>& operation, cuda::Stream stream,
              pybind11::object tensors);
  // Waits for the operations that streams follow, and raises if one has failed since the last call.
  // With `if_unaware`, not if another operation has told the program of a loss.
  void finish_followed(bool if_unaware);
  // Allocates what GPU operations gather, as they ask, for about so long. See GpuResults.
  void serve_gpu_results(double seconds);
  // Gives up on an operation that the peers do not seem to have submitted. Returns whether it is
  // done.
  bool wait_unless_unmatched(Operation& operation, std::chrono::milliseconds patience);
  // Raises if the operation is not done in time. It goes on, and may be waited for again.
  void wait_for(Operation& operation, double seconds);
  void time_out(const Operation& operation, double waited);
  uint64_t activity_of(const Operation& operation);
  bool poll(Operation& operation);
  // See Registry::completions.
  uint64_t await_completion(uint64_t seen, double seconds);
  void raise_if_failed(const Operation& operation) const;
  // Raises the operation's error, or gives None, the last rank to join, a message's sender, or a
  // list with the result and the senders' row counts for each gathered tensor. A result that went
  // to `out` is None.
  pybind11::object result(const InFlight::Reservation& reservation,
                          const pybind11::list& inputs) const;
  // Submit, wait and result. An interrupted call cannot be resumed, so it aborts the job.
  pybind11::object run(const Call& call);
  // The same two for an operation that is ready to be submitted, less the result.
  void submit(InFlight::Reservation& reservation, Wait when);
  // If it `follows`, a GPU operation is left to the stream on which it was submitted.
  void run(InFlight::Reservation& reservation, bool follows = false);

  void abort(const std::string& how);
  void shutdown(const std::string& how);
  // See Timeline::write_to. -1 stands for no file.
  bool write_timeline_to(int fd, std::string prefix);

  // True in a forked child, where engine() raises.
  bool inherited() const { return fork_depth() != fork_depth_; }
  Engine& engine() const;
  InFlight& in_flight() { return in_flight_; }
  unsigned long only_thread() const { return only_thread_; }

 private:
  Engine& engine_to_drive() const;
  std::exception_ptr notify_wait(Operation& operation);
  void wait_or_abort(InFlight::Reservation& reservation, bool follows = false);
  bool allocate_gpu_results();
  std::shared_ptr<GpuWork> aborted_work_of(const Operation& operation) const;
  void add_set(SetKey key, const std::vector<int>& ranks, std::unique_ptr<Backend> backend);
  void add_network_set(SetKey key, const std::vector<int>& ranks, const Placement& placement,
                       std::unique_ptr<ControlTransport> control_transport,
                       std::unique_ptr<DataTransport> transport,
                       std::unique_ptr<ByteStreams> streams);
  void note_waiter(Operation& operation) const;
  template <typename Body>
  bool interruptibly(Body body) const;
  [[noreturn]] void raise(const Failure& failure, const std::string& context) const;

  const uint32_t fork_depth_ = fork_depth();
  const int rank_;
  const unsigned long main_thread_;
  const unsigned long first_thread_ = PyThread_get_thread_ident();
  const unsigned long only_thread_;
  const SocketSleep socket_sleep_;
  const pybind11::dict errors_;
  const Kernels& kernels_;
  std::unique_ptr<ShmResources> shm_;
  std::unique_ptr<GpuResources> gpus_;
  std::shared_ptr<SocketPool> sockets_;
  std::unique_ptr<Engine> engine_;
  GpuResults gpu_results_;
  FollowedOperations followed_;
  mutable bool has_raised_loss_ = false;
  InFlight in_flight_;
};

// What a member needs to run an operation on a process set. Python holds it in a capsule, which is
// quicker to open than an instance of a bound class.
struct BoundSet {
  static const BoundSet& in(pybind11::handle capsule) {
    const void* const set = PyCapsule_GetPointer(capsule.ptr(), nullptr);
    if (set == nullptr) throw pybind11::error_already_set();
    return *static_cast<const BoundSet*>(set);
  }

  std::shared_ptr<Session> session;
  ProcessSetInfo info;
};

}  // namespace hvd
