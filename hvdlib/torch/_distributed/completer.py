"""The thread that completes futures, and so runs their callbacks."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Protocol

import torch

from hvdlib import _native
from hvdlib._bootstrap.job import Job

CHECK_SECONDS = 0.2  # for timeouts
_STUCK_SECONDS = 0.5
_JOIN_SECONDS = 10
_OVERLAPS_AFTER_A_MISS = 64


class Pending(Protocol):
    def complete_future_if_due(self) -> None: ...


def _start(target: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread


class Completer:
    """Completes the futures of one job as their calls end. The engine's own thread moves the data
    meanwhile, so this one only sleeps."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._session = job.session
        self._overlaps_due = 0
        self._pending: dict[Pending, None] = {}  # whoever removes one completes its future
        self._thread: threading.Thread | None = None
        self._supervisor: threading.Thread | None = None
        self._lock = threading.Lock()
        self._stopping = threading.Event()

    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def finish_if_faster(self, native: _native.GroupWork) -> None:
        """For a CPU bucket in `backward()`, where it cannot overlap with the pass.

        A peer may need this rank to go on before it comes to the call. So the wait is brief, and
        after one in vain the next buckets are not waited for."""
        if self._job.can_overlap(torch.get_num_threads(), range(self._job.size)):
            return
        if self._overlaps_due:
            self._overlaps_due -= 1
        elif not native.wait_unless_unmatched():
            self._overlaps_due = _OVERLAPS_AFTER_A_MISS

    def add(self, work: Pending) -> None:
        self._pending[work] = None
        with self._lock:
            if self._thread is None and not self._stopping.is_set():
                self._thread = _start(self._run, "hvdlib-futures")
                self._supervisor = _start(self._supervise, "hvdlib-futures-watch")

    def claim(self, work: Pending) -> bool:
        return self._pending.pop(work, False) is None

    def catch_up(self) -> None:
        for work in list(self._pending):
            work.complete_future_if_due()

    def stop(self) -> None:
        """After the job has ended, and so all its calls."""
        with self._lock:
            self._stopping.set()
        self._session.note_completion()
        self.catch_up()
        for thread in (self._supervisor, self._thread):
            if thread is not None and thread is not threading.current_thread():
                thread.join(_JOIN_SECONDS)  # A callback may never return.

    def _run(self) -> None:
        with self._lock:  # until `_thread` is set
            seen = 0
        while self.is_own_thread() and not self._stopping.is_set():
            self.catch_up()
            seen = self._session.await_completion(seen, CHECK_SECONDS)

    def _supervise(self) -> None:
        """A callback may wait for a future that only its own thread would complete. Another thread
        then takes over, though not from one that computes or waits in hvdlib: callbacks that start
        collectives must keep their order."""
        before = None
        while not self._stopping.wait(_STUCK_SECONDS):
            place = self._place_of_wait() if self._pending else None
            with self._lock:
                if place is not None and place == before and not self._stopping.is_set():
                    self._thread = _start(self._run, "hvdlib-futures")
            before = place

    def _place_of_wait(self) -> object:
        frame = sys._current_frames().get(getattr(self._thread, "ident", 0))
        if frame is None or frame.f_globals.get("__name__", "").startswith("hvdlib."):
            return None
        names = (frame.f_code.co_name, *frame.f_code.co_names)
        return (frame, frame.f_lasti) if any("wait" in name for name in names) else None
