"""Taking a group's ranks through its tests.

Without hvdtest each rank runs its tests at its own pace, and correct programs rely on that: a
message may be received in the next test, and workers may serve a whole session from one fixture.
Yet a failure is easiest to contain, and a hang to locate, while all ranks are in one test. So a
rank that has finished waits for its peers, and goes on alone if they do not come. It then *runs
ahead*, and the reports wait for the last rank.
"""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from _hvdbase.ranks import group_ranks, name_ranks
from hvdtest._controller.connections import Connections, Debugged, Logged
from hvdtest._controller.group_loss import GroupLoss, LossKind, QuitError, describe_deaths
from hvdtest._controller.scheduling.checking import Checker
from hvdtest._controller.scheduling.exchange import Exchange
from hvdtest._controller.scheduling.matching import Test
from hvdtest._controller.scheduling.run import SHORT_WAIT, Limits, TestRun
from hvdtest._controller.scheduling.sync_points import WAIT_AFTER_STOP, AdaptiveWait, SyncPoints
from hvdtest._shared import messages as m
from hvdtest._shared.messages import Outcome

_POLL_INTERVAL = 0.1


@dataclass(frozen=True)
class _Suspect:
    """A test that `rank` finished only once its peers had begun later ones.

    Its calls may have paired up with those of the later tests.
    """

    run: TestRun
    rank: int


class Scheduler:
    """The event loop of one group: it reads the ranks' messages and gives each its next test."""

    def __init__(
        self, connections: Connections, prepare: Callable[[Test], tuple[Limits, str]]
    ) -> None:
        """`prepare` gives a test's limits and folder."""
        self.done: set[int] = set()  # Ranks that are ending their session.
        self.loss: GroupLoss | None = None
        self.exchange = Exchange(connections)
        self._connections = connections
        self._prepare = prepare
        self._numbers = itertools.count()
        self._runs: deque[TestRun] = deque()  # Begun on some rank, and not yet handed out.
        self._sync_points: dict[TestRun, SyncPoints] = {}
        self._current: dict[int, TestRun] = {}
        self._previous: dict[int, TestRun] = {}
        self._backlog: dict[int, deque[TestRun]] = {
            rank: deque() for rank in range(connections.size)
        }
        self._setup_wait, self._next_test_wait = AdaptiveWait(), AdaptiveWait()
        self._waited: dict[TestRun, float] = {}  # For the tests that ranks have run ahead of.
        self._idle_since = math.inf
        self._last_event: dict[int, float] = {}
        self._handed_out_at = -math.inf
        self._suspect: _Suspect | None = None
        self._crashed: TestRun | None = None
        self._quit: QuitError | None = None
        self._quitters: set[int] = set()
        self._kept: dict[Test, TestRun] = {}
        self._catching_up, self._may_finish = False, True
        self._checker = Checker(connections, self)

    @property
    def current(self) -> dict[int, TestRun]:
        return self._current

    @property
    def runs(self) -> deque[TestRun]:
        return self._runs

    def is_parked(self, rank: int) -> bool:
        """Whether the rank is given nothing to do until its peers have finished their tests."""
        if run := self._current.get(rank):
            return self._sync_points[run].holds(rank)
        if rank in self.done:
            return rank in self._connections.session_ends
        if self._is_quarantined(rank):
            return True
        last = self._runs[-1]
        is_last = not self._goes_on(last) or self._wait_after(last) == math.inf
        return is_last and not self._backlog[rank]

    def gathering(self) -> dict[int, set[int]]:
        """The ranks in `world.gather`, and whom each waits for."""
        waiting = self.exchange.waiting
        return {
            rank: set(self._current[rank].ranks) - waiting.keys()
            for rank, gather in waiting.items()
            if rank in self._current and gather.purpose != m.Purpose.AGREE
        }

    @property
    def in_lockstep(self) -> bool:
        """Whether all ranks wait just after the test that was last handed out."""
        return not self._runs and not self.done and self.loss is None

    def run(self, test: Test) -> TestRun:
        """Return once `test` is over on all ranks, or the group is lost. Raises `QuitError`."""
        if self._runs and self._runs[0].test is not test:
            self.catch_up()
        if kept := self._kept.pop(test, None):
            self._checker.leftovers.collect(kept)
            return kept
        if not self._runs:
            self._open(test)
            self._runs[0].loss = self.loss
        elif time.monotonic() > self._handed_out_at + AdaptiveWait.FULL:
            for run in self._current.values():  # They may have waited for us all this time.
                run.clock = time.monotonic()
        first = self._runs[0]
        self._run_until(
            lambda: first.is_settled and first is not self._crashed and not self._is_suspect(first)
        )
        self._checker.leftovers.collect(first)
        self._handed_out_at = time.monotonic()
        if self._quit and len(self._quitters) == self._connections.size and not first.finished:
            raise self._quit
        self._sync_points.pop(first, None)
        if self._waited.pop(first, None) is None:
            self._next_test_wait.note(timed_out=False)
        return self._runs.popleft()

    def catch_up(self, *, for_good: bool = False) -> None:
        """Let the other ranks catch up with those ahead.

        The tests that this takes keep their results, unless they only found a broken runtime.
        """
        self._catching_up, self._may_finish = True, for_good
        self._run_until(lambda: self._is_idle() and self._crashed is None)
        self._catching_up, self._may_finish = False, True
        for run in self._runs:
            outcomes = {result.outcome for end in run.finished.values() for result in end.results}
            if Outcome.SECONDARY not in outcomes or outcomes & {
                Outcome.FAILED,
                Outcome.FAILED_AFTER_BODY,
            }:
                self._kept[run.test] = run
        self._runs.clear()
        self._sync_points.clear()
        self._waited.clear()
        self._suspect = None

    def _is_idle(self) -> bool:
        return not self._current and not any(self._backlog.values())

    def _is_suspect(self, run: TestRun) -> bool:
        if self._is_idle():
            self._suspect = None
        return self._suspect is not None and self._suspect.run is run

    def _run_until(self, is_over: Callable[[], bool]) -> None:
        wake_at, leftovers = -math.inf, self._checker.leftovers
        while self.loss is None and not is_over():
            event = self._connections.next_event(wake_at)
            now = time.monotonic()
            if event is not None:
                self._handle(*event, now)
                now = time.monotonic() if isinstance(event[1], Debugged) else now
                if isinstance(event[1], m.SyncPoint | m.Arrived) and self._connections.has_events:
                    continue  # Acting once on all of them is cheaper.
            deadlines = [now + _POLL_INTERVAL, self._checker.step(now)]
            if not self._checker.is_deciding():
                may_go_on = not self._is_idle() or self._successor(self._runs[-1]) is not None
                leftovers.settle_finished(self._runs, may_go_on=may_go_on, must=self._catching_up)
            self.exchange.answer_waiting(self._current, self.done, now)
            active = sorted(set(self._current.values()), key=lambda run: run.number)
            deadlines.append(self._dispatch(now))
            for run in active:
                deadlines += [self._sync_points[run].release(now), run.next_deadline()]
            # What a rank has said must be read before it is taken to be late.
            is_read = event and isinstance(event[1], Logged) and not self._connections.has_events
            if event is None or is_read or isinstance(event[1], m.Busy | m.Died):
                self._handle_deadlines(active, now)
            wake_at = min(*deadlines, self._timeout(active)[0])

    def _handle(self, rank: int, message: object, now: float) -> None:
        if isinstance(message, Logged):
            return
        if isinstance(message, Debugged):
            for each in self._runs:
                each.stop_timers()
            self._connections.serve_prompt()
            for each in self._runs:
                each.clock = time.monotonic()
            return
        if not isinstance(message, m.Busy | m.WaitingForAll | m.WaitingInInit):
            self._last_event[rank] = now
            self.exchange.waiting.pop(rank, None)  # A signal has ended that wait.
        if isinstance(message, m.Gather):
            self.exchange.waiting[rank] = message
        elif isinstance(message, m.Died):
            self._crashed = self._crashed or self._run_of(rank)
            self._current.pop(rank, None)
            self._backlog[rank].clear()
        elif isinstance(message, m.Quit):
            self.leave(rank, message)
        if (run := self._current.get(rank)) is None:
            return
        sync_points = self._sync_points[run]
        if isinstance(message, m.SyncPoint):
            sync_points.add(rank, message)
        elif isinstance(message, m.Arrived):
            sync_points.drop(rank)
            run.arrive(rank, sync_points.adjusted(rank, message.position), message.outcome)
        else:
            run.handle(rank, message)
        if rank in run.set_up:
            for other in self._current.values():
                other.overtaken |= other.number < run.number
        if isinstance(message, m.Finished):
            sync_points.drop(rank)
            self._learn_from(run, rank, now)
        if rank in run.finished or rank not in run.ranks:
            self._previous[rank] = self._current.pop(rank)

    def _run_of(self, rank: int) -> TestRun:
        return self._current.get(rank) or next(iter(self._backlog[rank]), self._runs[-1])

    def leave(self, rank: int, message: m.Quit) -> None:
        """A rank may end its session early and well, say when it has served. The others go on."""
        if message.status != 0:
            raise QuitError(rank, message)
        self._quit = QuitError(rank, message)
        self._quitters.add(rank)
        self.done.add(rank)
        self._backlog[rank].clear()
        self._current.pop(rank, None)
        for run in self._runs:
            if rank in run.ranks and rank not in run.finished:
                run.ranks.remove(rank)

    def _learn_from(self, run: TestRun, rank: int, now: float) -> None:
        """A rank that finishes just after a peer acts in a later test was waiting for that."""
        if run not in self._waited or run.failing:
            return
        if any(
            self._last_event.get(other, 0) > now - SHORT_WAIT
            for other in run.finished
            if other != rank
        ):
            self._next_test_wait.note(timed_out=True)
            if self._suspect is None and self._waited[run] >= min(
                AdaptiveWait.FULL, run.timeout / 2
            ):
                self._suspect = _Suspect(run, rank)

    def _open(self, test: Test) -> None:
        run = TestRun(self._connections, test, next(self._numbers), *self._prepare(test))
        run.ranks = [rank for rank in run.ranks if rank not in self.done]
        self._checker.begin(run, is_idle=self._is_idle())
        self._runs.append(run)
        self._sync_points[run] = SyncPoints(self._connections, run, self._setup_wait)
        self._idle_since = math.inf
        for rank in run.ranks:
            self._backlog[rank].append(run)

    def _dispatch(self, now: float) -> float:
        """Give idle ranks their next test, if it is time. Returns when to look again."""
        idle = False
        for rank in self._connections.alive:
            if rank in self._current or rank in self.done or self._is_quarantined(rank):
                continue
            backlog = self._backlog[rank]
            if not backlog:
                idle = True
            elif self._crashed is None or backlog[0].number < self._crashed.number:
                self._current[rank] = backlog.popleft()
                self._current[rank].start(rank)
                self._last_event[rank] = now
        last = self._runs[-1]
        successor = self._successor(last)
        if (
            self._checker.leftovers.is_waiting
            and successor
            and self._is_idle()
            and not self._crashed
        ):
            self._open(successor)
            return now
        if not idle or not self._goes_on(last) or self._crashed or self._is_idle():
            return math.inf
        self._idle_since = min(self._idle_since, now)
        if (due := self._idle_since + (wait := self._wait_after(last))) > now:
            return due
        if last.running:
            self._waited[last] = wait if last.late else 0.0
        if successor:
            self._open(successor)
            return now
        ranks = {
            r for r in self._connections.alive if r not in self._current and not self._backlog[r]
        }
        self._connections.send(ranks - self.done, m.Finish())
        self.done |= ranks
        return math.inf

    def _successor(self, run: TestRun) -> Test | None:
        return None if run.test.successor in self._kept else run.test.successor

    def _goes_on(self, last: TestRun) -> bool:
        return bool(self._successor(last)) or (last.test.is_last and self._may_finish)

    def _is_quarantined(self, rank: int) -> bool:
        """After a failure, a later test's calls must not reach the peers that may be blocked."""
        previous = self._previous.get(rank)
        return previous is not None and previous.needs_unblocking and bool(previous.late)

    def _wait_after(self, run: TestRun) -> float:
        """How long idle ranks wait, before they go on from the last test that has been begun."""
        # Those in a wide fixture may be waiting for a rank that first needs it in a later test.
        is_anyone_late = any(rank not in its.in_fixture for rank, its in self._current.items())
        is_dirty = any(end.library.dirty for end in run.finished.values())
        is_checked = run.test.case.spec.is_checked and bool(self._checker.model.comms)
        is_alone = run.is_exclusive or (is_checked and (run.stands_alone or run.was_interrupted))
        if is_anyone_late and (is_alone or is_dirty or run.test.precedes_others):
            return math.inf
        if is_anyone_late and is_checked and run.not_passed and self._checker.is_blocked(run):
            return min(AdaptiveWait.FULL, run.timeout / 2)
        if is_anyone_late and (self._catching_up or (run.not_passed and run.running)):
            return min(WAIT_AFTER_STOP, run.timeout / 2)
        return min(self._next_test_wait.seconds, run.timeout / 2) if run.running else 0.0

    def _timeout(self, active: list[TestRun]) -> tuple[float, TestRun | None]:
        """Only the earliest test is timed: later ones may be waiting for its ranks."""
        for run in active:
            if run.late:
                return run.clock + run.timeout, run
        if not active:
            return math.inf, None
        return max(active[0].clock, *self._last_event.values()) + active[0].timeout, active[0]

    def _handle_deadlines(self, active: list[TestRun], now: float) -> None:
        if crashed := self._crashed:
            # The tests before it can still have their results.
            earlier = [run for run in self._current.values() if run.number < crashed.number]
            if not any(set(run.late) - self._connections.deaths.keys() for run in earlier):
                self._give_up(crashed, LossKind.CRASH, "")
                return
        for run in active:
            if overdue_reason := run.handle_deadlines(now):
                self._give_up(run, *overdue_reason)
                return
        deadline, overdue = self._timeout(active)
        if overdue and deadline <= now:
            late = name_ranks(overdue.stuck or overdue.running)
            self._give_up(
                overdue, LossKind.TIMEOUT, f"timed out after {overdue.timeout:g} s on {late}"
            )

    def _give_up(self, run: TestRun, kind: LossKind, headline: str) -> None:
        crashed = self._crashed
        run = crashed if crashed and crashed.number <= run.number else run
        dead = self._connections.unplanned_deaths
        serving = [rank for rank, other in self._current.items() if other.serves(rank)]
        diagnostics = self._connections.inspect(sorted({*run.stuck, *dead, *serving}))
        elsewhere = {
            r: other.test.case.nodeid for r, other in self._current.items() if other is not run
        }
        notes = [
            f"{name_ranks(ranks)}: in {nodeid}" for nodeid, ranks in group_ranks(elsewhere).items()
        ]
        notes += [run.suspicion] if run.suspicion else []
        if crashed is run:
            kind, headline = LossKind.CRASH, describe_deaths(self._connections.unplanned_deaths)
        elif crashed:
            notes.append(f"In {crashed.test.case.nodeid}, {describe_deaths(dead)}.")
        suspect = self._suspect
        if suspect and kind != LossKind.CRASH and self._is_still_behind(suspect, run):
            notes.insert(0, f"In {run.test.case.nodeid}, {headline}.")
            kind, run = LossKind.TIMEOUT, suspect.run
            headline = (
                f"rank {suspect.rank} was blocked here until its peers ran later tests, "
                "and stayed behind them until it hung"
            )
        self.loss = run.loss = GroupLoss(kind, headline, diagnostics, tuple(notes))
        while self._runs and self._runs[-1].number > run.number:
            self._runs.pop()
        for earlier in self._runs:
            if earlier is not run and not earlier.is_complete:
                earlier.cut_short_by, run.cut_others_short = run.test.case.nodeid, True

    def _is_still_behind(self, suspect: _Suspect, run: TestRun) -> bool:
        """Then each of its calls has paired with one that a peer made in a later test."""
        return run is not suspect.run and suspect.rank in run.stuck and bool(run.finished)
