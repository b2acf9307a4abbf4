"""A rank's log of calls, and the waits in which the controller can reach it."""

from __future__ import annotations

import itertools
import os
import sys
import threading
from _thread import get_ident
from collections.abc import Callable, Sequence
from os import sched_yield
from time import monotonic, sleep
from types import FrameType
from typing import Any, Protocol, TypeVar

from hvdtest._checker.recording import frames
from hvdtest._checker.recording.board import Board, Entry, fingerprint
from hvdtest._checker.recording.buffers import Copies
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._checker.recording.compiled import CompiledCallers
from hvdtest._checker.recording.schedule import Schedule
from hvdtest._errors import CallError, PeerStoppedError
from hvdtest._shared import calls as c
from hvdtest._shared.calls import Call, Terms

__tracebackhide__ = True

_T = TypeVar("_T")
VERDICTS = (CallError, PeerStoppedError)
_BATCH = 512
_SPINS = 100
ASK_AFTER = 0.01
_REFRESH_INTERVAL = 0.05
_LONGEST_SLEEP = 0.001


class Library(Protocol):
    """What the recorder needs of the adapter of a library."""

    def refresh(self) -> None:
        """Log the receives that have completed unnoticed. Called in a thread that may."""

    def counts(self) -> dict[int, int]: ...

    def end_test(self) -> bool:
        """Return whether a collective is still in flight."""

    def restart(self, command: c.Restart) -> None: ...
    def make_counterpart(self, call: Call, caller: int) -> None: ...


class Waiting:
    """A context in which the thread is among `waits`. The listener sets `answer`."""

    __slots__ = ("_outer", "_schedule", "_waits", "answer", "wait")

    def __init__(self, wait: c.Wait, waits: dict[int, Waiting], schedule: Schedule | None) -> None:
        self.wait, self._waits, self._schedule = wait, waits, schedule
        self.answer: c.Release | c.Interrupt | None = None

    def __enter__(self) -> Waiting:
        self._outer = self._waits.get(thread := get_ident())  # A signal handler may make calls.
        self._waits[thread] = self
        if self._schedule is not None:
            self._schedule.note_blocked()
        return self

    def __exit__(self, *_: object) -> None:
        if self._outer is None:
            del self._waits[get_ident()]
        else:
            self._waits[get_ident()] = self._outer
        if self._schedule is not None:
            self._schedule.note_busy()

    def raise_if_interrupted(self) -> None:
        if isinstance(answer := self.answer, c.Interrupt):
            raise (PeerStoppedError if answer.is_secondary else CallError)(answer.text) from None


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
        self.listener = 0  # The thread that answers the controller.
        self._send = send
        self._events: list[c.Event] = []
        self._agreed: dict[int, int] = {}  # By communicator: the collectives not in the log.
        self._flushing = threading.RLock()
        self._waits: dict[int, Waiting] = {}  # By thread.
        self._main = get_ident()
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

    # The log.

    def log(self, event: c.Event) -> None:
        self._events.append(event)
        if len(self._events) >= _BATCH:
            self.flush()

    def flush(self, state: c.RankState | None = None, ask: c.Wait | None = None) -> None:
        with self._flushing:
            agreed: dict[int, int] = {}
            batch = self._events[:]
            while self._agreed:  # Neither may be sent without what came before it in the other.
                agreed |= {comm: self._agreed.pop(comm) for comm in list(self._agreed)}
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

    def await_members(
        self,
        parent: Communicator,
        members: tuple[int, ...],
        tag: int,
        terms: Terms,
        name: str,
        progress: Callable[[], object] | None,
    ) -> None:
        """Hold a call that makes a communicator, and is collective over its `members` alone."""
        if (comm := parent.forming.get((members, tag))) is None:
            identity = hash((parent.id, members, tag))
            declared = c.Declared(identity, "", members, parent.library, is_forming=True)
            comm = parent.forming[members, tag] = self.declare(declared)
        self.enter(comm, comm.count, terms, name, sys._getframe(1), progress)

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

    # Collectives.

    def enter(
        self,
        comm: Communicator,
        number: int,
        terms: Terms,
        name: str,
        caller: FrameType | None,
        progress: Callable[[], object] | None,
    ) -> None:
        """Hold a blocking collective until all members have come to it.

        One on which they are soon seen to agree is only counted, which is most of the saving.
        """
        comm.count = number + 1
        entry = None if self.board is None else self._post(self.board, comm, number, terms)
        is_holding = self.holds and not comm.is_waived
        if entry is not None and (entry.is_agreed() or (is_holding and self.spin(entry.is_agreed))):
            self._agreed[comm.id] = number + 1
            return
        call = terms.as_call(comm.id, number, name, frames.sites(caller), self.origin, blocks=True)
        self.log(call)
        if is_holding:
            self._hold_before_start(comm, call, entry, progress)

    def start(
        self,
        comm: Communicator,
        number: int,
        terms: Terms,
        name: str,
        caller: FrameType | None,
        progress: Callable[[], object] | None,
    ) -> tuple[Call, Entry | None]:
        """Log any other collective. It is held only if a member is seen to differ."""
        comm.count = number + 1
        call = terms.as_call(comm.id, number, name, frames.sites(caller), self.origin, blocks=False)
        self.log(call)
        entry = None if self.board is None else self._post(self.board, comm, number, terms)
        if entry is not None and entry.is_disputed() and self.holds and not comm.is_waived:
            self._hold_before_start(comm, call, entry, progress)
        return call, entry

    def run(self, comm: Communicator, method: Callable[..., _T], args: Any, kwargs: Any) -> _T:
        """Call the library with a collective that has been counted."""
        try:
            return method(*args, **kwargs)
        except BaseException:  # Its peers may or may not have seen it.
            self.waive(comm, c.COLLECTIVE)
            raise

    def _post(self, board: Board, comm: Communicator, number: int, terms: Terms) -> Entry:
        operation, root, op, sent, received = terms[:5]
        kind, size = sent or received or (None, 0)
        signature = (fingerprint(operation, op, kind, self.origin), root)
        if not operation.endswith(c.VARYING):
            # A rank that would receive other than it sends must not seem to agree.
            own = comm.rank + 1 if sent and received and sent != received else 0
            return board.post(comm.id, number, hash((signature, size, own)), comm.pick)
        counts = board.post(~comm.id, number, comm.balance(sent, received), comm.pick)
        return board.post(comm.id, number, hash(signature), comm.pick, counts)

    def _hold_before_start(
        self,
        comm: Communicator,
        call: Call,
        entry: Entry | None,
        progress: Callable[[], object] | None,
    ) -> None:
        is_agreed = bool if entry is None else entry.is_agreed
        is_urgent = entry is None or entry.is_disputed()
        try:
            self.hold(comm, call, is_agreed, progress, is_urgent=is_urgent)
        except BaseException as error:
            comm.count = call.number
            if not isinstance(error, VERDICTS):
                self.waive(comm, c.COLLECTIVE)
            raise

    def hold(
        self,
        comm: Communicator,
        call: Call,
        is_ready: Callable[[], object],
        progress: Callable[[], object] | None,
        *,
        is_urgent: bool,
    ) -> None:
        """Before the library is called, wait until `is_ready` or the controller answers."""
        with self.waiting(call.name, call.sites, (call,), is_held=True) as waiting:
            self.poll(waiting, is_ready, progress, ask_after=0 if is_urgent else ASK_AFTER)
        if isinstance(waiting.answer, c.Release) and waiting.answer.waived:
            comm.is_waived = True

    # Waits.

    def spin(self, attempt: Callable[[], _T | None]) -> _T | None:
        """Try for a moment, before the wait is worth telling anyone about."""
        for _ in range(_SPINS):
            if result := attempt() or attempt():
                return result
            sched_yield()
        return None

    def wait(
        self,
        name: str,
        attempt: Callable[[], _T | None],
        needs: Callable[[], Sequence[Call]],
        *,
        needs_all: bool = True,
    ) -> _T:
        """Repeat `attempt`, which lets MPI progress, until it has a true result."""
        if result := attempt() or self.spin(attempt):
            return result
        sites = frames.sites(sys._getframe(1))
        with self.waiting(name, sites, (), needs_all=needs_all) as waiting:
            while not (result := self.poll(waiting, attempt, bool, until=_REFRESH_INTERVAL)):
                waiting.wait = waiting.wait._replace(needs=tuple(needs()))
        return result

    def waiting(
        self,
        name: str,
        sites: c.Sites,
        needs: tuple[Call, ...],
        *,
        needs_all: bool = True,
        is_held: bool = False,
        is_native: bool = False,
    ) -> Waiting:
        is_main = get_ident() == self._main
        wait = c.Wait(
            next(self.numbers), name, sites, needs, needs_all, is_main, is_held, is_native
        )
        return Waiting(wait, self._waits, self.schedule)

    def poll(
        self,
        waiting: Waiting,
        attempt: Callable[[], _T | None],
        progress: Callable[[], object] | None,
        *,
        ask_after: float | None = None,
        until: float | None = None,
    ) -> _T | None:
        """Return a true result, or `None` on a release or after `until` seconds.

        Only a library that needs no `progress` lets the thread sleep.
        """
        began = refreshed = monotonic()
        while waiting.answer is None:
            if result := attempt():
                return result
            waited = (now := monotonic()) - began
            if ask_after is not None and waited >= ask_after:
                ask_after = None
                self.flush(ask=waiting.wait)
            if progress is None:
                sleep(min(waited / 8, _LONGEST_SLEEP))
            else:
                progress()
                sched_yield()
            if now >= refreshed + _REFRESH_INTERVAL:
                refreshed = now
                self._refresh()
            if until is not None and waited >= until:
                return None
        waiting.raise_if_interrupted()
        return None

    def _refresh(self) -> None:
        for library in list(self.libraries.values()):
            library.refresh()

    # What the worker and its listener call.

    def end_test(self) -> None:
        if self.libraries:
            in_flight = [library.end_test() for library in list(self.libraries.values())]
            self.report(None, is_at_link=True, is_running=any(in_flight))
        self.copies.renew()

    def answer_survey(self, serial: int, *, is_at_link: bool) -> None:
        is_unseen = not (self.is_on or self._is_stopped)
        self.report(serial, is_at_link=is_at_link, is_running=is_unseen)

    def report(self, survey: int | None, *, is_at_link: bool, is_running: bool) -> None:
        """The log is read last, so it has whatever led to these waits."""
        with self._flushing:
            waits, is_in_ddp = dict(self._waits), False
            if waits or is_at_link:
                quiet = {*waits, self.listener, *([self._main] if is_at_link else [])}
                is_running |= not frames.are_parked(but=quiet)
            else:
                is_running = True
                is_in_ddp = "torch" in self.libraries and frames.is_in_ddp(self._main)
            blocked = tuple(each.wait for each in waits.values() if each.answer is None)
            is_running |= len(blocked) < len(waits)
            receives, counts = self._receives(), self._counts()
            self.flush(
                c.RankState(survey, blocked, is_running, is_at_link, is_in_ddp, receives, counts)
            )

    def _receives(self) -> tuple[Call, ...]:
        communicators = list(self.communicators.values())
        return tuple(call for comm in communicators for call in list(comm.receives.values()))

    def _counts(self) -> dict[int, int]:
        libraries = list(self.libraries.values())
        return {comm: n for library in libraries for comm, n in library.counts().items()}

    def answer(self, message: c.Release | c.Interrupt) -> None:
        serials = (message.serial,) if isinstance(message, c.Release) else message.serials
        if isinstance(message, c.Interrupt) and self.board is not None:
            self.board.epoch = message.epoch
        for waiting in list(self._waits.values()):
            if waiting.wait.serial in serials:
                waiting.answer = message

    def restart(self, command: c.Restart) -> None:
        with self._flushing:
            self._epoch = command.epoch
            if self.board is not None:
                self.board.epoch = command.epoch
            for comm in filter(None, map(self.communicators.get, command.comms)):
                comm.count, comm.is_waived = 0, False
                self._agreed.pop(comm.id, None)
            for library in list(self.libraries.values()):
                library.restart(command)
