"""Running the cases of a session on groups, and logging one result for each."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from itertools import chain, zip_longest
from typing import Any

import pytest

from hvdtest._controller.connections import StartError
from hvdtest._controller.group_loss import QuitError
from hvdtest._controller.groups.pool import Crews, kind
from hvdtest._controller.groups.processes import Origin
from hvdtest._controller.groups.worker_group import Crew
from hvdtest._controller.reporting import run_reports, terminal_output
from hvdtest._controller.reporting.merging import Judge
from hvdtest._controller.reporting.terminal_output import REPORTING
from hvdtest._controller.scheduling import matching
from hvdtest._controller.scheduling.matching import Test
from hvdtest._controller.scheduling.run import TestRun
from hvdtest._settings import SETTINGS
from hvdtest._shared import messages as m
from hvdtest._shared.case import Case

_MOST_NAMED = 5
_ALONE = (
    "MPI sees each rank as a job of one: no mpirun was found that belongs to mpi4py's MPI\n"
    "Name it with --ranks-launcher, or pass --ranks-launcher=none if the tests need no MPI."
)

Amend = Callable[[pytest.TestReport], pytest.TestReport]


def key_of(case: Case) -> Hashable:
    """Cases with equal keys share a group."""
    return (kind(case.spec), case if case.spec.fresh else None)


class Controller:
    def __init__(self, session: pytest.Session, origin: Origin | None = None) -> None:
        self.launched_loss: str | None = None  # Why the user's own ranks can run no more.
        self.crews = Crews(session, origin)
        self.crews.on_delay = self._show_early
        self._session = session
        self._config = session.config
        self._is_xdist_worker = hasattr(session.config, "workerinput")
        self._planned: dict[Hashable, list[Case]] = {}
        self._unrun: list[Case] = []
        self._before_others: set[Case] = set()
        self._assigned: dict[Crew, dict[Case, list[Test]]] = {}
        self._ahead = "all"
        self._last: Case | None = None
        self._key: Hashable = None

    def plan(self, cases: Sequence[Case], unrun: Collection[Case] = (), ahead: str = "all") -> None:
        """Learn the order of the session's cases. Those that are `unrun` are left to others."""
        # xdist decides test by test which worker runs it.
        self._ahead = "none" if self._is_xdist_worker else ahead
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
            self.crews.rest(but=key)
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
                crew, tests = self._prepare(key, case)
            except StartError as error:
                judge = self._judge(shown)
                reports += [
                    judge.blame(judge.passed("setup"), str(error)),
                    judge.passed("teardown"),
                ]
                break
            if position >= (count := len(tests)):
                judge = self._judge(shown)
                reason = f"its {case.spec.size} rank(s) do not collect it"
                reports += [judge.skipped(reason), judge.passed("teardown")]
                break
            if not started:
                shown, started = case if self._is_xdist_worker else tests[position].case, True
                with REPORTING:
                    self._session.testscollected += position > 0
                    hook.pytest_runtest_logstart(nodeid=shown.nodeid, location=shown.location)
            run = crew.pacer.run(tests[position])
            made = self._conclude(crew, key, run, self._judge(shown))
            # pytest-rerunfailures cannot rerun a test on ranks that are gone, but new ones can.
            attempts = spent + max((at.attempt for at in run.positions.values()), default=1)
            is_replaceable = crew.processes is not None and not run.cut_others_short
            if not (run.breakdown and is_replaceable and attempts <= case.reruns):
                reports += made
                break
            reports.append(lost := next(report for report in made if report.failed))
            lost.outcome = "rerun"  # type: ignore[assignment]
        if position + 1 >= count:
            self._retire_if_last(key, case, reports[-1], self._judge(shown))
            reports[-1] = amend(reports[-1])
        with REPORTING:
            if not started:
                hook.pytest_runtest_logstart(nodeid=shown.nodeid, location=shown.location)
            for report in reports:
                hook.pytest_runtest_logreport(report=report)
            hook.pytest_runtest_logfinish(nodeid=shown.nodeid, location=shown.location)
        return count

    def _prepare(self, key: Hashable, case: Case) -> tuple[Crew, list[Test]]:
        if case.problem is not None:
            raise StartError(case.problem)
        planned = self._planned[key]
        files = {other.path for other in planned}
        crew = self.crews.get(key) or self.crews.start(key, case.spec, files)
        if crew not in self._assigned:
            self._assigned[crew] = self._assign(crew, planned, files)
        tests = self._assigned[crew][case]
        is_partial = not tests or any(len(test.indices) < case.spec.size for test in tests)
        if is_partial and key not in self.crews.whole and (errors := crew.collection_errors()):
            raise StartError("\n".join(["the ranks could not collect this test", *errors]))
        if len(tests) > 1 and self._is_xdist_worker:
            size = case.spec.size
            raise StartError(
                f"on {size} ranks there are tests that xdist has not collected, such as "
                f"{tests[-1].case.nodeid}. Run with --ranks={size}, or without xdist"
            )
        return crew, tests

    def _assign(self, crew: Crew, planned: list[Case], files: set[str]) -> dict[Case, list[Test]]:
        def alike(cases: Iterable[Case]) -> list[Case]:
            needs = kind(planned[0].spec)
            return [c for c in cases if kind(c.spec) == needs and c.path in files and not c.problem]

        own = set(alike(test.case for test in crew.tests))
        tests = [test for test in crew.tests if test.case in own]
        # Fresh groups are alike, and each takes only its own share of these.
        known = alike(chain(*self._planned.values()))
        assigned = matching.assign(known, alike(self._unrun), tests)
        matching.link([test for case in planned for test in assigned[case]], self._ahead)
        for case in self._before_others.intersection(planned):
            for test in assigned[case][-1:]:
                test.precedes_others = not test.is_last
        return assigned

    def _conclude(
        self, crew: Crew, key: Hashable, run: TestRun, judge: Judge
    ) -> list[pytest.TestReport]:
        """Make a test's reports, and leave the group fit for the next."""
        case = run.test.case
        reports = run_reports.reports(run, judge)
        records = {rank: end.records for rank, end in run.finished.items()}
        terminal_output.pass_on(
            self._config, records, crew.group.size, "runtest", reports[0].nodeid
        )
        for end in run.finished.values():
            self._session.shouldfail = self._session.shouldfail or end.shouldfail
            self._session.shouldstop = self._session.shouldstop or end.shouldstop
        wants_mpi = case.spec.mpi and self._config.stash[SETTINGS].launcher != "none"
        is_alone = crew.group.size > 1 and any(end.mpi_size == 1 for end in run.finished.values())
        if wants_mpi and is_alone and crew.processes and not reports[-2].failed:
            judge.blame(reports[-2], _ALONE)
        loss = run.breakdown.headline if run.breakdown else None
        if not (crew.pacer.loss or case.spec.fresh) and (problem := self._tidy(crew, run)):
            loss = "the ranks could not be readied for the next test"
            judge.blame(reports[-1], f"{loss}\n{problem}")
        if loss is None:
            return reports
        failed = [report for report in reports if report.failed]
        if crew.processes and (output := crew.processes.log()):
            for report in {id(r): r for r in (*failed, reports[-1])}.values():
                report.sections = [*report.sections, ("Output of the launcher", output)]
        # The summary may be a long way off, unless the loss or the last test ends the run.
        is_last = self._last is not None and case.nodeid == self._last.nodeid
        if run.breakdown and run.breakdown.kind == "blocked" and crew.processes and not is_last:
            text = f"{case.nodeid} has failed; replacing its ranks\n{failed[-1].longreprtext}"
            terminal_output.say(self._config, text)
        self._lose(key, loss)
        return reports

    def _tidy(self, crew: Crew, run: TestRun) -> str:
        if (order := run_reports.tidying(run)) is None:
            return ""
        pacer = crew.pacer
        if order.hvdlib and not pacer.is_level and not pacer.done:
            pacer.level()
            if pacer.loss:
                return pacer.loss.headline
            order = m.Tidy(start_afresh=True, all_fixtures=True, hvdlib=order.hvdlib)
        if not pacer.is_level:
            return ""
        problem, dropped = crew.tidy(order, self.crews.patience)
        if dropped and not run.stops:
            case = run.test.case
            more = f" and {len(dropped) - _MOST_NAMED} more" * (len(dropped) > _MOST_NAMED)
            text = f"dropped messages left on world.comm: {', '.join(dropped[:_MOST_NAMED])}{more}"
            warning = m.RecordedWarning("UserWarning", text, case.path, (case.location[1] or 0) + 1)
            terminal_output.warn(self._config, warning, "", "runtest", case.nodeid)
        return problem

    def _retire_if_last(
        self, key: Hashable, case: Case, teardown: pytest.TestReport, judge: Judge
    ) -> None:
        is_last = case.problem is None and case is self._planned[key][-1]
        is_over = is_last and key not in self.crews.whole and self.crews.get(key)
        if is_over and (problem := self.crews.retire(key)):
            judge.blame(teardown, problem)

    def _lose(self, key: Hashable, reason: str) -> None:
        if (crew := self.crews.get(key)) and crew.processes is None:
            self.launched_loss = reason
        self.crews.discard(key)

    def _show_early(self, run: TestRun) -> None:
        case = run.test.case
        results = run_reports.phase(run, "setup") | run_reports.phase(run, "call")
        text = self._judge(case).merge("call", results).longreprtext
        news = f"{case.nodeid} has failed; waiting for ranks that are still busy\n{text}"
        terminal_output.say(self._config, news)

    def _judge(self, case: Case) -> Judge:
        if case.spec.seed is None:
            return Judge(self._config, case)
        file = os.path.relpath(case.path, self.crews.origin.folder)
        test = f"{file}::{case.nodeid.partition('::')[2]}"
        command = ["pytest", test, f"--ranks-seed={case.spec.seed}"]
        if sizes := self._config.stash[SETTINGS].sizes:
            command.append(f"--ranks={','.join(map(str, sizes))}")
        return Judge(self._config, case, f"Replay this schedule with: {shlex.join(command)}")
