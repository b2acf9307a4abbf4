"""Registers the ops, and keeps their kernels told about the job."""

from __future__ import annotations

import functools
import signal

from hvdlib import _native
from hvdlib._core import hooks, queries
from hvdlib._core.process_set import binding_of
from hvdlib._core.runtime import active_runtime
from hvdlib.tensorflow import _patches
from hvdlib.tensorflow._ops import call_sites, schema


@functools.cache
def install() -> None:
    try:
        _native.load_tensorflow(_patches.LIBRARY)
    except RuntimeError as error:
        raise _patches.unsupported(str(error)) from None
    for name in schema.OPS:
        if (problem := _register(name)) is not None:
            raise _patches.unsupported(problem)
    call_sites.install()
    _native.set_interrupt_check(_holds_up_keyboard_interrupt)
    _patches.observe_signal_handlers(_on_new_handler)
    _native.watch_interrupts()
    # This error ends a graph's wait after Ctrl-C. TensorFlow makes it in native code, which turns
    # a KeyboardInterrupt from within its constructor into a RuntimeError.
    _patches.wrap_unknown_error(_native.deferring_interrupts)
    # Converting hvdlib would take seconds, and none of its branches depends on a tensor.
    _patches.exempt_from_autograph("hvdlib")
    hooks.runtime_listeners.append(_tell_kernels)
    _tell_kernels()


@functools.cache
def _register(name: str) -> str | None:
    """Returns any problem. TensorFlow aborts the process if an op is registered twice."""
    try:
        _native.register_tensorflow_op(name, *schema.OPS[name])
    except RuntimeError as error:
        return str(error)
    return None


def _holds_up_keyboard_interrupt() -> bool:
    """Asked by the thread that waits for a graph's collective, after a SIGINT."""
    # A handler of the program's own may only want to stop after this step.
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return False
    frame = _patches.main_thread_frame()
    return frame is not None and frame.f_globals.get("__name__", "").startswith("tensorflow.")


def _on_new_handler(number: int) -> None:
    """The native handler is put back, on the main thread, whenever the program sets its own."""
    if number == signal.SIGINT:
        _native.watch_interrupts()


def _tell_kernels() -> None:
    runtime = active_runtime()
    if runtime is None or runtime.job.session.inherited():
        _native.detach_tensorflow()
        return
    bindings = (binding_of(process_set) for process_set in runtime.process_sets.values())
    _native.attach_tensorflow(
        runtime.job.session,
        queries.rank(),
        queries.local_rank(),
        queries.local_size(),
        sorted((b.id, b.key, b.ranks, b.index) for b in bindings if b is not None),
    )
