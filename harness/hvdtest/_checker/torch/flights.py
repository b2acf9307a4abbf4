"""torch's asynchronous calls, from their start to their completion."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hvdtest._checker.recording import places
from hvdtest._checker.recording.board import Entry
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._checker.recording.operations import Operation, Operations
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._checker.recording.waits import VERDICTS, Waiting, always
from hvdtest._checker.torch import arguments, internals
from hvdtest._checker.torch.native_wait import await_verdict, wait_for_peer
from hvdtest._checker.torch.work import CheckedWork
from hvdtest._shared import calls as c

__tracebackhide__ = True

_MOST_DROPPED = 100


class Flights:
    """On backends other than Gloo, calls on one tensor run in order, and so may change it."""

    def __init__(self, recorder: Recorder, abandon: Callable[[Operation], None]) -> None:
        self.operations = Operations(recorder, self._drop)
        # Sends that are not on Gloo, by the address of their storage.
        self.guarded: weakref.WeakValueDictionary[int, Flight] = weakref.WeakValueDictionary()
        self.has_unseen_writes = False  # In this test.
        self._abandon = abandon
        # Collectives that the program has dropped, and that a barrier may yet complete.
        self._dropped: list[Operation] = []

    def note_use(self, args: list[Any]) -> None:
        """Of a call that may write its first argument."""
        if self.operations.pending and self.guarded:
            for tensor in arguments.tensors_in(args[1:2]):
                if flight := self.guarded.get(_address(tensor)):
                    flight.unguard()

    def collectives(self, comm: Communicator) -> list[Flight]:
        operations = [*self._dropped, *list(self.operations.pending.values())]
        own = (each for each in operations if each.comm is comm and each.call.kind == c.COLLECTIVE)
        return [operation.handle.flight for operation in own]

    def complete(self, flights: list[Flight]) -> None:
        """As a later barrier does on every backend. Call once all members have come to it."""
        for flight in flights:
            with contextlib.suppress(RuntimeError):  # The barrier will have it too.
                flight.work.wait()
            flight.complete()
        completed = set(flights)
        self._dropped = [each for each in self._dropped if each.handle.flight not in completed]

    def _drop(self, operation: Operation) -> None:
        if operation.call.kind != c.COLLECTIVE:
            self._abandon(operation)
        elif not (operation.handle.is_completed() and len(self._dropped) > _MOST_DROPPED):
            self._dropped.append(operation)

    def end_test(self) -> bool:
        """Return whether a collective is still in flight."""
        has_collectives = self.operations.end_test()
        dropped, self._dropped, self.has_unseen_writes = self._dropped, [], False
        for operation in dropped:
            self._abandon(operation)
        return has_collectives


def _address(tensor: Tensor) -> int:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else 0


class Flight:
    """Made before the call, and given its `work` after it.

    It does not refer to the program's handle, whose references tell whether that was dropped.
    """

    def __init__(
        self,
        recorder: Recorder,
        flights: Flights,
        comm: Communicator,
        call: c.Call,
        *,
        is_on_gloo: bool,
    ) -> None:
        self.work: Any = None
        self.results: list[Any] | None = None
        self.entry: Entry | None = None
        self.is_on_gloo = is_on_gloo
        self.earlier: list[Flight] = []  # Those that this barrier completes.
        self._recorder, self._flights, self._operations = recorder, flights, flights.operations
        self._operation = Operation(None, call, comm)
        self._storages: list[tuple[Tensor, int]] = []
        self._version: tuple[Tensor, int | None] | None = None
        self._is_over = False
        self._handle: Callable[[], Any] = lambda: None

    def protect(self, source: Tensor | None, args: list[Any], is_unnoticed: bool) -> None:
        """Prepare to find misuse. `args` are the method's, with the outputs after the group.

        `is_unnoticed` says that Gloo writes them without torch's notice.
        """
        is_settled = not (self._operations.pending or self._flights.has_unseen_writes)
        if source is not None and (self.is_on_gloo or is_settled):
            self._guard(source)
            if not self.is_on_gloo:
                self._flights.guarded[_address(source)] = self
        if not self.is_on_gloo or self._operation.call.kind == c.SEND:
            return
        if self._recorder.completes_late():
            args[1] = self._stand_ins(args[1])
        elif is_unnoticed:
            self._watch(args[1][0])

    def unguard(self) -> None:
        self._operation.guards, self._version = (), None

    def _guard(self, tensor: Tensor) -> None:
        """For one that the call only reads."""
        if (memory := arguments.memory(tensor)) is not None:
            self._storages.append((tensor, tensor.data_ptr()))
            self._operation.guards = [*self._operation.guards, self._recorder.copies.guard(memory)]

    def _watch(self, tensor: Tensor) -> None:
        """For one that the library writes without torch's notice."""
        if tensor.layout == torch.strided and tensor.nbytes == tensor.untyped_storage().nbytes():
            self._version = (tensor, internals.version(tensor))

    def _stand_ins(self, outputs: Any) -> Any:
        """Return `outputs` with copies of its tensors, whose values are delivered at completion."""
        tensors = list(arguments.tensors_in(outputs))
        memories = [arguments.memory(tensor) for tensor in tensors]
        if internals.has_dispatch_mode():  # It would see the copies being made.
            return outputs
        if not tensors or any(memory is None for memory in memories):
            return outputs
        copies = {id(tensor): tensor.detach().clone() for tensor in tensors}
        for tensor in (*tensors, *copies.values()):
            self._storages.append((tensor, tensor.data_ptr()))
        pairs = zip(memories, (arguments.memory(copies[id(each)]) for each in tensors), strict=True)
        self._operation.delivery = [(own, copy) for own, copy in pairs if own and copy]
        for tensor in tensors:
            self._guard(tensor)
        self.results = tensors
        return _replaced(outputs, copies)

    def begin(self, work: Any, *, is_programs: bool) -> Any:
        """Only the program's own calls have to be completed: torch's may not be."""
        if not isinstance(work, dist.Work):
            return work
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
                result = self._wait_for_all(wait)
            else:
                result = wait_for_peer(recorder, call, *self._where(), wait)
        except Exception as error:
            if not isinstance(error, VERDICTS):
                recorder.waive(self._operation.comm, c.SEND)
            if call.kind == c.RECEIVE:
                self._operation.comm.receives.pop(call.number, None)
            self.hand_over()
            raise
        self.complete()
        if recorder.made_up:
            recorder.stop_if_made_up(call)
        return result

    def _wait_for_all(self, wait: Callable[[], Any]) -> Any:
        recorder, entry = self._recorder, self.entry
        is_held = recorder.holds and not self._operation.comm.is_waived
        if is_held and entry and (entry.is_agreed() or recorder.waits.spin(entry.is_agreed)):
            recorder.count_instead(self._operation.call)
        elif is_held:
            with self._waiting() as waiting:
                asks = entry.is_undecidable if entry else always
                recorder.waits.poll(waiting, self._is_ready, None, asks=asks)
                if not (entry and entry.is_agreed()):  # Made-up data may overtake the verdict.
                    recorder.catch_up()
                    waiting.raise_if_interrupted()
        try:
            return wait()
        except RuntimeError as error:
            with self._waiting() as waiting:
                await_verdict(recorder, waiting, error)
            raise

    def _is_ready(self) -> object:
        return (self.entry is not None and self.entry.is_agreed()) or self.work.is_completed()

    def _where(self) -> tuple[str, c.Sites]:
        """What the program waits in: its own `wait`, or else the function of torch's."""
        if self._handle() is None:
            return self._operation.call.name, self._operation.call.sites
        return "wait", places.sites(sys._getframe(3))

    def _waiting(self) -> Waiting:
        return self._recorder.waits.waiting(*self._where(), (self._operation.call,))

    def note_incomplete(self) -> None:
        if self._recorder.schedule is not None:
            self._recorder.schedule.note_blocked()

    def hand_over(self) -> None:
        """Whatever completes it from now on is not seen."""
        self._operations.pending.pop(id(self._handle()), None)
        self._flights.has_unseen_writes = True
        self.unguard()

    def complete(self) -> None:
        if self._is_over:
            return
        self._is_over = True
        if self.earlier:
            self._flights.complete(self.earlier)
            self.earlier = []
        operation = self._operation
        if (call := operation.call).number in operation.comm.receives and call.kind == c.RECEIVE:
            source = internals.source_rank(self.work)
            self._recorder.log(operation.comm.match(call, source, call.tag))
        self._operations.pending.pop(id(self._handle()), None)
        for tensor, address in self._storages:
            if tensor.data_ptr() != address:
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
