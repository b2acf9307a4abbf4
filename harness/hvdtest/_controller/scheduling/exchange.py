"""The controller's side of `world.gather` and of hypothesis's steps."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping

from hvdtest._controller.connections import Group
from hvdtest._controller.scheduling.run import TestRun
from hvdtest._shared import messages as m
from hvdtest._shared.messages import Step
from hvdtest._shared.rank_names import fold, name_ranks

# How long a test without the marker waits for all ranks to start hypothesis.
_UNASKED = 5.0


class Exchange:
    """Calls pair up in the order they are made, as MPI's do, while all ranks can still make one."""

    def __init__(self, group: Group) -> None:
        self.waiting: dict[int, m.Gather] = {}
        self._group = group
        self._asked_at: dict[int, float] = {}

    def settle_between_tests(self, gone: Collection[int]) -> None:
        if self.waiting and gone:
            self._refuse(list(self.waiting), f"{name_ranks(gone)} left without joining in")
        elif self.waiting and len(self.waiting) == len(self._group.alive):
            self._complete(aborted=False)

    def settle(self, runs: Mapping[int, TestRun], done: Collection[int], now: float) -> None:
        """`runs` has the test that each rank is in. Those that are `done` will run no more."""
        for rank in list(self.waiting):
            if rank not in runs:
                self._refuse([rank], "its tests are over and those of others are not")
            elif self.waiting[rank].purpose == "agree":
                self._give_up_on_steps(rank, runs[rank], done, now)
            elif gone := _gone(rank, runs[rank], self._group, done):
                culprits = _blame(gone, runs[rank])
                self._refuse([rank], f"{culprits} left without joining in")
        if not self.waiting:
            return
        run = runs[first := next(iter(self.waiting))]
        purposes = fold({rank: gather.purpose for rank, gather in self.waiting.items()})
        if "agree" in purposes and len(purposes) > 1:
            return  # Until those that want to run hypothesis are told to do so alone.
        if (ahead := purposes.pop("example", None)) and purposes:
            behind = [rank for ranks in purposes.values() for rank in ranks]
            self._refuse(behind, f"{_blame(ahead, run)} left the example without joining in")
        elif len(purposes) > 1:
            self._refuse(list(self.waiting), "some ranks draw from hypothesis while others gather")
        elif self.waiting.keys() >= set(run.ranks) - _excused(first, run):
            self._complete(aborted=run.aborted)
            if ahead:
                run.between_examples.clear()
                run.forget_stops(ahead)
                for rank in ahead:
                    run.shown[rank].pop("call", None)

    def _give_up_on_steps(self, rank: int, run: TestRun, done: Collection[int], now: float) -> None:
        """Peers may lack the test, skip it, serve or take another branch."""
        patience = min(math.inf if run.test.case.marked else _UNASKED, run.timeout / 2)
        is_over = now > self._asked_at.setdefault(rank, now) + patience
        if run.unstepped or is_over or _gone(rank, run, self._group, done):
            run.unstepped = True
            self._refuse([rank], "some do not run hypothesis here")

    def _complete(self, *, aborted: bool) -> None:
        waiting, self.waiting = self.waiting, {}
        self._asked_at.clear()
        payloads = [waiting[r].payload if r in waiting else None for r in range(self._group.size)]
        for rank, gather in waiting.items():
            self._group.tell([rank], m.Gathered(gather.serial, payloads, aborted))

    def _refuse(self, ranks: list[int], reason: str) -> None:
        for rank in ranks:
            serial = self.waiting.pop(rank).serial
            self._asked_at.pop(rank, None)
            self._group.tell([rank], m.Refused(serial, f"waited for all ranks, but {reason}"))


def _is_before_teardown(rank: int, run: TestRun) -> bool:
    return run.positions[rank].step < Step.CALLED


def _excused(rank: int, run: TestRun) -> set[int]:
    """Those that a declared fault has thrown out of the part of the test that `rank` is in."""
    excused = {other for other, outcome in run.stops.items() if outcome == "excused"}
    return excused if _is_before_teardown(rank, run) else set()


def _gone(rank: int, run: TestRun, group: Group, done: Collection[int]) -> set[int]:
    if run.serves(rank):
        return set(done)
    gone = {*done, *run.finished, *(set(group.alive) - run.test.indices.keys())}
    if _is_before_teardown(rank, run):
        gone |= run.stops.keys() - run.between_examples
        gone |= {other for other in run.held if not _is_before_teardown(other, run)}
    return gone - _excused(rank, run)


def _blame(gone: Iterable[int], run: TestRun) -> str:
    """Not ranks that only followed a peer: whether they have left yet is a matter of timing."""
    first = [rank for rank in gone if run.stops.get(rank) not in ("echo", "refused")]
    return name_ranks(first or gone)
