"""The controller's part in checking calls while tests run: releasing ranks, or raising in them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from hvdtest._checker.analysis import deadlock, wording
from hvdtest._checker.analysis.deadlock import Blocked, Need
from hvdtest._checker.analysis.model import Comm, Mismatch, Model
from hvdtest._checker.analysis.survey import Surveys
from hvdtest._controller.connections import Connections
from hvdtest._controller.scheduling.leftovers import Leftovers
from hvdtest._controller.scheduling.run import TestRun
from hvdtest._shared import calls as c
from hvdtest._shared.calls import Call

_INTERVAL = 0.1
# While a rank has just asked, or a test has failed.
_SHORT_INTERVAL = 0.01
# The logs prove a deadlock. This is a margin for what they lack, such as a thread that is waking.
_MARGIN = 0.5
# A message from compiled code may be on its way.
_MARGIN_IN_DOUBT = 5.0
# How long a call is held for a peer that may have made it unseen.
_LONGEST_HOLD_IN_DOUBT = 0.3
_LONGEST_SILENCE = 5.0


class Ranks(Protocol):
    """What the scheduler knows of them."""

    @property
    def current(self) -> Mapping[int, TestRun]: ...

    def is_parked(self, rank: int) -> bool: ...
    def gathering(self) -> dict[int, set[int]]: ...


@dataclass(frozen=True)
class _Ask:
    rank: int
    wait: c.Wait
    since: float

    @property
    def call(self) -> Call:
        return self.wait.needs[0]


class Checker:
    def __init__(self, connections: Connections, ranks: Ranks) -> None:
        self.model = Model()
        self.leftovers = Leftovers(connections, self.model)
        self._connections, self._ranks = connections, ranks
        self._surveys = Surveys()
        self._asks: dict[tuple[int, int], _Ask] = {}
        self._unread: list[tuple[int, c.Wait]] = []
        self._epochs = itertools.count(1)
        # To do once the ranks have heard that they are to raise, as it ends their waits.
        self._counterparts: list[tuple[float, Comm, int, Call]] = []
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
            self.leftovers.owed.clear()
            self._make_counterparts(math.inf)
            self.model.tidy()
            if self.model.needs_restart:
                command = self.model.restart(next(self._epochs), self.leftovers.in_calls())
                self._connections.send(self._connections.alive, command)
        self._waive_if_unchecked([run])

    def _waive_if_unchecked(self, runs: Iterable[TestRun]) -> None:
        if self.model.comms and not all(run.test.case.spec.is_checked for run in runs):
            for kind in (c.COLLECTIVE, c.SEND):
                self.model.waive(self.model.comms.values(), kind)

    def step(self, now: float) -> float:
        """Act on what the ranks have said. Returns when to look again."""
        for rank, wait in self._unread:
            self._asks[rank, wait.serial] = _Ask(rank, wait, now)
        self._unread.clear()
        current = self._ranks.current
        self._waive_if_unchecked(current.values())
        surveys = self._surveys
        has_ended = surveys.end_if_due(now)
        for comm in [comm for comm in self.model.comms.values() if comm.order.disputed]:
            self._settle_dispute(comm, now)
        if not (self.model.comms or self._asks) or not current:
            return math.inf
        for run in set(current.values()):
            if run.was_interrupted and run.between_examples.issuperset(run.ranks):
                self.leftovers.clear(run)
        if has_ended and surveys.states:
            self._make_counterparts(surveys.began)
            self._review(now)
        for key, ask in list(self._asks.items()):
            if key in self._asks and (release := self._release(ask)):
                del self._asks[key]
                self._connections.send([ask.rank], release)
        if surveys.is_open:
            return surveys.deadline
        is_urgent = bool(self._counterparts) or any(run.failing for run in current.values())
        is_urgent |= any(ask.since > surveys.began for ask in self._asks.values())
        began = max(surveys.ended, min(run.began for run in current.values()))
        if now < (due := began + (_SHORT_INTERVAL if is_urgent else _INTERVAL)):
            return due
        self._connections.send(*surveys.begin(self._connections.alive, now))
        return surveys.deadline

    # Held calls.

    def _release(self, ask: _Ask) -> c.Release | None:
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
            owed = self.leftovers.owed.pop((ask.rank, call.comm), ())
            return c.Release(serial, waived=True, owed=tuple(owed))
        return None if comm.order.at(call.number).get(ask.rank) == call else c.Release(serial)

    def _settle_dispute(self, comm: Comm, now: float) -> None:
        order, calls = comm.order, comm.order.disputed
        if len(calls) < len(comm.members) and not order.difference(calls):
            self._settle_unseen(comm)
            return
        held = {rank: ask for rank in calls if (ask := self._ask_about(rank, calls[rank]))}
        if now < order.disputed_at + _LONGEST_SILENCE and self._expects_ask(calls):
            return
        difference = order.difference(calls)
        first = (
            min(call.origin.test for call in calls.values() if call.origin.test >= 0)
            if held
            else -1
        )
        behind = {rank for rank, call in calls.items() if call.origin.test == first}
        run = self._ranks.current.get(next(iter(behind), -1))
        ahead = calls.keys() - behind
        have_gone_on = bool(run and ahead and ahead <= run.finished.keys())
        have_left = have_gone_on and behind <= held.keys()
        # Ranks that order their tests differently have different ones at the same time.
        later = filter(None, map(self._ranks.current.get, ahead))
        is_in_order = all(behind <= each.test.indices.keys() for each in later)
        if not difference and not (
            have_left and is_in_order and order.are_of_different_tests(calls)
        ):
            order.accept()
        elif self.model.is_doubtful(comm) and not all(
            deadlock.is_needed_by_peers(comm, rank, call) for rank, call in calls.items()
        ):
            self.model.waive([comm], c.COLLECTIVE)
        elif run and have_left:
            waits = [(held[r], Need(comm, calls[r], frozenset(ahead))) for r in sorted(behind)]
            blocked = [Blocked(ask.rank, ask.wait, (need,)) for ask, need in waits]
            self._raise_in(run, blocked, {rank: run.how_left(rank) for rank in ahead}, now)
        elif run and have_gone_on and run.number == first and behind.isdisjoint(held):
            # They have begun a call too many and do not wait for it yet, so nothing is raised.
            run.note_interruption(
                wording.disagreement(comm, calls, difference or ""), is_cause=True
            )
            self._even_out(comm, run)
        else:
            self._refuse(comm, calls, difference or "", now)

    def _settle_unseen(self, comm: Comm) -> None:
        """Some members have made a call in C++ code. DDP's never pairs with a barrier."""
        surveys, calls = self._surveys, comm.order.disputed
        unseen = [rank for rank in comm.members if rank not in calls]
        run = self._ranks.current.get(unseen[0])
        if run and all(call.operation == "barrier" and call.blocks for call in calls.values()):
            if surveys.began < comm.order.disputed_at or surveys.is_open:
                return
            states = [surveys.states.get(rank) for rank in unseen]
            if all(state and state.is_in_ddp for state in states):
                if all(surveys.unchanged_for(rank) > 2 * _MARGIN for rank in unseen):
                    others = dict.fromkeys(
                        calls, f"{'wait' if len(calls) > 1 else 'waits'} in barrier()"
                    )
                    run.hang = wording.unseen_collective(comm, unseen, others)
                return
        if run and not comm.is_mpi:
            run.suspicion = wording.met_unseen(comm, calls, unseen)
        self.model.waive([comm], c.COLLECTIVE)

    def _ask_about(self, rank: int, call: Call) -> _Ask | None:
        return next((a for a in self._asks.values() if (a.rank, a.call) == (rank, call)), None)

    def _expects_ask(self, calls: Mapping[int, Call]) -> bool:
        """Whether a rank is held in one of them, and has yet to say in which wait."""
        return any(
            call.blocks and call.origin.test >= 0 and not self._ask_about(rank, call)
            for rank, call in calls.items()
            if rank in self._ranks.current
        )

    def _refuse(self, comm: Comm, calls: Mapping[int, Call], difference: str, now: float) -> None:
        """Raise in the ranks that are held in these calls, which disagree."""
        text = wording.disagreement(comm, calls, difference)
        asks = [ask for rank, call in calls.items() if (ask := self._ask_about(rank, call))]
        runs = [self._ranks.current.get(ask.rank) for ask in asks]
        if (run := min(filter(None, runs), key=lambda run: run.number, default=None)) is None:
            self.leftovers.add(max(call.origin.test for call in calls.values()), text)
            self.model.waive([comm], c.COLLECTIVE)
            return
        blocked = [Blocked(a.rank, a.wait, (Need(comm, a.call, frozenset()),)) for a in asks]
        self._interrupt(run, blocked, text, now, is_cause=not run.has_failed)
        if any(rank in comm.order.at(call.number) for rank, call in calls.items()):
            self._even_out(comm, max(filter(None, runs), key=lambda run: run.number))

    def _even_out(self, comm: Comm, run: TestRun) -> None:
        asks = [ask for ask in self._asks.values() if ask.call.comm == comm.declared.comm]
        held = {ask.rank for ask in asks if ask.wait.is_held and ask.call.kind == c.COLLECTIVE}
        self.leftovers.even_out(comm, run, held)

    def _review(self, now: float) -> None:
        """After a survey, so with every log up to date."""
        surveys, model = self._surveys, self.model
        for key, ask in list(self._asks.items()):
            if key not in self._asks or ask.since > surveys.began or ask.rank not in surveys.states:
                continue
            if all(wait.serial != ask.wait.serial for wait in surveys.states[ask.rank].waits):
                del self._asks[key]
            elif ask.wait.is_held and not ask.call.blocks:
                self._compare_before_start(ask, now)
        stuck = self._find_stuck(lambda _: True)
        for ask in self._asks.values():
            comm = model.comms.get(ask.call.comm)
            if comm is None or ask.call.kind != c.COLLECTIVE or ask.rank in stuck:
                continue
            missing = comm.order.missing(ask.call.number) if comm.is_mpi else ()
            is_doubtful = model.is_doubtful(comm) or comm.declared.times_out
            if (is_doubtful and now > ask.since + _LONGEST_HOLD_IN_DOUBT) or any(
                surveys.silent_for(rank, now) > _LONGEST_SILENCE for rank in missing
            ):
                model.waive([comm], c.COLLECTIVE)
        if stuck:
            self._end_deadlock(now)
            self._find_unseen_collectives()

    def _compare_before_start(self, ask: _Ask, now: float) -> None:
        """For a call that does not wait for its peers, but has seen one differ on the board."""
        call, comm = ask.call, self.model.comms.get(ask.call.comm)
        run = self._ranks.current.get(ask.rank)
        if comm and run and not self.model.is_doubtful(comm):
            if call.kind == c.COLLECTIVE:
                calls = comm.order.at(call.number)
                if comm.order.disputed == calls != {}:
                    return
                if calls and (difference := comm.order.difference(calls)):
                    if now > ask.since + _LONGEST_SILENCE or not self._expects_ask(calls):
                        self._refuse(comm, calls, difference, now)
                    return
                if now < ask.since + _LONGEST_SILENCE and self._may_meet_wrongly(comm, calls):
                    return
            for found in self.model.noted:
                if isinstance(found, Mismatch) and (ask.rank, call) in found.calls:
                    self._refuse_message(run, found, now)
                    return
        del self._asks[ask.rank, ask.wait.serial]
        self._connections.send([ask.rank], c.Release(ask.wait.serial))

    def _may_meet_wrongly(self, comm: Comm, calls: Mapping[int, Call]) -> bool:
        """Whether Gloo may be running, at their position, a call that is not meant for these."""
        if not comm.declared.is_gloo or not calls:
            return False
        states = [self._surveys.states.get(rank) for rank in comm.members if rank not in calls]
        is_unlogged = any(not state or comm.declared.comm not in state.counts for state in states)
        return is_unlogged or comm.order.are_of_different_tests(calls)

    def _refuse_message(self, run: TestRun, found: Mismatch, now: float) -> None:
        self.model.noted.remove(found)
        blocked = []
        for rank, call in found.calls:
            if ask := self._ask_about(rank, call):
                blocked.append(Blocked(rank, ask.wait, ()))
            else:  # It has begun, and gets its error when it waits.
                found.comm.channels.add(found.comm.places[rank], call)
        self._interrupt(run, blocked, wording.mismatch(found), now, is_cause=True)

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

    def _end_deadlock(self, now: float) -> None:
        surveys, current = self._surveys, self._ranks.current
        needs = [call for s in surveys.states.values() for wait in s.waits for call in wait.needs]
        margin = 0.0 if all(run.has_failed for run in current.values()) else _MARGIN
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
        self._raise_in(run, blocked, others, now)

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
        steady = {r: s for r, s in surveys.states.items() if surveys.unchanged_for(r) > 2 * _MARGIN}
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

    # Raising.

    def _raise_in(
        self, run: TestRun, blocked: Sequence[Blocked], others: Mapping[int, str], now: float
    ) -> None:
        is_cause = not run.has_failed
        comms: Collection[Comm] = self.model.comms.values()
        text = wording.deadlock(blocked, others, comms, is_cause=is_cause)
        self._interrupt(run, blocked, text, now, is_cause=is_cause)
        for each in blocked:
            for need in each.needs:
                if need.call.kind == c.COLLECTIVE and not each.wait.is_held:
                    self._even_out(need.comm, run)
                elif each.wait.is_native:
                    need.comm.channels.remove(need.comm.places[each.rank], need.call)
                    self._counterparts.append((now, need.comm, each.rank, need.call))

    def _interrupt(
        self, run: TestRun, blocked: Sequence[Blocked], text: str, now: float, *, is_cause: bool
    ) -> None:
        run.note_interruption(text, is_cause=is_cause)
        self.model.was_interrupted = self.model.needs_restart = True
        for each in blocked:
            self._asks.pop((each.rank, each.wait.serial), None)
            for need in each.needs if each.wait.is_held else ():
                need.comm.order.retract(each.rank, need.call)
        waits = [(each.rank, each.wait) for each in blocked]
        asks = [(ask.rank, ask.wait) for ask in self._asks.values()]
        comms = {n.comm for each in blocked for n in each.needs if n.call.kind == c.COLLECTIVE}
        begun = {comm: comm.begun_in_gloo(run.number, [*waits, *asks]) for comm in comms}
        made_up = {(call.comm, call.number) for calls in begun.values() for _, call in calls}
        for key, ask in list(self._asks.items()):  # These would get made-up data.
            is_made_up = (ask.call.comm, ask.call.number) in made_up
            if is_made_up and ask.call.kind == c.COLLECTIVE and not ask.wait.is_held:
                waits.append((ask.rank, self._asks.pop(key).wait))
        epoch, headline = next(self._epochs), text.partition("\n")[0]
        tests = frozenset(self._ranks.current.get(rank, run).number for rank, _ in waits)

        def interrupt(ranks: Iterable[int]) -> None:
            for rank in ranks:
                serials = tuple(wait.serial for its, wait in waits if its == rank)
                message = c.Interrupt(serials, headline, not is_cause, epoch, tests)
                self._connections.send([rank], message)

        # A rank must hear of it before its call completes, and make up others' before it goes on.
        interrupt(first := {rank for rank, wait in waits if not wait.is_held})
        for comm, calls in begun.items():
            self.leftovers.make_up(comm, calls)
        interrupt(set(self._connections.alive) - first)
        self._surveys.forget()

    def _make_counterparts(self, heard_before: float) -> None:
        due = [entry for entry in self._counterparts if entry[0] < heard_before]
        self._counterparts = [entry for entry in self._counterparts if entry[0] >= heard_before]
        for _, comm, rank, call in due:
            self.leftovers.answer(comm, rank, call)
