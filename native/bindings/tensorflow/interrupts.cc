#include "bindings/tensorflow/interrupts.h"

#include <pybind11/pybind11.h>

#include <atomic>
#include <cerrno>
#include <csignal>

namespace py = pybind11;

namespace hvd::tf {
namespace {

enum class Interrupt { kNone, kPending, kOverdue };

Doorbell bell;
std::atomic<void (*)(int)> pythons_handler{nullptr};
std::atomic<bool> is_new{false};
std::atomic<Interrupt> state{Interrupt::kNone};

void on_interrupt(int number) {
  const int error = errno;
  pythons_handler.load()(number);
  is_new.store(true);
  bell.ring();
  errno = error;
}

// A handler of the program's own may only want to stop after this step.
bool raises_keyboard_interrupt() {
  try {
    const py::module_ signal = py::module_::import("signal");
    return signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"));
  } catch (const py::error_already_set&) {
    return false;
  }
}

int main_thread_is_back(void*) {
  state.store(Interrupt::kNone);
  return 0;
}

}  // namespace

Doorbell& courier_bell() { return bell; }

void watch_interrupts() {
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  const auto handler = action.sa_handler;
  if ((action.sa_flags & SA_SIGINFO) != 0 || handler == SIG_DFL || handler == SIG_IGN) return;
  // Any handler but the first one seen may itself call this file's.
  void (*first)(int) = nullptr;
  if (!pythons_handler.compare_exchange_strong(first, handler) && first != handler) return;
  action.sa_handler = on_interrupt;
  sigaction(SIGINT, &action, nullptr);
}

bool interrupt_is_new() { return is_new.load(); }

void acknowledge_interrupts() {
  if (!is_new.exchange(false)) return;
  const py::gil_scoped_acquire gil;
  if (!raises_keyboard_interrupt()) return;
  if (Py_AddPendingCall(main_thread_is_back, nullptr) == 0) state.store(Interrupt::kPending);
}

bool interrupt_is_held_up() {
  watch_interrupts();  // signal.signal() removes the handler
  Interrupt seen = Interrupt::kOverdue;
  if (state.compare_exchange_strong(seen, Interrupt::kNone)) return true;
  if (seen == Interrupt::kPending) state.compare_exchange_strong(seen, Interrupt::kOverdue);
  acknowledge_interrupts();
  return false;
}

}  // namespace hvd::tf
