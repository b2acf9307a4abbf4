#include "bindings/torch/group.h"

#include <pybind11/chrono.h>
#include <pybind11/stl.h>

#include <bit>
#include <map>
#include <utility>

#include "bindings/python/call_site.h"
#include "bindings/python/calls.h"
#include "bindings/python/handles.h"
#include "bindings/python/operation_pool.h"
#include "bindings/python/plain_tensors.h"
#include "bindings/torch/group_call.h"

namespace py = pybind11;

namespace hvd::torch {
namespace {

class SubmittedCall final : public Work {
 public:
  SubmittedCall(std::shared_ptr<Session> session, py::object copy_back)
      : Work(std::move(session)), copy_back_(std::move(copy_back)) {}

  void join_stream() override {
    if (operation().gpu && !copy_back_.is_none()) copy_back_();
  }

 private:
  py::object finish() override {
    session().raise_if_failed(operation());
    if (!copy_back_.is_none()) copy_back_();
    return py::none();
  }

  const py::object copy_back_;
};

// Unlike a handle, it can be waited for again, and by several threads.
struct GroupWork {
  void wait(double seconds) const {
    if (seconds > 0) work->session().wait_for(work->operation(), seconds);
    synchronize_work(*work);
    work->result();
  }

  // Unlike `wait`, it leaves the end of a GPU operation to the stream.
  void follow(uintptr_t stream) const {
    const auto follower = std::bit_cast<cuda::Stream>(stream);
    const Operation& operation = work->operation();
    if (follower == operation.gpu->stream) {
      synchronize_work(*work, follower);
    } else if (!work->follow(
                   follower)) {  // Its memory stays reserved, to keep later calls in order.
      throw py::error_already_set();
    } else if (operation.has_failed()) {
      synchronize_work(*work);
    }
    work->session().raise_if_failed(work->operation());
    work->result();
  }

  // A thread will sleep until it ends. If the program is about to wait for that thread, it
  // `blocks`.
  void watch(bool blocks) const {
    Operation& operation = work->operation();
    operation.has_listener.store(!blocks);
    operation.waiters.fetch_add(1);
    operation.watched.store(true);
  }

  std::shared_ptr<Work> work;
  py::object handle;  // while this refers to it, the table does not take it for abandoned
};

class Group {
 public:
  // `ops` gives the engine's for torch's numbers.
  Group(py::handle set, std::shared_ptr<PlainTensors> library, std::map<int, uint8_t> ops,
        double seconds)
      : default_timeout(seconds),
        set_(BoundSet::in(set)),
        library_(std::move(library)),
        ops_(std::move(ops)) {}

  // A blocking allreduce of a list of one plain tensor. Returns false, having done nothing, for any
  // other call, valid or not.
  bool try_allreduce(py::handle tensors, int torch_op, std::chrono::duration<double> timeout) {
    const auto op = ops_.find(torch_op);
    if (!PyList_CheckExact(tensors.ptr()) || PyList_GET_SIZE(tensors.ptr()) != 1 ||
        op == ops_.end()) {
      return false;
    }
    const auto tensor = py::reinterpret_borrow<py::object>(PyList_GET_ITEM(tensors.ptr(), 0));
    InFlight::Reservation reservation(set_.session->in_flight());
    Operation& operation = *(reservation.operation = next_operation());
    Signature& signature = operation.signature;
    TensorType& type = signature.tensors.front();
    std::byte* data = nullptr;
    if (!library_->try_view(tensor, type, data)) return false;
    drop_unit_dimensions(type);
    signature.kind = Kind::kAllreduce;
    signature.op = static_cast<ReduceOp>(op->second);
    if (!why_undefined(signature.reduction(type.dtype, set_.info.ranks.size())).empty())
      return false;
    operation.set = set_.info.key;
    operation.buffers.front() = {.in = data, .out = data};
    operation.timeout = timeout.count() > 0 ? timeout.count() : default_timeout;
    locate(operation, set_.info.ranks.size());
    ++calls;
    notify_observer("submit");
    set_.session->run(reservation);
    return true;
  }

  // The tensors are torch's, or all in native form. The engine may then be given copies: the
  // program's `originals` are reserved with them, and `copy_back` runs at an asynchronous call's
  // end. Returns NotImplemented if it needs other tensors, and None once a blocking call is done.
  py::object call(uint8_t kind, const py::list& inputs, const py::list& outputs, uint8_t op,
                  int peer, int64_t tag, py::handle counts, double timeout, bool blocks,
                  py::handle originals, py::object copy_back) {
    // Taken out, in case another call starts meanwhile.
    std::vector<TensorView> views = std::move(views_);
    views.resize(inputs.size() + outputs.size());
    GroupCall given{.kind = static_cast<Kind>(kind),
                    .inputs = std::span(views).first(inputs.size()),
                    .outputs = std::span(views).last(outputs.size()),
                    .op = static_cast<ReduceOp>(op),
                    .peer = peer,
                    .tag = tag,
                    .counts = {}};
    if (!counts.is_none()) given.counts = counts.cast<std::vector<int64_t>>();
    const auto prepare = [&](InFlight::Reservation& reservation) {
      const bool is_ready = read(inputs, given.inputs) && read(outputs, given.outputs) &&
                            describe(given, inputs.empty() ? outputs : inputs, reservation);
      views_ = std::move(views);
      if (!is_ready) return false;
      reservation.operation->timeout = timeout;
      ++calls;
      if (originals.is_none()) return true;
      for (const py::handle layout : originals)
        reservation.also_writes.push_back(read_layout(layout));
      return true;
    };

    if (blocks) {
      InFlight::Reservation reservation(set_.session->in_flight());
      if (!prepare(reservation)) return py::reinterpret_borrow<py::object>(Py_NotImplemented);
      notify_observer("submit");
      set_.session->run(reservation, true);
      return py::none();
    }
    const bool copies = !copy_back.is_none();
    const auto work = std::make_shared<SubmittedCall>(set_.session, std::move(copy_back));
    if (!prepare(work->reservation())) return py::reinterpret_borrow<py::object>(Py_NotImplemented);
    py::object held_inputs = aliases(inputs);
    py::object held_outputs = aliases(outputs);
    notify_observer("submit");
    set_.session->submit(work->reservation(), Wait::kLater);
    work->hold(std::move(held_inputs), std::move(held_outputs));
    const GroupWork started{work, add_handle(work, copies)};
    handles_.push_back(started.handle);
    has_used_gpu_ |= work->operation().gpu != nullptr;
    if (handles_.size() >= sweep_at_) drop_unwaited();
    return py::cast(started);
  }

  // Waits until this rank's collectives have ended, however they do.
  void finish_collectives() const {
    for (const auto& [handle, key] : handles_of(*set_.session)) {
      const std::shared_ptr<Work> work = key == set_.info.key ? find_work(handle) : nullptr;
      if (!work || is_message(work->operation().signature.kind)) continue;
      if (!set_.session->wait(work->operation())) throw py::error_already_set();
    }
  }

  // Waits until its calls on GPUs have ended, and queues the copies of their results.
  void finish_gpu_calls() const {
    if (!has_used_gpu_) return;
    for (const auto& [handle, key] : handles_of(*set_.session)) {
      const std::shared_ptr<Work> work = key == set_.info.key ? find_work(handle) : nullptr;
      if (!work || !work->operation().gpu) continue;
      if (!set_.session->wait(work->operation())) throw py::error_already_set();
      poll_work(*work);
    }
  }

  // For an operation of the general path.
  static GroupWork adopt(py::object handle, double timeout) {
    std::shared_ptr<Work> work = find_work(handle.cast<uint64_t>());
    work->operation().timeout = timeout;
    return {std::move(work), std::move(handle)};
  }

  double default_timeout;  // seconds
  uint64_t calls = 0;

 private:
  // The table of handles would keep the latest, and the whole storage of each view.
  void drop_unwaited() {
    for (py::object& handle : std::exchange(handles_, {})) {
      const auto number = handle.cast<uint64_t>();
      const std::shared_ptr<Work> work = find_work(number);
      if (!work) continue;
      if (handle.ref_count() > 2 || !work->operation().done()) {
        handles_.push_back(std::move(handle));
      } else if (!work->operation().failure) {  // the table warns of those
        drop_handle(number);
      }
    }
    sweep_at_ = (2 * handles_.size()) + 4;
  }

  static bool is_native(py::handle tensor) {
    return is_capsule(tensor) || PyTuple_CheckExact(tensor.ptr());
  }

  bool read(const py::list& tensors, std::span<TensorView> views) const {
    for (size_t index = 0; index < views.size(); ++index) {
      const py::object tensor = tensors[index];
      auto& [type, data] = views[index];
      if (is_native(tensor)) {
        data = view_tensor(tensor, type);
      } else if (!library_->try_view(tensor, type, data)) {
        return false;
      }
    }
    return true;
  }

  bool describe(GroupCall& given, const py::list& tensors,
                InFlight::Reservation& reservation) const {
    // The pool's operations have one tensor.
    const bool has_one = given.inputs.size() == 1 && given.outputs.size() <= 1;
    reservation.operation = has_one ? next_operation() : std::make_shared<Operation>();
    Operation& operation = *reservation.operation;
    const std::optional<GpuLocation> gpu =
        tensors.empty() ? std::nullopt : gpu_location_of(tensors[0]);
    operation.signature.on_gpu = gpu.has_value();
    try {
      if (!describe_group_call(given, set_.info, operation, reservation.also_writes)) return false;
      if (gpu) set_.session->place_on_gpu(operation, *gpu);
    } catch (const std::invalid_argument&) {
      if (!is_message(given.kind))
        set_.session->engine().registry().reject(set_.info.key, call_site());
      throw;
    }
    locate(operation, set_.info.ranks.size());
    return true;
  }

  py::list aliases(const py::list& tensors) const {
    py::list held;
    for (const py::handle tensor : tensors) {
      held.append(is_native(tensor) ? py::reinterpret_borrow<py::object>(tensor)
                                    : library_->alias(tensor));
    }
    return held;
  }

  const BoundSet set_;
  const std::shared_ptr<PlainTensors> library_;
  const std::map<int, uint8_t> ops_;
  std::vector<py::object> handles_;
  size_t sweep_at_ = 0;
  bool has_used_gpu_ = false;      // in an asynchronous call
  std::vector<TensorView> views_;  // kept for their capacity
};

}  // namespace

void bind_group(py::module_& module) {
  py::class_<Group>(module, "Group")
      .def(py::init<py::handle, std::shared_ptr<PlainTensors>, std::map<int, uint8_t>, double>())
      .def_readwrite("timeout", &Group::default_timeout)
      .def_readwrite("calls", &Group::calls)
      .def("finish_collectives", &Group::finish_collectives)
      .def("finish_gpu_calls", &Group::finish_gpu_calls)
      .def("try_allreduce", &Group::try_allreduce)
      .def("call", &Group::call)
      .def_static("adopt", &Group::adopt);
  py::class_<GroupWork>(module, "GroupWork")
      .def("wait", &GroupWork::wait)
      .def("follow", &GroupWork::follow)
      .def("wait_unless_unmatched",
           [](const GroupWork& self) {
             return self.work->session().wait_unless_unmatched(self.work->operation(),
                                                               std::chrono::milliseconds(20));
           })
      .def("watch", &GroupWork::watch)
      .def("poll", [](const GroupWork& self) { return poll_work(*self.work); })
      .def("is_done", [](const GroupWork& self) { return self.work->operation().done(); })
      .def("activity",
           [](const GroupWork& self) {
             return self.work->session().activity_of(self.work->operation());
           })
      .def("source",
           [](const GroupWork& self) {
             const Operation& operation = self.work->operation();
             return operation.done() ? operation.source : -1;
           })
      .def("time_out", [](const GroupWork& self, double waited) {
        self.work->session().time_out(self.work->operation(), waited);
      });
}

}  // namespace hvd::torch
