"""Registers the ops, and keeps their kernels told about the job."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import functools
import inspect
import signal
import sys
import threading
from typing import Any

import tensorflow as tf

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
    _native.set_interrupt_check(holds_up_keyboard_interrupt)
    _watch_interrupts()
    _defer_interrupts(tf.errors.UnknownError)
    # Converting it would take seconds, and none of its branches depends on a tensor.
    _patches.exempt_from_autograph("hvdlib")
    hooks.runtime_listeners.append(_mirror)
    _mirror()


@functools.cache
def _register(name: str) -> str | None:
    """Returns any problem. TensorFlow aborts the process if an op is registered twice."""
    try:
        _native.register_tensorflow_op(name, *schema.OPS[name])
    except RuntimeError as error:
        return str(error)
    return None


def holds_up_keyboard_interrupt() -> bool:
    """Asked by the thread that waits for a graph's collective, after a SIGINT."""
    # A handler of the program's own may only want to stop after this step.
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return False
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is not None and frame.f_globals.get("__name__", "").startswith("tensorflow.")


def _watch_interrupts() -> None:
    """The native handler is put back, on the main thread, whenever the program sets its own."""
    set_handler = _signal.signal

    @functools.wraps(set_handler)
    def set_and_watch(number: int, handler: object, /) -> object:
        previous = set_handler(number, handler)
        if number == signal.SIGINT:
            _native.watch_interrupts()
        return previous

    _signal.signal = set_and_watch
    _native.watch_interrupts()


def _defer_interrupts(error_class: Any) -> None:
    """This error ends a graph's wait after Ctrl-C. TensorFlow makes it in native code, which turns
    a KeyboardInterrupt from within its `__init__` into a RuntimeError."""
    # No Python code may run first, yet pickling needs the signature. A cache of size 0 is a native
    # method that can carry one.
    method: Any = functools.lru_cache(0)(_native.deferring_interrupts(error_class.__init__))
    method.__signature__ = inspect.signature(error_class.__init__)
    error_class.__init__ = method


def _mirror() -> None:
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
