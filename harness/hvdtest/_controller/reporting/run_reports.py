"""Turning a test's run on the ranks into the reports that pytest expects of one test."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace

import pytest

from _hvdbase.ranks import group_ranks, name_ranks
from hvdtest._controller.reporting.merging import ReportMerger
from hvdtest._controller.scheduling.run import TestRun
from hvdtest._shared import messages as m
from hvdtest._shared.messages import Outcome, Phase, RuntimeAction, Step

_Results = dict[int, m.Result]
_FAILURES = (Outcome.FAILED, Outcome.SECONDARY, Outcome.FAILED_AFTER_BODY)


def reports(run: TestRun, merger: ReportMerger) -> list[pytest.TestReport]:
    """In the order to log them. The last is that of teardown."""
    reruns = list(_reruns(run, merger))
    merger.notes = [*run.findings, *filter(None, [run.remark, run.blocked_peers])]
    made = [*reruns, *_before_teardown(run, merger)]
    main = made[-1]
    teardown_fails = any(r.outcome == Outcome.FAILED for r in phase(run, "teardown").values())
    if run.findings and not main.failed and not (teardown_fails and run.was_interrupted):
        merger.fail_on_findings(main)
    if main.failed:
        merger.notes = []
    if main.when == "call" and main.passed and run.unfired and not run.loss:
        merger.fail(main, f"a fault never fired: {'; '.join(map(str, run.unfired.values()))}")
    results = phase(run, "teardown")
    if run.not_passed:
        # Teardown may miss a peer whose set-up did not pass, or find the runtime aborted.
        expected = (
            (Outcome.SECONDARY, Outcome.UNANSWERED)
            if run.needs_unblocking or main.failed
            else (Outcome.UNANSWERED,)
        )
        results = {
            rank: replace(result, outcome=Outcome.INJECTED)
            if result.outcome in expected
            else result
            for rank, result in results.items()
        }
    lost_here = run.loss is not None and _phase_of_loss(run) == "teardown"
    teardown = merger.merge("teardown", results, run.loss if lost_here else None)
    if not run.is_complete or run.loss:
        teardown.sections = teardown.sections if lost_here else main.sections
        teardown.user_properties = main.user_properties
    elif not run.not_passed and (leaks := _describe_leaks(run)):
        merger.fail(teardown, leaks)
    return [*made, teardown]


def _before_teardown(run: TestRun, merger: ReportMerger) -> Iterator[pytest.TestReport]:
    setups, calls = phase(run, "setup"), phase(run, "call")
    lost_in = _phase_of_loss(run) if run.loss else None
    stopped = {rank: result for rank, result in setups.items() if result.outcome != Outcome.PASSED}
    failed = any(result.outcome in _FAILURES for result in stopped.values())
    no_body = not calls and not run.set_up and lost_in != "call"
    if failed or no_body or lost_in == "setup":
        # Peers that had begun the body may have failed in ways of their own.
        results = setups | {r: result for r, result in calls.items() if result.outcome in _FAILURES}
        report = _merge(run, merger, "setup", results, lost=lost_in in ("setup", "call"))
        yield report if results or lost_in else merger.skipped("its ranks have ended their session")
        return
    yield merger.merge("setup", {r: result for r, result in setups.items() if r not in stopped})
    if not calls and not stopped and run.is_complete and not run.loss:
        return
    subtests = list(merger.merge_subtests({rank: _subtests(run, rank) for rank in run.finished}))
    yield from subtests
    report = _merge(run, merger, "call", calls | stopped, lost=lost_in == "call")
    if not report.failed and (count := sum(subtest.failed for subtest in subtests)):
        merger.fail(report, f"contains {count} failed subtest{'s' * (count > 1)}")
    yield report


def _merge(
    run: TestRun, merger: ReportMerger, when: Phase, results: _Results, *, lost: bool
) -> pytest.TestReport:
    if run.blocked_by_skip:
        results = {
            rank: result for rank, result in results.items() if result.outcome != Outcome.SECONDARY
        }
    report = merger.merge(when, results, run.loss if lost else None)
    if lost:
        report.duration = time.monotonic() - run.began
    if run.blocked_by_skip:
        return merger.fail(report, run.blocked_by_skip)
    if run.cut_short_by and not report.failed:
        missing = name_ranks(set(run.ranks) - run.finished.keys())
        return merger.skipped(f"not finished on {missing}, lost in {run.cut_short_by}", when)
    return report


def phase(run: TestRun, when: Phase) -> _Results:
    """Each rank's result: a failure that it logged, or else that of its last attempt."""
    results = {}
    for rank in run.test.indices:
        if rank in run.finished:
            logged = [r for r in run.finished[rank].results if not (r.subtest or r.rerun_as)]
            last = max((result.attempt for result in logged), default=0)
            own = [result for result in logged if result.when == when]
            counted = [r for r in own if r.outcome in _FAILURES] or [
                r for r in own if r.attempt == last
            ]
            if counted:
                results[rank] = counted[-1]
        elif when in run.shown[rank] and rank in run.ranks:
            results[rank] = run.shown[rank][when]
    return results


def _phase_of_loss(run: TestRun) -> Phase:
    steps = {run.positions[rank].step for rank in run.stuck}
    if steps and min(steps) >= Step.CALLED:
        return "teardown"
    failed_in_body = any(result.outcome in _FAILURES for result in phase(run, "call").values())
    return "setup" if steps == {Step.STARTED} and not failed_in_body else "call"


def _subtests(run: TestRun, rank: int) -> list[m.Result]:
    results = run.finished[rank].results
    last = max((result.attempt for result in results), default=0)
    return [result for result in results if result.subtest and result.attempt == last]


def _reruns(run: TestRun, merger: ReportMerger) -> Iterator[pytest.TestReport]:
    """One report for each attempt that a plugin has set aside."""
    attempts: dict[int, _Results] = {}
    for rank, finished in run.finished.items():
        for result in finished.results:
            if result.rerun_as:
                attempts.setdefault(result.attempt, {}).setdefault(rank, result)
    for _, results in sorted(attempts.items()):
        first = min(results.values(), key=lambda result: result.outcome != Outcome.FAILED)
        report = merger.merge(first.when, results)
        report.outcome = first.rerun_as  # type: ignore[assignment]
        yield report


def _describe_leaks(run: TestRun) -> str:
    lines = [
        f"  {name_ranks(ranks)}: {leak}"
        for leaks, ranks in group_ranks(
            {rank: end.leaks for rank, end in run.finished.items()}
        ).items()
        for leak in leaks
    ]
    return "\n".join(["the test leaked hvdlib state", *lines]) if lines else ""


def needed_clean_up(run: TestRun) -> m.CleanUp | None:
    """What the ranks must do so that the next test inherits nothing from this one."""
    states = [end.library for end in run.finished.values()]
    setups = {result.outcome for result in phase(run, "setup").values()}
    # Ranks whose set-ups went wrong unevenly now cache different fixtures.
    all_fixtures = len(setups) > 1 and not setups.isdisjoint(
        (Outcome.FAILED, Outcome.SECONDARY, Outcome.UNANSWERED)
    )
    uneven = bool(run.not_passed) and len({run.not_passed.get(rank) for rank in run.ranks}) > 1
    command = m.CleanUp(
        reset_shared_state=uneven or run.needs_unblocking, all_fixtures=all_fixtures
    )
    if len({state.initialized for state in states}) > 1 or any(state.dirty for state in states):
        # A runtime that the test started for itself is shut down: the next may want other settings.
        restart = all(state.persistent for state in states)
        # A restart makes process sets stale, a shutdown everything; fixtures must make them anew.
        stale = any(state.has_persistent_sets if restart else state.persistent for state in states)
        return m.CleanUp(
            True,
            all_fixtures or stale,
            RuntimeAction.RESTART if restart else RuntimeAction.SHUTDOWN,
        )
    has_communicator = any(end.has_communicator for end in run.finished.values())
    return command if has_communicator or command != m.CleanUp() else None
