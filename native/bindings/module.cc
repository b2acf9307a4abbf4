#include "bindings/tensorflow/module.h"

#include <pybind11/native_enum.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <csignal>
#include <cstdio>

#include "bindings/python/call_site.h"
#include "bindings/python/fast_path.h"
#include "bindings/python/handles.h"
#include "bindings/python/session.h"
#include "bindings/python/tensors.h"
#include "bindings/python/text.h"
#include "bindings/torch/module.h"
#include "engine/calling_threads.h"
#include "engine/operations/describe.h"

namespace py = pybind11;
using py::literals::operator""_a;

namespace hvd {
namespace {

std::vector<std::string> simd_levels() {
  std::vector<std::string> names;
  for (const Kernels* const kernels : usable_kernels()) names.emplace_back(kernels->name);
  return names;
}

// The caller keeps the memory alive.
uint64_t checksum(uintptr_t address, size_t bytes) {
  return checksum_of({std::bit_cast<const std::byte*>(address), bytes});
}

// A blocking allreduce of `own` and 1. The optimizer runs it on cold caches, where Python's general
// path would take several times as long.
std::array<int64_t, 2> sum_and_count(py::handle capsule, int64_t own, py::handle name,
                                     uint8_t role) {
  const BoundSet& set = BoundSet::in(capsule);
  std::array<int64_t, 2> sums{own, 1};
  auto* const data = reinterpret_cast<std::byte*>(sums.data());
  InFlight::Reservation reservation(set.session->in_flight());
  Operation& operation = *(reservation.operation = std::make_shared<Operation>());
  operation.signature.kind = Kind::kAllreduce;
  operation.signature.tensors = {{.dtype = DType::kInt64, .shape = {2}}};
  operation.role = static_cast<Role>(role);
  operation.buffers = {{.in = data, .out = data}};
  const py::int_ sum(static_cast<int>(ReduceOp::kSum));
  PythonArguments given;
  given.name = name;
  given.op = sum;
  read_arguments(operation, set.info, given);
  locate(operation, set.info.ranks.size());
  notify_observer("submit");
  set.session->run(reservation);
  return sums;
}

// These handlers run last-in first-out, so this one runs just before mpi4py's MPI_Finalize.
void limit_finalization() {
  Py_AtExit([] {
    constexpr unsigned kSeconds = 10;
    std::signal(SIGALRM, [](int) { _exit(1); });
    alarm(kSeconds);
  });
}

// Python prints an error of an exit handler, and then exits as if there had been none.
void fail_at_exit() {
  Py_AtExit([] {
    std::ignore = std::fflush(nullptr);
    _exit(1);
  });
}

std::vector<py::str> pending_operations(const Session& session) {
  std::vector<py::str> lines;
  for (const auto& operation : session.engine().registry().snapshot().outstanding) {
    lines.push_back(decode_text(describe_name(*operation) + ": " + describe(operation->signature) +
                                ", at " + text_of(operation->site)));
  }
  return lines;
}

void bind_enums(py::module_& module) {
  py::native_enum<Kind>(module, "Kind", "enum.IntEnum")
      .value("ALLREDUCE", Kind::kAllreduce)
      .value("ALLGATHER", Kind::kAllgather)
      .value("BROADCAST", Kind::kBroadcast)
      .value("ALLTOALL", Kind::kAlltoall)
      .value("REDUCESCATTER", Kind::kReducescatter)
      .value("BARRIER", Kind::kBarrier)
      .value("JOIN", Kind::kJoin)
      .value("REDUCE", Kind::kReduce)
      .value("GATHER", Kind::kGather)
      .value("SCATTER", Kind::kScatter)
      .value("SEND", Kind::kSend)
      .value("RECV", Kind::kRecv)
      .finalize();
  py::native_enum<Role>(module, "Role", "enum.IntEnum")
      .value("PROGRAM", Role::kProgram)
      .value("ADAPTER", Role::kAdapter)
      .value("SYNC_REQUEST", Role::kSyncRequest)
      .value("TRANSFER", Role::kTransfer)
      .finalize();
  py::native_enum<FailureKind>(module, "FailureKind", "enum.Enum")
      .value("MISMATCH", FailureKind::kMismatch)
      .value("PEER_LOST", FailureKind::kPeerLost)
      .value("STALL", FailureKind::kStall)
      .value("ABORTED", FailureKind::kAborted)
      .finalize();
}

// For callers that need an answer before they have an operation.
void bind_argument_checks(py::module_& module) {
  module.def("check_name", [](py::handle name) { read_name(name); });
  module.def("checked_op", [](py::handle op) { return static_cast<int>(checked_op(read_op(op))); });
  module.def("checked_factor", &read_factor);
  module.def("check_adasum", [](Kind kind, bool on_global_set, const std::vector<int>& ranks) {
    check_adasum(kind, on_global_set, ranks);
  });
  module.def("check_output", py::overload_cast<py::handle, py::handle>(&check_output));
  module.def("overwrites", [](uint8_t kind, py::handle tensor, py::handle out) {
    return overwrites(static_cast<Kind>(kind), bytes_of(tensor), bytes_of(out));
  });
  module.def("scattered_shape", [](std::vector<int64_t> shape, py::handle set) {
    return py::tuple(py::cast(scattered_shape(std::move(shape), BoundSet::in(set).info)));
  });
}

void bind_fast_path(py::module_& module) {
  py::class_<PlainTensors, std::shared_ptr<PlainTensors>>(module, "PlainTensors")
      .def("is_plain", &PlainTensors::is_plain);
  module.def("plain_arrays", &plain_arrays, "to_capsules"_a = false);
  module.def("plain_torch_tensors", [](const py::kwargs& torch) {
    return plain_torch_tensors({.tensor_type = torch["tensor_type"],
                                .parameter_type = torch["parameter_type"],
                                .exchange = torch["exchange"],
                                .to_dlpack = torch["to_dlpack"],
                                .from_dlpack = torch["from_dlpack"],
                                .empty_like = torch["empty_like"],
                                .is_grad_enabled = torch["is_grad_enabled"],
                                .is_tracing = torch["is_tracing"],
                                .forward_ad = torch["forward_ad"],
                                .increment_versions = torch["increment_versions"],
                                .write_back = torch["write_back"]});
  });
  module.def("fast_path", &make_fast_path);
}

void bind_handles(py::module_& module) {
  // torch.compile warns of a native function, but not of a native object's method.
  struct Handles {};
  py::class_<Handles>(module, "Handles")
      .def(py::init())
      .def("poll", [](py::handle /*self*/, py::handle handle) { return poll_handle(handle); })
      .def("synchronize",
           [](py::handle /*self*/, py::handle handle) { return synchronize_handle(handle); })
      .def("follow", [](py::handle /*self*/, py::handle handle, uintptr_t stream) {
        return synchronize_handle(handle, std::bit_cast<cuda::Stream>(stream));
      });
  module.def("drop_handle", &drop_handle);
  module.def("expire_handles", &expire_handles);
  module.def("set_abandoned_handle_handler", &set_abandoned_handle_handler);
}

void bind_options(py::module_& module) {
  py::class_<SessionOptions>(module, "Options")
      .def(py::init([](int rank, std::vector<int> hosts, std::map<size_t, int> links,
                       std::string simd, size_t fusion_threshold, size_t cache_capacity,
                       bool compare_sites, std::tuple<double, double, double> stall_seconds,
                       bool oversubscribed, unsigned long main_thread) {
             SessionOptions options;
             options.engine.rank = rank;
             options.engine.matching = {.fusion_threshold = fusion_threshold,
                                        .cache_capacity = cache_capacity};
             options.engine.stall = std::make_from_tuple<StallLimits>(stall_seconds);
             options.engine.compare_sites = compare_sites;
             options.engine.oversubscribed = oversubscribed;
             options.hosts = std::move(hosts);
             options.links = std::move(links);
             options.simd = std::move(simd);
             options.main_thread = main_thread;
             return options;
           }),
           "rank"_a, "hosts"_a, "links"_a, "simd"_a, "fusion_threshold"_a, "cache_capacity"_a,
           "compare_sites"_a, "stall_seconds"_a, "oversubscribed"_a, "main_thread"_a)
      .def("use_shm",
           [](SessionOptions& options, int memfd, std::vector<pid_t> pids, std::vector<int> heaps,
              size_t chunk_bytes, size_t cache_bytes, bool shares_cores, size_t cma_threshold) {
             options.memfd = memfd;
             options.pids = std::move(pids);
             options.heaps = std::move(heaps);
             options.tuning = {.sizes = {chunk_bytes, cache_bytes, shares_cores},
                               .cma_threshold = cma_threshold};
           })
      .def("watch_exits",
           [](SessionOptions& options, std::map<size_t, int> sockets) {
             options.engine.exit_sockets = std::move(sockets);
           })
      .def("connect_on_demand",
           [](SessionOptions& options, std::vector<int> listeners,
              std::vector<std::pair<std::string, uint16_t>> addresses, std::string tokens,
              SocketOptions for_liveness, SocketOptions for_transfers) {
             options.connector = {.listeners = std::move(listeners),
                                  .addresses = std::move(addresses),
                                  .tokens = std::move(tokens),
                                  .for_liveness = std::move(for_liveness),
                                  .for_transfers = std::move(for_transfers)};
           })
      .def("poll_for_peers",
           [](SessionOptions& options) { options.engine.peers_ring_doorbell = false; })
      .def_readwrite("nccl_paths", &SessionOptions::nccl_paths)
      .def_readwrite("in_order", &SessionOptions::in_order)
      .def("limit_threads", [](SessionOptions& options, unsigned long only_thread) {
        options.engine.background_thread = false;
        options.only_thread = only_thread;
      });

  py::class_<MpiLibrary>(module, "MpiLibrary")
      .def(py::init([](const std::string& path, MpiHandle byte, MpiHandle uint32, MpiHandle uint64,
                       MpiHandle float32, MpiHandle float64, MpiHandle sum, uintptr_t in_place) {
             return MpiLibrary(path, {byte, uint32, uint64, float32, float64, sum, in_place});
           }),
           "path"_a, "byte"_a, "uint32"_a, "uint64"_a, "float32"_a, "float64"_a, "sum"_a,
           "in_place"_a);
}

void bind_session(py::module_& module) {
  py::class_<Placement>(module, "Placement")
      .def(py::init<std::vector<int>, std::vector<int>, size_t>());

  py::class_<Session, std::shared_ptr<Session>>(module, "Session")
      .def(py::init<const SessionOptions&, py::dict>())
      .def("add_shm_set", &Session::add_shm_set)
      .def("add_mpi_set",
           [](Session& session, SetKey key, std::vector<int> ranks, size_t self,
              const MpiLibrary& mpi, MpiHandle job_comm, int tag, MpiHandle set_comm,
              const std::optional<Placement>& placement) {
             session.add_mpi_set(key, mpi, {job_comm, tag, set_comm, std::move(ranks), self},
                                 placement);
           })
      .def("reserve_memory", &Session::reserve_memory)
      .def("add_tcp_set", &Session::add_tcp_set)
      .def("remove_set", &Session::remove_set)
      .def("leave_set", [](Session& session, SetKey key,
                           py::handle how) { session.leave_set(key, encode_text(how)); })
      .def("abort_set", [](Session& session, SetKey key,
                           py::handle how) { session.abort_set(key, encode_text(how)); })
      .def("await_completion", &Session::await_completion)
      .def("finish_followed", &Session::finish_followed)
      .def("serve_gpu_results", &Session::serve_gpu_results)
      .def("note_completion",
           [](const Session& session) { session.engine().registry().completions().add(); })
      .def("has_ended", [](const Session& session) { return session.engine().has_ended(); })
      .def("exited_ranks", [](const Session& session) { return session.engine().exited_ranks(); })
      .def("bind_set",
           [](std::shared_ptr<Session> session, int id, SetKey key, std::vector<int> ranks,
              size_t index) {
             return py::capsule(
                 new BoundSet{std::move(session), {id, key, std::move(ranks), index}},
                 [](void* set) { delete static_cast<BoundSet*>(set); });
           })
      // These two read the Kind as the int that it also is, which saves a call of Python code.
      .def(
          "run",
          [](Session& session, py::handle set, uint8_t kind, py::handle name, py::list inputs,
             py::list outputs, py::handle detail, py::handle originals, bool has_out) {
            return session.run({BoundSet::in(set).info, static_cast<Kind>(kind), name,
                                std::move(inputs), std::move(outputs), detail, originals, has_out});
          })
      .def("submit",
           [](std::shared_ptr<Session> session, py::handle set, uint8_t kind, py::handle name,
              py::list inputs, py::list outputs, py::handle detail, py::handle originals,
              bool has_out, py::object finish, py::tuple arguments, bool writes) {
             return submit_with_handle(
                 std::move(session),
                 Call{BoundSet::in(set).info, static_cast<Kind>(kind), name, std::move(inputs),
                      std::move(outputs), detail, originals, has_out},
                 std::move(finish), std::move(arguments), writes);
           })
      .def("handles", &handles_of)
      .def("reject",
           [](const Session& session, SetKey set) {
             if (!session.inherited()) session.engine().registry().reject(set, call_site());
           })
      .def("check_memory",
           [](Session& session, py::handle layout, bool writes) {
             if (!session.inherited()) session.in_flight().check(layout, writes);
           })
      .def("write_timeline_to", &Session::write_timeline_to)
      .def("abort", [](Session& session, py::handle how) { session.abort(encode_text(how)); })
      .def("shutdown", [](Session& session, py::handle how) { session.shutdown(encode_text(how)); })
      .def("inherited", &Session::inherited)
      .def("broken", [](const Session& session) { return session.engine().broken(); })
      .def("stalled", [](const Session& session) { return session.engine().stalled(); })
      .def("status_requests",
           [](const Session& session) { return session.engine().status_requests(); })
      .def("pending_operations", &pending_operations);
}

}  // namespace
}  // namespace hvd

PYBIND11_MODULE(_native, module) {
  // A name in the message may hold a lone surrogate, which the default translation cannot decode.
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      if (error) std::rethrow_exception(std::move(error));
    } catch (const std::invalid_argument& invalid) {
      py::set_error(PyExc_ValueError, hvd::decode_text(invalid.what()));
    } catch (const hvd::Unsupported& unsupported) {
      py::set_error(PyExc_NotImplementedError, unsupported.what());
    }
  });
  hvd::bind_enums(module);
  hvd::bind_argument_checks(module);
  hvd::bind_fast_path(module);
  hvd::bind_handles(module);
  hvd::bind_options(module);
  hvd::bind_session(module);
  hvd::tf::bind(module);
  hvd::torch::bind(module);
  module.attr("TOKEN_BYTES_FOR_A_PEER") = hvd::Connector::kTokenBytesForAPeer;
  module.def("simd_levels", &hvd::simd_levels);
  module.def("checksum", &hvd::checksum);
  module.def("sum_and_count", &hvd::sum_and_count);
  module.def("nccl_version",
             [](const std::vector<std::string>& paths) { return hvd::load_nccl(paths).version; });
  module.def("shared_bytes", &hvd::shared_bytes);
  module.def("heap_descriptor", [] { return hvd::process_heap()->fd(); });
  module.def("set_sync_request_handler", &hvd::set_sync_request_handler);
  module.def("set_observer", &hvd::set_observer);
  module.def("fail_at_exit", &hvd::fail_at_exit);
  module.def("limit_finalization", &hvd::limit_finalization);
  module.def("set_stack_describer", &hvd::set_stack_describer);
  module.def("calling_threads", &hvd::CallingThreads::thread_ids);
  module.def("call_site", [] { return hvd::decode_text(hvd::text_of(hvd::call_site())); });
  module.def("add_library_folder",
             [](py::handle folder) { hvd::add_library_folder(hvd::encode_text(folder)); });
}
