"""Refuses to match functions that threads run in a different order on each rank.

Functions with a key in common are matched in the order of their calls. When such a key passes from
one thread to another, the ranks therefore compare who has it now. They do so under that very key,
so that a peer which runs a function instead gets an error too, and does not wait.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from hvdlib._core.runtime import current_runtime
from hvdlib.tensorflow import _patches
from hvdlib.tensorflow._checks import comparison
from hvdlib.tensorflow._ops import eager, op_keys
from hvdlib.tensorflow._ops.op_keys import Key

_ADVICE = "give the collectives of each thread names of their own"


@dataclass
class _Use:
    thread: threading.Thread
    # Which worker takes a pool's task is a matter of chance, so each task counts as a new thread.
    task: int | None
    function: str
    is_running: bool = True


class _LatestUses(dict[Key, _Use]):
    """Of one job: a worker that joins an elastic run has no history, so its peers keep none."""


_lock = threading.Lock()
_task_numbers = itertools.count()


def _run(graph: tf.Graph, call: Callable[[], Any]) -> Any:
    keys = [key for key in op_keys.keys_in(graph) if key != op_keys.EVERY_KEY]
    if not keys or not eager.in_job() or not comparison.is_on():
        return call()
    use = _Use(threading.current_thread(), _pool_task(), graph.name)
    latest = current_runtime().state_of(_LatestUses)
    with _lock:
        earlier = {key: latest[key] for key in keys if key in latest}
        for (name, _), other in earlier.items():
            if other.is_running and other.thread is not use.thread:
                message = f"{name!r} is already in flight in thread {other.thread.name}; {_ADVICE}"
                raise tf.errors.InvalidArgumentError(None, None, message)
        latest.update(dict.fromkeys(keys, use))
    try:
        if passed := [key for key, other in earlier.items() if _is_other_thread(use, other)]:
            _compare(min(passed), use, earlier[min(passed)])
        return call()
    finally:
        use.is_running = False


def _pool_task() -> int | None:
    if threading.current_thread() is threading.main_thread():
        return None
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "concurrent.futures.thread":
            task = frame.f_locals.get("self")
            if hasattr(task, "future"):
                return int(vars(task).setdefault("_hvdlib_number", next(_task_numbers)))
        frame = frame.f_back
    return None


def _is_other_thread(use: _Use, other: _Use) -> bool:
    """This must not depend on timing, or only some ranks would compare."""
    return (use.thread, use.task) != (other.thread, other.task)


def _compare(key: Key, use: _Use, other: _Use) -> None:
    name, ranks = key
    empty = np.empty((0, zlib.crc32(ascii((use.function, _role(use, other))).encode())), np.uint8)
    try:
        comparison.greatest_now(empty, name, ranks)
    except tf.errors.FailedPreconditionError as error:
        message = (
            f"ranks disagree about the order in which threads run functions with {name!r}: here "
            f"{use.function} in {use.thread.name} follows {other.function} in {other.thread.name}; "
            f"{_ADVICE}"
        )
        raise tf.errors.FailedPreconditionError(None, None, message) from error


def _role(use: _Use, other: _Use) -> object:
    """What a peer can know of the thread, whose name may have another number there."""
    if use.task is not None:
        return "pool"
    if threading.main_thread() in (use.thread, other.thread) or other.task is not None:
        return use.thread is threading.main_thread()
    return "earlier" if _started(use.thread) < _started(other.thread) else "later"


def _started(thread: threading.Thread) -> int:
    """The kernel numbers threads in the order of their start."""
    return thread.native_id or 0


@functools.cache
def install() -> None:
    _patches.wrap_eager_calls(_run)
