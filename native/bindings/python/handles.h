#pragma once

#include <pybind11/pybind11.h>

#include <map>
#include <memory>
#include <utility>

#include "bindings/python/session.h"

// Asynchronous operations, known to the program by number. All jobs of a process share the numbers,
// so a handle from an earlier `init` is recognised. Everything here needs the GIL.
namespace hvd {

// An operation that the program has yet to synchronize.
class Work {
 public:
  explicit Work(std::shared_ptr<Session> session)
      : session_(std::move(session)), reservation_(session_->in_flight()) {}
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  virtual ~Work();

  Session& session() const { return *session_; }
  InFlight::Reservation& reservation() { return reservation_; }
  Operation& operation() const { return *reservation_.operation; }
  // The engine may use this object's memory until the operation is done.
  void hold(pybind11::object inputs, pybind11::object outputs);
  // As Session::follow.
  bool follow(cuda::Stream stream);
  // For an operation that is done or followed. Raises its error, if it has one.
  pybind11::object result();
  // After that, whenever the tensors may be about to be used on another stream.
  virtual void join_stream() {}

 protected:
  const pybind11::object& inputs() const { return inputs_; }
  const pybind11::object& outputs() const { return outputs_; }

 private:
  // Runs at most once to its end, unless it lets another thread in.
  virtual pybind11::object finish() = 0;

  const std::shared_ptr<Session> session_;
  pybind11::object inputs_;
  pybind11::object outputs_;
  pybind11::object result_;
  InFlight::Reservation reservation_;
};

// Gives work that has been submitted its handle. If it `writes` a tensor of the program's, its
// result is made before that tensor is the program's again.
pybind11::object add_handle(std::shared_ptr<Work> work, bool writes);

// The general path. The result will be finish(*arguments, Session::result).
pybind11::object submit_with_handle(std::shared_ptr<Session> session, const Call& call,
                                    pybind11::object finish, pybind11::tuple arguments,
                                    bool writes);

// Null for a handle that is not in the table.
std::shared_ptr<Work> find_work(uint64_t handle);
bool poll_work(Work& work);
// Waits, and gives up the handle. Returns whether this call did so, rather than another.
// Given a stream, it follows the operation.
bool synchronize_work(Work& work, std::optional<cuda::Stream> stream = std::nullopt);

bool poll_handle(pybind11::handle handle);
// None for a handle that is unknown or spent.
pybind11::object synchronize_handle(pybind11::handle handle,
                                    std::optional<cuda::Stream> stream = std::nullopt);

// The set of each of the session's handles.
std::map<uint64_t, SetKey> handles_of(const Session& session);
// Forgets a handle without waiting, and raises what `synchronize` would have.
void drop_handle(uint64_t handle);
// handler(handle) must drop one that the program no longer refers to.
void set_abandoned_handle_handler(pybind11::object handler);
// From now on, the handles given out so far belong to an earlier job.
void expire_handles();

}  // namespace hvd
