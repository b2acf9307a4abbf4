"""Asynchronous operations, known to the program by number."""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from hvdlib import _native
from hvdlib._core import hooks
from hvdlib._core.warnings import warn_caller
from hvdlib._errors import HorovodInternalError, MismatchError

# The memory that abandoned handles may hold before the oldest are dropped, and the least for one.
_ABANDONED_BYTES = 16 << 20
_HANDLE_BYTES = 4 << 10
# Python shares the objects of small numbers, and `_drop_abandoned` needs each handle's own.
_FIRST_NUMBER = 2000
# Shared by all jobs of the process, so that a handle from an earlier `init` is recognised.
_numbers = itertools.count(_FIRST_NUMBER)


class _InFlight:
    """Holds the work, and through it the tensors, until the program synchronizes."""

    __slots__ = ("_arguments", "_finish", "_result", "bytes", "set_key", "work")

    def __init__(
        self,
        set_key: int,
        work: _native.Work,
        finish: Callable[..., Any],
        arguments: tuple[Any, ...],
    ) -> None:
        self.set_key = set_key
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
        except (MismatchError, ValueError) as error:  # the latter if `out` did not fit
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


class _ByHandle(dict[int, _InFlight]):
    """Unlike a plain dict, it can be referred to weakly."""


class HandleTable:
    """A job's asynchronous operations that the program has not synchronized yet."""

    def __init__(self) -> None:
        self._in_flight = _ByHandle()
        self._first_valid = next(_numbers)
        self._last_dropped = 0
        self._bytes_until_sweep = _ABANDONED_BYTES
        # Weak, because the garbage collector cannot see a cycle that passes through native work.
        self._write_back = partial(_write_back, weakref.ref(self._in_flight))

    def track(
        self,
        set_key: int,
        work: _native.Work,
        finish: Callable[..., Any],
        arguments: tuple[Any, ...],
        writes: bool,
        copied: bool,
    ) -> int:
        """The result will be `finish(*arguments, work.result())`. A closure in their place would be
        many more objects for the garbage collector to visit while thousands are in flight."""
        operation = (_Copied if copied else _InFlight)(set_key, work, finish, arguments)
        handle = next(_numbers)
        self._in_flight[handle] = operation
        work.set_handle(handle, self._write_back if writes else None)
        self._bytes_until_sweep -= operation.bytes
        if self._bytes_until_sweep < 0:
            self._drop_abandoned()
        return handle

    def poll(self, handle: int) -> bool:
        if not isinstance(handle, int) or (operation := self._in_flight.get(handle)) is None:
            self._refuse_if_invalid(handle)
            raise ValueError(f"handle {handle!r} is unknown, or has already been synchronized")
        return operation.work.poll()

    def synchronize(self, handle: int) -> Any:
        if not isinstance(handle, int) or (operation := self._in_flight.get(handle)) is None:
            self._refuse_if_invalid(handle)
            return None
        if hooks.observer is not None:
            hooks.observer("wait")
        operation.work.wait()
        return None if self._in_flight.pop(handle, None) is None else operation.result()

    def any_on(self, set_key: int) -> bool:
        return any(operation.set_key == set_key for operation in list(self._in_flight.values()))

    def abandon_all(self) -> None:
        while self._in_flight:
            self._in_flight.popitem()[1].abandon()

    def _refuse_if_invalid(self, handle: object) -> None:
        if not isinstance(handle, int):
            raise TypeError(f"a handle is the number that an async call returned, not {handle!r}")
        if _FIRST_NUMBER <= handle < self._first_valid:
            raise ValueError(f"handle {handle} belongs to an earlier init()")
        if _FIRST_NUMBER <= handle <= self._last_dropped:
            raise ValueError(
                f"handle {handle} is spent, or its result was dropped because the program no "
                "longer referred to it; keep the object that the async call returned, not a copy "
                "of its value"
            )

    def _drop_abandoned(self) -> None:
        """Forgets finished operations whose handle the program no longer refers to. The latest
        stay, in case it has kept their numbers in another form."""
        self._bytes_until_sweep = _ABANDONED_BYTES
        [(_, unreferenced)] = _reference_counts({next(_numbers): None})
        spared = 0
        for handle, references in reversed(_reference_counts(self._in_flight)):
            if (operation := self._in_flight.get(handle)) is None:
                continue
            if references > unreferenced or not operation.work.done():
                self._bytes_until_sweep += operation.bytes  # so sweeps cost a constant per handle
            elif spared < _ABANDONED_BYTES:
                spared += operation.bytes
            else:
                self._last_dropped = max(self._last_dropped, handle)
                operation.work.poll()
                if self._in_flight.pop(handle, None) is not None:
                    operation.abandon()


def _write_back(table: weakref.ref[_ByHandle], handle: int) -> None:
    """Runs before the tensor is the program's again, after which nothing may touch it."""
    if (handles := table()) is not None and (operation := handles.get(handle)) is not None:
        try:  # noqa: SIM105, since `suppress` would double the cost
            operation.result()
        except (HorovodInternalError, ValueError):  # synchronize raises it
            pass


def _reference_counts(table: dict[int, Any]) -> list[tuple[int, int]]:
    handles = list(table)
    return list(zip(handles, list(map(sys.getrefcount, handles)), strict=True))
