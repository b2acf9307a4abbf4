"""Asynchronous operations, known to the program by number."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hvdlib import _native, _runtime
from hvdlib._errors import HorovodInternalError
from hvdlib._process_set import Binding


class _InFlight:
    """Holds the work, and through it the tensors, until the program synchronizes."""

    __slots__ = ("_arguments", "_finish", "_result", "binding", "work")

    def __init__(
        self,
        binding: Binding,
        work: _native.Work,
        finish: Callable[..., Any],
        arguments: tuple[Any, ...],
    ) -> None:
        self.binding = binding
        self.work = work
        self._finish: Callable[..., Any] | None = finish
        self._arguments = arguments
        self._result: Any = None

    def result(self) -> Any:
        """For work that is done."""
        if self._finish is not None:
            self._result = self._finish(*self._arguments, self.work.result())
            self._finish, self._arguments = None, ()
        return self._result

    def settle(self) -> bool:
        """Once the work is done, in-place results are where the program expects them."""
        if not self.work.poll():
            return False
        with suppress(HorovodInternalError):  # synchronize raises it
            self.result()
        return True


# Numbers are never reused, so those below `_first_valid` come from an earlier init.
_numbers = itertools.count(1)
_first_valid = 1
_in_flight: dict[int, _InFlight] = {}


def track(binding: Binding, work: _native.Work, finish: Callable[..., Any], *arguments: Any) -> int:
    """The result will be `finish(*arguments, work.result())`. A closure in their place would be
    many more objects for the garbage collector to visit while thousands are in flight."""
    handle = next(_numbers)
    _in_flight[handle] = _InFlight(binding, work, finish, arguments)
    return handle


def poll(handle: int) -> bool:
    """Whether `synchronize(handle)` would return, or raise, without waiting."""
    operation = _find(handle)
    if operation is None:
        raise ValueError(f"handle {handle!r} is unknown, or has already been synchronized")
    return operation.settle()


def synchronize(handle: int) -> Any:
    """Waits for the operation and returns its result; None for an unknown or spent handle."""
    operation = _find(handle)
    if operation is None:
        return None
    if _runtime.observer is not None:
        _runtime.observer("wait")
    operation.work.wait()
    return None if _in_flight.pop(handle, None) is None else operation.result()


def any_on(binding: Binding) -> bool:
    return any(operation.binding is binding for operation in list(_in_flight.values()))


def expire_all() -> None:
    """After shutdown, when no work is running any more."""
    global _first_valid
    _first_valid = next(_numbers)
    while _in_flight:
        with suppress(HorovodInternalError):  # in a forked child
            _in_flight.popitem()[1].settle()


def _find(handle: int) -> _InFlight | None:
    if not isinstance(handle, int):
        raise TypeError(f"a handle is the number that an async call returned, not {handle!r}")
    if 0 < handle < _first_valid:
        raise ValueError(f"handle {handle} belongs to an earlier init()")
    return _in_flight.get(handle)
