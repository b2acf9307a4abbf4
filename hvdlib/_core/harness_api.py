"""What a test harness needs in order to watch a job and recover it."""

from __future__ import annotations

from collections.abc import Callable

from hvdlib import _native
from hvdlib._core import hooks
from hvdlib._core.lifecycle import init, shutdown
from hvdlib._core.runtime import active_runtime
from hvdlib._core.warnings import add_library


def abort(reason: str) -> None:
    """Fails this rank's operations, and those of peers that need it. Any thread may call it."""
    if (session := _session()) is not None:
        session.abort(f"aborted: {reason}")


def is_broken() -> bool:
    """Whether this rank has aborted, or has heard that a peer left."""
    session = _session()
    return session is not None and session.broken()


def restart() -> None:
    """Shuts down, then calls `init` with the same arguments. Every rank calls it."""
    if (runtime := active_runtime()) is not None:
        shutdown()
        init(*runtime.init_arguments)


def pending_operations() -> list[str]:
    session = _session()
    return [] if session is None else session.pending_operations()


def process_set_ranks() -> list[list[int]]:
    """Of the registered sets, except the global one."""
    sets = {} if (runtime := active_runtime()) is None else runtime.process_sets
    return [list(process_set.ranks or ()) for set_id, process_set in sets.items() if set_id != 0]


def pass_over(package_file: str) -> None:
    """Errors then cite the line that called this package, which wraps the program's calls."""
    add_library(package_file)


def observe(callback: Callable[[str], None] | None) -> None:
    """Has `callback` called just before each "init", "submit", "wait" and "shutdown".

    A blocking call has been submitted by the time of its "wait". If the callback raises there, the
    call still completes before the error is passed on.
    """
    hooks.observer = callback
    _native.set_observer(callback)


def _session() -> _native.Session | None:
    runtime = active_runtime()
    return None if runtime is None or runtime.job.session.inherited() else runtime.job.session
