"""What a test leaves behind in a library: judging it, and clearing it away for the next test."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Sequence

from hvdtest._checker.analysis import wording
from hvdtest._checker.analysis.model import Comm, Mismatch, Misuse, Model
from hvdtest._controller.connections import Connections
from hvdtest._controller.scheduling.asks import Asks
from hvdtest._controller.scheduling.crossings import Crossings
from hvdtest._controller.scheduling.run import TestRun
from hvdtest._shared import calls as c
from hvdtest._shared.calls import Call

_MOST_MISMATCHES = 3
_MOST_SOUGHT = 8
_LONGEST_SILENCE = 5.0


class Leftovers:
    def __init__(self, connections: Connections, model: Model, asks: Asks) -> None:
        self._connections, self._model, self._asks = connections, model, asks
        self._crossings = Crossings(model)
        self.is_waiting = False  # For later tests to receive what an earlier one has sent.
        # These end a rank's wait, so it must first have heard that it is to raise.
        self.delayed: list[tuple[float, Collection[int], c.Counterpart]] = []
        self._explained: TestRun | None = None
        self._texts: list[tuple[int, str]] = []
        self._ends: dict[int, c.RankState] = {}  # Of each rank's last test.

    def read(self, rank: int, message: c.Calls) -> None:
        if (state := message.state) is not None and state.survey is None:
            self._ends[rank] = state

    def _has_threads(self, rank: int) -> bool:
        return (end := self._ends.get(rank)) is not None and bool(end.is_running or end.waits)

    def in_calls(self) -> set[int]:
        """The ranks on which a collective may be under way between tests."""
        return {rank for rank, end in self._ends.items() if end.may_be_in_call}

    def add(self, test: int, text: str) -> None:
        self._texts.append((test, text))

    def settle_finished(self, runs: Sequence[TestRun], *, may_go_on: bool, must: bool) -> None:
        """Judge the tests that are over, unless the run `may_go_on` and change the verdict."""
        self._crossings.assign(runs)
        self.is_waiting, last = False, runs[-1]
        # The controller cleans up only after a test that it has been handed.
        is_dirty = any(end.library.dirty for end in last.finished.values())
        must |= is_dirty or not last.set_up.issuperset(last.failing)
        for run in runs:
            if run.is_settled or not run.is_complete:
                continue
            self.collect(run)
            is_undecided = not must and self._is_undecided(run)
            if is_undecided and may_go_on:
                self.is_waiting = True
                self._explain_delay(runs[0], last)
            else:
                self._settle(run, is_final=is_undecided and not _has_wide_fixtures(last))
                run.is_settled = True

    def _explain_delay(self, run: TestRun, last: TestRun) -> None:
        console = self._connections.console
        if console and run is not self._explained and last.began > run.clock + _LONGEST_SILENCE:
            self._explained = run
            text = "has left a message, so results wait until it is received or the run ends"
            if self._crossings.begin_in(run):
                text = "has a call that a later test answered, so results wait for that test"
            console.say(f"{run.test.case.nodeid} {text}")

    def _is_undecided(self, run: TestRun) -> bool:
        """Whether it has sent messages that a later test or a wider fixture may yet receive."""
        if run.not_passed or self._is_spoilt(run):
            return False
        return self._crossings.begin_in(run) or any(
            not self._is_due(run, comm) and self._unreceived(run, comm)
            for comm in self._model.comms.values()
        )

    def _is_spoilt(self, run: TestRun) -> bool:
        """Whether it fails in any case, so that its messages could only mislead later tests."""
        has_failed = bool(run.failing) and not _has_wide_fixtures(run)
        return run.was_interrupted or run.misleads or has_failed

    def _is_due(self, run: TestRun, comm: Comm) -> bool:
        return (
            comm.declared.name == c.WORLD_COMM
            or comm.freed_by == comm.known_to
            or (run.stands_alone and not _has_wide_fixtures(run))
        )

    def _unreceived(self, run: TestRun, comm: Comm) -> list[tuple[int, Call]]:
        is_doubtful = self._model.is_doubtful(comm)
        if not comm.channels or (is_doubtful and not run.was_interrupted):
            return []
        sends = [
            (rank, send)
            for place, send in comm.channels.unpaired(c.SEND)
            if send.origin.test == run.number
            and send.origin.phase != c.WIDE_FIXTURE
            and not self._has_threads(comm.members[send.peer])
            and not self._model.is_awaited(comm, rank := comm.members[place], send)
        ]
        # Compiled code may have received them, and the search for each then takes a while.
        return sends[-_MOST_SOUGHT:] if is_doubtful else sends

    def collect(self, run: TestRun) -> None:
        """Add what has been noted of it to its findings."""
        model = self._model
        own = [each for each in model.noted if each.test <= run.number]
        model.noted = [each for each in model.noted if each.test > run.number]
        run.findings += [text for test, text in self._texts if test <= run.number]
        self._texts = [(test, text) for test, text in self._texts if test > run.number]
        mismatches = [m for m in own if isinstance(m, Mismatch) and not model.is_doubtful(m.comm)]
        run.findings += list(dict.fromkeys(map(wording.mismatch, mismatches)))[:_MOST_MISMATCHES]
        misuses = [each for each in own if isinstance(each, Misuse)]
        # A test that stops early has had no chance to complete its requests.
        for kind in (c.Overwritten, *([] if run.not_passed else [c.Abandoned])):
            if alike := [each for each in misuses if isinstance(each.event, kind)]:
                run.findings.append(wording.misuses(alike))
        self._answer_abandoned(run, misuses)

    def _answer_abandoned(self, run: TestRun, misuses: Sequence[Misuse]) -> None:
        for each in misuses:
            comm, call = each.comm, each.event.call
            if comm is None or isinstance(each.event, c.Overwritten):
                continue
            run.misleads |= call.kind == c.SEND
            if call.kind == c.COLLECTIVE:
                self.even_out(comm, run)
            elif call.kind == c.RECEIVE and not comm.is_mpi:
                place = comm.places[each.rank]
                if call.peer == c.ANY or comm.channels.is_unpaired(place, call):
                    comm.channels.remove(place, call)
                    self.answer(comm, each.rank, call)

    def _settle(self, run: TestRun, *, is_final: bool) -> None:
        """Once it is over on all ranks. With `is_final`, nothing will receive its messages."""
        is_final |= self._is_spoilt(run)
        for comm in list(self._model.comms.values()):
            is_due = self._is_due(run, comm) or is_final
            if sends := self._unreceived(run, comm) if is_due else []:
                if not (run.not_passed or run.was_interrupted):
                    run.findings.append(wording.unreceived(comm, sends))
                self.discard(comm, sends)

    def clear(self, run: TestRun) -> None:
        """After a hypothesis example in which ranks had to be freed."""
        for comm in self._model.comms.values():
            sends = self._unreceived(run, comm)
            self.discard(comm, [(r, send) for r, send in sends if send.origin.phase == c.BODY])

    def discard(self, comm: Comm, sends: Sequence[tuple[int, Call]]) -> None:
        for rank, send in sends:
            comm.channels.remove(comm.places[rank], send)
            self.answer(comm, rank, send)

    def answer(self, comm: Comm, rank: int, call: Call, *, is_delayed: bool = False) -> None:
        """Have the peer of a send or a receive make the other call."""
        others = [member for member in comm.members if member != rank]
        peers = others[:1] if call.peer == c.ANY else [comm.members[call.peer]]
        command = c.Counterpart(call, comm.places[rank], comm.declared.library)
        self._send(peers, command, is_delayed=is_delayed)

    def _send(self, ranks: Collection[int], command: c.Counterpart, *, is_delayed: bool) -> None:
        if is_delayed:
            self.delayed.append((time.monotonic(), ranks, command))
        else:
            self._connections.send(ranks, command)

    def send_delayed(self, heard_before: float = math.inf) -> None:
        while self.delayed and self.delayed[0][0] < heard_before:
            self._connections.send(*self.delayed.pop(0)[1:])

    def make_up(self, comm: Comm, begun: Sequence[tuple[int, Call]]) -> None:
        """Complete these collectives of Gloo's. It counts made-up calls too, so checks go on."""
        for rank, call in begun:
            command = c.Counterpart(call, comm.places[rank], comm.declared.library)
            self._connections.send(comm.members, command)
            comm.order.make_up(call.number)

    def even_out(self, comm: Comm, run: TestRun) -> None:
        """Have the members that are behind make up the collectives that others have begun in it."""
        begun = comm.order.unpaired(lambda _, call: call.origin.test <= run.number)
        for rank, call in [] if self._model.is_doubtful(comm) else begun:
            if not call.blocks:
                command = c.Counterpart(call, comm.places[rank], comm.declared.library)
                self._connections.send(comm.members, c.MadeUp(call))
                behind = self._yet_to_begin(comm, call.number)
                self._send(behind, command, is_delayed=not run.is_complete)
                comm.is_waived_for_good |= not (comm.is_mpi or c.can_be_made_up(call))
        if begun:
            self._model.waive([comm], c.COLLECTIVE)

    def _yet_to_begin(self, comm: Comm, number: int) -> set[int]:
        calls = comm.order.at(number).items()
        held = {rank for rank, call in calls if self._asks.is_held(rank, call)}
        return comm.order.missing(number) | held


def _has_wide_fixtures(run: TestRun) -> bool:
    return any(end.has_wide_fixtures for end in run.finished.values())
