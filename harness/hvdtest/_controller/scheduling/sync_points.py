"""The few points within a test at which a rank waits until the controller lets it go on.

- Before the body, briefly: if a peer's set-up fails, nobody runs the body and no rank is lost.
- Before teardown, after a failure or with declared faults.
- After the body and after teardown, if a plugin may run the test again: all ranks do so, or none.

A rank that has passed never waits there without limit, since a peer may need its next step.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from dataclasses import replace

from hvdtest._controller.connections import Connections
from hvdtest._controller.scheduling.run import SHORT_WAIT, TestRun
from hvdtest._shared import messages as m
from hvdtest._shared.messages import Position, RuntimeAction, Step

# A test without the marker has asked for nothing, and a longer wait would hide its races.
_UNMARKED_TEST_WAIT = 0.05
# How long a rank that stopped waits for peers, before it goes on in case they need it to.
WAIT_AFTER_STOP = 3.0
# How long one that passed waits to learn whether all must make another attempt.
_WAIT_FOR_FAILURE = 10.0


class AdaptiveWait:
    """How long to wait for peers. It shrinks while such waits keep timing out."""

    FULL = 1.0

    def __init__(self) -> None:
        self.seconds = self.FULL

    def note(self, *, timed_out: bool) -> None:
        self.seconds = (
            max(self.seconds / 4, 0.002) if timed_out else min(self.seconds * 2, self.FULL)
        )


class SyncPoints:
    """Who waits at a sync point of one test, until when, and for what answer."""

    def __init__(self, connections: Connections, run: TestRun, setup_wait: AdaptiveWait) -> None:
        self.errors: dict[int, m.PeerError] = {}  # By attempt.
        self._connections = connections
        self._run = run
        self._setup_wait = setup_wait
        self._waiting: dict[int, tuple[m.SyncPoint, float]] = {}
        self._skipped_attempts: Counter[int] = Counter()
        self._ran_out = self._left_by_failure = False

    def adjusted(self, rank: int, position: Position) -> Position:
        return position._replace(attempt=position.attempt + self._skipped_attempts[rank])

    def add(self, rank: int, request: m.SyncPoint) -> None:
        request = replace(request, position=self.adjusted(rank, request.position))
        self._waiting[rank] = (request, time.monotonic())
        self._run.at_sync_point.add(rank)
        self._run.arrive(rank, request.position, request.outcome)
        if request.error:
            self.errors.setdefault(request.position.attempt, request.error)

    def drop(self, rank: int) -> None:
        self._waiting.pop(rank, None)
        self._run.at_sync_point.discard(rank)

    def release(self, now: float) -> float:
        """Release the ranks whose wait is over, and return when the next wait ends."""
        if not self._waiting:
            return math.inf
        ends = {rank: self._end(rank, *waiting, now) for rank, waiting in self._waiting.items()}
        answers = {rank: self._answer(rank) for rank, end in ends.items() if end <= now}
        for rank, answer in answers.items():
            request = self._waiting[rank][0]
            if request.position.step == Step.SET_UP and not self._ran_out:
                self._ran_out = bool(self._behind(request))
                self._setup_wait.note(timed_out=self._ran_out)
            self._left_by_failure |= rank in self._run.failing
            self.drop(rank)
            self._connections.send([rank], answer)
        if any(
            answer.hvdlib in (RuntimeAction.RESTART, RuntimeAction.SHUTDOWN)
            for answer in answers.values()
        ):
            self._run.forget_stops(self._run.ranks)
        return min((end for end in ends.values() if end > now), default=math.inf)

    def holds(self, rank: int) -> bool:
        """Whether the rank stays after the test's body until its peers are through it."""
        run = self._run
        if rank not in self._waiting or self._waiting[rank][0].position.step < Step.CALLED:
            return False
        is_cause = rank in run.failing and run.set_up.issuperset(run.running)
        return is_cause or self._end(rank, *self._waiting[rank], time.monotonic()) == math.inf

    def _behind(self, request: m.SyncPoint) -> list[int]:
        return [rank for rank in self._run.running if self._run.positions[rank] < request.position]

    def _end(self, rank: int, request: m.SyncPoint, since: float, now: float) -> float:
        run, behind = self._run, self._behind(request)
        if request.position.step == Step.SET_UP:
            if not behind or self._error_before_body(request):
                return now
            if run.reporting.intersection(behind):
                return math.inf
            case = run.test.case
            return since + min(
                self._setup_wait.seconds, math.inf if case.marked else _UNMARKED_TEST_WAIT
            )
        in_setup = rank in run.set_up and run.set_up.isdisjoint(behind)
        if request.retries:
            return self._end_before_retry(request, since, now, behind, in_setup)
        if not behind or not (run.needs_unblocking or run.test.case.spec.faults):
            return now
        # Peers that are still in set-up may be serving until this rank's teardown.
        return since + SHORT_WAIT if in_setup and run.failing else math.inf

    def _end_before_retry(
        self, request: m.SyncPoint, since: float, now: float, behind: list[int], in_setup: bool
    ) -> float:
        run, error = self._run, self.errors.get(request.position.attempt)
        if error and self._is_in_later_attempt(error.rank, request):
            # Its new attempt may be what let this rank finish, and is then about to end too.
            return now if run.positions[error.rank].step >= Step.CALLED else since + SHORT_WAIT
        has_waited = request.position.step > Step.CALLED and any(map(self._is_in_body, behind))
        if not behind or has_waited:
            return now
        if in_setup:
            return since + self._setup_wait.seconds
        if error and request.uses_hvdlib:
            if now < since + SHORT_WAIT:
                return math.inf
            if request.error and not run.aborted:
                run.abort([error.rank])
            return math.inf
        return since + min(WAIT_AFTER_STOP if request.error else _WAIT_FOR_FAILURE, run.timeout / 4)

    def _is_in_body(self, rank: int) -> bool:
        return self._run.positions[rank].step < Step.CALLED

    def _is_in_later_attempt(self, rank: int, request: m.SyncPoint) -> bool:
        return self._run.positions[rank].attempt > request.position.attempt

    def _error_before_body(self, request: m.SyncPoint) -> m.PeerError | None:
        run = self._run
        if error := self.errors.get(request.position.attempt):
            return None if error.rank in run.set_up and error.rank in run.at_sync_point else error
        for rank in run.failing:
            if rank not in run.set_up or self._left_by_failure:
                return m.PeerError(rank, "PeerStoppedError", "", None)
        return None

    def _answer(self, rank: int) -> m.Proceed:
        run, request = self._run, self._waiting[rank][0]
        if request.position.step == Step.SET_UP:
            return m.Proceed(request.serial, self._error_before_body(request))
        if not request.retries:
            return m.Proceed(
                request.serial, hvdlib=RuntimeAction.ABORT if run.needs_unblocking else None
            )
        error = self.errors.get(request.position.attempt)
        if error and self._is_in_later_attempt(error.rank, request):
            later = run.positions[error.rank]
            if later.step >= Step.CALLED:
                self._skipped_attempts[rank] += later.attempt - request.position.attempt
                run.positions[rank] = request.position._replace(attempt=later.attempt)
                error = self.errors.get(later.attempt)
        hvdlib: RuntimeAction | None = None
        if run.aborted:
            waiting = [request for request, _ in self._waiting.values()]
            hvdlib = (
                RuntimeAction.RESTART
                if all(request.uses_hvdlib for request in waiting)
                else RuntimeAction.SHUTDOWN
            )
        return m.Proceed(request.serial, error, hvdlib)
