"""The controller's side of `world.gather` and of hypothesis's steps."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping

from _hvdbase.ranks import group_ranks, name_ranks
from hvdtest._controller.connections import Connections
from hvdtest._controller.scheduling.run import TestRun
from hvdtest._shared import messages as m
from hvdtest._shared.messages import Outcome, Purpose, Step

# How long a test without the marker waits for all ranks to start hypothesis.
_WAIT_FOR_HYPOTHESIS = 5.0


class Exchange:
    """Calls pair up in the order they are made, as MPI's do, while all ranks can still make one."""

    def __init__(self, connections: Connections) -> None:
        self.waiting: dict[int, m.Gather] = {}
        self._connections = connections
        self._asked_at: dict[int, float] = {}

    def answer_between_tests(self, gone: Collection[int]) -> None:
        if self.waiting and gone:
            self._fail_gather(list(self.waiting), f"{name_ranks(gone)} left without joining in")
        elif self.waiting and len(self.waiting) == len(self._connections.alive):
            self._complete(aborted=False)

    def answer_waiting(
        self, runs: Mapping[int, TestRun], done: Collection[int], now: float
    ) -> None:
        """`runs` has the test that each rank is in. Those that are `done` will run no more."""
        for rank in list(self.waiting):
            if rank not in runs:
                self._fail_gather([rank], "its tests are over and those of others are not")
            elif self.waiting[rank].purpose == Purpose.AGREE:
                self._allow_separate_examples(rank, runs[rank], done, now)
            elif gone := _gone(rank, runs[rank], self._connections, done):
                missing = _name_missing(gone, runs[rank])
                self._fail_gather([rank], f"{missing} left without joining in")
        if not self.waiting:
            return
        run = runs[first := next(iter(self.waiting))]
        purposes = group_ranks({rank: gather.purpose for rank, gather in self.waiting.items()})
        if Purpose.AGREE in purposes and len(purposes) > 1:
            return  # Until those that want to run hypothesis are told to do so alone.
        if (ahead := purposes.pop(Purpose.EXAMPLE, None)) and purposes:
            behind = [rank for ranks in purposes.values() for rank in ranks]
            self._fail_gather(
                behind, f"{_name_missing(ahead, run)} left the example without joining in"
            )
        elif len(purposes) > 1:
            self._fail_gather(
                list(self.waiting), "some ranks draw from hypothesis while others gather"
            )
        elif self.waiting.keys() >= set(run.ranks) - _removed_by_fault(first, run):
            self._complete(aborted=run.aborted)
            if ahead:
                run.between_examples.clear()
                run.forget_stops(ahead)
                for rank in ahead:
                    run.shown[rank].pop("call", None)

    def _allow_separate_examples(
        self, rank: int, run: TestRun, done: Collection[int], now: float
    ) -> None:
        """Peers may lack the test, skip it, serve or take another branch."""
        timeout = min(math.inf if run.test.case.marked else _WAIT_FOR_HYPOTHESIS, run.timeout / 2)
        is_over = now > self._asked_at.setdefault(rank, now) + timeout
        if run.separate_examples or is_over or _gone(rank, run, self._connections, done):
            run.separate_examples = True
            self._fail_gather([rank], "some do not run hypothesis here")

    def _complete(self, *, aborted: bool) -> None:
        waiting, self.waiting = self.waiting, {}
        self._asked_at.clear()
        payloads = [
            waiting[r].payload if r in waiting else None for r in range(self._connections.size)
        ]
        for rank, gather in waiting.items():
            self._connections.send([rank], m.Gathered(gather.serial, payloads, aborted))

    def _fail_gather(self, ranks: list[int], reason: str) -> None:
        for rank in ranks:
            serial = self.waiting.pop(rank).serial
            self._asked_at.pop(rank, None)
            self._connections.send(
                [rank], m.GatherFailed(serial, f"waited for all ranks, but {reason}")
            )


def _is_before_teardown(rank: int, run: TestRun) -> bool:
    return run.positions[rank].step < Step.CALLED


def _removed_by_fault(rank: int, run: TestRun) -> set[int]:
    """Those that a declared fault has thrown out of the part of the test that `rank` is in."""
    removed = {other for other, outcome in run.not_passed.items() if outcome == Outcome.INJECTED}
    return removed if _is_before_teardown(rank, run) else set()


def _gone(rank: int, run: TestRun, connections: Connections, done: Collection[int]) -> set[int]:
    if run.serves(rank):
        return set(done)
    gone = {*done, *run.finished, *(set(connections.alive) - run.test.indices.keys())}
    if _is_before_teardown(rank, run):
        gone |= run.not_passed.keys() - run.between_examples
        gone |= {other for other in run.at_sync_point if not _is_before_teardown(other, run)}
    return gone - _removed_by_fault(rank, run)


def _name_missing(gone: Iterable[int], run: TestRun) -> str:
    """Not ranks that only followed a peer: whether they have left yet is a matter of timing."""
    first = [
        rank
        for rank in gone
        if run.not_passed.get(rank) not in (Outcome.SECONDARY, Outcome.UNANSWERED)
    ]
    return name_ranks(first or gone)
