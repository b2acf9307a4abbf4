#pragma once

#include "transport/doorbell.h"

// Python raises KeyboardInterrupt on its main thread, which cannot do so while it waits for a
// graph. So SIGINT is also noted here, and stays noted until that thread is back in the
// interpreter. A collective that holds it up for long is then aborted. Only the courier calls the
// last three.

namespace hvd::tf {

// Wakes the courier when it has nothing to drive. SIGINT rings it too.
Doorbell& courier_bell();

// Puts a handler in front of Python's, unless it is there.
void watch_interrupts();

bool interrupt_is_new();
// Takes the GIL if the interrupt is new.
void acknowledge_interrupts();
// Whether a KeyboardInterrupt has been waiting for the main thread since the previous call.
bool interrupt_is_held_up();

}  // namespace hvd::tf
