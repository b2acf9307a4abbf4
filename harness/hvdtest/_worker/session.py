"""The plugin that makes a pytest session one rank: silent, and running what it is told to."""

from __future__ import annotations

import contextlib
import os
import traceback
import warnings
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest

from hvdtest import _marker
from hvdtest import _pytest_internals as internals
from hvdtest._integrations import (
    conftest_hooks,
    coverage_data,
    junit,
    other_plugins,
    torch_distributed,
)
from hvdtest._settings import INSTALLER, LAUNCHED_SIZE, RANK_WORLD
from hvdtest._shared import messages as m
from hvdtest._shared import rank_identity
from hvdtest._shared.messages import RuntimeAction
from hvdtest._worker import hvdlib_state, mpi_state, serialization
from hvdtest._worker.checked_calls import CheckedCalls
from hvdtest._worker.debugging import Debugging
from hvdtest._worker.link import Link, capture_paths
from hvdtest._worker.output import Terminal, forward_live_logs
from hvdtest._worker.phases import Phases
from hvdtest._worker.rank_world import RankWorld

# Options that report or start processes. They are for the controller alone.
_CONTROLLER_OPTIONS = {
    "xmlpath": None,
    "htmlpath": None,
    "report_log": None,
    "pastebin": None,
    "cacheclear": False,
    "maxfail": 0,
    "numprocesses": 0,
    "looponfail": False,
}
# Plugins that save results between runs. They are needed until collection is over.
_RECORDERS = ("lfplugin", "nfplugin", "stepwiseplugin")


class Worker:
    def __init__(
        self, link: Link, identity: rank_identity.Identity, configure: m.Configure
    ) -> None:
        for_torch = torch_distributed.variables(identity, configure.master)
        if identity.size > 1:
            rank_identity.claim(for_torch)
        self._link = link
        self._identity = identity
        self._configure = configure
        self._basetemp = Path(configure.basetemp)
        self._basetemp.mkdir(parents=True, exist_ok=True)
        shared = self._basetemp if identity.one_host else None
        self._stores = torch_distributed.Stores(for_torch, shared)
        self._stores.install()
        self._calls = CheckedCalls(link, identity, self._basetemp)
        if configure.checks_calls and identity.size > 1:
            self._calls.install()
        for stream in link.streams if configure.labels_output and identity.size > 1 else ():
            stream.divert()
        self._world = RankWorld(link, identity, configure.why_without_mpi)
        self._leak_tracker = hvdlib_state.LeakTracker()
        self._coverage = coverage_data.start(configure.coverage)
        self._capturing = self._has_finished = False
        self._collect_reports: list[dict[str, Any]] = []
        self._collect_failures: list[str] = []
        self._deselected: list[str] = []
        self._warnings: list[m.RecordedWarning] = []
        self._junit: junit.Recorder | None = None
        self._terminal = Terminal()
        self._summary = ""

    def installer(self) -> object:
        """A plugin for `pytest.main` that calls `install` in time."""
        worker = self

        class Installer:
            __name__ = INSTALLER

            @pytest.hookimpl(wrapper=True, tryfirst=True)
            def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
                worker.install(early_config)
                with worker.reporting_errors():
                    return (yield)

        return Installer()

    def install(self, config: pytest.Config) -> None:
        """Call before conftest files are loaded."""
        coverage_data.disable_pytest_cov(config)
        config.stash[RANK_WORLD] = self._world
        if self._configure.launched_size is not None:
            config.stash[LAUNCHED_SIZE] = self._configure.launched_size
        self._config = config
        self._phases = Phases(config, self._link, self._world, self._leak_tracker, self._calls)
        config.pluginmanager.register(self, "hvdtest-worker")
        config.add_cleanup(self._link.record_stacks)

    @contextlib.contextmanager
    def reporting_errors(self) -> Generator[None]:
        """Around what pytest does outside a session, where it would only print them."""
        try:
            yield
        except Exception as error:
            cause = getattr(error, "cause", None)  # Of a conftest file's failure to load.
            text = (
                conftest_hooks.describe_failure(cause) if cause else "\n".join(map(str, error.args))
            )
            self._link.send(m.Quit(text, int(pytest.ExitCode.USAGE_ERROR)))
            os._exit(self._link.expect(m.Exit).status)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        if config.getoption("xmlpath", None):
            self._junit = junit.Recorder(config)
        for name, value in (_CONTROLLER_OPTIONS | self._configure.options).items():
            if hasattr(config.option, name):
                setattr(config.option, name, value)
        if config.pluginmanager.has_plugin("debugging"):
            config.pluginmanager.register(Debugging(config, self._link, self._terminal))
        rank = f"rank{self._identity.rank}"
        config.option.basetemp = str(self._basetemp / rank)
        logs = config.pluginmanager.has_plugin("logging")
        if logs and (log_file := config.option.log_file or config.getini("log_file")):
            config.option.log_file = f"{log_file}.{self._basetemp.name}.{rank}"
        try:
            status = yield
        except pytest.UsageError:
            with self.reporting_errors():
                raise
        if self._has_finished:
            return status
        # `pytest.exit` or an error came before the session had started.
        self._link.send(m.SessionEnded(None, None, None, False, "", "", m.Records()))
        return self._await_exit()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None]:
        self._link.record_stacks()  # pytest has pointed faulthandler at stderr.
        # Only now, so that its hooks wrap those of pytest's own plugins.
        session.config.pluginmanager.register(self._phases, "hvdtest-phases")
        # Assertion messages need a terminal reporter, so it is muted rather than removed.
        if terminal := session.config.pluginmanager.get_plugin("terminalreporter"):
            internals.redirect_terminal(terminal, self._terminal)
        forward_live_logs(session.config, self._link.send)
        other_plugins.translate_last_failed(
            session.config, self._identity.rank, self._identity.size
        )
        conftest_hooks.wrap_summaries(session.config, self._keeping_summary)
        return (yield)

    @contextlib.contextmanager
    def _keeping_summary(self) -> Generator[None]:
        start = self._terminal.tell()
        yield
        self._summary += self._terminal.getvalue()[start:]

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        wanted = self._configure.files
        if wanted is None or collection_path.is_dir() or str(collection_path) in wanted:
            return None
        return True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if not self._capturing and isinstance(collector, pytest.File):
            self._capturing = True
            if collector.config.getoption("capture", None) == "fd":
                self._link.send(m.Capturing(capture_paths()))
                self._link.expect(m.Opened)
        return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._collect_reports.append(serialization.serialize(self._config, report))
        if report.failed:
            self._collect_failures.append(report.longreprtext)

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self._deselected += [item.nodeid for item in items]

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when != "config":  # The controller has met those itself.
            self._warnings.append(serialization.record(warning_message))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, Any, Any]:
        error = None
        try:
            yield
        except pytest.UsageError as usage:
            error = "\n".join(map(str, usage.args))
        for name in _RECORDERS:
            if session.config.pluginmanager.has_plugin(name):
                session.config.pluginmanager.unregister(name=name)
        self._leak_tracker.note_collection()
        mpi_state.make_progress()  # Finds mpi4py, before any test has patched it.
        self._link.send(
            m.Collected(
                cases=[] if error else [_marker.describe(item) for item in session.items],
                reports=self._collect_reports,
                failures=self._collect_failures,
                deselected=self._deselected,
                records=self._take_records(),
                error=error,
            )
        )
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = list(session.items)
        while not isinstance(command := self._link.receive(), m.Finish):
            if isinstance(command, m.Run):
                following = None if command.following is None else items[command.following]
                self._link.send(self._run(command, items[command.index], following))
            elif isinstance(command, m.CleanUp):
                error = _attempt(lambda: self._clean_up(session, command))
                self._link.send(m.CleanedUp(error, self._world.drop_messages()))
        return True

    def _run(self, command: m.Run, item: pytest.Item, following: pytest.Item | None) -> m.Finished:
        results, leaks = self._phases.run(command, item, following)
        return m.Finished(
            results,
            self._leak_tracker.state(),
            leaks,
            has_communicator=bool(self._world.communicators),
            mpi_size=mpi_state.world_size(),
            records=self._take_records(),
            shouldfail=item.session.shouldfail,
            shouldstop=item.session.shouldstop,
            steps=self._world.injector.steps,
            has_wide_fixtures=self._phases.has_wide_teardown,
        )

    def _clean_up(self, session: pytest.Session, command: m.CleanUp) -> None:
        if command.reset_shared_state:
            self._world.forget_communicator()
            self._stores.reset_shared_state()
        if command.hvdlib:
            hvdlib_state.abort("the test left hvdlib in a state that the next must not inherit")
        if command.all_fixtures:
            # Their finalizers may find the runtime aborted, and the test has failed already.
            self._world.in_test = True
            _attempt(lambda: internals.tear_down_fixtures(session, keeping_for=None))
            self._world.in_test = False
        if command.hvdlib:
            hvdlib_state.reset(restart=command.hvdlib == RuntimeAction.RESTART)

    def _take_records(self) -> m.Records:
        taken, self._warnings = tuple(dict.fromkeys(self._warnings)), []
        if (junit := self._junit) is None:
            return m.Records(taken)
        records = m.Records(taken, tuple(junit.properties), tuple(junit.attributes))
        junit.properties, junit.attributes = [], []
        return records

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(error := excinfo.value, pytest.exit.Exception):
            status = pytest.ExitCode.INTERRUPTED if error.returncode is None else error.returncode
            self._link.send(m.Quit(error.msg, int(status)))
        else:
            self._link.send(m.Quit("interrupted", None))

    def pytest_internalerror(self, excrepr: object) -> None:
        self._link.send(m.Quit(f"internal error\n{excrepr}", int(pytest.ExitCode.INTERNAL_ERROR)))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None]:
        self._world.in_test = True
        error = _attempt(lambda: internals.tear_down_fixtures(session, keeping_for=None))
        self._world.in_test = False
        self._terminal.keep()
        # The summary's hooks must run, but pytest's own parts of it are the controller's to write.
        vars(session.config.option).update(tbstyle="no", disable_warnings=True, durations=None)
        if terminal := session.config.pluginmanager.get_plugin("terminalreporter"):
            terminal.reportchars = ""
        try:
            yield
        except pytest.exit.Exception as leaving:
            print(leaving.msg, file=self._terminal)
            session.exitstatus = exitstatus if leaving.returncode is None else leaving.returncode
        except (Exception, SystemExit, pytest.fail.Exception):
            error = traceback.format_exc(limit=-2)
        explained = self._phases.failures_logged + len(self._collect_failures)
        usual = (pytest.ExitCode.NO_TESTS_COLLECTED, 0, 1 if explained else 0)
        chosen = session.exitstatus != exitstatus or exitstatus not in usual
        chosen |= session.testsfailed > explained
        self._link.send(
            m.SessionEnded(
                coverage_data.finish(self._coverage),
                error,
                status=int(session.exitstatus) if chosen else None,
                failed=exitstatus != 0,
                output=self._terminal.getvalue(),
                summary=self._summary,
                records=self._take_records(),
            )
        )
        session.exitstatus = self._await_exit()

    def _await_exit(self) -> int:
        """Launchers kill a job when one rank exits with a failure, so the report comes first."""
        self._has_finished = True
        self._calls.end_session()
        return self._link.expect(m.Exit).status


def join(link: Link, identity: rank_identity.Identity) -> Worker:
    """Wait for the controller, which has no work for the ranks after --help or a usage error."""
    while not isinstance(command := link.receive(), m.Configure):
        if isinstance(command, m.Exit):
            os._exit(command.status)
    return Worker(link, identity, command)


def _attempt(work: Callable[[], None]) -> str | None:
    try:
        work()
    except (Exception, pytest.fail.Exception, pytest.skip.Exception):
        return traceback.format_exc()
    return None
