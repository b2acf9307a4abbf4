"""Asynchronous operations, known to the program by number. The native module keeps the table."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from hvdlib import _native
from hvdlib._core import hooks
from hvdlib._core.warnings import warn_caller
from hvdlib._errors import HorovodInternalError, MismatchError

_handles = _native.Handles()


def poll(handle: int) -> bool:
    """Returns whether an asynchronous operation has finished, without waiting.

    If it has, `synchronize(handle)` returns or raises at once.

    Raises:
        ValueError: The handle is unknown, or has already been synchronized.
    """
    return _handles.poll(handle)


def synchronize(handle: int) -> Any:
    """Waits for an asynchronous operation, and returns its result or raises its error.

    It returns None for a handle that is unknown or has already been synchronized, as Horovod does.
    A handle from before a `shutdown` raises. A call that Ctrl-C has interrupted can be repeated.

    You need not synchronize every handle. A result is kept for as long as the program refers to the
    handle object, so keep that object and not a copy of its number. Of finished operations whose
    handles were dropped, only the latest 16 MiB of results are kept. If such an operation was a
    mismatch, the next use of its name or memory raises that error, and you get a warning when its
    result is discarded.
    """
    return _handles.synchronize(handle)


def follow(handle: int, stream: int) -> Any:
    """As `synchronize`, but for GPU tensors only the CUDA `stream` waits for the result.

    A failure after that is raised by the set's next collective, and by `finish_followed`.
    """
    return _handles.follow(handle, stream)


def finish_followed() -> None:
    """Waits for the operations that `follow` has left running, and raises if one has failed."""
    for session in hooks.sessions():
        session.finish_followed(False)


def once(finish: Callable[..., Any]) -> Callable[..., Any]:
    """For work that writes a tensor through a copy. Any thread's blocking call may write that
    back, and copying lets other threads run."""
    lock = threading.RLock()
    results: list[Any] = []

    def finish_once(*arguments: Any) -> Any:
        with lock:
            if not results:
                results.append(finish(*arguments))
            return results[0]

    return finish_once


def abandon_all(session: _native.Session) -> None:
    _native.expire_handles()
    abandon(session.handles())


def abandon(handles: Iterable[int]) -> None:
    with ExitStack() as remaining:  # A warning may be an error.
        for handle in handles:
            remaining.callback(_abandon, handle)


def _abandon(handle: int) -> None:
    try:
        _native.drop_handle(handle)
    except (MismatchError, ValueError) as error:  # the latter if `out` did not fit
        warn_caller(f"a handle was never synchronized, and would have raised: {error}")
    except HorovodInternalError:  # every later call raises it too
        pass


_native.set_abandoned_handle_handler(_abandon)
