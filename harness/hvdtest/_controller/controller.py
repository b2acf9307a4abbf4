"""Running a session's tests on groups of workers, and logging one result for each."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from itertools import chain, zip_longest
from typing import Any

import pytest

from hvdtest._controller.connections import StartError
from hvdtest._controller.console import REPORTING
from hvdtest._controller.group_loss import LossKind, QuitError
from hvdtest._controller.groups.pool import GroupPool, requirements
from hvdtest._controller.groups.processes import Invocation
from hvdtest._controller.groups.worker_group import WorkerGroup
from hvdtest._controller.reporting import run_reports, terminal_output
from hvdtest._controller.reporting.merging import ReportMerger
from hvdtest._controller.scheduling import matching
from hvdtest._controller.scheduling.matching import RunAhead, Test
from hvdtest._controller.scheduling.run import TestRun
from hvdtest._settings import SETTINGS
from hvdtest._shared import messages as m
from hvdtest._shared.case import Case

_MOST_NAMED = 5
_WRONG_MPI = (
    "MPI sees each rank as a job of one: no mpirun was found that belongs to mpi4py's MPI\n"
    "Name it with --ranks-launcher, or pass --ranks-launcher=none if the tests need no MPI."
)
_NO_MPI = (
    "MPI sees each rank as a job of one: this job's launcher did not connect mpi4py's MPI\n"
    "Use that MPI's mpirun or hvdrun --mpi, or pass --ranks-launcher=none if the tests need no MPI."
)

Amend = Callable[[pytest.TestReport], pytest.TestReport]


def key_of(case: Case) -> Hashable:
    """Cases with equal keys share a group."""
    return (requirements(case.spec), case if case.spec.fresh else None)


class Controller:
    """Finds or starts a group for each case, has it run there, and logs the merged reports."""

    def __init__(self, session: pytest.Session, invocation: Invocation | None = None) -> None:
        self.launched_loss: str | None = None  # Why the user's own ranks can run no more.
        self.pool = GroupPool(session, invocation)
        self.pool.on_delay = self._show_early
        self._session = session
        self._config = session.config
        self._is_xdist_worker = hasattr(session.config, "workerinput")
        self._planned: dict[Hashable, list[Case]] = {}
        self._unrun: list[Case] = []
        self._before_others: set[Case] = set()
        self._assigned: dict[WorkerGroup, dict[Case, list[Test]]] = {}
        self._ahead = RunAhead.ALL
        self._last: Case | None = None
        self._key: Hashable = None

    def plan(
        self, cases: Sequence[Case], unrun: Collection[Case] = (), ahead: RunAhead = RunAhead.ALL
    ) -> None:
        """Learn the order of the session's cases. Those that are `unrun` are left to others."""
        # xdist decides test by test which worker runs it.
        self._ahead = RunAhead.NONE if self._is_xdist_worker else ahead
        for case, following in zip_longest(cases, cases[1:]):
            if case in unrun:
                self._unrun.append(case)
            elif case.problem is None:
                self._last = case
                self._planned.setdefault(key_of(case), []).append(case)
                if following and key_of(following) != key_of(case):
                    self._before_others.add(case)

    def run(self, case: Case, hook: Any, amend: Amend = lambda report: report) -> None:
        """Run and log the tests that stand for `case`. `amend` may replace the last teardown."""
        key = key_of(case)
        if key != self._key:
            self.pool.idle(but=key)
            self._key = key
        try:
            position = 0
            while position < (count := self._run_one(case, position, hook, amend)):
                position += 1
                if position == count or self.launched_loss:
                    break
        except QuitError as error:
            if error.status:
                self._lose(key, str(error))
            raise error.as_pytest_would() from None

    def _run_one(self, case: Case, position: int, hook: Any, amend: Amend) -> int:
        """Run one of the tests that stand for `case`, and return how many there are."""
        key, shown, count = key_of(case), case, 0
        reports: list[pytest.TestReport] = []
        started = False
        for spent in range(case.reruns + 1):
            try:
                group, tests = self._prepare(key, case)
            except StartError as error:
                merger = self._merger(shown)
                reports += [
                    merger.fail(merger.passed("setup"), str(error)),
                    merger.passed("teardown"),
                ]
                break
            if position >= (count := len(tests)):
                merger = self._merger(shown)
                reason = f"its {case.spec.size} rank(s) do not collect it"
                reports += [merger.skipped(reason), merger.passed("teardown")]
                break
            if not started:
                shown, started = case if self._is_xdist_worker else tests[position].case, True
                with REPORTING:
                    self._session.testscollected += position > 0
                    hook.pytest_runtest_logstart(nodeid=shown.nodeid, location=shown.location)
            run = group.scheduler.run(tests[position])
            made = self._conclude(group, key, run, self._merger(shown))
            self._warn_if_unperturbed(run)
            # pytest-rerunfailures cannot rerun a test on ranks that are gone, but new ones can.
            attempts = spent + max((at.attempt for at in run.positions.values()), default=1)
            is_replaceable = group.processes is not None and not run.cut_others_short
            if not (run.loss and is_replaceable and attempts <= case.reruns):
                reports += made
                break
            reports.append(lost := next(report for report in made if report.failed))
            lost.outcome = "rerun"  # type: ignore[assignment]
        if position + 1 >= count:
            self._finish_if_last(key, case, reports[-1], self._merger(shown))
            reports[-1] = amend(reports[-1])
        with REPORTING:
            if not started:
                hook.pytest_runtest_logstart(nodeid=shown.nodeid, location=shown.location)
            for report in reports:
                hook.pytest_runtest_logreport(report=report)
            hook.pytest_runtest_logfinish(nodeid=shown.nodeid, location=shown.location)
        return count

    def _prepare(self, key: Hashable, case: Case) -> tuple[WorkerGroup, list[Test]]:
        if case.problem is not None:
            raise StartError(case.problem)
        planned = self._planned[key]
        files = {other.path for other in planned}
        group = self.pool.get(key) or self.pool.start(key, case.spec, files)
        if group not in self._assigned:
            self._assigned[group] = self._assign(group, planned, files)
        tests = self._assigned[group][case]
        is_partial = not tests or any(len(test.indices) < case.spec.size for test in tests)
        is_reported = key in self.pool.full_collection  # As an error of collection.
        if is_partial and not is_reported and (errors := group.collection_errors()):
            raise StartError("\n".join(["the ranks could not collect this test", *errors]))
        if len(tests) > 1 and self._is_xdist_worker:
            size = case.spec.size
            raise StartError(
                f"on {size} ranks there are tests that xdist has not collected, such as "
                f"{tests[-1].case.nodeid}. Run with --ranks={size}, or without xdist"
            )
        return group, tests

    def _assign(
        self, group: WorkerGroup, planned: list[Case], files: set[str]
    ) -> dict[Case, list[Test]]:
        def alike(cases: Iterable[Case]) -> list[Case]:
            needs = requirements(planned[0].spec)
            return [
                c
                for c in cases
                if requirements(c.spec) == needs and c.path in files and not c.problem
            ]

        own = set(alike(test.case for test in group.tests))
        tests = [test for test in group.tests if test.case in own]
        # Fresh groups are alike, and each takes only its own share of these.
        known = alike(chain(*self._planned.values()))
        assigned = matching.assign(known, alike(self._unrun), tests)
        matching.link([test for case in planned for test in assigned[case]], self._ahead)
        for case in self._before_others.intersection(planned):
            for test in assigned[case][-1:]:
                test.precedes_others = not test.is_last
        return assigned

    def _conclude(
        self, group: WorkerGroup, key: Hashable, run: TestRun, merger: ReportMerger
    ) -> list[pytest.TestReport]:
        """Make a test's reports, and leave the group fit for the next."""
        case = run.test.case
        reports = run_reports.reports(run, merger)
        records = {rank: end.records for rank, end in run.finished.items()}
        size = group.connections.size
        terminal_output.pass_on(self._config, records, size, "runtest", reports[0].nodeid)
        for end in run.finished.values():
            self._session.shouldfail = self._session.shouldfail or end.shouldfail
            self._session.shouldstop = self._session.shouldstop or end.shouldstop
        wants_mpi = case.spec.mpi and self._config.stash[SETTINGS].launcher != "none"
        is_alone = size > 1 and any(end.mpi_size == 1 for end in run.finished.values())
        if wants_mpi and is_alone and not reports[-2].failed:
            merger.fail(reports[-2], _WRONG_MPI if group.processes else _NO_MPI)
        reason = run.loss.headline if run.loss else None
        is_reused = not (group.scheduler.loss or case.spec.fresh)
        if is_reused and (problem := self._clean_up(group, run)):
            reason = "the ranks could not be readied for the next test"
            merger.fail(reports[-1], f"{reason}\n{problem}")
        if reason is None:
            return reports
        failed = [report for report in reports if report.failed]
        if group.processes and (output := group.processes.log()):
            for report in {id(r): r for r in (*failed, reports[-1])}.values():
                report.sections = [*report.sections, ("Output of the launcher", output)]
        # The summary may be a long way off, unless the loss or the last test ends the run.
        is_last = self._last is not None and case.nodeid == self._last.nodeid
        if run.loss and run.loss.kind == LossKind.BLOCKED and group.processes and not is_last:
            text = f"{case.nodeid} has failed; replacing its ranks\n{failed[-1].longreprtext}"
            terminal_output.say(self._config, text)
        self._lose(key, reason)
        return reports

    def _warn_if_unperturbed(self, run: TestRun) -> None:
        case, ends = run.test.case, run.finished.values()
        if case.spec.seed is None or run.loss or run.not_passed or any(end.steps for end in ends):
            return
        calls = "hvdlib" if case.spec.check == "off" else "hvdlib, mpi4py or torch.distributed"
        text = f"the seed had nothing to perturb: no rank called world.step(), {calls}"
        self._warn(case, text)

    def _warn(self, case: Case, text: str) -> None:
        warning = m.RecordedWarning("UserWarning", text, case.path, (case.location[1] or 0) + 1)
        terminal_output.warn(self._config, warning, "", "runtest", case.nodeid)

    def _clean_up(self, group: WorkerGroup, run: TestRun) -> str:
        if (command := run_reports.needed_clean_up(run)) is None:
            return ""
        scheduler = group.scheduler
        if command.hvdlib and not scheduler.in_lockstep and not scheduler.done:
            scheduler.catch_up()
            if scheduler.loss:
                return scheduler.loss.headline
            command = m.CleanUp(reset_shared_state=True, all_fixtures=True, hvdlib=command.hvdlib)
        if not scheduler.in_lockstep:
            return ""
        problem, dropped = group.clean_up(command, self.pool.start_timeout)
        if dropped and not run.not_passed:
            case = run.test.case
            more = f" and {len(dropped) - _MOST_NAMED} more" * (len(dropped) > _MOST_NAMED)
            text = f"dropped messages left on world.comm: {', '.join(dropped[:_MOST_NAMED])}{more}"
            self._warn(case, text)
        return problem

    def _finish_if_last(
        self, key: Hashable, case: Case, teardown: pytest.TestReport, merger: ReportMerger
    ) -> None:
        is_last = case.problem is None and case is self._planned[key][-1]
        is_over = is_last and key not in self.pool.full_collection and self.pool.get(key)
        if is_over and (problem := self.pool.finish(key)):
            merger.fail(teardown, problem)

    def _lose(self, key: Hashable, reason: str) -> None:
        if (group := self.pool.get(key)) and group.processes is None:
            self.launched_loss = reason
        self.pool.discard(key)

    def _show_early(self, run: TestRun) -> None:
        case = run.test.case
        results = run_reports.phase(run, "setup") | run_reports.phase(run, "call")
        text = self._merger(case).merge("call", results).longreprtext
        message = f"{case.nodeid} has failed; waiting for ranks that are still busy\n{text}"
        terminal_output.say(self._config, message)

    def _merger(self, case: Case) -> ReportMerger:
        if case.spec.seed is None:
            return ReportMerger(self._config, case)
        file = os.path.relpath(case.path, self.pool.invocation.folder)
        test = f"{file}::{case.nodeid.partition('::')[2]}"
        command = ["pytest", test, f"--ranks-seed={case.spec.seed}"]
        if sizes := self._config.stash[SETTINGS].sizes:
            command.append(f"--ranks={','.join(map(str, sizes))}")
        if (check := self._config.stash[SETTINGS].check) != "on":
            command.append(f"--ranks-check={check}")
        return ReportMerger(self._config, case, f"Replay this schedule with: {shlex.join(command)}")
