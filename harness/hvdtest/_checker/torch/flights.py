"""torch's asynchronous calls, from their start to their completion."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hvdtest._checker.recording import frames
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._checker.recording.operations import Operation, Operations
from hvdtest._checker.recording.recorder import VERDICTS, Recorder
from hvdtest._checker.torch import arguments, internals
from hvdtest._checker.torch.work import CheckedWork
from hvdtest._errors import is_secondary
from hvdtest._shared import calls as c

__tracebackhide__ = True

# A peer that leaves the test may destroy its group, before the controller can say what happened.
_WAIT_FOR_VERDICT = 2.0


class Flight:
    """Made before the call, and given its `work` after it.

    It does not refer to the program's handle, whose references tell whether that was dropped.
    """

    def __init__(
        self, recorder: Recorder, operations: Operations, comm: Communicator, call: c.Call
    ) -> None:
        self.work: Any = None
        self.results: list[Any] | None = None
        self.is_agreed: Callable[[], bool] = bool
        self._recorder, self._operations = recorder, operations
        self._operation = Operation(None, call, comm)
        self._storages: list[tuple[Tensor, int]] = []
        self._version: tuple[Tensor, int | None] | None = None
        self._is_over = False
        self._handle: Callable[[], Any] = lambda: None

    def guard(self, tensor: Tensor) -> None:
        """For one that the call only reads."""
        if (memory := arguments.memory(tensor)) is not None:
            self._storages.append((tensor, tensor.data_ptr()))
            self._operation.guards = [*self._operation.guards, self._recorder.copies.guard(memory)]

    def watch(self, tensor: Tensor) -> None:
        """For one that the library writes without torch's notice."""
        if tensor.layout == torch.strided and tensor.nbytes == tensor.untyped_storage().nbytes():
            self._version = (tensor, internals.version(tensor))

    def stand_ins(self, outputs: Any) -> Any:
        """Return `outputs` with copies of its tensors, whose values are delivered at completion."""
        tensors = list(arguments.tensors_in(outputs))
        memories = [arguments.memory(tensor) for tensor in tensors]
        if not tensors or any(memory is None for memory in memories):
            return outputs
        copies = {id(tensor): tensor.detach().clone() for tensor in tensors}
        for tensor in (*tensors, *copies.values()):
            self._storages.append((tensor, tensor.data_ptr()))
        pairs = zip(memories, (arguments.memory(copies[id(each)]) for each in tensors), strict=True)
        self._operation.delivery = [(own, copy) for own, copy in pairs if own and copy]
        for tensor in tensors:
            self.guard(tensor)
        self.results = tensors
        return _replaced(outputs, copies)

    def begin(self, work: Any, *, is_programs: bool) -> CheckedWork:
        """Only the program's own calls have to be completed: torch's may not be."""
        self.work = work
        handle = CheckedWork(self)
        if is_programs:
            self._handle = weakref.ref(handle)
            self._operations.add(Operation(handle, self._operation.call, self._operation.comm))
        return handle

    def wait(self, wait: Callable[[], Any]) -> Any:
        recorder, call = self._recorder, self._operation.call
        if self._is_over or not recorder.is_on:
            result = wait()
            self.complete()
            return result
        if recorder.reach:
            recorder.reach(c.LIBRARY_WAIT)
        try:
            if call.kind == c.COLLECTIVE:
                self._await_members()
            elif call.op == c.UNBUFFERED and recorder.holds:
                recorder.hold(self._operation.comm, call, bool, None, is_urgent=True, is_held=False)
            result = self._wait_in_library(wait)
        except Exception as error:
            if not isinstance(error, VERDICTS):
                recorder.waive(self._operation.comm, c.SEND)
            self._operation.comm.receives.pop(call.number if call.kind == c.RECEIVE else -1, None)
            self.hand_over()
            raise
        self.complete()
        return result

    def _await_members(self) -> None:
        comm, call = self._operation.comm, self._operation.call

        def is_ready() -> bool:
            return self.is_agreed() or bool(self.work.is_completed())

        if self._recorder.holds and not comm.is_waived and not is_ready():
            is_urgent = self._recorder.board is None
            self._recorder.hold(comm, call, is_ready, None, is_urgent=is_urgent, is_held=False)

    def _wait_in_library(self, wait: Callable[[], Any]) -> Any:
        """The controller ends this wait by having the peer make the missing call."""
        recorder, call = self._recorder, self._operation.call
        with recorder.waiting(*self._place_of_wait(), (call,), is_native=True) as waiting:
            try:
                result = wait()
            except RuntimeError as error:
                if recorder.holds and is_secondary(error):
                    recorder.poll(waiting, bool, None, until=_WAIT_FOR_VERDICT)
                raise
        waiting.raise_if_interrupted()
        return result

    def _place_of_wait(self) -> tuple[str, c.Sites]:
        call = self._operation.call
        return (
            ("wait", frames.sites(sys._getframe(1))) if self._handle() else (call.name, call.sites)
        )

    def note_incomplete(self) -> None:
        if self._recorder.schedule is not None:
            self._recorder.schedule.note_blocked()

    def hand_over(self) -> None:
        """Whatever completes it from now on is not seen."""
        self._operations.pending.pop(id(self._handle()), None)
        self._operation.guards, self._version = (), None

    def complete(self) -> None:
        if self._is_over:
            return
        self._is_over = True
        operation = self._operation
        if (call := operation.call).number in operation.comm.receives and call.kind == c.RECEIVE:
            source = internals.source_rank(self.work)
            self._recorder.log(operation.comm.match(call, source, call.tag))
        self._operations.pending.pop(id(self._handle()), None)
        if any(tensor.data_ptr() != address for tensor, address in self._storages):
            return
        if self._version is not None and internals.version(self._version[0]) != self._version[1]:
            operation.guards = ()
            self._operations.note_overwritten(call)
        self._operations.finish(operation)
        operation.guards, operation.delivery, self._storages = (), (), []


def _replaced(value: Any, copies: dict[int, Tensor]) -> Any:
    if isinstance(value, Tensor):
        return copies[id(value)]
    return [_replaced(member, copies) for member in value]
