"""mpi4py's requests: starting, completing, cancelling and freeing them.

A wait becomes a loop of the matching test, in which an error can be raised.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from _thread import get_ident
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from mpi4py import MPI

from hvdtest._checker.mpi.buffers import Buffers
from hvdtest._checker.mpi.patching import Method, patch, unpatched
from hvdtest._checker.recording import frames
from hvdtest._checker.recording.buffers import Guard
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._checker.recording.operations import Operation, Operations
from hvdtest._checker.recording.places import locate
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._checker.recording.waits import VERDICTS
from hvdtest._errors import InjectedFaultError
from hvdtest._shared import calls as c

__tracebackhide__ = True

Request = unpatched(MPI.Request)
Status = MPI.Status
_ALL = range(sys.maxsize)


def _one(position: int) -> Sequence[int]:
    return () if position == MPI.UNDEFINED else (position,)


# From a test's result: the positions of the requests that it completed, or `None` to go on waiting.
_Completed = Callable[[Any], Sequence[int] | None]
_TESTS: dict[str, _Completed] = {
    **dict.fromkeys(("Test", "Get_status", "get_status"), lambda done: _ALL if done else None),
    **dict.fromkeys(
        ("Testall", "Get_status_all", "get_status_all"), lambda done: _ALL if done else None
    ),
    **dict.fromkeys(("test", "testall"), lambda result: _ALL if result[0] else None),
    **dict.fromkeys(
        ("Testany", "testany", "Get_status_any", "get_status_any"),
        lambda result: _one(result[0]) if result[1] else None,
    ),
    **dict.fromkeys(
        ("Testsome", "Get_status_some", "get_status_some"),
        lambda found: None if found == [] else found or (),
    ),
    "testsome": lambda result: None if result[0] == [] else result[0] or (),
}
# The result of each wait, from that of its test.
_WAITS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("Wait", "Waitall", "Waitsome", "waitsome"), lambda result: result),
    **dict.fromkeys(("wait", "waitall"), lambda result: result[1]),
    "Waitany": lambda result: result[0],
    "waitany": lambda result: (result[0], result[2]),
}


@dataclass(frozen=True)
class Persistent:
    """What a persistent request does at each start."""

    comm: Communicator
    call: c.Call
    spec: Any
    progress: Callable[[], object]


class Requests:
    def __init__(self, recorder: Recorder, buffers: Buffers) -> None:
        self._recorder, self._buffers = recorder, buffers
        self._operations = Operations(recorder, self._abandon)
        self._pending = self._operations.pending
        self.add = self._operations.add
        self._persistent: dict[int, Persistent | None] = {}
        self._cancelled: set[int] = set()  # The numbers of receives.
        # Requests that nobody else has, with the buffers that MPI may yet use.
        self._unfinished: list[tuple[Any, object]] = []

    def install(self) -> None:
        patch([MPI.Request], [*_TESTS, *_WAITS], self._completion)
        patch([MPI.Request], ["Cancel", "cancel", "Free", "free"], self._ending)
        patch([MPI.Prequest], ["Start", "Startall"], self._starter)

    # Starting.

    def guard(self, spec: Any) -> Guard | None:
        memory = self._buffers.memory(spec)
        return None if memory is None else self._recorder.copies.guard(memory)

    def deliver_late(
        self, spec: Any
    ) -> tuple[Any, Guard | None, tuple[memoryview, memoryview]] | None:
        """If the seed wills it, an argument for MPI to write in the place of `spec`."""
        if not self._recorder.completes_late() or self._recorder.compiled.refresh():
            return None
        if (found := self._buffers.stand_in(spec)) is None:
            return None
        stand_in, memory, copy = found
        return stand_in, self._recorder.copies.guard(memory), (memory, copy)

    def define(self, request: Any, persistent: Persistent | None) -> None:
        """With `None`, it is one that the checker need not follow."""
        self._persistent[id(request)] = persistent
        weakref.finalize(request, self._persistent.pop, id(request), None).atexit = False

    def _starter(self, name: str, method: Method) -> Method:
        recorder = self._recorder

        def start(requests: Iterable[Any], call: Callable[[], None]) -> None:
            caller = sys._getframe(1).f_back
            if not recorder.is_on or frames.owner(caller) is frames.OWN:
                return call()
            found = [(request, self._persistent.get(id(request), False)) for request in requests]
            for _, known in found if recorder.reach else ():
                if isinstance(known, Persistent):
                    recorder.step(
                        known.progress, blocks=False, takes_turn=known.call.kind == c.SEND
                    )
            call()
            for request, known in found:
                if isinstance(known, Persistent):
                    self._started(request, known, locate(caller).sites)
                elif known is False:
                    recorder.waive(None, c.SEND)
            return None

        def start_one(self_: Any, /) -> None:
            start([self_], lambda: method(self_))

        def start_all(cls: type, /, requests: Any) -> None:
            start(requests, lambda: method(cls, requests))

        return start_one if name == "Start" else start_all

    def _started(self, request: Any, known: Persistent, sites: c.Sites) -> None:
        recorder = self._recorder
        call = known.call._replace(
            number=next(recorder.numbers),
            origin=recorder.origin,
            sites=known.call.sites[:1] + sites[:2],
        )
        guards = []
        if call.kind == c.SEND:
            recorder.log(call)
            guards.append(self.guard(known.spec))
        else:
            known.comm.receives[call.number] = call
        self.add(Operation(request, call, known.comm, guards))

    # Completing.

    def _completion(self, name: str, method: Method) -> Method:
        waits = name in _WAITS
        test_name = name.replace("Wait", "Test").replace("wait", "test")
        test, completed = getattr(Request, test_name), _TESTS[test_name]
        is_single = not name.endswith(("all", "any", "some"))
        has_list = name.endswith(("all", "some"))
        needs_all = is_single or name.endswith("all")
        recorder, pending = self._recorder, self._pending

        def complete(owner: Any, subject: Any, status: Any) -> Any:
            """`subject` is a request or a sequence of them."""
            arguments = (subject,) if is_single else (owner, subject)
            is_seen = recorder.is_on and frames.owner(sys._getframe(1).f_back) is not frames.OWN
            if not (is_seen and pending and (is_single or isinstance(subject, Sized))):
                return method(*arguments, status)
            operations, is_whole = self._find([subject] if is_single else _listed(subject))
            if not any(operations):
                return method(*arguments, status)
            run_test = test
            if status is None:
                status = [] if has_list else Status()
            elif has_list and not _has_one_for_each(status):
                run_test, status = functools.partial(_test_and_copy, test, status), []

            def attempt() -> tuple[Any, Sequence[int]] | None:
                positions = completed(result := run_test(subject, status))
                return None if positions is None else (result, positions)

            def needs() -> list[c.Call]:
                found = [each.call for each in operations if each and self._is_waiting(each)]
                # One that needs no other rank ends a wait for any, however long it takes.
                will_end = any(each and each.is_matched and each.handle for each in operations)
                return found if needs_all or (is_whole and not will_end) else []

            try:
                if waits and recorder.reach:
                    recorder.reach(c.LIBRARY_WAIT)
                if waits:
                    result, positions = recorder.waits.wait(
                        name, attempt, needs, needs_all=needs_all
                    )
                elif (found := completed(result := run_test(subject, status))) is None:
                    if recorder.schedule is not None:
                        recorder.schedule.note_blocked()
                    return result
                else:
                    positions = found
            except VERDICTS:
                for unmet in filter(None, operations):
                    self._give_up(unmet)
                raise
            except InjectedFaultError:
                raise
            except Exception:
                self._lose(operations)
                raise
            for place, position in enumerate(positions[: len(operations)]):
                if (operation := operations[position]) is not None:
                    self._finish(operation, status[place] if has_list else status)
            for operation in filter(None, operations) if recorder.made_up else ():
                recorder.stop_if_made_up(operation.call)
            return _WAITS[name](result) if waits else result

        def of_one(self_: Any, /, status: Any = None) -> Any:
            return complete(None, self_, status)

        def of_any(cls: type, /, requests: Any, status: Any = None) -> Any:
            return complete(cls, requests, status)

        def of_many(cls: type, /, requests: Any, statuses: Any = None) -> Any:
            return complete(cls, requests, statuses)

        return of_one if is_single else of_many if has_list else of_any

    def _find(self, requests: Sequence[Any]) -> tuple[list[Operation | None], bool]:
        """Each one's operation, and whether every active one has one."""
        operations = list(map(self._pending.get, map(id, requests)))
        is_whole = True
        if None in operations:
            for position, request in enumerate(requests):
                if operations[position] or not request or self._persistent.get(id(request)):
                    continue
                # A second object for the same handle. Completed sends may all share one.
                others = (each for each in list(self._pending.values()) if each not in operations)
                operations[position] = next((o for o in others if o.handle == request), None)
                is_whole &= operations[position] is not None
        return operations, is_whole

    def _is_waiting(self, operation: Operation) -> bool:
        """Also logs a receive that has completed."""
        if not operation.is_matched and operation.handle:
            with contextlib.suppress(MPI.Exception):
                if not Request.Get_status(operation.handle, status := Status()):
                    return operation.call.number not in self._cancelled
                self._match(operation, status)
        return False

    def _match(self, operation: Operation, status: Any) -> None:
        operation.is_matched = True
        if (call := operation.call).kind != c.RECEIVE:
            return
        self._cancelled.discard(call.number)
        if status.Is_cancelled():
            operation.comm.receives.pop(call.number, None)
        else:
            self._recorder.log(operation.comm.match(call, status.source, status.tag))

    def _finish(self, operation: Operation, status: Any) -> None:
        if not operation.is_matched:
            self._match(operation, status)
        self._operations.complete(operation)

    def _lose(self, operations: Iterable[Operation | None]) -> None:
        """After an error, or compiled code, has completed some with statuses that are not known."""
        for operation in filter(None, operations):
            operation.guards = ()
            if operation.call.kind == c.RECEIVE and not operation.is_matched:
                operation.comm.receives.pop(operation.call.number, None)
                self._recorder.waive(operation.comm, c.SEND)
            if operation.handle and operation.delivery:
                operation.is_matched = True  # Its data is still to be delivered.
            else:
                self._operations.complete(operation)

    def _ending(self, name: str, method: Method) -> Method:
        def checked(self_: Any, /) -> None:
            is_seen = self._pending and frames.owner(sys._getframe().f_back) is not frames.OWN
            if not is_seen or MPI.Is_finalized() or not (operation := self._find([self_])[0][0]):
                method(self_)
                return
            call = operation.call
            if name.lower() == "cancel":
                method(self_)
                if call.kind == c.RECEIVE:
                    self._cancelled.add(call.number)
                else:
                    operation.is_matched = True
                    self._recorder.waive(operation.comm, c.SEND)
                return
            self._is_waiting(operation)
            method(self_)
            if operation.delivery and not operation.is_matched:
                self.keep(None, operation)
            self._lose([operation])

        return checked

    # On the checker's own account.

    def refresh(self) -> None:
        """Another thread might be completing the request, and compiled code might have."""
        if threading.active_count() == 1 and not self._recorder.compiled.found:
            for operation in list(self._pending.values()):
                if operation.call.kind == c.RECEIVE and operation.thread == get_ident():
                    self._is_waiting(operation)

    def keep(self, request: Any, buffers: object = None) -> None:
        """mpi4py itself keeps only the buffers of messages."""
        self._unfinished.append((request, buffers))

    def end_test(self) -> bool:
        self._lose([each for each in list(self._pending.values()) if not each.handle])
        has_collectives = self._operations.end_test()
        self._unfinished = [each for each in self._unfinished if not _is_over(each[0])]
        self.refresh()
        return has_collectives

    def _abandon(self, operation: Operation) -> None:
        if not operation.handle or self._recorder.compiled.refresh():
            self._lose([operation])
            return
        self._recorder.log(c.Abandoned(operation.call, self._recorder.origin.test))
        self._give_up(operation)
        _is_over(operation.handle)

    def _give_up(self, operation: Operation) -> None:
        self._pending.pop(id(operation.handle), None)
        if operation.call.kind == c.RECEIVE and self._is_waiting(operation):
            Request.Cancel(operation.handle)  # It would take a later test's message.
            self._is_waiting(operation)
            operation.comm.receives.pop(operation.call.number, None)
        if self._is_waiting(operation):
            self.keep(operation.handle, operation)


def _listed(requests: Any) -> Sequence[Any]:
    return requests if type(requests) is list else [requests[n] for n in range(len(requests))]


def _has_one_for_each(statuses: Any) -> bool:
    """mpi4py extends only a list, and a program may put one object in it many times."""
    return isinstance(statuses, list) and len(set(map(id, statuses))) == len(statuses)


def _test_and_copy(test: Method, given: Any, requests: Any, statuses: list[Any]) -> Any:
    """Fill the checker's `statuses`, and from them the program's as mpi4py would."""
    statuses.clear()
    try:
        return test(requests, statuses)
    finally:
        if isinstance(given, list):
            given += [Status() for _ in statuses[len(given) :]]
        for place, status in enumerate(statuses[: len(given)]):
            given[place].__setstate__(status.__getstate__())


def _is_over(request: Any) -> bool:
    with contextlib.suppress(MPI.Exception):
        return request is not None and bool(Request.Test(request))
    return True
