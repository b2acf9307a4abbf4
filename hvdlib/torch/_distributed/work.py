"""Calls in flight: torch's Work, and its futures."""

from __future__ import annotations

import math
import sys
import time
from contextlib import suppress
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hvdlib import _native
from hvdlib.torch._distributed import c10d
from hvdlib.torch._distributed.completer import CHECK_SECONDS, Completer

_NO_LIMIT = timedelta(0)


def asks_for_future(caller: FrameType | None) -> bool:
    """Or else C++ does, to which an exception that Python sets is a mere value, unless a callback
    raises it. Autograd's threads for GPUs have no Python caller."""
    return caller is not None and "get_future" in caller.f_code.co_names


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
    _activity = 0
    _is_known_to_graphs = False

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
        self._active_at = self._checked_at = time.monotonic()
        self._futures: list[_Future] = []  # at most one
        if c10d.graphs_may_wait() and not any(tensor.is_sparse for tensor in tensors):
            self._is_known_to_graphs = True
            c10d.let_graphs_wait(self, tensors)

    def wait(self, timeout: timedelta = _NO_LIMIT) -> bool:
        """A call that outlasts `timeout` goes on, unlike one that outlasts its group's."""
        try:
            self._finish(timeout.total_seconds())
        finally:
            if self._futures and self._is_done():
                self._settle_future()
        if self._is_known_to_graphs:
            self._is_known_to_graphs = False
            c10d.wait_as_graph(self._tensors)
        return True

    def _finish(self, seconds: float) -> None:
        if self._native is not None:
            self._native.wait(seconds)

    def has_result(self, tensor: Tensor) -> bool:
        return any(each is tensor for each in self._tensors)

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
        is_for_python = asks_for_future(sys._getframe().f_back)
        is_in_backward, native = c10d.is_in_backward(), self._native
        if is_in_backward and native is not None and all(each.is_cpu for each in self._tensors):
            self._completer.finish_if_faster(native)
        if not is_for_python:
            if self._needs_typed_future():
                self.wait()
            if self._is_done() and self.is_success():
                return c10d.typed_future(self._tensors)
        future = _Future()
        self._futures.append(future)
        if self._futures[0] is future:
            future.work = self
            self._watch(blocks=not is_for_python or is_in_backward)
        del self._futures[1:]
        if self._is_done():
            self._settle_future()
        return self._futures[0] if is_for_python else self._futures[0].then(_Future.value)

    def _needs_typed_future(self) -> bool:
        """DDP's built-in FP16 hook takes no other, and only a complete one can be made."""
        return c10d.is_in_backward() and any(each.dtype == torch.float16 for each in self._tensors)

    def _watch(self, *, blocks: bool) -> None:
        self._completer.add(self)
        if self._completer.is_own_thread():
            # The callback that asks may go on to wait for the future, which nobody would complete.
            with suppress(dist.DistBackendError):
                self.wait()
        elif self._native is not None:
            self._native.watch(blocks)

    def _settle_future(self) -> None:
        self._complete_future()
        # Another thread may be about to complete it.
        with suppress(Exception):
            torch.futures.Future.wait(self._futures[0])

    def complete_future_if_due(self) -> None:
        self._enforce_timeout()
        if self._is_done():
            self._complete_future()

    def _is_done(self) -> bool:
        return self._native is None or self._native.is_done()

    def _enforce_timeout(self) -> None:
        """The engine does so only while a thread waits."""
        now, native = time.monotonic(), self._native
        if native is None or native.is_done() or now - self._checked_at < CHECK_SECONDS / 4:
            return
        self._checked_at = now
        if (activity := native.activity()) != self._activity:
            self._activity, self._active_at = activity, now
        elif now - self._active_at > self._timeout:
            native.time_out(now - self._active_at)

    def _complete_future(self) -> None:
        if not self._completer.claim(self):
            return
        future = self._futures[0]
        try:
            if (error := self.exception()) is None:
                future.set_result(self._tensors)
            else:
                c10d.fail_future(future, error)
        finally:
            future.work = None
