"""Keeps a rank whose main thread has ended from hanging its job.

Python then waits for the *helpers*: non-daemon threads, pools, and multiprocessing's children and
queues. It does so before the exit handler that leaves the job, and for ever if one never ends.
Python has no public hook before that wait, so this wraps `threading._shutdown`, which it calls by
name. To abandon the helpers, a signal interrupts the wait as Ctrl-C would, and the process then
exits in the usual way, with its handlers and its own status.
"""

from __future__ import annotations

import math
import multiprocessing
import multiprocessing.util  # Its exit handler, which waits for children, must run after hvdlib's.
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any

from hvdlib._bootstrap.identity import close_liveness_sockets
from hvdlib._core import hooks
from hvdlib._core.exit import background
from hvdlib._core.runtime import active_runtime
from hvdlib._errors import describe
from hvdlib._net.notices import MOST_SECONDS_FOR_HELPERS, WAITING_FOR_HELPERS

_FOR_THREADS = ("threading", "_shutdown")
_FOR_CHILDREN = ("multiprocessing.util", "_exit_function")
_CHILD_ENTRY = ("multiprocessing.process", "_bootstrap")
_WAITING_PACKAGES = ("threading", "multiprocessing", "selectors")
_SIGNAL = signal.SIGURG  # Ignored by default, so a late one does no harm.
_POLL_SECONDS = 0.2
_BLOCKED_SECONDS = 0.5
_GRACE_AFTER_FAILURE = 5.0
_ANNOUNCE_AFTER_FAILURE = 1.0
# Helpers are at work if they use this much of a core, or write this much in a period.
_WORKING_CPU_SHARE = 0.05
_WORKING_BYTES = 256  # More than the engine's own wake-ups.
_WORKING_BYTES_AFTER_FAILURE = 1 << 20

_rank_pid: int | None = None
_deadlock_seconds = 0.0
_finalizer: multiprocessing.util.Finalize[None] | None = None


class _AbandonedError(BaseException):
    pass


def watch(deadlock_seconds: float = 0.0) -> None:
    """Without `deadlock_seconds`, helpers are abandoned only after a failure or when blocked."""
    global _rank_pid, _deadlock_seconds, _finalizer
    if _rank_pid is None:
        wait_for_threads = vars(threading)["_shutdown"]

        def shutdown() -> None:
            if os.getpid() == _rank_pid:
                _on_main_thread_end(sys._getframe().f_back)
            wait_for_threads()

        vars(threading)["_shutdown"] = shutdown
    _rank_pid, _deadlock_seconds = os.getpid(), deadlock_seconds
    if multiprocessing.parent_process() and not (_finalizer and _finalizer.still_active()):
        _finalizer = multiprocessing.util.Finalize(None, _leave_if_raising, exitpriority=1000)


def _leave_if_raising() -> None:
    """Before Python 3.12.4, a child of multiprocessing waits for its own children first."""
    _, error, trace = sys.exc_info()
    # A fork inherits the error that its parent was handling.
    is_own = trace is not None and background.where(trace.tb_frame) == _CHILD_ENTRY
    if is_own and (not isinstance(error, SystemExit) or error.code):
        _leave("failed")


def _uncaught_error() -> BaseException | None:
    """pytest, `code` and the interactive prompt also leave errors there, and go on."""
    trace = getattr(sys, "last_traceback", None)
    if trace is None or trace.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return None
    return getattr(sys, "last_value", None)


def _leave(how: str) -> None:
    """`rank()` and the like go on working, for helpers and exit handlers."""
    close_liveness_sockets()
    if (runtime := active_runtime()) is not None:
        runtime.job.session.shutdown(how)
    for job in hooks.other_jobs[:]:
        job.session.shutdown(how)


def _on_main_thread_end(caller: FrameType | None) -> None:
    if multiprocessing.parent_process() is not None:
        # It may have to wait until its parent reads a queue, so ending it is left to the parent.
        if caller is not None and caller.f_locals.get("exitcode"):
            _leave("failed")
        return
    error = _uncaught_error()
    if threading.active_count() > 1 or multiprocessing.active_children():
        # Python 3.12.0 to 3.12.2 start no thread at this point.
        with suppress(RuntimeError, ValueError):
            _Watch(has_failed=error is not None).start()
    if error is not None:
        _leave(f"raised {describe(error)}")


def _awaited(wait: tuple[str, str]) -> str:
    threads = [each for each in background.threads() if not each.daemon]
    helpers = multiprocessing.active_children() if wait == _FOR_CHILDREN else threads
    return ", ".join(each.name for each in helpers) or "unread queues"


def _say(message: str) -> None:
    """Past `sys.stderr`, which the program may have replaced, or a helper may hold."""
    if sys.__stderr__ is not None:  # Otherwise descriptor 2 may be any file.
        with suppress(OSError):
            os.write(2, os.fsencode(f"{message}\n"))


def _handles_signals() -> bool:
    handlers = map(signal.getsignal, signal.valid_signals() - {_SIGNAL})
    return any(callable(each) and each is not signal.default_int_handler for each in handlers)


class _Watch:
    def __init__(self, has_failed: bool) -> None:
        self._has_failed = has_failed
        self._abandoned: tuple[str, str] | None = None  # The wait to interrupt.
        self._has_left = False
        self._announce_at = time.monotonic() + _ANNOUNCE_AFTER_FAILURE if has_failed else math.inf
        self._blocked_state: dict[str, Any] | None = None
        self._usage: background.Usage | None = None
        self._status_requests = 0
        self._began = time.monotonic()
        self._blocked_since = self._silent_since = self._idle_since = self._began
        self._report_unraisable = sys.unraisablehook

    def start(self) -> None:
        signal.signal(_SIGNAL, self._interrupt)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [_SIGNAL])
        threading.Thread(target=self._run, name="hvdlib-exit", daemon=True).start()

    def _run(self) -> None:
        main = threading.main_thread().ident or 0
        while True:
            time.sleep(_POLL_SECONDS)
            if (wait := self._wait_of(sys._current_frames().get(main))) is None:
                continue
            if wait != self._abandoned and (reason := self._reason_to_abandon(wait)):
                self._abandon(wait, reason)
            if wait == self._abandoned:
                signal.pthread_kill(main, _SIGNAL)
            elif time.monotonic() >= self._announce_at:
                self._announce_at = math.inf
                _say(WAITING_FOR_HELPERS + _awaited(wait))

    def _wait_of(self, frame: FrameType | None) -> tuple[str, str] | None:
        """Short of a failure, work within the wait, as in a finalizer, is no waiting."""
        functions = list(map(background.where, background.stack(frame)))
        is_working = functions and functions[0][0].partition(".")[0] not in _WAITING_PACKAGES
        if is_working and not self._has_failed:
            return None
        return next(
            (function for function in functions if function in (_FOR_THREADS, _FOR_CHILDREN)), None
        )

    def _reason_to_abandon(self, wait: tuple[str, str]) -> str:
        now, limit = time.monotonic(), _deadlock_seconds
        is_blocked = self._are_blocked(now, wait)
        if self._has_failed:
            is_over = is_blocked or now - self._began >= MOST_SECONDS_FOR_HELPERS
            is_over = is_over or self._were_idle(now, _GRACE_AFTER_FAILURE)
            return "the program has failed" if is_over else ""
        may_go_on = wait == _FOR_THREADS and not self._has_left and background.may_communicate()
        # A signal handler may be what wakes a thread to communicate, as for a last checkpoint.
        if is_blocked and not (may_go_on and _handles_signals()):
            return "nothing is left that could wake them"
        if not limit:
            return ""
        if may_go_on and not is_blocked:
            self._silent_since, self._usage = now, None
            return ""
        if self._is_awaited() and not self._has_left and now - self._silent_since >= limit:
            self._has_left = True
            _leave(
                f"ended its main thread, and no other has used hvdlib for {limit:g} s "
                "(HVDLIB_DEADLOCK_TIME_SECONDS)"
            )
        if self._were_idle(now, 2 * limit):
            return f"they have been idle for {2 * limit:g} s (twice HVDLIB_DEADLOCK_TIME_SECONDS)"
        return ""

    def _are_blocked(self, now: float, wait: tuple[str, str]) -> bool:
        state = background.blocked_state(awaits_children=wait == _FOR_CHILDREN)
        if state is None or state != self._blocked_state:
            self._blocked_state, self._blocked_since = state, now
        return now - self._blocked_since >= _BLOCKED_SECONDS

    def _is_awaited(self) -> bool:
        """Whether a peer in a long wait has asked after this rank since the last call."""
        before = self._status_requests
        if (runtime := active_runtime()) is not None:
            self._status_requests = runtime.job.session.status_requests()
        return self._status_requests != before

    def _were_idle(self, now: float, seconds: float) -> bool:
        """Assesses one period of that length after another."""
        if self._usage is not None and now - self._idle_since < seconds:
            return False
        before, after = self._usage, background.usage()
        self._usage, self._idle_since = after, now
        least = _WORKING_BYTES_AFTER_FAILURE if self._has_failed else _WORKING_BYTES
        if before is None or after.written_bytes - before.written_bytes >= least:
            return False
        cpu_share = (after.cpu_seconds - before.cpu_seconds) / seconds
        return self._has_failed or cpu_share < _WORKING_CPU_SHARE

    def _abandon(self, wait: tuple[str, str], reason: str) -> None:
        children = multiprocessing.active_children() if wait == _FOR_CHILDREN else []
        _say(f"hvdlib: the main thread has ended; not waiting for {_awaited(wait)}, since {reason}")
        background.flush_files()
        self._abandoned = wait
        self._blocked_state = None
        for child in children:
            child.kill()

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._abandoned is not None and self._wait_of(frame) == self._abandoned:
            sys.unraisablehook = self._hide_interruption
            raise _AbandonedError

    def _hide_interruption(self, unraisable: Any) -> None:
        if unraisable.exc_type is not _AbandonedError:
            self._report_unraisable(unraisable)
