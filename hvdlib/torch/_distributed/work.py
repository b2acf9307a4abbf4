"""Calls in flight: torch's Work, its futures, and the thread that completes those."""

from __future__ import annotations

import math
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hvdlib import _native
from hvdlib._bootstrap.job import Job
from hvdlib.torch._distributed import c10d

_NO_LIMIT = timedelta(0)
_CHECK_SECONDS = 0.2  # for timeouts
_OVERLAPS_AFTER_A_MISS = 64


class Completer:
    """Completes the futures of one job, in the order of their calls. The engine's own thread moves
    the data meanwhile, so this one only sleeps."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._session = job.session
        self._overlaps_due = 0
        self._pending: dict[Work, None] = {}  # whoever removes one completes its future
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._stopping = False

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

    def add(self, work: Work) -> None:
        self._pending[work] = None
        with self._lock:
            if self._thread is None and not self._stopping:
                self._thread = threading.Thread(
                    target=self._run, name="hvdlib-futures", daemon=True
                )
                self._thread.start()

    def claim(self, work: Work) -> bool:
        return self._pending.pop(work, False) is None

    def catch_up(self) -> None:
        for work in list(self._pending):
            work.complete_future_if_due()

    def stop(self) -> None:
        """After the job has ended, and so all its calls."""
        with self._lock:
            self._stopping = True
        self._session.note_completion()
        if self._thread is not None and not self.is_own_thread():
            self._thread.join()
        self.catch_up()

    def _run(self) -> None:
        seen = 0
        while not self._stopping:
            self.catch_up()
            seen = self._session.await_completion(seen, _CHECK_SECONDS)


class _Future(torch.futures.Future[list[Tensor]]):
    work: Work | None = None  # until it is complete

    def wait(self) -> list[Tensor]:
        """Moves the data on this thread, where Ctrl-C and the search for deadlocks see the wait."""
        if (work := self.work) is not None:
            with suppress(dist.DistBackendError):  # which the future then holds
                work.wait()
        return super().wait()


@c10d.never_compiled
class Work(dist.Work):
    def __init__(
        self,
        native: _native.GroupWork | None,
        tensors: list[Tensor],
        completer: Completer,
        timeout: float,
        ranks: list[int] | None = None,
    ) -> None:
        """Without `native` it is done already. A message has the `ranks` of its group."""
        super().__init__()
        self._native = native
        self._tensors = tensors
        self._completer = completer
        self._ranks = ranks
        self._timeout = timeout or math.inf
        self._started = time.monotonic()
        self._futures: list[_Future] = []  # at most one

    def wait(self, timeout: timedelta = _NO_LIMIT) -> bool:
        """A call that outlasts `timeout` goes on, unlike one that outlasts its group's."""
        try:
            if self._native is not None:
                self._native.wait(timeout.total_seconds())
        finally:
            if self._futures and self._is_done():
                self._complete_future()
                # Another thread may be about to complete it.
                with suppress(Exception):
                    torch.futures.Future.wait(self._futures[0])
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if self._native is None:
            return True
        if self._ranks is None:  # A program may poll for a message as long as it likes.
            self._enforce_timeout()
        if not self._native.poll():
            return False
        with suppress(dist.DistBackendError):
            self.wait()
        return True

    def exception(self) -> Exception | None:
        try:
            if self._native is not None and self._native.is_done():
                self._native.wait(0)
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        if not self.is_completed():
            raise RuntimeError("the work is not complete; call wait() before result()")
        self.wait()
        return self._tensors

    def source_rank(self) -> int:
        source = -1 if self._native is None else self._native.source()
        if self._ranks is None or source < 0:
            raise RuntimeError("only a receive that has completed has a source rank")
        return self._ranks.index(source)

    _source_rank = source_rank

    def get_future(self) -> Any:
        # An exception that Python sets is a mere value to C++, unless a callback raises it.
        is_for_python = "get_future" in sys._getframe(1).f_code.co_names
        is_in_backward, native = c10d.is_in_backward(), self._native
        if is_in_backward and native is not None and all(each.is_cpu for each in self._tensors):
            self._completer.finish_if_faster(native)
        future = _Future()
        self._futures.append(future)
        if self._futures[0] is future:
            future.work = self
            self._watch(blocks=not is_for_python or is_in_backward)
        del self._futures[1:]
        return self._futures[0] if is_for_python else self._futures[0].then(_Future.value)

    def _watch(self, *, blocks: bool) -> None:
        self._completer.add(self)
        if self._completer.is_own_thread():
            # The callback that asks may go on to wait for the future, which nobody would complete.
            with suppress(dist.DistBackendError):
                self.wait()
        elif self._native is not None:
            self._native.watch(blocks)
        if self._is_done():
            self._complete_future()

    def complete_future_if_due(self) -> None:
        self._enforce_timeout()
        if self._is_done():
            self._complete_future()

    def _is_done(self) -> bool:
        return self._native is None or self._native.is_done()

    def _enforce_timeout(self) -> None:
        """The engine does so only while a thread waits."""
        waited, native = time.monotonic() - self._started, self._native
        if waited > self._timeout and native is not None and not native.is_matched():
            native.time_out(waited)

    def _complete_future(self) -> None:
        if not self._completer.claim(self):
            return
        future = self._futures[0]
        try:
            if (error := self.exception()) is None:
                future.set_result(self._tensors)
            else:
                future.set_exception(error)  # type: ignore[arg-type]
        finally:
            future.work = None
