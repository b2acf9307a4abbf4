"""Raising in ranks that wait in calls, and completing the calls that they have begun."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from hvdtest._checker.analysis import wording
from hvdtest._checker.analysis.deadlock import Blocked
from hvdtest._checker.analysis.model import Comm, Model
from hvdtest._checker.analysis.survey import Surveys
from hvdtest._controller.connections import Connections
from hvdtest._controller.scheduling.asks import Asks
from hvdtest._controller.scheduling.leftovers import Leftovers
from hvdtest._controller.scheduling.run import TestRun
from hvdtest._shared import calls as c


class Interrupts:
    def __init__(
        self,
        connections: Connections,
        model: Model,
        surveys: Surveys,
        asks: Asks,
        leftovers: Leftovers,
        current: Mapping[int, TestRun],
    ) -> None:
        self.epochs = itertools.count(1)
        self._connections, self._model, self._surveys = connections, model, surveys
        self._asks, self._leftovers, self._current = asks, leftovers, current

    def end_deadlock(
        self, run: TestRun, blocked: Sequence[Blocked], others: Mapping[int, str]
    ) -> None:
        is_cause = not run.has_failed
        comms: Collection[Comm] = self._model.comms.values()
        text = wording.deadlock(blocked, others, comms, is_cause=is_cause)
        self.raise_in(run, blocked, text, is_cause=is_cause)
        for each in blocked:
            for need in each.needs:
                if need.call.kind == c.COLLECTIVE and not each.wait.is_held:
                    self._leftovers.even_out(need.comm, run)
                elif each.wait.is_native:
                    need.comm.channels.remove(need.comm.places[each.rank], need.call)
                    self._leftovers.answer(need.comm, each.rank, need.call, is_delayed=True)

    def raise_in(
        self, run: TestRun, blocked: Sequence[Blocked], text: str, *, is_cause: bool
    ) -> None:
        run.note_interruption(text, is_cause=is_cause)
        self._model.was_interrupted = self._model.needs_restart = True
        for each in blocked:
            self._asks.pop((each.rank, each.wait.serial), None)
            collectives = (need.call for need in each.needs if need.call.kind == c.COLLECTIVE)
            run.interrupted_at |= {(each.rank, call.sites) for call in collectives}
            for need in each.needs if each.wait.is_held else ():
                need.comm.order.retract(each.rank, need.call)
        waits = [(each.rank, each.wait) for each in blocked]
        # A later test's call may yet be joined, by a rank that is stopped here.
        asks = [(a.rank, a.wait) for a in self._asks.values() if a.call.origin.test <= run.number]
        comms = {n.comm for each in blocked for n in each.needs if n.call.kind == c.COLLECTIVE}
        begun = {comm: comm.begun_in_gloo(run.number, [*waits, *asks]) for comm in comms}
        made_up = {(call.comm, call.number) for calls in begun.values() for _, call in calls}
        for key, ask in list(self._asks.items()):  # These would get made-up data.
            is_made_up = (ask.call.comm, ask.call.number) in made_up
            if is_made_up and ask.call.kind == c.COLLECTIVE and not ask.wait.is_held:
                waits.append((ask.rank, self._asks.pop(key).wait))
        epoch, headline = next(self.epochs), text.partition("\n")[0]
        tests = frozenset(self._current.get(rank, run).number for rank, _ in waits)

        def interrupt(ranks: Iterable[int]) -> None:
            for rank in ranks:
                serials = tuple(wait.serial for its, wait in waits if its == rank)
                message = c.Interrupt(serials, headline, not is_cause, epoch, tests)
                self._connections.send([rank], message)

        # A rank must hear of it before its call completes, and make up others' before it goes on.
        interrupt(first := {rank for rank, wait in waits if not wait.is_held})
        for comm, calls in begun.items():
            self._leftovers.make_up(comm, calls)
        interrupt(set(self._connections.alive) - first)
        self._surveys.forget()
