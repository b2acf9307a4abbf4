"""What a rank's other threads and child processes are doing, once its main thread has ended."""

from __future__ import annotations

import gc
import inspect
import io
import multiprocessing
import os
import queue
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from _hvdbase.processes import find_process, process_tree
from hvdlib import _native

_COMMUNICATES = re.compile(
    r"(grouped_)?(allreduce|allgather|broadcast|alltoall|reducescatter)(_async)?_?"
    r"|(allgather|broadcast)_(object|parameters|optimizer_state|variables)|barrier|backward|fit"
)
# TensorFlow submits from threads of its own, on behalf of the one that runs the graph.
_COMMUNICATING_PACKAGES = ("hvdlib", "tensorflow", "keras", "tf_keras")
_SYSTEM_CALLS = {
    "x86_64": {"0": "read", "1": "write", "61": "wait4", "202": "futex"},
    "aarch64": {"63": "read", "64": "write", "260": "wait4", "98": "futex"},
}.get(os.uname().machine, {})


class Usage(NamedTuple):
    cpu_seconds: float
    written_bytes: int


def stack(frame: FrameType | None) -> list[FrameType]:
    """Innermost first."""
    return [each for each, _ in traceback.walk_stack(frame)] if frame else []


def where(frame: FrameType) -> tuple[str, str]:
    return frame.f_globals.get("__name__") or "", frame.f_code.co_name


def threads() -> list[threading.Thread]:
    """The program's own, less the main one."""
    return [
        thread
        for thread in threading.enumerate()
        if thread is not threading.main_thread() and not thread.name.startswith("hvdlib-")
    ]


def _stacks() -> Iterator[tuple[threading.Thread, list[FrameType]]]:
    frames = sys._current_frames()
    return ((thread, stack(frames.get(thread.ident or 0))) for thread in threads())


def may_communicate() -> bool:
    """Whether a living thread has used hvdlib, or runs code that names a collective."""
    callers = _native.calling_threads()
    for thread, frames in _stacks():
        if thread.native_id in callers:
            return True
        if any(where(frame)[0].partition(".")[0] in _COMMUNICATING_PACKAGES for frame in frames):
            return True
        if any(map(_COMMUNICATES.fullmatch, _names_within_reach(frames))):
            return True
    return False


def _names_within_reach(frames: list[FrameType]) -> Iterator[str]:
    """In these frames' code, and in the functions and methods that it can call by name."""
    packages = {_package(frame.f_globals) for frame in frames}
    pending = [(f.f_code, f.f_globals, list(f.f_locals.values())) for f in frames]
    seen: set[CodeType] = set()
    collectives = _collectives()
    while pending:
        code, scope, values = pending.pop()
        if code in seen:
            continue
        seen.add(code)
        if _package(scope) in sys.stdlib_module_names:
            # A timer, a scheduler or a pool holds what it is going to call.
            values = _with_attributes([*values, *_queued(values)], ("function", "action", "fn"))
        else:
            yield from code.co_names
            pending += [(c, scope, values) for c in code.co_consts if isinstance(c, CodeType)]
            values = _with_attributes([*values, *map(scope.get, code.co_names)], code.co_names)
        for value in values:
            function = _function(value)
            yield collectives.get(id(function), "")
            if type(function) is not FunctionType:
                continue
            # Other libraries have their own uses for such words as broadcast and fit.
            package = _package(function.__globals__)
            is_library = package == "hvdlib" or "-packages" in function.__code__.co_filename
            if package in packages or not (is_library or package in sys.stdlib_module_names):
                owner = [value.__self__] if type(value) is MethodType else []
                enclosed = gc.get_referents(*function.__closure__ or ())
                reach = [*values, *owner, *enclosed]
                pending.append((function.__code__, function.__globals__, reach))


def _function(value: Any) -> Any:
    function = value.func if type(value) is partial else value
    return function.__func__ if type(function) is MethodType else function


def _collectives() -> dict[int, str]:
    """Their names by `id`, for a thread that has been handed one."""
    modules = filter(None, map(sys.modules.get, ("hvdlib", "hvdlib.torch", "hvdlib.tensorflow")))
    members = (member for module in modules for member in list(vars(module).items()))
    return {id(value): name for name, value in members if _COMMUNICATES.fullmatch(name)}


def _queued(values: list[Any]) -> list[Any]:
    """What a pool has yet to call, with each function once: there may be millions of tasks."""
    tasks = {}
    for held in gc.get_referents(*[each for each in values if type(each) is queue.SimpleQueue]):
        # Some versions of Python keep them in a list.
        for task in held if type(held) is list else [held]:
            if type(task).__module__ == "concurrent.futures.thread":
                # From Python 3.14, the function and its arguments are one tuple.
                call = task.task[0] if hasattr(task, "task") else vars(task).get("fn")
                function = _function(call)
                tasks[id(function.__code__ if type(function) is FunctionType else function)] = call
    return list(tasks.values())


def _package(scope: dict[str, Any]) -> str:
    return str(scope.get("__name__")).partition(".")[0]


def _with_attributes(values: list[Any], names: Sequence[str]) -> list[Any]:
    """As far as `self.trainer.step`. It runs none of the program's code."""
    found = {id(value): value for value in values}
    for _ in range(2):
        owners = [value for value in found.values() if type(value).__dictoffset__]
        named = (inspect.getattr_static(owner, name, None) for owner in owners for name in names)
        found |= {id(value): value for value in named}
    return list(found.values())


def blocked_state(awaits_children: bool) -> dict[str, Any] | None:
    """None unless every helper waits, with no timeout, for something that only a helper could do.

    Two equal results mean that none has run in between, and so that none ever will.
    """
    if sys._current_frames().keys() - {thread.ident for thread in threading.enumerate()}:
        return None  # A native library's thread is running Python.
    if signal.getitimer(signal.ITIMER_REAL)[0]:
        return None
    tasks = []
    for thread, frames in _stacks():
        if frames and where(frames[0]) == ("multiprocessing.connection", "_send"):
            if ("multiprocessing.queues", "_feed") not in map(where, frames):
                return None
            awaits_children = True
        elif not _waits_for_a_thread(frames):
            return None
        tasks.append(Path(f"/proc/self/task/{thread.native_id}"))
    try:
        children = [child.pid or 0 for child in multiprocessing.active_children()]
        for pid in process_tree(children) if awaits_children else []:
            own = list(Path(f"/proc/{pid}/task").iterdir())
            if not all(map(_waits_for_a_process, own)):
                return None
            tasks += own
        return {task.name: _field(task / "status", "voluntary_ctxt_switches") for task in tasks}
    except (OSError, ValueError):
        return None


def _waits_for_a_thread(frames: list[FrameType]) -> bool:
    if not frames or where(frames[0])[0] != "threading":
        return False
    # A library's native threads may complete a future.
    if any(where(frame)[0] == "concurrent.futures._base" for frame in frames):
        return False
    waits = (frame for frame in frames[:2] if frame.f_code.co_name in ("wait", "join"))
    return next((frame.f_locals.get("timeout", 0) is None for frame in waits), False)


def _waits_for_a_process(task: Path) -> bool:
    number, *arguments = (task / "syscall").read_text().split()
    call = _SYSTEM_CALLS.get(number)
    if call in ("read", "write"):
        descriptor = int(arguments[0], 16)
        return descriptor > 2 and os.readlink(task / f"fd/{descriptor}").startswith("pipe:")
    return call == "wait4" or (call == "futex" and int(arguments[3], 16) == 0)


def usage() -> Usage:
    """Of this process and its descendants so far, less the calling thread."""
    ticks = written = 0
    for pid in process_tree([os.getpid()]):
        ticks += process.cpu_ticks if (process := find_process(pid)) else 0
        try:
            written += _field(Path(f"/proc/{pid}/io"), "wchar")
        except (OSError, ValueError):
            continue
    return Usage(ticks / os.sysconf("SC_CLK_TCK") - time.thread_time(), written)


def flush_files() -> None:
    """Python never closes those that an abandoned thread holds. A pipe's flush might block."""
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(Exception):  # It may wrap anything, such as a closed gzip file.
                if os.path.isfile(each.fileno()):
                    each.flush()


def _field(path: Path, name: str) -> int:
    return int(path.read_text().partition(f"\n{name}:")[2].partition("\n")[0])
