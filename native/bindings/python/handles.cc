#include "bindings/python/handles.h"

#include <algorithm>
#include <ranges>
#include <stdexcept>
#include <string>
#include <vector>

#include "bindings/python/text.h"

namespace py = pybind11;

namespace hvd {
namespace {

// The memory that abandoned handles may hold before the oldest are dropped, and the least for one.
constexpr int64_t kAbandonedBytes = size_t{16} << 20;
constexpr size_t kHandleBytes = size_t{4} << 10;
// Python shares the objects of small numbers, and `drop_abandoned` needs each handle's own.
constexpr uint64_t kFirstHandle = 2000;

struct Handle {
  py::object number;  // as the program got it
  std::shared_ptr<Work> work;
  int64_t bytes;
};

struct HandleTable {
  std::map<uint64_t, Handle> open;
  uint64_t next = kFirstHandle;
  uint64_t first_valid = kFirstHandle;
  uint64_t last_dropped = 0;
  int64_t bytes_until_sweep = kAbandonedBytes;
  py::object on_abandoned;
};

HandleTable& handle_table() {
  // Never destroyed, because the interpreter is gone by then.
  static auto* const instance = new HandleTable;
  return *instance;
}

// Null if the handle is unknown. Throws if there is more to say about it.
std::shared_ptr<Work> work_of(py::handle handle) {
  if (!PyLong_Check(handle.ptr())) {
    throw py::type_error("a handle is the number that an async call returned, not " +
                         encode_text(py::repr(handle)));
  }
  int overflow = 0;
  const auto number = static_cast<uint64_t>(PyLong_AsLongLongAndOverflow(handle.ptr(), &overflow));
  if (std::shared_ptr<Work> work = find_work(number)) return work;
  const std::string subject = "handle " + std::to_string(number);
  if (number >= kFirstHandle && number < handle_table().first_valid) {
    throw std::invalid_argument(subject + " belongs to an earlier init()");
  }
  if (number >= kFirstHandle && number <= handle_table().last_dropped) {
    throw std::invalid_argument(
        subject +
        " is spent, or its result was dropped because the program no longer referred to it; keep "
        "the object that the async call returned, not a copy of its value");
  }
  return nullptr;
}

// Runs before the tensor is the program's again, after which nothing may touch it. An error of the
// operation, or an `out` that does not fit, is for `synchronize` to raise.
void write_back(uint64_t handle) {
  const std::shared_ptr<Work> work = find_work(handle);
  if (!work || work->operation().has_failed()) return;
  try {
    work->result();
    work->join_stream();
  } catch (const std::invalid_argument&) {
    return;
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_ValueError)) throw;
  }
}

int64_t bytes_held_by(const Operation& operation) {
  size_t bytes = 0;
  for (size_t index = 0; index < operation.buffers.size(); ++index) {
    bytes += std::max(operation.input_bytes(index), operation.buffers[index].out_bytes);
  }
  return static_cast<int64_t>(std::max(bytes, kHandleBytes));
}

// Forgets finished operations whose handle the program no longer refers to. The latest stay, in
// case it has kept their numbers in another form.
void drop_abandoned() {
  HandleTable& table = handle_table();
  table.bytes_until_sweep = kAbandonedBytes;
  std::vector<uint64_t> abandoned;
  int64_t spared = 0;
  for (const auto& [number, handle] : table.open | std::views::reverse) {
    if (handle.number.ref_count() > 1 || !handle.work->operation().done()) {
      table.bytes_until_sweep += handle.bytes;  // so sweeps cost a constant for each handle
    } else if (spared < kAbandonedBytes) {
      spared += handle.bytes;
    } else {
      abandoned.push_back(number);
    }
  }
  for (const uint64_t number : abandoned) {
    table.last_dropped = std::max(table.last_dropped, number);
    table.on_abandoned(number);
  }
}

class GeneralWork final : public Work {
 public:
  GeneralWork(std::shared_ptr<Session> session, const Call& call, py::object finish,
              py::tuple arguments)
      : Work(std::move(session)),
        originals_(py::reinterpret_borrow<py::object>(call.originals)),
        finish_(std::move(finish)),
        arguments_(std::move(arguments)) {}

 private:
  py::object finish() override {
    return finish_(*arguments_, session().result(reservation(), inputs()));
  }

  const py::object originals_;  // keeps their addresses from being reused
  const py::object finish_;
  const py::tuple arguments_;
};

}  // namespace

// Freeing work can run any Python code, so the table never holds the last reference to it.
std::shared_ptr<Work> find_work(uint64_t handle) {
  const auto found = handle_table().open.find(handle);
  return found == handle_table().open.end() ? nullptr : found->second.work;
}

Work::~Work() {
  if (!inputs_ || operation().done() || session_->inherited()) return;
  if (operation().gpu && operation().gpu->is_followed.load()) return;
  // The engine may still use this memory. The table holds on to its work, so this is a last resort.
  inputs_.release();
  outputs_.release();
}

void Work::hold(py::object inputs, py::object outputs) {
  inputs_ = std::move(inputs);
  outputs_ = std::move(outputs);
}

bool Work::follow(cuda::Stream stream) {
  // The engine has the sizes of what the general path gathers until the operation is done.
  if (reservation_.gpu_results) return session_->wait(operation());
  return session_->follow(reservation_.operation, stream, py::make_tuple(inputs_, outputs_));
}

py::object Work::result() {
  if (!result_) result_ = finish();
  return result_;
}

py::object add_handle(std::shared_ptr<Work> work, bool writes) {
  HandleTable& table = handle_table();
  const uint64_t number = table.next++;
  const int64_t bytes = bytes_held_by(work->operation());
  py::object handle = py::int_(number);
  work->reservation().handle = number;
  if (writes) work->reservation().write_back = write_back;
  table.open.emplace_hint(table.open.end(), number, Handle{handle, std::move(work), bytes});
  table.bytes_until_sweep -= bytes;
  if (table.bytes_until_sweep < 0) drop_abandoned();
  return handle;
}

py::object submit_with_handle(std::shared_ptr<Session> session, const Call& call, py::object finish,
                              py::tuple arguments, bool writes) {
  auto work = std::make_shared<GeneralWork>(std::move(session), call, std::move(finish),
                                            std::move(arguments));
  work->session().submit(work->reservation(), call, Wait::kLater);
  work->hold(call.inputs, call.outputs);
  return add_handle(std::move(work), writes);
}

bool poll_work(Work& work) {
  if (!work.session().poll(work.operation())) return false;
  work.session().in_flight().end(work.reservation());
  return true;
}

// If the wait is interrupted, the operation goes on and can be waited for again.
bool synchronize_work(Work& work, std::optional<cuda::Stream> stream) {
  notify_observer("wait");
  if (!(stream ? work.follow(*stream) : work.session().wait(work.operation())))
    throw py::error_already_set();
  work.session().in_flight().note_wait(work.reservation(), false);
  return handle_table().open.erase(work.reservation().handle) != 0;
}

bool poll_handle(py::handle handle) {
  const std::shared_ptr<Work> work = work_of(handle);
  if (!work) {
    throw std::invalid_argument("handle " + encode_text(py::repr(handle)) +
                                " is unknown, or has already been synchronized");
  }
  return poll_work(*work);
}

py::object synchronize_handle(py::handle handle, std::optional<cuda::Stream> stream) {
  const std::shared_ptr<Work> work = work_of(handle);
  return work && synchronize_work(*work, stream) ? work->result() : py::none();
}

std::map<uint64_t, SetKey> handles_of(const Session& session) {
  std::map<uint64_t, SetKey> sets;
  for (const auto& [number, handle] : handle_table().open) {
    if (&handle.work->session() == &session) sets.emplace(number, handle.work->operation().set);
  }
  return sets;
}

void drop_handle(uint64_t handle) {
  const std::shared_ptr<Work> work = find_work(handle);
  if (!work) return;
  bool done = false;
  try {
    done = poll_work(*work);
  } catch (const std::exception&) {
    handle_table().open.erase(handle);
    throw;
  }
  if (handle_table().open.erase(handle) != 0 && done) work->result();
}

void set_abandoned_handle_handler(py::object handler) {
  handle_table().on_abandoned = std::move(handler);
}

void expire_handles() { handle_table().first_valid = handle_table().next; }

}  // namespace hvd
