#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

// Python raises KeyboardInterrupt on its main thread, which cannot do so while it waits for a
// graph. So SIGINT is also counted here, for the sake of whoever can end that wait.

namespace hvd::tf {

// Has the main thread put a handler in front of Python's, unless it is there. Another thread could
// undo a change that the program makes meanwhile. signal.signal() removes the handler.
void watch_interrupts();
uint64_t interrupts();

// Whether a KeyboardInterrupt would have to wait for TensorFlow. Takes the GIL to ask `check`.
bool holds_up_keyboard_interrupt();
void set_interrupt_check(pybind11::object check);

// Wraps a method so that a SIGINT from before the call is handled after it, not within.
pybind11::object deferring_interrupts(const pybind11::object& method);

}  // namespace hvd::tf
