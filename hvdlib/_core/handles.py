"""Asynchronous operations, known to the program by number."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Callable
from typing import Any

from hvdlib import _native
from hvdlib._base.errors import HorovodInternalError, MismatchError
from hvdlib._core import runtime as _runtime
from hvdlib._core.process_set import Binding
from hvdlib._core.warnings import warn_caller

# The memory that abandoned handles may hold before the oldest are dropped, and the least for one.
_ABANDONED_BYTES = 16 << 20
_HANDLE_BYTES = 4 << 10
# Python shares the objects of small numbers, and `_drop_abandoned` needs each handle's own.
_FIRST_NUMBER = 2000


class _InFlight:
    """Holds the work, and through it the tensors, until the program synchronizes."""

    __slots__ = ("_arguments", "_finish", "_result", "binding", "bytes", "work")

    def __init__(
        self,
        binding: Binding,
        work: _native.Work,
        finish: Callable[..., Any],
        arguments: tuple[Any, ...],
    ) -> None:
        self.binding = binding
        self.work = work
        self.bytes = max(work.input_bytes(), _HANDLE_BYTES)
        self._finish: Callable[..., Any] | None = finish
        self._arguments = arguments
        self._result: Any = None

    def result(self) -> Any:
        """For work that is done."""
        arguments, finish = self._arguments, self._finish  # another thread may clear both
        if finish is not None:
            self._result = finish(*arguments, self.work.result())
            self._finish, self._arguments = None, ()
        return self._result

    def abandon(self) -> None:
        try:
            if self.work.poll():
                self.result()
        except MismatchError as error:
            warn_caller(f"a handle was never synchronized, and would have raised: {error}")
        except HorovodInternalError:  # every later call raises it too
            pass


class _Copied(_InFlight):
    """Writes a tensor through a copy. Any thread's blocking call may write that back."""

    __slots__ = ("_lock",)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._lock = threading.RLock()

    def result(self) -> Any:
        with self._lock:
            return super().result()


# Numbers are never reused, so those below `_first_valid` come from an earlier init.
_numbers = itertools.count(_FIRST_NUMBER)
_first_valid = _FIRST_NUMBER
_last_dropped = 0
_bytes_until_sweep = _ABANDONED_BYTES
_in_flight: dict[int, _InFlight] = {}


def track(
    binding: Binding,
    work: _native.Work,
    finish: Callable[..., Any],
    arguments: tuple[Any, ...],
    in_place: bool,
    copied: bool,
) -> int:
    """The result will be `finish(*arguments, work.result())`. A closure in their place would be
    many more objects for the garbage collector to visit while thousands are in flight."""
    global _bytes_until_sweep
    operation = (_Copied if copied else _InFlight)(binding, work, finish, arguments)
    handle = next(_numbers)
    _in_flight[handle] = operation
    work.set_handle(handle, _write_back if in_place else None)
    _bytes_until_sweep -= operation.bytes
    if _bytes_until_sweep < 0:
        _drop_abandoned()
    return handle


def _write_back(handle: int) -> None:
    """Runs before the tensor is the program's again, after which nothing may touch it."""
    if (operation := _in_flight.get(handle)) is not None:
        try:  # noqa: SIM105, since `suppress` would double the cost
            operation.result()
        except HorovodInternalError:  # synchronize raises it
            pass


def _drop_abandoned() -> None:
    """Forgets finished operations whose handle the program no longer refers to. The latest stay,
    in case it has kept their numbers in another form."""
    global _bytes_until_sweep, _last_dropped
    _bytes_until_sweep = _ABANDONED_BYTES
    [(_, unreferenced)] = _reference_counts({next(_numbers): None})
    spared = 0
    for handle, references in reversed(_reference_counts(_in_flight)):
        if (operation := _in_flight.get(handle)) is None:
            continue
        if references > unreferenced or not operation.work.done():
            _bytes_until_sweep += operation.bytes  # so that sweeps cost a constant per handle
        elif spared < _ABANDONED_BYTES:
            spared += operation.bytes
        else:
            _last_dropped = max(_last_dropped, handle)
            operation.work.poll()
            if _in_flight.pop(handle, None) is not None:
                operation.abandon()


def _reference_counts(table: dict[int, Any]) -> list[tuple[int, int]]:
    handles = list(table)
    return list(zip(handles, list(map(sys.getrefcount, handles)), strict=True))


def poll(handle: int) -> bool:
    """Whether `synchronize(handle)` would return, or raise, without waiting."""
    operation = _find(handle)
    if operation is None:
        raise ValueError(f"handle {handle!r} is unknown, or has already been synchronized")
    return operation.work.poll()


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
        _in_flight.popitem()[1].abandon()


def _find(handle: int) -> _InFlight | None:
    if not isinstance(handle, int):
        raise TypeError(f"a handle is the number that an async call returned, not {handle!r}")
    operation = _in_flight.get(handle)
    if operation is None and _FIRST_NUMBER <= handle < _first_valid:
        raise ValueError(f"handle {handle} belongs to an earlier init()")
    if operation is None and _FIRST_NUMBER <= handle <= _last_dropped:
        raise ValueError(
            f"handle {handle} is spent, or its result was dropped because the program no longer "
            "referred to it; keep the object that the async call returned, not a copy of its value"
        )
    return operation
