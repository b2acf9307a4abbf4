#include "bindings/tensorflow/interrupts.h"

#include <atomic>
#include <csignal>

namespace py = pybind11;

namespace hvd::tf {
namespace {

std::atomic<void (*)(int)> pythons_handler{nullptr};
std::atomic<uint64_t> received{0};
PyObject* interrupt_check = nullptr;  // under the GIL, and never freed

void on_interrupt(int number) {
  pythons_handler.load()(number);
  received.fetch_add(1);
}

void install_handler() {
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  const auto handler = action.sa_handler;
  // NOLINTNEXTLINE(bugprone-signed-bitwise): POSIX makes these flags an int
  if ((action.sa_flags & SA_SIGINFO) != 0 || handler == SIG_DFL || handler == SIG_IGN) return;
  // Any handler but the first one seen may itself call this file's.
  void (*first)(int) = nullptr;
  if (!pythons_handler.compare_exchange_strong(first, handler) && first != handler) return;
  action.sa_handler = on_interrupt;
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace

void watch_interrupts() {
  Py_AddPendingCall(
      [](void*) {
        install_handler();
        return 0;
      },
      nullptr);
}

uint64_t interrupts() { return received.load(); }

bool holds_up_keyboard_interrupt() {
  const py::gil_scoped_acquire gil;
  try {
    return interrupt_check != nullptr && py::handle(interrupt_check)().cast<bool>();
  } catch (const py::error_already_set&) {
    return false;
  }
}

void set_interrupt_check(py::object check) { interrupt_check = check.release().ptr(); }

py::object deferring_interrupts(const py::object& method) {
  const py::cpp_function wrapper([method](const py::args& arguments, const py::kwargs& options) {
    const bool pending = PyOS_InterruptOccurred() != 0;  // which also takes it back
    PyObject* const result = PyObject_Call(method.ptr(), arguments.ptr(), options.ptr());
    if (pending) PyErr_SetInterrupt();
    if (result == nullptr) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  });
  return py::reinterpret_steal<py::object>(PyInstanceMethod_New(wrapper.ptr()));
}

}  // namespace hvd::tf
