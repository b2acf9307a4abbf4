"""Calls that pair up across two tests. That may be meant, so the later test has to tell."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hvdtest._checker.analysis import wording
from hvdtest._checker.analysis.model import Comm, Model
from hvdtest._controller.scheduling.run import TestRun
from hvdtest._shared import calls as c
from hvdtest._shared.calls import Call


class _Collective:
    """If it was one too many, the ranks `behind` are out of step up to the test `last`."""

    def __init__(self, comm: Comm, calls: Mapping[int, Call]) -> None:
        self.comm, self.calls = comm, calls
        latest = max(calls.values(), key=lambda call: call.origin.test)
        self.first, self.last = min(call.origin.test for call in calls.values()), latest.origin.test
        self.has_fixture = any(call.origin.phase != c.BODY for call in calls.values())
        self.sites = latest.sites  # In that test.
        self.behind = {rank for rank, call in calls.items() if call.origin.test == self.first}

    def is_continued_by(self, other: _Collective) -> bool:
        is_alike = self.sites[:1] == other.sites[:1] or other.has_fixture
        is_next = self.last >= other.first and other.last >= self.last
        return self.comm is other.comm and is_alike and is_next


class Crossings:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._collectives: list[_Collective] = []

    def _add_collective(self, comm: Comm, calls: Mapping[int, Call]) -> None:
        new = _Collective(comm, calls)
        for old in self._collectives:
            if old.is_continued_by(new):
                old.last, old.sites, old.behind = new.last, new.sites, new.behind
                return
        self._collectives.append(new)

    def begin_in(self, run: TestRun) -> bool:
        """Whether a later test has yet to show if this one was right."""
        return any(each.tests[0] == run.number for each in self._model.crossings) or any(
            each.first == run.number for each in self._collectives
        )

    def assign(self, runs: Sequence[TestRun]) -> None:
        """If a test lacks a call or has one over, blame the earlier one that it dealt with."""
        by_number = {run.number: run for run in runs}
        for comm in self._model.comms.values():
            while comm.crossings:
                self._add_collective(comm, comm.crossings.popleft())
        self._assign_messages(by_number)
        self._assign_collectives(by_number)

    def _assign_messages(self, runs: Mapping[int, TestRun]) -> None:
        kept = []
        for crossing in self._model.crossings:
            comm, send = crossing.comm, crossing.send
            earlier, later = map(runs.get, crossing.tests)
            if earlier is None or later is None:
                continue
            if not later.is_complete:
                kept.append(crossing)
            elif send.origin.test == earlier.number:
                is_over = comm.channels.put_in_place(crossing.receive.peer, send, later.number)
                if later.failing:
                    later.remark = wording.taken_from_earlier(crossing, earlier.test.case.nodeid)
                    earlier.misleads |= is_over
            elif later.has_deadlocked and crossing.receive.origin.phase == c.BODY:
                earlier.findings.append(wording.taken_from_later(crossing, later.test.case.nodeid))
        self._model.crossings = kept

    def _assign_collectives(self, runs: Mapping[int, TestRun]) -> None:
        """A rank that comes to where its peers were, and finds no partner, had cached nothing."""
        kept = []
        for each in self._collectives:
            earlier, later = runs.get(each.first), runs.get(each.last)
            if earlier is None or later is None:
                continue
            if not later.is_complete:
                kept.append(each)
            elif (later.failing or later.was_interrupted) and earlier is not later:
                names = earlier.test.case.nodeid, later.test.case.nodeid
                later.remark = wording.joined_earlier(each.comm, each.calls, names[0])
                again = {(rank, each.sites) for rank in each.behind}
                if later.fails_by_its_calls and again & later.interrupted_at:
                    earlier.findings.append(wording.joined_later(each.comm, each.calls, names[1]))
        self._collectives = kept
