"""What a program gets in the place of torch's `Work`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch.distributed as dist

from hvdtest._checker.torch import internals

__tracebackhide__ = True


class Flight(Protocol):
    """The checker's side of one call."""

    work: Any
    results: list[Any] | None  # The program's tensors, if the library writes copies of them.

    def wait(self, caller: FrameType | None) -> Any: ...
    def note_incomplete(self) -> None: ...
    def complete(self) -> None: ...
    def hand_over(self) -> None: ...


class DoneWork(dist.Work):
    """For a blocking function of torch's, which waits once more."""

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        return True


class CheckedWork(dist.Work):
    def __init__(self, flight: Flight) -> None:
        super().__init__()
        self.flight, self._work = flight, flight.work

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        if (args or kwargs) and any((*args, *kwargs.values())):  # It ends at its timeout.
            try:
                return self._work.wait(*args, **kwargs)
            finally:
                self.flight.complete() if self._work.is_completed() else self.flight.hand_over()
        return self.flight.wait(sys._getframe().f_back)

    def synchronize(self) -> None:
        self._work.synchronize()
        self.is_completed()

    def is_completed(self) -> bool:
        if done := bool(self._work.is_completed()):
            self.flight.complete()
        else:
            self.flight.note_incomplete()
        return done

    def result(self) -> Any:
        result = self._work.result()
        self.flight.complete()
        return self.flight.results or result

    def get_future(self) -> Any:
        future, flight = self._work.get_future(), self.flight
        flight.hand_over()
        if flight.results is None:
            return future

        def deliver(done: Any) -> Any:
            done.wait()
            flight.complete()
            return flight.results

        return future.then(deliver)


def _passed_on(name: str, *, hands_over: bool) -> Callable[..., Any]:
    def method(self: CheckedWork, *args: Any, **kwargs: Any) -> Any:
        members = vars(self)
        if hands_over:
            members["flight"].hand_over()
        return getattr(members["_work"], name)(*args, **kwargs)

    return method


for _name, _member in vars(dist.Work).items():
    if _name not in vars(CheckedWork) and not _name.startswith(("__", "_pybind", "unbox")):
        _hands_over = _name in ("get_future_result", "boxed", "block_current_stream")
        setattr(CheckedWork, _name, _passed_on(_name, hands_over=_hands_over))
for _member in (*vars(CheckedWork).values(), DoneWork.wait):
    if hasattr(_member, "__code__"):
        internals.never_compiled(_member)
