"""torch's asynchronous calls, from their start to their completion."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, strided
from torch.distributed import Work

from hvdtest._checker.recording.board import Entry
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._checker.recording.operations import Operation, Operations
from hvdtest._checker.recording.places import locate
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
        self.guarded: dict[int, Flight] = {}
        self.has_unseen_writes = False  # In this test.
        self._abandon = abandon
        # Collectives that the program has dropped, and that a barrier may yet complete.
        self._dropped: list[Operation] = []

    def note_use(self, outputs: Any) -> None:
        """Of what a call may write. Needed only if anything is `guarded`."""
        for tensor in arguments.tensors_in(outputs):
            if flight := self.guarded.get(_address(tensor)):
                flight.unguard()

    def collectives(self, comm: Communicator) -> list[Flight]:
        operations = [*self._dropped, *list(self.operations.pending.values())]
        own = (each for each in operations if each.comm is comm and each.call.kind == c.COLLECTIVE)
        return [operation.handle.flight for operation in own]

    def complete(self, flights: Sequence[Flight]) -> None:
        """As a later barrier does on every backend. Call once all members have come to it."""
        for flight in flights:
            with contextlib.suppress(RuntimeError):  # The barrier will have it too.
                flight.work.wait()
            flight.complete()
        completed = set(flights)
        self._dropped = [each for each in self._dropped if each.handle.flight not in completed]

    def _drop(self, operation: Operation) -> None:
        if operation.call.kind != c.COLLECTIVE:
            operation.handle.flight.unguard()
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
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is strided
    return tensor.untyped_storage().data_ptr() if is_plain else 0


class Flight(Operation):
    """Made before the call, and given its `work` after it.

    It has no `handle`, since the references to the program's tell whether that was dropped.
    """

    work: Any = None
    results: list[Any] | None = None
    _storages: Sequence[tuple[Tensor, int]] = ()
    _version: tuple[Tensor, int | None] | None = None
    _handle: Callable[[], Any] | None = None
    _address: int | None = None  # Among the guarded.
    _is_over = False

    def __init__(
        self, recorder: Recorder, flights: Flights, comm: Communicator, call: c.Call
    ) -> None:
        self._recorder, self._flights = recorder, flights
        self.comm, self.call = comm, call

    def guard(self, tensor: Tensor) -> None:
        """For one that the call only reads."""
        if (memory := arguments.memory(tensor)) is not None:
            self._storages = (*self._storages, (tensor, tensor.data_ptr()))
            self.guards = (*self.guards, self._recorder.copies.guard(memory))

    def unguard(self) -> None:
        self.guards, self._version = (), None
        if self._address is not None:
            self._flights.guarded.pop(self._address, None)
            self._address = None

    def protect_outputs(self, args: list[Any], *, is_unnoticed: bool) -> None:
        """On Gloo. `args` are the method's, with the outputs after the group.

        `is_unnoticed` says that Gloo writes the one tensor without torch's notice.
        """
        if self._recorder.completes_late():
            args[1] = self._stand_ins(args[1])
        elif is_unnoticed:
            tensor = args[1][0]
            if tensor.layout is strided and tensor.nbytes == tensor.untyped_storage().nbytes():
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
        self._storages = (*self._storages, *((copy, copy.data_ptr()) for copy in copies.values()))
        pairs = zip(memories, (arguments.memory(copies[id(each)]) for each in tensors), strict=True)
        self.delivery = [(own, copy) for own, copy in pairs if own and copy]
        for tensor in tensors:
            self.guard(tensor)
        self.results = tensors
        return _replaced(outputs, copies)

    def begin(self, work: Any, *, is_programs: bool) -> Any:
        """Only the program's own calls have to be completed: torch's may not be."""
        if not isinstance(work, Work):
            return work
        self.work = work
        handle = CheckedWork(self)
        if is_programs:
            self._handle = weakref.ref(handle)
            if self._address is not None:
                self._flights.guarded[self._address] = self
            self._flights.operations.add(Operation(handle, self.call, self.comm))
        return handle

    def wait(self, caller: FrameType | None) -> Any:
        recorder = self._recorder
        if self._is_over or not recorder.is_on:
            result = self.work.wait()
            self.complete()
            return result
        if recorder.reach:
            recorder.reach(c.LIBRARY_WAIT)
        try:
            result = self._wait(caller)
        except Exception as error:
            if not isinstance(error, VERDICTS):
                recorder.waive(self.comm, c.SEND)
            if self.call.kind == c.RECEIVE:
                self.comm.receives.pop(self.call.number, None)
            self.hand_over()
            raise
        self.complete()
        if recorder.made_up:
            recorder.stop_if_made_up(self.call)
        return result

    def _wait(self, caller: FrameType | None) -> Any:
        raise NotImplementedError

    def _where(self, caller: FrameType | None) -> tuple[str, c.Sites]:
        """What the program waits in: its own `wait`, or else the function of torch's."""
        if self._handle is None:
            return self.call.name, self.call.sites
        return "wait", locate(caller).sites

    def note_incomplete(self) -> None:
        if self._recorder.schedule is not None:
            self._recorder.schedule.note_blocked()

    def hand_over(self) -> None:
        """Whatever completes it from now on is not seen."""
        self._stop_following()
        self._flights.has_unseen_writes = True
        self.unguard()

    def _stop_following(self) -> None:
        if self._handle is not None:
            self._flights.operations.pending.pop(id(self._handle()), None)

    def complete(self) -> None:
        if self._is_over:
            return
        self._is_over = True
        self._note_completion()
        self._stop_following()
        operations = self._flights.operations
        for tensor, address in self._storages:
            if tensor.data_ptr() != address:
                self.unguard()
                return
        if (seen := self._version) is not None and internals.version(seen[0]) != seen[1]:
            self.guards = ()
            operations.note_overwritten(self.call)
        if self._storages:
            operations.finish(self)
            self.unguard()
            self.delivery = self._storages = ()

    def _note_completion(self) -> None:
        raise NotImplementedError


class MessageFlight(Flight):
    def protect(self, args: list[Any]) -> None:
        """Prepare to find misuse of the tensor in `args`, which are the method's."""
        flights = self._flights
        if self.call.kind == c.RECEIVE:
            if self.comm.is_gloo:
                self.protect_outputs(args, is_unnoticed=True)
        elif self.comm.is_gloo:
            self.guard(args[1][0])
        elif not (flights.operations.pending or flights.has_unseen_writes):
            self.guard(args[1][0])
            self._address = _address(args[1][0]) if self._storages else None

    def _wait(self, caller: FrameType | None) -> Any:
        name, sites = self._where(caller)
        return wait_for_peer(self._recorder, self.call, name, sites, self.work.wait)

    def _note_completion(self) -> None:
        if (call := self.call).number in self.comm.receives:
            source = internals.source_rank(self.work)
            self._recorder.log(self.comm.match(call, source, call.tag))


class CollectiveFlight(Flight):
    entry: Entry | None = None
    earlier: Sequence[Flight] = ()  # Those that this barrier completes.

    def _wait(self, caller: FrameType | None) -> Any:
        recorder, entry = self._recorder, self.entry
        if recorder.holds and not self.comm.is_waived:
            if entry and (entry.is_agreed() or recorder.waits.spin(entry.is_agreed)):
                recorder.count_instead(self.call)
            else:
                self._await_members(caller)
        try:
            return self.work.wait()
        except RuntimeError as error:
            with self._waiting(caller) as waiting:
                await_verdict(recorder, waiting, error)
            raise

    def _await_members(self, caller: FrameType | None) -> None:
        recorder, entry = self._recorder, self.entry
        with self._waiting(caller) as waiting:
            asks = entry.is_undecidable if entry else always
            recorder.waits.poll(waiting, self._is_ready, None, asks=asks)
            if not (entry and entry.is_agreed()):  # Made-up data may overtake the verdict.
                recorder.catch_up()
                waiting.raise_if_interrupted()

    def _is_ready(self) -> object:
        return (self.entry is not None and self.entry.is_agreed()) or self.work.is_completed()

    def _waiting(self, caller: FrameType | None) -> Waiting:
        return self._recorder.waits.waiting(*self._where(caller), (self.call,))

    def _note_completion(self) -> None:
        if self.earlier:
            self._flights.complete(self.earlier)
            self.earlier = ()


def _replaced(value: Any, copies: dict[int, Tensor]) -> Any:
    if isinstance(value, Tensor):
        return copies[id(value)]
    return [_replaced(member, copies) for member in value]
