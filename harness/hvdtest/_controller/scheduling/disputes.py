"""Calls at one position that differ, or come from different tests: who is at fault, if anyone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from hvdtest._checker.analysis import deadlock, wording
from hvdtest._checker.analysis.collectives import are_of_different_tests, may_be_one_cached
from hvdtest._checker.analysis.deadlock import MARGIN, Blocked, Need
from hvdtest._checker.analysis.model import Comm, Mismatch, Model
from hvdtest._checker.analysis.survey import LONGEST_SILENCE, Surveys
from hvdtest._controller.scheduling.asks import Ask, Asks
from hvdtest._controller.scheduling.interrupts import Interrupts
from hvdtest._controller.scheduling.leftovers import Leftovers
from hvdtest._controller.scheduling.run import TestRun
from hvdtest._shared import calls as c
from hvdtest._shared.calls import Call


class Disputes:
    def __init__(
        self,
        model: Model,
        surveys: Surveys,
        asks: Asks,
        leftovers: Leftovers,
        interrupts: Interrupts,
        current: Mapping[int, TestRun],
        runs: Iterable[TestRun],
    ) -> None:
        self._model, self._surveys, self._asks = model, surveys, asks
        self._leftovers, self._interrupts = leftovers, interrupts
        self._current, self._runs = current, runs

    def settle(self, comm: Comm, now: float) -> None:
        """Once all members have come to the position."""
        order, calls = comm.order, comm.order.disputed
        difference = order.difference(calls)
        if len(calls) < len(comm.members) and not difference:
            self._settle_unseen(comm)
            return
        is_patient = now < order.disputed_at + LONGEST_SILENCE
        if is_patient and self._expects_ask(calls):
            return
        if self._blame_earlier_test(comm, calls, is_patient=is_patient):
            return
        if not difference:
            order.accept()
        elif self._is_explicable(comm, calls):
            self._model.waive([comm], c.COLLECTIVE)
        else:
            self._refuse(comm, calls, difference)

    def _is_explicable(self, comm: Comm, calls: Mapping[int, Call]) -> bool:
        """Whether unseen calls may be the partners of these."""
        return self._model.is_doubtful(comm) and not all(
            deadlock.is_needed_by_peers(comm, rank, call) for rank, call in calls.items()
        )

    def _blame_earlier_test(
        self, comm: Comm, calls: Mapping[int, Call], *, is_patient: bool
    ) -> bool:
        """For a call that some members have left a test without. False if it is no such case.

        The later test's calls stay held until the ranks behind wait or finish, since only then
        do the logs have all that they have begun.
        """
        if (run := self._left_test(comm, calls)) is None or self._is_explicable(comm, calls):
            return False
        if is_patient and self._expects_ask(calls):
            return True
        behind = sorted(rank for rank, call in calls.items() if call.origin.test == run.number)
        ahead = frozenset(comm.members).difference(behind)
        have_left = ahead.intersection(run.ranks) <= run.finished.keys()
        blocked = [self._wait_for(comm, rank, calls[rank], ahead) for rank in behind]
        if have_left and all(blocked):
            others = {rank: run.how_left(rank) for rank in ahead}
            self._interrupts.end_deadlock(run, list(filter(None, blocked)), others)
            self._leftovers.even_out(comm, run)
            return True
        held = {rank for rank, call in calls.items() if self._asks.is_held(rank, call)}
        if held and is_patient and not (run.is_complete or comm.declared.times_out):
            return True
        if not (have_left and held and held.isdisjoint(behind)):
            return False
        if difference := comm.order.difference(calls):
            run.note_interruption(wording.disagreement(comm, calls, difference), is_cause=True)
        elif not any(self._model.is_abandoned(rank, calls[rank]) for rank in behind):
            return False  # They may complete it in the later test.
        self._leftovers.even_out(comm, run)
        return True

    def _left_test(self, comm: Comm, calls: Mapping[int, Call]) -> TestRun | None:
        """The test of the earliest call, if the other calls are not meant for it."""
        first = min(call.origin.test for call in calls.values())
        run = next((run for run in self._runs if run.number == first and not run.is_settled), None)
        ahead = {rank for rank, call in calls.items() if call.origin.test != first}
        if run is None or not ahead or not ahead <= run.finished.keys():
            return None
        # Ranks that order their tests differently have different ones at the same time.
        later = filter(None, map(self._current.get, ahead))
        is_in_order = all(calls.keys() - ahead <= each.test.indices.keys() for each in later)
        is_stray = is_in_order and are_of_different_tests(calls)
        is_stray = is_stray and (run.has_failed or not may_be_one_cached(calls))
        return run if is_stray or comm.order.difference(calls) else None

    def _wait_for(self, comm: Comm, rank: int, call: Call, ahead: frozenset[int]) -> Blocked | None:
        """The rank's wait for this collective, or for a later one."""
        if ask := self._asks.about(rank, call):
            return Blocked(rank, ask.wait, (Need(comm, call, ahead),))
        for wait in state.waits if (state := self._surveys.states.get(rank)) else ():
            needs = tuple(
                Need(comm, each, ahead)
                for each in wait.needs
                if (each.kind, each.comm) == (c.COLLECTIVE, call.comm)
                and each.number >= call.number
            )
            if needs and (wait.needs_all or len(needs) == len(wait.needs)):
                return Blocked(rank, wait, needs)
        return None

    def may_start(self, ask: Ask, now: float) -> bool:
        """For a call that does not wait for its peers, but has seen one differ on the board."""
        call, comm = ask.call, self._model.comms.get(ask.call.comm)
        run = self._current.get(ask.rank)
        if comm and call.kind == c.COLLECTIVE and comm.order.is_waived:
            return False  # Like any held collective, it is told of the waiver.
        if not (comm and run) or self._model.is_doubtful(comm):
            return True
        if call.kind == c.COLLECTIVE and (calls := comm.order.at(call.number)):
            is_patient = now < ask.since + LONGEST_SILENCE
            if comm.order.disputed == calls:
                return False
            if self._blame_earlier_test(comm, calls, is_patient=is_patient):
                return False
            if difference := comm.order.difference(calls):
                if not (is_patient and self._expects_ask(calls)):
                    self._refuse(comm, calls, difference)
                return False
            if is_patient and self._may_meet_wrongly(comm, calls):
                return False
        for found in self._model.noted:
            if isinstance(found, Mismatch) and (ask.rank, call) in found.calls:
                self._refuse_message(run, found)
                return False
        return True

    def _may_meet_wrongly(self, comm: Comm, calls: Mapping[int, Call]) -> bool:
        """Whether Gloo may be running, at their position, a call that is not meant for these."""
        if not comm.declared.is_gloo:
            return False
        states = [self._surveys.states.get(rank) for rank in comm.members if rank not in calls]
        is_unlogged = any(not state or comm.declared.comm not in state.counts for state in states)
        return is_unlogged or (are_of_different_tests(calls) and not may_be_one_cached(calls))

    def _refuse_message(self, run: TestRun, found: Mismatch) -> None:
        self._model.noted.remove(found)
        blocked = []
        for rank, call in found.calls:
            if ask := self._asks.about(rank, call):
                blocked.append(Blocked(rank, ask.wait, ()))
            else:  # It has begun, and gets its error when it waits.
                found.comm.channels.add(found.comm.places[rank], call)
        self._interrupts.raise_in(run, blocked, wording.mismatch(found), is_cause=True)

    def _settle_unseen(self, comm: Comm) -> None:
        """Some members have made a call in C++ code. DDP's never pairs with a barrier."""
        surveys, calls = self._surveys, comm.order.disputed
        unseen = [rank for rank in comm.members if rank not in calls]
        run = self._current.get(unseen[0])
        if run and all(call.operation == "barrier" and call.blocks for call in calls.values()):
            if surveys.began < comm.order.disputed_at or surveys.is_open:
                return
            states = [surveys.states.get(rank) for rank in unseen]
            if all(state and state.is_in_ddp for state in states):
                if all(surveys.unchanged_for(rank) > 2 * MARGIN for rank in unseen):
                    others = dict.fromkeys(
                        calls, f"{'wait' if len(calls) > 1 else 'waits'} in barrier()"
                    )
                    run.hang = wording.unseen_collective(comm, unseen, others)
                return
        if run and not comm.is_mpi:
            run.suspicion = wording.met_unseen(comm, calls, unseen)
        self._model.waive([comm], c.COLLECTIVE)

    def _expects_ask(self, calls: Mapping[int, Call]) -> bool:
        """Whether a rank is held in one of them, and has yet to say in which wait."""
        return any(
            call.blocks and call.origin.test >= 0 and not self._asks.about(rank, call)
            for rank, call in calls.items()
            if rank in self._current
        )

    def _refuse(self, comm: Comm, calls: Mapping[int, Call], difference: str) -> None:
        """Raise in the ranks that are held in these calls, which disagree."""
        text = wording.disagreement(comm, calls, difference)
        asks = [ask for rank, call in calls.items() if (ask := self._asks.about(rank, call))]
        runs = [self._current.get(ask.rank) for ask in asks]
        if (run := min(filter(None, runs), key=lambda run: run.number, default=None)) is None:
            self._leftovers.add(max(call.origin.test for call in calls.values()), text)
            self._model.waive([comm], c.COLLECTIVE)
            return
        blocked = [Blocked(a.rank, a.wait, (Need(comm, a.call, frozenset()),)) for a in asks]
        self._interrupts.raise_in(run, blocked, text, is_cause=not run.has_failed)
        if any(rank in comm.order.at(call.number) for rank, call in calls.items()):
            self._leftovers.even_out(comm, max(filter(None, runs), key=lambda run: run.number))
