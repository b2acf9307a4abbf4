"""The plugin for the controller of a job that the user launched.

Like xdist's controller it collects nothing: a test module may need the whole job to be imported.
"""

from __future__ import annotations

import copy
import os
import shlex
from collections.abc import Generator
from functools import partial
from types import SimpleNamespace
from typing import Any

import pytest

from hvdtest._case import Case
from hvdtest._controller import REPORTING, Controller
from hvdtest._crew import Crew
from hvdtest._group import StartError
from hvdtest._lanes import run_in_lanes
from hvdtest._round import QuitError
from hvdtest._settings import LAUNCHED_SIZE, SETTINGS

# These rely on tests running in the order of their collection.
_ORDERING_OPTIONS = ("stepwise", "failedfirst", "newfirst")


class Launched:
    def __init__(self, crew: Crew, launcher: str) -> None:
        self._crew = crew
        self._launcher = launcher
        self._parent = os.getppid()
        self._controller: Controller | None = None
        self._cases: list[Case] = []
        self._advice: list[str] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        config.stash[LAUNCHED_SIZE] = self._crew.group.size
        if config.getoption("numprocesses", None) or config.getoption("tx", None):
            raise pytest.UsageError(
                f"xdist cannot share the ranks of {self._launcher}. Without {self._launcher}, each "
                f"xdist worker starts ranks of its own:\n  {self._plain_command(config)}"
            )
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool | None:
        if session.config.option.collectonly:
            return None
        self._controller = controller = Controller(session, self._crew)
        controller.check = self._check_launcher
        try:
            self._crew.collect(controller.welcome(None), controller.patience)
        except QuitError as error:
            pytest.exit(str(error), error.status)
        except StartError as error:
            controller.say(str(error))
            raise session.Interrupted(str(error).partition("\n")[0]) from None
        collected = self._crew.collected
        if usage := next((c.error for c in collected.values() if c.error), None):
            raise pytest.UsageError(usage)
        self._cases = collected[0].cases
        controller.plan(self._cases)
        controller.pass_on((w for c in collected.values() for w in c.warnings), "collect", "")
        self._report_collection(session)
        return True

    def _report_collection(self, session: pytest.Session) -> None:
        config = session.config
        reports = {
            (data["nodeid"], data["outcome"]): data
            for _, collected in sorted(self._crew.collected.items(), reverse=True)
            for data in collected.reports
        }
        for data in reports.values():
            report = config.hook.pytest_report_from_serializable(
                config=config, data=copy.deepcopy(data)
            )
            config.hook.pytest_collectreport(report=report)
        session.testscollected = len(self._cases)
        if terminal := config.pluginmanager.get_plugin("terminalreporter"):
            if deselected := self._crew.collected[0].deselected:
                # Only their number is shown, but plugins expect objects with a node id.
                terminal.stats["deselected"] = [SimpleNamespace(nodeid=n) for n in deselected]
            terminal._numcollected = len(self._cases) + len(deselected)
            terminal.report_collect(True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if (controller := self._controller) is None:
            return None
        ordered = any(session.config.getoption(name, False) for name in _ORDERING_OPTIONS)
        lanes = 1 if ordered else session.config.stash[SETTINGS].lanes
        aside = [c for c in self._cases if lanes > 1 and not controller.uses_launched_ranks(c)]
        in_turn = [c for c in self._cases if lanes == 1 or controller.uses_launched_ranks(c)]
        run = partial(_run, session.config)
        with controller.closing():
            errors = session.testsfailed
            if errors and not session.config.option.continue_on_collection_errors:
                raise session.Interrupted(f"{errors} error{'s' * (errors > 1)} during collection")
            for count, case in enumerate(in_turn, 1):
                run(controller, case)
                if controller.launched_loss:
                    self._stop(session, case, count, controller.launched_loss)
                _end_if_asked(session)
            if aside:
                if terminal := session.config.pluginmanager.get_plugin("terminalreporter"):
                    terminal.ensure_newline()
                    terminal.showfspath = False  # The files would take turns.
                run_in_lanes(session, lanes, aside, run, self._check_launcher)
                _end_if_asked(session)
        return True

    def _stop(self, session: pytest.Session, case: Case, done: int, loss: str) -> None:
        nodeid = case.nodeid
        self._advice = [
            f"In {nodeid}, {loss}.",
            f"Ranks that {self._launcher} started cannot be replaced. "
            f"Tests not run: {len(self._cases) - done}.",
            f"To continue without this test, add: --deselect {shlex.quote(nodeid)}",
            f"To have lost ranks replaced, run without {self._launcher}: "
            + self._plain_command(session.config),
        ]
        if not session.shouldfail:
            session.shouldfail = "stopping: the job has lost its ranks"

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._advice:
            terminalreporter.section("the run stopped early", red=True)
            terminalreporter.line("\n".join(self._advice))

    def _plain_command(self, config: pytest.Config) -> str:
        size = f"--ranks={self._crew.group.size}"
        return shlex.join(["pytest", size, *config.invocation_params.args])

    def _check_launcher(self) -> None:
        """We are outside the launcher's reach, and must not carry on once it has been stopped."""
        if os.getppid() != self._parent:
            raise KeyboardInterrupt
        self._crew.group.raise_if_interrupted()


def _run(config: pytest.Config, controller: Controller, case: Case) -> None:
    def log(report: pytest.TestReport) -> None:
        with REPORTING:
            config.hook.pytest_runtest_logreport(report=report)

    with REPORTING:
        config.hook.pytest_runtest_logstart(nodeid=case.nodeid, location=case.location)
    teardown = controller.run(case, log)
    with REPORTING:
        log(teardown)
        config.hook.pytest_runtest_logfinish(nodeid=case.nodeid, location=case.location)


def _end_if_asked(session: pytest.Session) -> None:
    if session.shouldfail:
        raise session.Failed(session.shouldfail)
    if session.shouldstop:
        raise session.Interrupted(session.shouldstop)
