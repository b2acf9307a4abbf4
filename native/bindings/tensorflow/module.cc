#include "bindings/tensorflow/module.h"

#include <pybind11/stl.h>

#include <tuple>
#include <utility>

#include "bindings/python/session.h"
#include "bindings/python/text.h"
#include "bindings/tensorflow/c_api.h"
#include "bindings/tensorflow/interrupts.h"
#include "bindings/tensorflow/job_state.h"
#include "bindings/tensorflow/ops.h"

namespace py = pybind11;

namespace hvd::tf {
namespace {

using SetFields = std::tuple<int, SetKey, std::vector<int>, std::optional<size_t>>;

// The session whose engine the current AsyncOpRunner uses. Only a thread with the GIL may let go of
// it.
std::shared_ptr<Session>& attached() {
  static auto* const session = new std::shared_ptr<Session>;
  return *session;
}

// Follows the session's shutdown.
void detach() {
  const std::shared_ptr<Session> session = std::exchange(attached(), nullptr);
  const std::shared_ptr<const JobState> job = current_job();
  set_current_job(nullptr);
  if (!job) return;
  PyThreadState* const thread = PyEval_SaveThread();
  job->runner->close();
  PyEval_RestoreThread(thread);
}

void attach(const std::shared_ptr<Session>& session, int rank, int local_rank, int local_size,
            const std::vector<SetFields>& sets) {
  if (attached() != session) detach();
  const std::shared_ptr<const JobState> earlier = current_job();
  JobState job{
      .runner = earlier
                    ? earlier->runner
                    : std::make_shared<AsyncOpRunner>(session->engine(), session->only_thread()),
      .rank_info = {.rank = rank, .local_rank = local_rank, .local_size = local_size, .sets = {}}};
  for (const SetFields& set : sets)
    job.rank_info.sets.push_back(std::make_from_tuple<ProcessSetInfo>(set));
  attached() = session;
  set_current_job(std::make_shared<const JobState>(std::move(job)));
}

}  // namespace

void bind(py::module_& module) {
  module.def("load_tensorflow", [](py::handle library) { load_api(encode_text(library)); });
  module.def("register_tensorflow_op",
             [](std::string name, std::optional<Kind> kind, std::vector<std::string> inputs,
                std::vector<std::string> outputs, std::vector<std::string> attributes) {
               register_op(
                   {std::move(name), std::move(inputs), std::move(outputs), std::move(attributes)},
                   kind);
             });
  module.def("attach_tensorflow", &attach);
  module.def("detach_tensorflow", &detach);
  module.def("set_interrupt_check", &set_interrupt_check);
  module.def("watch_interrupts", &watch_interrupts);
  module.def("deferring_interrupts", &deferring_interrupts);
}

}  // namespace hvd::tf
