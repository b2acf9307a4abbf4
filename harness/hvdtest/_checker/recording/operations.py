"""Asynchronous operations in flight."""

from __future__ import annotations

import gc
import sys
from _thread import get_ident
from collections.abc import Callable, Sequence
from typing import Any

from hvdtest._checker.recording.buffers import Guard
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._checker.recording.places import locate
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._shared import calls as c

# With so many in flight, those that the program has dropped are looked for.
_FIRST_SWEEP = 4096


class Operation:
    """`handle` is the object by which the program completes it.

    `delivery` has pairs of the program's memory and the copy that the library writes instead.
    """

    guards: Sequence[Guard | None] = ()
    delivery: Sequence[tuple[memoryview, memoryview]] = ()
    then: Callable[[], None] | None = None
    buffers: object = None
    is_matched = False  # It needs no other rank any more.

    def __init__(
        self,
        handle: Any,
        call: c.Call,
        comm: Communicator,
        guards: Sequence[Guard | None] = (),
        delivery: Sequence[tuple[memoryview, memoryview]] = (),
    ) -> None:
        self.handle, self.call, self.comm = handle, call, comm
        self.guards, self.delivery = guards, delivery
        self.thread = get_ident()


class Operations:
    """By the identity of their handles, which this keeps alive."""

    def __init__(self, recorder: Recorder, abandon: Callable[[Operation], None]) -> None:
        self.pending: dict[int, Operation] = {}
        self._recorder = recorder
        self._abandon = abandon
        self._sweep_at = _FIRST_SWEEP

    def add(self, operation: Operation) -> None:
        self.pending[id(operation.handle)] = operation
        if len(self.pending) >= self._sweep_at:
            self._sweep()
            self._sweep_at = max(_FIRST_SWEEP, 2 * len(self.pending))

    def complete(self, operation: Operation) -> None:
        if self.pending.pop(id(operation.handle), None) is not None:
            self.finish(operation)

    def finish(self, operation: Operation) -> None:
        for guard in operation.guards:
            if guard is not None and guard.has_changed():
                self.note_overwritten(operation.call)
                break
        for memory, copy in operation.delivery:
            memory[:] = copy
        if operation.then is not None:
            operation.then()

    def note_overwritten(self, call: c.Call) -> None:
        sites = locate(sys._getframe(1)).sites
        self._recorder.log(c.Overwritten(call, sites, self._recorder.origin.test))

    def end_test(self) -> bool:
        """Return whether a collective is left: one that the program refers to may yet complete."""
        self._sweep()
        test = self._recorder.origin.test
        if any(operation.call.origin.test == test for operation in list(self.pending.values())):
            gc.collect()
            self._sweep()
        return any(each.call.kind == c.COLLECTIVE for each in list(self.pending.values()))

    def _sweep(self) -> None:
        operations = list(self.pending.values())
        if not operations:
            return
        alone = _references(Operation(object(), operations[0].call, operations[0].comm))
        for operation in operations:
            if _references(operation) <= alone:
                self.pending.pop(id(operation.handle), None)
                self._abandon(operation)


def _references(operation: Operation) -> int:
    return sys.getrefcount(operation.handle)
