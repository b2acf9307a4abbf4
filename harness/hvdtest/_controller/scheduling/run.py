"""One test on its ranks: where each has got to, and what to do when one stops short.

A rank has *stopped* when a phase, or a hypothesis example, ended in anything but a pass. After a
skip or an xfail its peers have the test's whole time. After a failure they may wait for it for
ever, so they are freed by ever stronger means:

1. at once, `world.gather` and other exchanges on the control channel fail;
2. after a short wait, hvdlib is aborted. The wait lets peers that were about to fail by themselves
   do so, which keeps reports the same from run to run. Peers in `hvdlib.init` are joined first;
3. after the grace period the group is given up, as nothing frees a rank from another library.

A rank *serves* while it stays in the set-up of a wide fixture that its peers have come through.
"""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from _hvdbase.ranks import name_ranks
from hvdtest._checker.analysis.wording import DEADLOCK
from hvdtest._controller.connections import Connections
from hvdtest._controller.group_loss import GroupLoss, LossKind
from hvdtest._controller.scheduling.matching import Test
from hvdtest._faults import Fault, is_fatal
from hvdtest._shared import messages as m
from hvdtest._shared.calls import Sites
from hvdtest._shared.messages import Outcome, Position, Step

SHORT_WAIT = 0.5
# Shrinking fails hundreds of examples, and cannot afford the usual wait for each.
_SHORT_WAIT_IN_EXAMPLE = 0.02
# How long after a skip hvdlib's operations may wait for the rank that skipped.
_WAIT_FOR_SKIPPED_RANK = 2.0
_START = Position(1, Step.STARTED)
_SKIPS = (Outcome.SKIPPED, Outcome.XFAILED)


@dataclass(frozen=True)
class Limits:
    """`on_delay` is set if the ranks cannot be replaced. It prints a failure while busy ranks go
    on past the grace period."""

    timeout: float
    grace: float
    is_default: bool  # The timeout gives way to a longer one of pytest-timeout.
    on_delay: Callable[[TestRun], None] | None = None


class TestRun:
    """Updated from the ranks' messages by the scheduler."""

    def __init__(
        self, connections: Connections, test: Test, number: int, limits: Limits, folder: str
    ) -> None:
        self.test = test
        self.number = number
        self.ranks = sorted(test.indices)  # Less those that have left or that faults have removed.
        self.timeout = limits.timeout
        self.positions: dict[int, Position] = {}
        self.finished: dict[int, m.Finished] = {}
        # Results so far, for the report of a rank that never finishes.
        self.shown: dict[int, dict[m.Phase, m.Result]] = {rank: {} for rank in self.ranks}
        self.not_passed: dict[int, Outcome] = {}  # The ranks that have stopped, and how.
        self.between_examples: set[int] = set()
        self.at_sync_point: set[int] = set()
        self.set_up: set[int] = set()
        self.in_fixture: set[int] = set()  # Setting up a fixture that outlives the test.
        self.reporting: set[int] = set()  # Formatting a traceback.
        self.overtaken = False  # A rank has set up a later test.
        self.unfired = dict(enumerate(test.case.spec.faults))
        self.aborted = False  # hvdlib has been aborted to free the ranks.
        self.blocked_by_skip: str | None = None  # Says who waited for a rank that skipped.
        self.loss: GroupLoss | None = None
        self.cut_short_by: str | None = None  # A later test, in which the group was lost.
        self.cut_others_short = False
        self.separate_examples = False  # Its ranks each run hypothesis for themselves.
        self.findings: list[str] = []  # Of the checker of calls. Each fails the test.
        self.blocked_peers: str | None = None  # Says who was freed from a call after a failure.
        self.remark: str | None = None  # Of a call from an earlier test, if this one failed.
        self.misleads = False  # Its messages are known to be meant for no later test.
        self.was_interrupted = False  # The checker has raised in a rank.
        self.interrupted_at: set[tuple[int, Sites]] = set()  # Ranks and their collectives' sites.
        self.hang: str | None = None  # One that the checker has found, and cannot end.
        self.suspicion: str | None = None  # The checker's, shown if the ranks are lost.
        self.is_settled = False  # What it left in a library has been judged.
        self.began = self.clock = time.monotonic()  # The limits count from `clock`.
        self._connections = connections
        self._limits = limits
        self._folder = folder
        self._suspended: list[int] = []
        self._resume_at: dict[int, float] = {}
        self._timers: dict[int, tuple[float, float]] = {}
        self._needing_everyone: dict[int, float] = {}
        self._stopped_at = self._grace_from = self._abort_at = math.inf
        self._failed_late = self._shown_early = self._is_debugged = False
        self._joins = 0
        self._raised, self._has_raised = "", False

    @property
    def running(self) -> list[int]:
        return [rank for rank in self.ranks if rank in self.positions and rank not in self.finished]

    @property
    def late(self) -> list[int]:
        """The running ranks that should finish by themselves."""
        return [rank for rank in self.running if not self.serves(rank)]

    @property
    def stuck(self) -> list[int]:
        """The running ranks that do not merely wait for the controller."""
        return [
            rank for rank in self.running if rank not in self.at_sync_point | self.between_examples
        ]

    @property
    def is_complete(self) -> bool:
        return all(rank in self.finished for rank in self.ranks)

    @property
    def failing(self) -> list[int]:
        """An unanswered gather is a failure only if no skip explains it."""
        skipped = any(outcome in _SKIPS for outcome in self.not_passed.values())
        failures = (
            (Outcome.FAILED, Outcome.SECONDARY)
            if skipped
            else (Outcome.FAILED, Outcome.SECONDARY, Outcome.UNANSWERED)
        )
        return [rank for rank, outcome in self.not_passed.items() if outcome in failures]

    @property
    def needs_unblocking(self) -> bool:
        return bool(self.failing) or Outcome.INJECTED in self.not_passed.values()

    @property
    def is_exclusive(self) -> bool:
        """Whether the test has asked for ranks that do nothing else."""
        case = self.test.case
        return case.uses_world or bool(case.spec.faults)

    @property
    def stands_alone(self) -> bool:
        """Whether the test is written for hvdtest, and so owes nothing to later tests."""
        return self.test.case.marked or self.is_exclusive

    @property
    def has_failed(self) -> bool:
        return self.needs_unblocking or self._has_raised

    @property
    def has_deadlocked(self) -> bool:
        return self._raised.startswith(DEADLOCK)

    @property
    def fails_by_its_calls(self) -> bool:
        """Whether the checker has stopped it, and no rank's own failure or skip was the cause."""
        return bool(self._raised) and not any(each in _SKIPS for each in self.not_passed.values())

    def how_left(self, rank: int) -> str:
        if rank not in self.test.indices:
            return "does not have this test"
        outcome = self.not_passed.get(rank)
        if outcome in _SKIPS:
            return f"has {outcome} and left the test"
        return "has left the test" if outcome is None else "has failed"

    def note_interruption(self, text: str, *, is_cause: bool) -> None:
        """Of hypothesis's many examples, the last one is reported."""
        if not is_cause:
            self.blocked_peers = None if self._has_raised else text
        else:
            self.findings = [each for each in self.findings if each != self._raised]
            self.findings.append(text)
            self._raised, self._has_raised = text, True
        self.was_interrupted = True

    def stop_timers(self) -> None:
        """pytest-timeout's, as it does itself for the rank that is being debugged."""
        if not self._is_debugged:
            self._connections.send(self.running, m.StopTimer())
        self._timers.clear()
        self._is_debugged = True

    def serves(self, rank: int) -> bool:
        return rank in self.in_fixture and bool(self.overtaken or self.set_up - {rank})

    def start(self, rank: int) -> None:
        test = self.test
        command = m.Run(
            test.case.spec,
            self.number,
            test.indices[rank],
            test.following.get(rank),
            self._folder,
            first=rank == self.ranks[0],
            has_failed=bool(self.failing),
        )
        self._connections.send([rank], command)
        self.positions[rank] = _START
        self.clock = time.monotonic()
        if self.not_passed:
            self._connections.send([rank], m.Watch())

    def arrive(self, rank: int, position: Position, outcome: Outcome) -> None:
        if position.attempt > self.positions[rank].attempt:
            self.forget_stops([rank])
            self.shown[rank].clear()
            self.findings.clear()
            self.clock = time.monotonic()
        self.positions[rank] = position
        self.reporting.discard(rank)
        if position.step == Step.SET_UP:
            self.set_up.add(rank)
        self._note(rank, outcome, SHORT_WAIT)
        if self._suspended and all(self.positions[r].step >= Step.CALLED for r in self.running):
            self._connections.send_to_supervisors(self._suspended, m.Signal(signal.SIGKILL))
            self._suspended = []

    def handle(self, rank: int, message: object) -> None:
        match message:
            case m.Reported(result):
                self.shown[rank][result.when] = result
            case m.Finished():
                self._finish(rank, message)
            case m.Gather(ending=m.Result() as ending):
                self.between_examples.add(rank)
                self.shown[rank]["call"] = ending
                failed = ending.outcome == Outcome.FAILED
                self._note(rank, ending.outcome, _SHORT_WAIT_IN_EXAMPLE if failed else SHORT_WAIT)
            case m.FormattingTraceback():
                self.reporting.add(rank)
            case m.InWideFixture(now=True):
                self.in_fixture.add(rank)
            case m.InWideFixture():
                if self.finished and self.serves(rank):
                    self.clock = time.monotonic()
                self.in_fixture.discard(rank)
            case m.Timer(limit, left):
                self._set_timer(rank, limit, left)
            case m.Firing(index):
                self._fire(self.unfired.pop(index))
            case m.Busy() if rank in self._blockable():
                self._extend()
            case m.WaitingForAll():
                self._needing_everyone[rank] = time.monotonic()
            case m.WaitingInInit(count) if count > self._joins:
                self._join(rank, count)

    def _finish(self, rank: int, message: m.Finished) -> None:
        self.finished[rank] = message
        self.reporting.discard(rank)
        self._timers.pop(rank, None)
        for result in message.results:
            if result.outcome == Outcome.FAILED and not (result.subtest or result.rerun_as):
                self._failed_late |= result.when == "teardown"
                self._note(rank, Outcome.FAILED, SHORT_WAIT)

    def _set_timer(self, rank: int, limit: float, left: float | None) -> None:
        self._timers.pop(rank, None)
        if left is not None and not self._is_debugged:
            self._timers[rank] = (time.monotonic() + left, limit)
            if self._limits.is_default:
                self.timeout = max(self.timeout, limit + self._limits.timeout)

    def _note(self, rank: int, outcome: Outcome, delay: float) -> None:
        if outcome in (Outcome.PASSED, Outcome.FAILED_AFTER_BODY):
            return
        now = time.monotonic()
        if not self.not_passed:
            self._stopped_at = now
            self._connections.send(set(self.stuck) - {rank}, m.Watch())
        self.not_passed[rank] = outcome
        if self.aborted:
            self.abort([rank])
        elif self.needs_unblocking:
            self._abort_at = min(self._abort_at, now + delay)
        # After a declared fault the survivors may take as long as the test allows.
        if self.failing:
            self._grace_from = min(self._grace_from, now)

    def forget_stops(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self.not_passed.pop(rank, None)
        if not self.not_passed:
            self._stopped_at = self._grace_from = self._abort_at = math.inf
            self.aborted, self._joins, self._has_raised = False, 0, False

    def abort(self, ranks: Iterable[int]) -> None:
        self.aborted = True
        self._connections.send(ranks, m.Abort(f"the test stopped on {name_ranks(ranks)}"))

    def _join(self, rank: int, count: int) -> None:
        """A rank that only skipped may yet call `hvdlib.init` in its next test."""
        skipped = bool(self.not_passed) and self.is_exclusive and rank not in self.in_fixture
        if self.overtaken or not (self.needs_unblocking or skipped):
            return
        if not self.needs_unblocking:
            self._note_blocked_by_skip()
        self._joins = count
        if self.failing:
            self._grace_from = time.monotonic()
        self._connections.send(set(self.positions).difference(self.stuck), m.JoinAndAbort())

    def _note_blocked_by_skip(self) -> None:
        waiting = name_ranks(set(self.stuck) - self.not_passed.keys())
        outcomes = " or ".join(sorted(set(self.not_passed.values()).intersection(_SKIPS)))
        self.blocked_by_skip = (
            f"{waiting} waited in hvdlib for {name_ranks(self.not_passed)}, which {outcomes}"
        )

    def _extend(self) -> None:
        now = time.monotonic()
        if Outcome.FAILED in self.not_passed.values():
            if self._limits.on_delay is None:
                return
            if not self._shown_early and now > self._stopped_at + self._limits.grace / 2:
                self._shown_early = True
                self._limits.on_delay(self)
        self._grace_from = now

    def _fire(self, fault: Fault) -> None:
        if fault.action == "stop":
            self._connections.send_to_supervisors([fault.rank], m.Signal(signal.SIGSTOP))
            if fault.seconds is None:
                self._suspended.append(fault.rank)
            else:
                self._resume_at[fault.rank] = time.monotonic() + fault.seconds
        else:
            self._connections.send([fault.rank], m.Fire())
        if is_fatal(fault):
            self.ranks.remove(fault.rank)
            self._timers.pop(fault.rank, None)
            self._connections.expect_death(fault.rank)

    def _blockable(self) -> list[int]:
        """The ranks that may be waiting for one that has failed."""
        if not self.failing:
            return []
        passed_setup = self.set_up.issuperset(self.failing)
        return [
            rank
            for rank in self.stuck
            if (self._failed_late or self.positions[rank].step < Step.CALLED)
            and not (passed_setup and rank in self.in_fixture)
        ]

    def _is_blocked_by_skip(self, now: float) -> bool:
        waiting = set(self.stuck) - self.not_passed.keys()
        return (
            not (self.aborted or self.overtaken or self.needs_unblocking)
            and now > self._stopped_at + _WAIT_FOR_SKIPPED_RANK
            and bool(waiting)
            and waiting.isdisjoint(self.in_fixture)
            and all(self._needing_everyone.get(rank, 0) > now - SHORT_WAIT for rank in waiting)
        )

    def next_deadline(self) -> float:
        deadlines = [
            self._abort_at,
            *self._resume_at.values(),
            *(at for at, _ in self._timers.values()),
        ]
        if self._blockable():
            deadlines.append(max(self._grace_from, self.clock) + self._limits.grace)
        return min(deadlines)

    def handle_deadlines(self, now: float) -> tuple[LossKind, str] | None:
        """Act on what is due. Returns why the group must be given up, if it must."""
        for rank in [rank for rank, when in self._resume_at.items() if when <= now]:
            del self._resume_at[rank]
            self._connections.send_to_supervisors([rank], m.Signal(signal.SIGCONT))
            self._connections.send([rank], m.Fire())
        if self._abort_at <= now:
            self._abort_at = math.inf
            if self._blockable() or Outcome.INJECTED in self.not_passed.values():
                self.abort(list(self.not_passed))
        if self.not_passed and self._is_blocked_by_skip(now):
            self._note_blocked_by_skip()
            self.abort(list(self.not_passed))
        for rank, (at, limit) in list(self._timers.items()):
            if at <= now and rank in self.reporting:
                del self._timers[rank]
            elif at <= now:
                late = name_ranks(self.stuck)
                return LossKind.TIMEOUT, f"Timeout (>{limit:g}s) from pytest-timeout on {late}"
        if self.hang:
            return LossKind.TIMEOUT, self.hang
        grace = self._limits.grace
        if (blocked := self._blockable()) and max(self._grace_from, self.clock) + grace <= now:
            if not self.reporting.issuperset(blocked):
                late, failing = name_ranks(blocked), name_ranks(self.not_passed)
                return (
                    LossKind.BLOCKED,
                    f"{late} had not finished {grace:g} s after {failing} stopped",
                )
            self._grace_from = now
        return None
