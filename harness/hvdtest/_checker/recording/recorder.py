"""A rank's log of calls, and what it tells the controller of itself."""

from __future__ import annotations

import itertools
import os
import threading
from _thread import get_ident
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Protocol

from hvdtest._checker.recording import frames
from hvdtest._checker.recording.board import Board
from hvdtest._checker.recording.buffers import Copies
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._checker.recording.compiled import CompiledCallers
from hvdtest._checker.recording.schedule import Schedule
from hvdtest._checker.recording.waits import Waits
from hvdtest._errors import PeerStoppedError
from hvdtest._shared import calls as c
from hvdtest._shared.calls import Call

__tracebackhide__ = True

_BATCH = 512


class Library(Protocol):
    """What the recorder needs of the adapter of a library."""

    def refresh(self) -> None:
        """Log the receives that have completed unnoticed. Called in a thread that may."""

    def counts(self) -> dict[int, int]: ...

    def end_test(self) -> bool:
        """Return whether a collective is still in flight."""

    def restart(self, command: c.Restart) -> None: ...
    def make_counterpart(self, call: Call, caller: int) -> None: ...


class Recorder:
    """Any thread may call, since the log only grows at one end and shrinks at the other."""

    def __init__(self, rank: int, size: int, send: Callable[[object], None]) -> None:
        self.rank, self.size = rank, size
        self.board: Board | None = None  # If all ranks are on one host.
        self.is_on = True
        self.holds = False  # Only in a test does the controller answer.
        self.is_strict = False
        self.origin = c.Origin()
        self.schedule: Schedule | None = None
        self.reach: Callable[[str], None] | None = None  # For seeds and faults.
        self.libraries: dict[str, Library] = {}
        self.communicators: dict[int, Communicator] = {}
        self.compiled = CompiledCallers()
        self.copies = Copies()
        self.numbers = itertools.count()
        self.has_calling_threads = False
        self.last_interrupt = 0  # Calls from before it may have been withdrawn.
        self.interrupted_tests: frozenset[int] = frozenset()
        self.listener = 0  # The thread that answers the controller.
        self.catch_up: Callable[[], None] = lambda: None  # Waits for that thread.
        self.owed: deque[c.Counterpart] = deque()  # Collectives that the listener may not make.
        self.made_up: dict[int, c.Origin] = {}  # By communicator: where a collective last was.
        self._has_raised = False
        self._send = send
        self._events: list[c.Event] = []
        self.agreed: dict[int, int] = {}  # By communicator: the collectives not in the log.
        self._flushing = threading.RLock()
        self.waits = Waits(lambda wait: self.flush(ask=wait), self._refresh, lambda: self.schedule)
        self._epoch = 0
        self._has_declared = self._is_stopped = False
        os.register_at_fork(after_in_child=self._stop_in_child)

    def stop(self) -> None:
        """From now on only the listener sends, to answer a survey."""
        self.flush()
        self.is_on = self.holds = False
        self._is_stopped = True

    def _stop_in_child(self) -> None:
        self._flushing, self._send = threading.RLock(), lambda _: None
        self.stop()

    def sees(self, caller: FrameType | None) -> bool:
        """Whether a call from this frame is to be checked."""
        if frames.owner(caller) is frames.OWN:
            return False
        if get_ident() != self.waits.main:
            self.has_calling_threads = True
        return self.is_on

    def log(self, event: c.Event) -> None:
        self._events.append(event)
        if len(self._events) >= _BATCH:
            self.flush()

    def count_instead(self, call: Call) -> None:
        """Spare the controller a collective that all have agreed on, if it is the last event."""
        with self._flushing:
            if (last := len(self._events) - 1) >= 0 and self._events[last] is call:
                self.agreed[call.comm] = max(self.agreed.get(call.comm, 0), call.number + 1)
                del self._events[last]  # Not the end, since another thread may be appending.

    def log_and_ask(self, call: Call, wait: c.Wait) -> None:
        """In one message, so that the controller never takes a held call for one that has begun."""
        with self._flushing:
            self._events.append(call)
            self.flush(ask=wait)

    def flush(self, state: c.RankState | None = None, ask: c.Wait | None = None) -> None:
        with self._flushing:
            agreed: dict[int, int] = {}
            batch = self._events[:]
            while self.agreed:  # Neither may be sent without what came before it in the other.
                agreed |= {comm: self.agreed.pop(comm) for comm in list(self.agreed)}
                batch = self._events[:]
            del self._events[: len(batch)]
            if state or ask or ((batch or agreed) and not self._is_stopped):
                has_callers = self.compiled.refresh() if "mpi" in self.libraries else False
                self._send(c.Calls(c.pack(batch), agreed, self._epoch, has_callers, state, ask))

    def declare(self, declared: c.Declared) -> Communicator:
        comm = self.communicators[declared.comm] = Communicator(declared, self.rank)
        self.log(declared)
        if not self._has_declared:  # The controller surveys only ranks that make calls.
            self._has_declared = True
            self.flush()
        return comm

    def forget(self, comm: Communicator) -> None:
        for forming in comm.forming.values():
            self.forget(forming)
        if self.communicators.pop(comm.id, None):
            self._events.append(c.Freed(comm.id))  # The collector may call, so nothing is sent.

    def waive(self, comm: Communicator | None, kind: str, *, for_good: bool = False) -> None:
        if comm is not None and kind == c.COLLECTIVE:
            comm.is_waived = True
        self.log(c.Waived(None if comm is None else comm.id, kind, for_good))

    def step(
        self, progress: Callable[[], object] | None, *, blocks: bool, takes_turn: bool
    ) -> None:
        """Where a seed or a fault may act on a call. Needed only if `reach` is set."""
        if self.schedule is not None:
            self.schedule.note_busy()
        if self.reach is not None:
            self.reach(c.LIBRARY_STEP)
            if blocks:
                self.reach(c.LIBRARY_WAIT)
        if takes_turn and self.schedule is not None and self.origin.phase != c.WIDE_FIXTURE:
            self.schedule.await_turn(progress)

    def completes_late(self) -> bool:
        is_own = self.origin.phase != c.WIDE_FIXTURE
        return self.schedule is not None and is_own and self.schedule.completes_late()

    def stop_if_made_up(self, call: Call) -> None:
        """Raise, once, if a collective on this communicator has had made-up data."""
        is_spoilt = call.kind == c.COLLECTIVE and self.made_up.get(call.comm) == call.origin
        if is_spoilt and call.origin == self.origin and not self._has_raised:
            self._has_raised = True
            raise PeerStoppedError(f"not all ranks have made this {call.name}()")

    def make_owed_calls(self) -> None:
        """Between tests, or before the rank's next collective if that comes first."""
        with self._flushing:
            while self.owed:
                owed = self.owed.popleft()
                if library := self.libraries.get(owed.library):
                    library.make_counterpart(owed.call, owed.caller)

    def _refresh(self) -> None:
        for library in list(self.libraries.values()):
            library.refresh()

    # What the worker and its listener call.

    def resume(self) -> None:
        """After a wait for the controller, as between tests or hypothesis's examples."""
        self.made_up.clear()
        self._has_raised = False

    def end_test(self) -> None:
        if self.libraries:
            in_flight = [library.end_test() for library in list(self.libraries.values())]
            with self._flushing:
                state = self._state(None, is_at_link=True)
                is_threaded = self.has_calling_threads and bool(state.is_running or state.waits)
                self.flush(replace(state, may_be_in_call=is_threaded or any(in_flight)))
        self.copies.renew()

    def answer_survey(self, serial: int, *, is_at_link: bool) -> None:
        """The log is read last, so it has whatever led to these waits."""
        with self._flushing:
            state = c.RankState(serial, (), True, False, False, (), {})
            try:
                if self.is_on or self._is_stopped:
                    state = self._state(serial, is_at_link=is_at_link)
            finally:  # A rank that owes an answer is not asked again.
                self.flush(state)

    def _state(self, survey: int | None, *, is_at_link: bool) -> c.RankState:
        waits, is_running, is_in_ddp = dict(self.waits.by_thread), True, False
        if waits or is_at_link:
            quiet = {*waits, self.listener, *([self.waits.main] if is_at_link else [])}
            is_running = not frames.are_parked(but=quiet)
        elif "torch" in self.libraries:
            is_in_ddp = frames.is_in_ddp(self.waits.main)
        blocked = tuple(each.wait for each in waits.values() if each.answer is None)
        is_running |= len(blocked) < len(waits)
        receives, counts = self._receives(), self._counts()
        return c.RankState(survey, blocked, is_running, is_at_link, is_in_ddp, receives, counts)

    def _receives(self) -> tuple[Call, ...]:
        communicators = list(self.communicators.values())
        return tuple(call for comm in communicators for call in list(comm.receives.values()))

    def _counts(self) -> dict[int, int]:
        libraries = list(self.libraries.values())
        return {comm: n for library in libraries for comm, n in library.counts().items()}

    def answer(self, message: c.Release | c.Interrupt) -> None:
        if isinstance(message, c.Release):
            self.waits.answer((message.serial,), message)
            return
        self.last_interrupt = message.epoch
        self.interrupted_tests |= message.tests
        self._has_raised |= bool(message.serials)
        self.waits.answer(message.serials, message)

    def restart(self, command: c.Restart) -> None:
        with self._flushing:
            self.flush()
            self._epoch = command.epoch
            if self.board is not None:
                self.board.epoch = command.epoch
            for comm in filter(None, map(self.communicators.get, command.comms)):
                comm.count, comm.is_waived = 0, False
                self.agreed.pop(comm.id, None)
            for library in list(self.libraries.values()):
                library.restart(command)
