"""Taking one test through its phases on a group, and leaving the group fit for the next."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Mapping

import pytest

from hvdtest import _messages as m
from hvdtest._case import Spec
from hvdtest._group import Group
from hvdtest._names import fold, name_ranks
from hvdtest._round import Ending, Rounds
from hvdtest._verdict import Judge, explain


class Trial:
    """`log` gets each report but teardown's, which the caller may still have to add to."""

    def __init__(
        self, group: Group, rounds: Rounds, judge: Judge, log: Callable[[pytest.TestReport], None]
    ) -> None:
        self.loss: str | None = None  # Why the group can run no further test.
        self.blocked = False  # The loss is of ranks that waited for a stopped peer.
        self.warnings: list[m.RecordedWarning] = []
        self._group = group
        self._rounds = rounds
        self._judge = judge
        self._log = log

    def run(self, order: m.Run, *, setup_only: bool) -> pytest.TestReport:
        ending, report = self._play("setup", order)
        # Ranks whose set-ups differed now cache different fixtures, and must start afresh.
        uneven_setup = len({result.outcome for result in ending.results.values()}) > 1
        if report.passed and not setup_only and not self.loss:
            self._log(report)
            ending, report = self._play("call", m.Call())
            subtests = list(self._judge.merge_subtests(ending.results))
            for subtest in subtests:
                self._log(subtest)
            if report.passed and (failed := sum(subtest.failed for subtest in subtests)):
                self._judge.blame(report, f"contains {failed} failed subtest{'s' * (failed > 1)}")
        # A fault may yet fire in teardown, and decides the outcome if it does not.
        undecided = report.passed and not setup_only and bool(self._rounds.unfired)
        if not undecided:
            self._log(report)
        if self.loss:
            teardown = self._judge.passed("teardown")
            teardown.sections = report.sections
            teardown.user_properties = report.user_properties
        else:
            teardown = self._tear_down(ending.results, uneven_setup, order.case.spec)
        if undecided:
            if unfired := self._rounds.unfired.values():
                self._judge.blame(report, f"a fault never fired: {'; '.join(map(str, unfired))}")
            self._log(report)
        return teardown

    def _play(
        self, when: m.Phase, order: object, *, excuse_echoes: bool = False
    ) -> tuple[Ending, pytest.TestReport]:
        start, clock = time.time(), time.perf_counter()
        ending = self._rounds.play(order)
        for rank, result in ending.results.items():
            self.warnings += result.warnings
            if excuse_echoes and result.outcome == "echo":
                ending.results[rank] = m.Arrived("excused", result.report, result.library)
        report = self._judge.merge(when, ending)
        report.duration = time.perf_counter() - clock
        report.start, report.stop = start, start + report.duration
        if ending.breakdown is not None:
            self.loss = ending.breakdown.headline
            self.blocked = ending.breakdown.kind == "blocked"
        return ending, report

    def _tear_down(
        self, results: Mapping[int, m.Arrived], all_fixtures: bool, spec: Spec
    ) -> pytest.TestReport:
        outcomes = {result.outcome for result in results.values()}
        stopped = not outcomes <= {"passed", "xpassed"}
        # Ranks that all skipped together with nothing in flight are still in step.
        in_step = outcomes in ({"skipped"}, {"xfailed"}) and not any(
            result.library.pending for result in results.values()
        )
        abort = "the test did not pass" if stopped and not in_step else None
        self._group.tell_guardians(self._rounds.frozen, m.Signal(signal.SIGKILL))
        order = m.TearDown(abort, all_fixtures, failed=stopped and not in_step)
        ending, report = self._play("teardown", order, excuse_echoes=stopped)
        if self.loss:
            return report
        if not stopped and (leaks := _describe_leaks(ending.results)):
            self._judge.blame(report, leaks)
        recovery = _recovery([result.library for result in ending.results.values()])
        if recovery is None or spec.fresh:
            return report
        if problem := describe_trouble(self._rounds.play(recovery)):
            self.loss = "hvdlib could not be restarted"
            self._judge.blame(report, f"{self.loss}\n{problem}")
        return report


def describe_trouble(ending: Ending) -> str:
    """What went wrong with an order given between tests; empty if nothing did."""
    errors = {rank: r.report["longrepr"] for rank, r in ending.results.items() if r.report}
    paragraphs = [f"[{name_ranks(ranks)}]\n{error}" for error, ranks in fold(errors).items()]
    return "\n\n".join(paragraphs + (explain(ending.breakdown) if ending.breakdown else []))


def _describe_leaks(results: Mapping[int, m.Arrived]) -> str:
    lines = [
        f"  {name_ranks(ranks)}: {leak}"
        for leaks, ranks in fold({rank: result.leaks for rank, result in results.items()}).items()
        for leak in leaks
    ]
    return "\n".join(["the test leaked hvdlib state", *lines]) if lines else ""


def _recovery(states: list[m.LibraryState]) -> m.Recover | None:
    agreed = len({state.initialized for state in states}) == 1
    if agreed and not any(state.soiled for state in states):
        return None
    # A runtime that the test started for itself is shut down: the next may want other settings.
    restart = all(state.lasting for state in states)
    # A restart makes process sets stale, and a shutdown everything; fixtures must make them anew.
    stale = any(state.holds_sets if restart else state.lasting for state in states)
    return m.Recover(restart, all_fixtures=stale)
