"""The few points within a test at which a rank waits for the controller's word.

- Before the body, briefly: if a peer's set-up fails, nobody runs the body and no rank is lost.
- Before teardown, after a failure or with declared faults.
- After the body and after teardown, if a plugin may run the test again: all ranks do so, or none.

A rank that has passed is never held for good, since a peer may be waiting for its next step.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from dataclasses import replace
from typing import Literal

from hvdtest._controller.connections import Group
from hvdtest._controller.scheduling.run import MOMENT, TestRun
from hvdtest._shared import messages as m
from hvdtest._shared.messages import Position, Step

# A test without the marker has asked for nothing, and a longer wait would hide its races.
_UNASKED = 0.05
# How long a rank that stopped waits for peers, before it goes on in case they need it to.
AFTER_A_STOP = 3.0
# How long one that passed waits to learn whether all must make another attempt.
_FOR_A_FAILURE = 10.0


class Patience:
    """How long to wait for peers. It shrinks where waits keep proving to be in vain."""

    FULL = 1.0

    def __init__(self) -> None:
        self.seconds = self.FULL

    def note(self, *, in_vain: bool) -> None:
        self.seconds = max(self.seconds / 4, 0.002) if in_vain else min(self.seconds * 2, self.FULL)


class Holds:
    def __init__(self, group: Group, run: TestRun, patience: Patience) -> None:
        self.errors: dict[int, m.PeerError] = {}  # By attempt.
        self._group = group
        self._run = run
        self._patience = patience
        self._waiting: dict[int, tuple[m.Hold, float]] = {}
        self._skipped_attempts: Counter[int] = Counter()
        self._ran_out = self._left_by_failure = False

    def place(self, rank: int, position: Position) -> Position:
        return position._replace(attempt=position.attempt + self._skipped_attempts[rank])

    def add(self, rank: int, hold: m.Hold) -> None:
        hold = replace(hold, position=self.place(rank, hold.position))
        self._waiting[rank] = (hold, time.monotonic())
        self._run.held.add(rank)
        self._run.arrive(rank, hold.position, hold.outcome)
        if hold.error:
            self.errors.setdefault(hold.position.attempt, hold.error)

    def drop(self, rank: int) -> None:
        self._waiting.pop(rank, None)
        self._run.held.discard(rank)

    def release(self, now: float) -> float:
        """Let go the ranks whose time has come, and return when the next one's does."""
        if not self._waiting:
            return math.inf
        ends = {rank: self._end(rank, *waiting, now) for rank, waiting in self._waiting.items()}
        answers = {rank: self._answer(rank) for rank, end in ends.items() if end <= now}
        for rank, answer in answers.items():
            hold = self._waiting[rank][0]
            if hold.position.step == Step.SET_UP and not self._ran_out:
                self._ran_out = bool(self._behind(hold))
                self._patience.note(in_vain=self._ran_out)
            self._left_by_failure |= rank in self._run.failing
            self.drop(rank)
            self._group.tell([rank], answer)
        if any(answer.hvdlib in ("restart", "shutdown") for answer in answers.values()):
            self._run.forget_stops(self._run.ranks)
        return min((end for end in ends.values() if end > now), default=math.inf)

    def _behind(self, hold: m.Hold) -> list[int]:
        return [rank for rank in self._run.running if self._run.positions[rank] < hold.position]

    def _end(self, rank: int, hold: m.Hold, since: float, now: float) -> float:
        run, behind = self._run, self._behind(hold)
        if hold.position.step == Step.SET_UP:
            if not behind or self._error_before_body(hold):
                return now
            if run.reporting.intersection(behind):
                return math.inf
            case = run.test.case
            return since + min(self._patience.seconds, math.inf if case.marked else _UNASKED)
        in_setup = rank in run.set_up and run.set_up.isdisjoint(behind)
        if hold.retries:
            return self._end_before_retry(hold, since, now, behind, in_setup)
        if not behind or not (run.needs_rescue or run.test.case.spec.faults):
            return now
        # Peers that are still in set-up may be serving until this rank's teardown.
        return since + MOMENT if in_setup and run.failing else math.inf

    def _end_before_retry(
        self, hold: m.Hold, since: float, now: float, behind: list[int], in_setup: bool
    ) -> float:
        run, error = self._run, self.errors.get(hold.position.attempt)
        if error and self._is_in_later_attempt(error.rank, hold):
            # Its new attempt may be what let this rank finish, and is then about to end too.
            return now if run.positions[error.rank].step >= Step.CALLED else since + MOMENT
        has_waited = hold.position.step > Step.CALLED and any(map(self._is_in_body, behind))
        if not behind or has_waited:
            return now
        if in_setup:
            return since + self._patience.seconds
        if error and hold.uses_hvdlib:
            if now < since + MOMENT:
                return math.inf
            if hold.error and not run.aborted:
                run.abort([error.rank])
            return math.inf
        return since + min(AFTER_A_STOP if hold.error else _FOR_A_FAILURE, run.timeout / 4)

    def _is_in_body(self, rank: int) -> bool:
        return self._run.positions[rank].step < Step.CALLED

    def _is_in_later_attempt(self, rank: int, hold: m.Hold) -> bool:
        return self._run.positions[rank].attempt > hold.position.attempt

    def _error_before_body(self, hold: m.Hold) -> m.PeerError | None:
        run = self._run
        if error := self.errors.get(hold.position.attempt):
            return None if error.rank in run.set_up and error.rank in run.held else error
        for rank in run.failing:
            if rank not in run.set_up or self._left_by_failure:
                return m.PeerError(rank, "PeerStoppedError", "", None)
        return None

    def _answer(self, rank: int) -> m.Proceed:
        run, hold = self._run, self._waiting[rank][0]
        if hold.position.step == Step.SET_UP:
            return m.Proceed(hold.serial, self._error_before_body(hold))
        if not hold.retries:
            return m.Proceed(hold.serial, hvdlib="abort" if run.needs_rescue else None)
        error = self.errors.get(hold.position.attempt)
        if error and self._is_in_later_attempt(error.rank, hold):
            later = run.positions[error.rank]
            if later.step >= Step.CALLED:
                self._skipped_attempts[rank] += later.attempt - hold.position.attempt
                run.positions[rank] = hold.position._replace(attempt=later.attempt)
                error = self.errors.get(later.attempt)
        hvdlib: Literal["restart", "shutdown"] | None = None
        if run.aborted:
            holds = [hold for hold, _ in self._waiting.values()]
            hvdlib = "restart" if all(hold.uses_hvdlib for hold in holds) else "shutdown"
        return m.Proceed(hold.serial, error, hvdlib)
