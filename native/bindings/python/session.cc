#include "bindings/python/session.h"

#include <pybind11/native_enum.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "backends/network_backend.h"
#include "bindings/python/call_site.h"
#include "bindings/python/tensors.h"
#include "bindings/python/text.h"
#include "engine/operations/describe.h"
#include "transport/mpi/streams.h"
#include "transport/mpi/transport.h"

namespace py = pybind11;

namespace hvd {
namespace {

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* const kernels : usable_kernels()) {
    if (kernels->name == name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the kernels named " + name);
}

// Takes the GIL back outside any destructor. Python ends a daemon thread that asks for it during
// finalisation by unwinding its stack, which would abort the process from within one.
template <typename Body>
void without_gil(Body body) {
  PyThreadState* const thread = PyEval_SaveThread();
  std::exception_ptr error;
  try {
    body(thread);
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(thread);
  if (error) std::rethrow_exception(error);
}

py::handle& sync_request_handler() {
  static py::handle handler;
  return handler;
}

py::handle& current_observer() {
  static py::handle observer;
  return observer;
}

}  // namespace

void set_observer(py::object observer) {
  std::exchange(current_observer(), observer.is_none() ? py::handle() : observer.release())
      .dec_ref();
}

void notify_observer(const char* event) {
  if (current_observer()) py::reinterpret_borrow<py::object>(current_observer())(event);
}

void set_sync_request_handler(py::object handler) {
  std::exchange(sync_request_handler(), handler.release()).dec_ref();
}

Session::Session(const SessionOptions& options, py::dict errors)
    : rank_(options.engine.rank),
      main_thread_(options.main_thread),
      only_thread_(options.only_thread),
      socket_sleep_(options.engine.oversubscribed ? SocketSleep::kAlways
                                                  : SocketSleep::kInLongTransfers),
      errors_(std::move(errors)),
      kernels_(kernels_named(options.simd)),
      in_flight_(*this, options.in_order) {
  if (options.memfd >= 0) {
    Heaps heaps{.own = process_heap(), .peers = {}};
    for (const int fd : options.heaps) {
      heaps.peers.push_back(fd < 0 ? nullptr
                                   : std::make_shared<PeerHeap>(Descriptor::duplicate(fd)));
    }
    shm_ = std::make_unique<ShmResources>(Descriptor::duplicate(options.memfd),
                                          static_cast<size_t>(options.engine.rank), options.pids,
                                          options.tuning, kernels_, std::move(heaps));
  }
  const auto rank = static_cast<size_t>(rank_);
  Neighbours neighbours{.hosts = options.hosts,
                        .links = {},
                        .connector = std::make_shared<Connector>(rank, options.connector)};
  for (const auto& [peer, fd] : options.links) neighbours.links[peer] = Descriptor::duplicate(fd);
  sockets_ = std::make_shared<SocketPool>(rank, neighbours.connector);
  const auto doorbell = shm_ ? shm_->doorbell() : std::make_shared<Doorbell>();
  gpus_ = std::make_unique<GpuResources>(rank_, options.nccl_paths, kernels_, doorbell);
  engine_ = std::make_unique<Engine>(options.engine, kernels_, doorbell, std::move(neighbours));
  if (options.in_order) engine_->launch_early();
}

Session::~Session() {
  if (!inherited()) return;
  std::ignore = engine_.release();
  std::ignore = shm_.release();
  std::ignore = gpus_.release();
  std::ignore = std::make_unique<FollowedOperations>(std::move(followed_)).release();
  std::ignore = std::make_unique<std::shared_ptr<SocketPool>>(sockets_).release();
}

Engine& Session::engine() const {
  if (inherited()) {
    raise({.kind = FailureKind::kAborted,
           .message = "this process was forked from a rank, and cannot take part in its job",
           .ranks = {}},
          "");
  }
  return *engine_;
}

Engine& Session::engine_to_drive() const {
  if (only_thread_ != 0 && PyThread_get_thread_ident() != only_thread_) {
    raise({.kind = FailureKind::kAborted,
           .message = "MPI was initialised for one thread, and this is another; ask mpi4py for "
                      "thread_level='multiple'",
           .ranks = {}},
          "");
  }
  return engine();
}

void Session::add_set(SetKey key, const std::vector<int>& ranks, std::unique_ptr<Backend> backend) {
  backend = gpus_->extend(std::move(backend), ranks);
  without_gil([&](auto) { engine_->add_set(key, ranks, std::move(backend)); });
}

size_t Session::reserve_memory(size_t members, bool alone) {
  std::ignore = engine();
  return shm_->reserve(members, alone);
}

void Session::add_shm_set(SetKey key, const std::vector<int>& ranks, size_t offset) {
  std::ignore = engine();
  add_set(key, ranks, shm_->open(offset, ranks));
}

void Session::add_mpi_set(SetKey key, const MpiLibrary& mpi, const MpiSet& set,
                          const std::optional<Placement>& placement) {
  std::ignore = engine_to_drive();
  if (!placement) return add_set(key, set.ranks, open_mpi_backend(mpi, set, kernels_));
  add_network_set(key, set.ranks, *placement,
                  std::make_unique<MpiControlTransport>(mpi, set.job_comm, set.tag, set.ranks),
                  std::make_unique<MpiDataTransport>(mpi, set.set_comm),
                  std::make_unique<MpiStreams>(mpi, set.job_comm, set.message_tag(), set.ranks));
}

void Session::add_tcp_set(SetKey key, const std::vector<int>& ranks,
                          const std::optional<Placement>& placement) {
  std::ignore = engine();
  const bool shares_memory = placement && placement->local_ranks.size() > 1;
  const TcpSet set{.pool = sockets_,
                   .key = key,
                   .ranks = ranks,
                   .sleep = shares_memory ? SocketSleep::kNever : socket_sleep_};
  add_network_set(key, ranks, placement.value_or(Placement{ranks, {}, 0}),
                  std::make_unique<TcpControlTransport>(set),
                  std::make_unique<TcpDataTransport>(set), std::make_unique<TcpStreams>(set));
}

void Session::add_network_set(SetKey key, const std::vector<int>& ranks, const Placement& placement,
                              std::unique_ptr<ControlTransport> control_transport,
                              std::unique_ptr<DataTransport> transport,
                              std::unique_ptr<ByteStreams> streams) {
  const auto self = static_cast<size_t>(std::ranges::find(ranks, rank_) - ranks.begin());
  Network network{.topology = {placement.labels, self},
                  .control_transport = std::move(control_transport),
                  .transport = std::move(transport),
                  .streams = std::move(streams),
                  .local = shm_ ? shm_->open_channels(placement.offset, placement.local_ranks)
                                : HostChannels()};
  add_set(key, ranks, open_network_backend(std::move(network), kernels_));
}

void Session::remove_set(SetKey key) {
  Engine& target = engine_to_drive();
  without_gil([&](auto) {
    target.remove_set(key);
    gpus_->await_aborts();
  });
}

void Session::abort_set(SetKey key, const std::string& how) {
  if (inherited()) return;
  without_gil([&](auto) { engine_->abort_set(key, how); });
}

void Session::place_on_gpu(Operation& operation, const GpuLocation& location) {
  std::ignore = engine();
  operation.signature.on_gpu = true;
  followed_.sweep();
  auto gpu = std::make_unique<GpuState>();
  gpu->stream = location.stream;
  // The first one waits for the whole GPU, whose streams may have Python callbacks to run.
  without_gil([&](auto) { gpu->ready = gpus_->admit(location.ordinal, location.stream); });
  operation.gpu = std::move(gpu);
}

std::shared_ptr<GpuWork> Session::aborted_work_of(const Operation& operation) const {
  const bool is_own = operation.has_failed() && !operation.gpu->is_followed.load() && !inherited();
  return is_own ? operation.gpu->work : nullptr;
}

void Session::await_if_aborted(const Operation& operation) const {
  if (const std::shared_ptr<GpuWork> work = aborted_work_of(operation)) {
    without_gil([&](auto) { await_aborted_kernel(*work, *operation.gpu); });
  }
}

void Session::release_gpu(Operation& operation) noexcept {
  gpu_results_.forget(operation);
  if (const std::shared_ptr<GpuWork> work = aborted_work_of(operation)) {
    operation.gpu->work.reset();
    await_aborted_kernel(*work, *operation.gpu);
  }
}

// Returns false, with the exception set, if that was no Exception, such as KeyboardInterrupt.
bool Session::allocate_gpu_results() {
  try {
    gpu_results_.allocate(engine());
  } catch (py::error_already_set& error) {
    // The peers are about to send, so this cannot be an error of this rank's call alone.
    abort("could not allocate a gathered result: " + encode_text(error.type().attr("__name__")) +
          ": " + encode_text(py::str(error.value())));
    if (error.matches(PyExc_Exception)) return true;
    error.restore();
    return false;
  } catch (const std::exception& error) {
    abort(std::string("could not allocate a gathered result: ") + error.what());
  }
  return true;
}

void Session::serve_gpu_results(double seconds) {
  Registry& registry = engine().registry();
  const auto limit =
      std::chrono::duration_cast<std::chrono::nanoseconds>(std::chrono::duration<double>(seconds));
  without_gil([&](auto) {
    const uint64_t seen = registry.memory_requests().count();
    if (!registry.has_memory_requests()) registry.memory_requests().await(seen, limit);
  });
  if (!allocate_gpu_results()) throw py::error_already_set();
}

void Session::submit(InFlight::Reservation& reservation, const Call& call, Wait when) {
  Engine& target = engine_to_drive();
  try {
    const std::shared_ptr<Operation>& operation = reservation.operation = make_operation(call);
    if (call.has_out) reservation.output_rows = read_output(*operation, call);
    if (const std::optional<GpuLocation> location = gpu_location_of(call)) {
      place_on_gpu(*operation, *location);
      if (operation->signature.has_row_counts()) {
        const py::list results;
        reservation.gpu_results = results;
        gpu_results_.expect(*operation, call.inputs, results);
      }
    }
    in_flight_.submit(reservation, call.originals, when);
  } catch (const std::exception&) {
    const bool named = PyUnicode_Check(call.name.ptr()) && PyUnicode_GetLength(call.name.ptr()) > 0;
    if (!named && !is_message(call.kind)) target.registry().reject(call.set.key, call_site());
    throw;
  }
}

// Calls body(interrupted) without the GIL. Returns whether no signal handler raised.
template <typename Body>
bool Session::interruptibly(Body body) const {
  struct Signals {
    PyThreadState* thread;
    bool raised;
  } signals{.thread = nullptr, .raised = false};
  without_gil([&](PyThreadState* thread) {
    signals.thread = thread;
    body([this, &signals] {
      if (PyThread_get_thread_ident() != main_thread_) return false;
      PyEval_RestoreThread(signals.thread);
      signals.raised = PyErr_CheckSignals() != 0;
      PyEval_SaveThread();
      return signals.raised;
    });
  });
  return !signals.raised;
}

void Session::leave_set(SetKey key, const std::string& how) {
  if (inherited()) return;
  const bool finished = interruptibly([&](const Engine::Interrupted& interrupted) {
    engine_->leave_set(key, how, interrupted);
    gpus_->await_aborts();
  });
  if (!finished) throw py::error_already_set();
}

void Session::note_waiter(Operation& operation) const {
  const unsigned long thread = PyThread_get_thread_ident();
  const bool listens =
      is_message(operation.signature.kind) && thread != main_thread_ && thread != first_thread_;
  operation.has_listener.store(listens, std::memory_order_relaxed);
}

bool Session::wait(Operation& operation, bool until_launched) {
  Engine& target = engine_to_drive();
  // Giving up the GIL can cost a whole switch interval, which a finished operation need not pay.
  if (operation.done() || target.try_at_once(operation)) return target.poll(operation);
  if (until_launched && operation.is_launched()) return true;
  note_waiter(operation);
  WaitOptions options{.serves_memory = true,
                      .answers_sync = static_cast<bool>(sync_request_handler()),
                      .until_launched = until_launched};
  while (true) {
    bool done = false;
    const bool undisturbed = interruptibly([&](const Engine::Interrupted& interrupted) {
      const auto waiter = operation.gpu && !until_launched ? gpus_->add_waiter() : nullptr;
      done = target.wait(operation, interrupted, options);
    });
    if (done || !undisturbed) return undisturbed;
    if (!allocate_gpu_results()) return false;
    if (!options.answers_sync || !target.registry().is_held_up(operation)) continue;
    const auto answered = py::reinterpret_steal<py::object>(
        PyObject_CallFunction(sync_request_handler().ptr(), "I", operation.set));
    if (!answered) return false;
    options.answers_sync = answered.ptr() == Py_True;
  }
}

bool Session::follow(const std::shared_ptr<Operation>& operation, cuda::Stream stream,
                     py::object tensors) {
  Engine& target = engine_to_drive();
  if (!operation->gpu || !target.has_background_thread()) return wait(*operation);
  target.launch_early();
  if (!wait(*operation, true)) return false;
  const bool is_new = !operation->gpu->is_followed.load();
  const std::shared_ptr<GpuWork> work = target.registry().follow(*operation);
  if (!work) return wait(*operation);
  // It may block, if the stream has much work queued.
  try {
    without_gil([&](auto) { work->hold_up(stream); });
  } catch (const std::exception&) {
    if (is_new) followed_.add(operation, std::move(tensors));
    throw;
  }
  if (is_new)
    followed_.add(operation, stream == operation->gpu->stream ? py::object() : std::move(tensors));
  return true;
}

void Session::finish_followed(bool if_unaware) {
  if (inherited()) return;
  while (const std::shared_ptr<Operation> running = followed_.running()) {
    if (!wait(*running)) throw py::error_already_set();
  }
  if (!followed_.has_failed() || (if_unaware && has_raised_loss_)) return;
  const std::shared_ptr<Operation> failed = followed_.take_failed();
  raise(*failed->failure,
        describe_call(*failed) +
            " failed on the GPU after it had returned, so its result and all that "
            "was computed from it are undefined: ");
}

bool Session::wait_unless_unmatched(Operation& operation, std::chrono::milliseconds patience) {
  Engine& target = engine_to_drive();
  bool done = false;
  const bool undisturbed = interruptibly([&](const Engine::Interrupted& interrupted) {
    uint64_t activity = target.registry().activity();
    auto deadline = Backoff::Clock::now() + patience;
    done = target.wait(operation, [&] {
      const uint64_t earlier = std::exchange(activity, target.registry().activity());
      if (activity != earlier || operation.state.load() != Operation::State::kPending) {
        deadline = Backoff::Clock::now() + patience;
      }
      return interrupted() || Backoff::Clock::now() > deadline;
    });
  });
  if (!undisturbed) throw py::error_already_set();
  return done;
}

void Session::wait_for(Operation& operation, double seconds) {
  Engine& target = engine_to_drive();
  note_waiter(operation);
  const Backoff::Clock::time_point start = Backoff::Clock::now();
  std::optional<Failure> timeout;
  const bool undisturbed = interruptibly([&](const Engine::Interrupted& interrupted) {
    target.wait(operation, [&] {
      const double waited = std::chrono::duration<double>(Backoff::Clock::now() - start).count();
      if (waited >= seconds) timeout = target.explain_timeout(operation, waited);
      return timeout || interrupted();
    });
  });
  if (!undisturbed) throw py::error_already_set();
  if (timeout && !operation.done()) raise(*timeout, "");
}

void Session::time_out(const Operation& operation, double waited) {
  Engine& target = engine_to_drive();
  without_gil([&](auto) { target.time_out(operation, waited); });
}

uint64_t Session::activity_of(const Operation& operation) {
  Engine& target = engine_to_drive();
  uint64_t activity = 0;
  without_gil([&](auto) { activity = target.activity_of(operation); });
  return activity;
}

uint64_t Session::await_completion(uint64_t seen, double seconds) {
  EventCount& completions = engine().registry().completions();
  const auto limit = std::chrono::duration<double>(seconds);
  without_gil([&](auto) {
    seen = completions.await(seen, std::chrono::duration_cast<std::chrono::nanoseconds>(limit));
  });
  return seen;
}

bool Session::poll(Operation& operation) {
  Engine& target = engine_to_drive();
  bool done = false;
  without_gil([&](auto) { done = target.poll(operation); });
  return done;
}

void Session::raise_if_failed(const Operation& operation) const {
  if (!operation.has_failed()) return;
  has_raised_loss_ |= operation.failure->kind != FailureKind::kMismatch;
  raise(*operation.failure, describe_call(operation) + " failed: ");
}

py::object Session::result(const InFlight::Reservation& reservation, const py::list& inputs) const {
  Operation& operation = *reservation.operation;
  raise_if_failed(operation);
  if (operation.signature.kind == Kind::kJoin) return py::int_(operation.last_joined);
  if (operation.signature.kind == Kind::kRecv) return py::int_(operation.source);
  if (!operation.signature.has_row_counts()) return py::none();
  py::list results;
  if (reservation.output_rows) {
    check_gathered_rows(operation, *reservation.output_rows);
    results.append(py::make_tuple(py::none(), operation.gathered.front().rows));
    return results;
  }
  for (size_t index = 0; index < operation.gathered.size(); ++index) {
    Gathered& gathered = operation.gathered[index];
    const TensorType& type = operation.signature.tensors[index];
    py::object result;
    if (!operation.gpu) {
      result = export_gathered(inputs[index], type, gathered);
    } else if (py::len(reservation.gpu_results) != 0) {
      result = reservation.gpu_results[py::int_(index)];
    } else {
      result = allocate_on_gpu(inputs[index], gathered_shape(type, gathered))[0];
    }
    results.append(py::make_tuple(result, gathered.rows));
  }
  operation.gathered.clear();
  return results;
}

py::object Session::run(const Call& call) {
  InFlight::Reservation reservation(in_flight_);
  submit(reservation, call, Wait::kNow);
  wait_or_abort(reservation);
  return result(reservation, call.inputs);
}

void Session::submit(InFlight::Reservation& reservation, Wait when) {
  Engine& target = engine_to_drive();
  const Operation& operation = *reservation.operation;
  try {
    in_flight_.submit(reservation, py::none(), when);
  } catch (const std::exception&) {
    if (!operation.name && !is_message(operation.signature.kind)) {
      target.registry().reject(operation.set, operation.site);
    }
    throw;
  }
}

void Session::run(InFlight::Reservation& reservation, bool follows) {
  submit(reservation, Wait::kNow);
  wait_or_abort(reservation, follows && reservation.operation->gpu);
  raise_if_failed(*reservation.operation);
}

// The operation goes on meanwhile, as an asynchronous one does. Returns what the observer raised.
std::exception_ptr Session::notify_wait(Operation& operation) {
  if (!current_observer()) return nullptr;
  const auto observer = py::reinterpret_borrow<py::object>(current_observer());
  poll(operation);
  try {
    observer("wait");
  } catch (const py::error_already_set&) {
    return std::current_exception();
  }
  return nullptr;
}

void Session::wait_or_abort(InFlight::Reservation& reservation, bool follows) {
  Operation& operation = *reservation.operation;
  // The engine uses the caller's tensors until the wait is over, so the error is held until then.
  const std::exception_ptr raised = notify_wait(operation);
  if (follows ? follow(reservation.operation, operation.gpu->stream, {}) : wait(operation)) {
    in_flight_.note_wait(reservation, true);
    if (raised) std::rethrow_exception(raised);
    return;
  }
  const py::error_already_set interruption;
  abort("was interrupted by " + encode_text(interruption.type().attr("__name__")) + " in " +
        describe_call(operation));
  engine().registry().release(operation);
  throw py::error_already_set(interruption);
}

void Session::abort(const std::string& how) {
  if (inherited()) return;
  without_gil([&](auto) { engine_->abort(how); });
}

void Session::shutdown(const std::string& how) {
  if (inherited()) return;
  // Draining calls MPI.
  if (only_thread_ != 0 && PyThread_get_thread_ident() != only_thread_) abort(how);
  const bool finished = interruptibly([&](const Engine::Interrupted& interrupted) {
    if (!engine_->shutdown(how, interrupted)) return;
    sockets_->close();
    gpus_->close();
  });
  followed_.sweep();
  if (!finished) throw py::error_already_set();
}

bool Session::write_timeline_to(int fd, std::string prefix) {
  Timeline& timeline = engine().registry().timeline();
  bool flushed = false;
  without_gil([&](auto) {
    flushed =
        timeline.write_to(fd < 0 ? Descriptor() : Descriptor::duplicate(fd), std::move(prefix));
  });
  return flushed;
}

void Session::raise(const Failure& failure, const std::string& context) const {
  const py::object type = errors_[py::cast(failure.kind)];
  const py::object error = type(decode_text(context + failure.message), failure.ranks);
  py::set_error(type, error);
  throw py::error_already_set();
}

}  // namespace hvd
