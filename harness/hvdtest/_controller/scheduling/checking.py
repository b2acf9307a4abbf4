"""The controller's part in checking calls while tests run: releasing ranks, or raising in them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from hvdtest._checker.analysis import deadlock, wording
from hvdtest._checker.analysis.deadlock import MARGIN, Blocked
from hvdtest._checker.analysis.model import Model
from hvdtest._checker.analysis.survey import LONGEST_SILENCE, Surveys
from hvdtest._controller.connections import Connections
from hvdtest._controller.scheduling.asks import Ask, Asks
from hvdtest._controller.scheduling.disputes import Disputes
from hvdtest._controller.scheduling.interrupts import Interrupts
from hvdtest._controller.scheduling.leftovers import Leftovers
from hvdtest._controller.scheduling.run import TestRun
from hvdtest._shared import calls as c

_INTERVAL = 0.1
# While a rank has just asked, or a test has failed.
_SHORT_INTERVAL = 0.01
# A message from compiled code may be on its way.
_MARGIN_IN_DOUBT = 5.0
# How long a call is held for a peer that may have made it unseen.
_LONGEST_HOLD_IN_DOUBT = 0.3


class Ranks(Protocol):
    """What the scheduler knows of them."""

    @property
    def current(self) -> Mapping[int, TestRun]: ...

    @property
    def runs(self) -> Iterable[TestRun]: ...

    def is_parked(self, rank: int) -> bool: ...
    def gathering(self) -> dict[int, set[int]]: ...


class Checker:
    def __init__(self, connections: Connections, ranks: Ranks) -> None:
        self.model, self._surveys, self._asks = Model(), Surveys(), Asks()
        self.leftovers = Leftovers(connections, self.model, self._asks)
        self._connections, self._ranks = connections, ranks
        known = (self.model, self._surveys, self._asks, self.leftovers)
        self._interrupts = Interrupts(connections, *known, ranks.current)
        self._disputes = Disputes(*known, self._interrupts, ranks.current, ranks.runs)
        self._unread: list[tuple[int, c.Wait]] = []
        connections.on_calls = self._read

    def _read(self, rank: int, message: c.Calls) -> None:
        self.model.read(rank, message)
        self.leftovers.read(rank, message)
        self._surveys.read(rank, message)
        if message.ask is not None:
            self._unread.append((rank, message.ask))

    def is_blocked(self, run: TestRun) -> bool:
        """Whether all ranks that are still in the test wait in calls."""
        states = [self._surveys.states.get(rank) for rank in run.running]
        return all(state and state.waits and not state.is_running for state in states)

    def is_deciding(self) -> bool:
        return any(comm.order.disputed for comm in self.model.comms.values())

    def begin(self, run: TestRun, *, is_idle: bool) -> None:
        if is_idle and self.model.comms:
            self._asks.clear()
            self.leftovers.send_delayed()
            self.model.tidy()
            if self.model.needs_restart:
                epoch = next(self._interrupts.epochs)
                command = self.model.restart(epoch, self.leftovers.in_calls())
                self._connections.send(self._connections.alive, command)
        self._waive_if_unchecked([run])

    def _waive_if_unchecked(self, runs: Iterable[TestRun]) -> None:
        if self.model.comms and not all(run.test.case.spec.is_checked for run in runs):
            for kind in (c.COLLECTIVE, c.SEND):
                self.model.waive(self.model.comms.values(), kind)

    def step(self, now: float) -> float:
        """Act on what the ranks have said. Returns when to look again."""
        for rank, wait in self._unread:
            self._asks[rank, wait.serial] = Ask(rank, wait, now)
        self._unread.clear()
        current = self._ranks.current
        self._waive_if_unchecked(current.values())
        surveys = self._surveys
        has_ended = surveys.end_if_due(now)
        for comm in [comm for comm in self.model.comms.values() if comm.order.disputed]:
            self._disputes.settle(comm, now)
        if not (self.model.comms or self._asks) or not current:
            self.leftovers.send_delayed()
            return math.inf
        for run in set(current.values()):
            if run.was_interrupted and run.between_examples.issuperset(run.ranks):
                self._prepare_next_example(run)
        if has_ended and surveys.states:
            self.leftovers.send_delayed(surveys.began)
            self._review(now)
        for key, ask in list(self._asks.items()):
            if key in self._asks and (release := self._release(ask)):
                del self._asks[key]
                self._connections.send([ask.rank], release)
        if surveys.is_open:
            return surveys.deadline
        is_urgent = bool(self.leftovers.delayed) or any(run.failing for run in current.values())
        is_urgent |= any(ask.since > surveys.began for ask in self._asks.values())
        began = max(surveys.ended, min(run.began for run in current.values()))
        if now < (due := began + (_SHORT_INTERVAL if is_urgent else _INTERVAL)):
            return due
        self._connections.send(*surveys.begin(self._connections.alive, now))
        return surveys.deadline

    def _prepare_next_example(self, run: TestRun) -> None:
        """hypothesis repeats a finding many times as it shrinks, and each must be found."""
        self.leftovers.send_delayed()
        self.leftovers.clear(run)
        if all(each is run for each in self._ranks.current.values()):
            epoch = next(self._interrupts.epochs)
            if comms := self.model.restart_collectives(epoch, self.leftovers.in_calls()):
                self._connections.send(self._connections.alive, c.Restart(epoch, comms, None))

    # Held calls.

    def _release(self, ask: Ask) -> c.Release | None:
        call, serial = ask.call, ask.wait.serial
        if (comm := self.model.comms.get(call.comm)) is None:
            return c.Release(serial)
        if call.kind != c.COLLECTIVE:
            if ask.wait.is_held:
                return c.Release(serial) if comm.channels.is_waived else None
            return None if deadlock.find_need(self.model, ask.rank, call) else c.Release(serial)
        if self._connections.deaths:
            self.model.waive([comm], c.COLLECTIVE)
        if comm.order.is_waived:
            return None if self.leftovers.delayed else c.Release(serial, waived=True)
        return None if comm.order.at(call.number).get(ask.rank) == call else c.Release(serial)

    def _review(self, now: float) -> None:
        """After a survey, so with every log up to date."""
        surveys, model = self._surveys, self.model
        for key, ask in list(self._asks.items()):
            if key not in self._asks or ask.since > surveys.began or ask.rank not in surveys.states:
                continue
            if all(wait.serial != ask.wait.serial for wait in surveys.states[ask.rank].waits):
                del self._asks[key]
            elif ask.wait.is_held and not ask.call.blocks and self._disputes.may_start(ask, now):
                del self._asks[key]
                self._connections.send([ask.rank], c.Release(ask.wait.serial))
        stuck = self._find_stuck(lambda _: True)
        for ask in self._asks.values():
            comm = model.comms.get(ask.call.comm)
            if comm is None or ask.call.kind != c.COLLECTIVE or ask.rank in stuck:
                continue
            missing = comm.order.missing(ask.call.number) if comm.is_mpi else ()
            is_doubtful = model.is_doubtful(comm) or comm.declared.times_out
            if (is_doubtful and now > ask.since + _LONGEST_HOLD_IN_DOUBT) or any(
                surveys.silent_for(rank, now) > LONGEST_SILENCE for rank in missing
            ):
                model.waive([comm], c.COLLECTIVE)
        if stuck:
            self._end_deadlock()
            self._find_unseen_collectives()

    # Deadlocks.

    def _find_stuck(self, is_steady: Callable[[int], bool]) -> dict[int, list[Blocked]]:
        gathering = self._ranks.gathering()
        waits = {
            rank: state.waits
            for rank, state in self._surveys.states.items()
            if not state.is_running
            and is_steady(rank)
            and (
                (rank in gathering or self._ranks.is_parked(rank))
                if state.is_at_link
                else state.waits
            )
        }
        everyone = range(self._connections.size)
        return deadlock.find_stuck(self.model, everyone, waits, gathering)

    def _end_deadlock(self) -> None:
        surveys, current = self._surveys, self._ranks.current
        needs = [call for s in surveys.states.values() for wait in s.waits for call in wait.needs]
        margin = 0.0 if all(run.has_failed for run in current.values()) else MARGIN
        if self.model.has_compiled_callers and any(call.kind != c.COLLECTIVE for call in needs):
            margin = _MARGIN_IN_DOUBT
        stuck = self._find_stuck(lambda rank: surveys.unchanged_for(rank) > margin)
        # A rank that has finished may keep a thread that listens for good.
        victims = [r for r in stuck if r in current and not surveys.states[r].is_at_link]
        if not victims:
            return
        victims = [rank for rank in victims if not current[rank].serves(rank)] or victims
        run = min((current[rank] for rank in victims), key=lambda run: run.number)
        victims = [rank for rank in victims if current[rank] is run]
        blocked = []
        for rank in victims:
            blocked += [each for each in stuck[rank] if each.wait.is_main] or stuck[rank]
        others = {rank: self._describe(rank, run) for rank in stuck if rank not in victims}
        self._interrupts.end_deadlock(run, blocked, others)

    def _describe(self, rank: int, run: TestRun) -> str:
        if rank in run.finished or rank in run.not_passed or rank not in run.ranks:
            return run.how_left(rank)
        if rank in self._ranks.gathering() and rank not in run.between_examples:
            return "waits in world.gather() or world.barrier()"
        if rank in run.in_fixture:
            return "waits in a fixture"
        return "has left the test" if rank in run.positions else "waits in an earlier test"

    def _find_unseen_collectives(self) -> None:
        """Nothing can be raised in C++ code, so its ranks are given up."""
        surveys = self._surveys
        steady = {r: s for r, s in surveys.states.items() if surveys.unchanged_for(r) > 2 * MARGIN}
        parked = {r for r, s in steady.items() if s.is_at_link and not (s.is_running or s.waits)}
        parked = {rank for rank in parked if self._ranks.is_parked(rank)}
        for identity, comm in self.model.comms.items() if parked else ():
            counts = {r: s.counts[identity] for r, s in steady.items() if identity in s.counts}
            if not (gone := parked & counts.keys()) or comm.declared.times_out:
                continue
            number = min(counts[rank] for rank in gone)
            ahead = [r for r in counts if counts[r] > number and steady[r].is_in_ddp]
            run = self._ranks.current.get(next(iter(ahead), -1))
            if run and not (run.has_failed or comm.order.is_waived or comm.order.at(number)):
                others = {rank: self._describe(rank, run) for rank in gone}
                run.hang = wording.unseen_collective(comm, ahead, others)
