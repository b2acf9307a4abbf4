"""The plugin that makes a pytest session one rank: silent, and running what it is told to."""

from __future__ import annotations

import contextlib
import io
import os
import traceback
import warnings
from collections.abc import Callable, Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
from _pytest.runner import call_and_report

from hvdtest import _coverage, _hvdlib, _hypothesis, _identity, _marker, _results
from hvdtest import _messages as m
from hvdtest._link import Link, capture_paths
from hvdtest._seat import RankSeat
from hvdtest._settings import LAUNCHED_SIZE, SEAT

# Options that report, start processes or prompt. They are for the controller alone.
_CONTROLLER_OPTIONS = {
    "xmlpath": None,
    "htmlpath": None,
    "report_log": None,
    "pastebin": None,
    "cacheclear": False,
    "no_summary": True,
    "usepdb": False,
    "trace": False,
    "maxfail": 0,
    "numprocesses": 0,
    "looponfail": False,
}
# Plugins that save results between runs. They are needed until collection is over.
_RECORDERS = ("lfplugin", "nfplugin", "stepwiseplugin")


class Worker:
    def __init__(self, link: Link, identity: _identity.Identity, welcome: m.Welcome) -> None:
        if identity.size > 1:
            _identity.claim()
        self._link = link
        self._identity = identity
        self._welcome = welcome
        self._seat = RankSeat(link, identity)
        self._ledger = _hvdlib.Ledger()
        self._meter = _coverage.start(welcome.coverage)
        self._capturing = False
        self._collect_reports: list[dict[str, Any]] = []
        self._collect_failures: list[str] = []
        self._deselected: list[str] = []
        self._leaks: tuple[str, ...] = ()
        self._warnings: list[m.RecordedWarning] = []
        self._subtests: list[m.Arrived] = []
        self._error: BaseException | None = None  # Behind the report that was made last.
        self._teardown = m.Arrived()

    def installer(self) -> object:
        """A plugin for `pytest.main` that calls `install` in time."""
        worker = self

        class Installer:
            @pytest.hookimpl(wrapper=True, tryfirst=True)
            def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
                worker.install(early_config)
                return (yield)

        return Installer()

    def install(self, config: pytest.Config) -> None:
        """Call before conftest files are loaded."""
        _coverage.disable_pytest_cov(config)
        config.stash[SEAT] = self._seat
        if self._welcome.launched_size is not None:
            config.stash[LAUNCHED_SIZE] = self._welcome.launched_size
        config.pluginmanager.register(self, "hvdtest-worker")
        config.add_cleanup(self._link.record_stacks)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        for name, value in _CONTROLLER_OPTIONS.items():
            if hasattr(config.option, name):
                setattr(config.option, name, value)
        basetemp = Path(self._welcome.basetemp)
        basetemp.mkdir(parents=True, exist_ok=True)
        config.option.basetemp = str(basetemp / f"rank{self._identity.rank}")
        logs = config.pluginmanager.has_plugin("logging")
        if logs and (log_file := config.option.log_file or config.getini("log_file")):
            config.option.log_file = f"{log_file}.{basetemp.name}.rank{self._identity.rank}"
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None]:
        self._link.record_stacks()  # pytest has pointed faulthandler at stderr.
        # Assertion messages need a terminal reporter, so it is muted rather than removed.
        if terminal := session.config.pluginmanager.get_plugin("terminalreporter"):
            terminal._tw._file = _Mute()
        return (yield)

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        wanted = self._welcome.files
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
        report = yield
        if not report.passed:
            self._collect_reports.append(_results.serialize(collector.config, report))
        if report.failed:
            self._collect_failures.append(report.longreprtext)
        return report

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self._deselected += [item.nodeid for item in items]

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when != "config":  # The controller has met those itself.
            self._warnings.append(_results.record(warning_message))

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
        self._ledger.note_collection()
        items = [] if error else session.items
        plans = self._identity.rank == 0 and self._welcome.files is None
        self._link.send(
            m.Collected(
                nodeids=[item.nodeid for item in items],
                cases=[_marker.describe(item) for item in items] if plans else [],
                reports=self._collect_reports,
                failures=self._collect_failures,
                deselected=self._deselected,
                warnings=list(self._take_warnings()),
                error=error,
            )
        )
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items}
        while not isinstance(order := self._link.receive(), m.Finish):
            match order:
                case m.Run():
                    following = items.get(order.following) if order.following else None
                    self._run(order, items[order.case.nodeid], following)
                case m.Resize(size):
                    self._between_tests(lambda: self._resize(session, size))
                case m.Recover():
                    self._between_tests(lambda: _recover(session, order))
        return True

    def _run(self, order: m.Run, item: pytest.Item, following: pytest.Item | None) -> None:
        self._seat.begin(order)
        self._ledger.note_test_start()
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        # pytest hands over a test's warnings only once the whole protocol is over.
        self._link.send(replace(self._teardown, leaks=self._leaks, warnings=self._take_warnings()))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        if isinstance(item, pytest.Function) and not item._request:
            item._initrequest()
        with self._seat.schedule.observing():
            self._link.send(self._phase(item, "setup"))
            if isinstance(order := self._link.receive(), m.Call):
                with _hypothesis.in_step(item, self._seat):
                    result = self._phase(item, "call")
                self._link.send(result)
                order = self._link.receive()
            if not isinstance(order, m.TearDown):
                raise KeyboardInterrupt  # The controller has given the test up.
            if order.abort:
                _hvdlib.abort(order.abort)
            following = None if order.all_fixtures else nextitem
            self._teardown = self._phase(item, "teardown", nextitem=following)
        if order.failed:
            self._seat.forget_communicators()
        if isinstance(item, pytest.Function):  # Let go of fixture values, as pytest does.
            item._request = False  # type: ignore[assignment]
            item.funcargs = None  # type: ignore[assignment]
        return True

    def _phase(self, item: pytest.Item, when: m.Phase, **arguments: Any) -> m.Arrived:
        report = call_and_report(item, when, log=False, **arguments)
        subtests, self._subtests = tuple(self._subtests), []
        # A silent pass would add nothing to rank 0's report.
        silent = report.passed and not report.sections and not report.user_properties
        data = None if silent and self._seat.rank else _results.serialize(item.config, report)
        return m.Arrived(self._outcome(report), data, self._ledger.state(), subtests=subtests)

    def _outcome(self, report: pytest.TestReport) -> m.Outcome:
        error, self._error = self._error, None
        return _results.classify(report, error)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        # Under xdist the controller can only guess which test comes to this group next.
        item.session._setupstate.teardown_exact(item)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        """Look for leaks after the test's own fixtures have ended, and before wider ones do."""
        self._leaks = ()
        if entry := item.session._setupstate.stack.get(item):
            entry[0].insert(0, self._note_leaks)

    def _note_leaks(self) -> None:
        self._leaks = self._ledger.leaks()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        if call.excinfo is not None:
            self._link.send(m.Reporting(now=True))
        report = yield
        self._error = call.excinfo.value if call.excinfo else None
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Only subtests get here: the three phases are logged by the controller."""
        self._link.send(m.Reporting(now=False))
        self._subtests.append(
            m.Arrived(self._outcome(report), _results.serialize(self._config, report))
        )

    def pytest_configure(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        if fixturedef.scope == "function":
            return (yield)
        try:
            with self._seat.schedule.paused():
                return (yield)
        finally:
            self._ledger.note_wide_fixture()

    def _between_tests(self, work: Callable[[], None]) -> None:
        error = _attempt(work)
        self._link.send(m.Arrived("failed", {"longrepr": error}) if error else m.Arrived())

    def _resize(self, session: pytest.Session, size: int) -> None:
        session._setupstate.teardown_exact(None)
        self._seat.wake_mpi()
        self._ledger.resize(self._identity.rank, size, self._identity.size)

    def _take_warnings(self) -> tuple[m.RecordedWarning, ...]:
        taken, self._warnings = tuple(dict.fromkeys(self._warnings)), []
        return taken

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(error := excinfo.value, pytest.exit.Exception):
            status = pytest.ExitCode.INTERRUPTED if error.returncode is None else error.returncode
            self._link.send(m.Quit(error.msg, int(status)))
        else:
            self._link.send(m.Quit("interrupted", None))

    def pytest_internalerror(self, excrepr: object) -> None:
        self._link.send(m.Quit(f"internal error\n{excrepr}", int(pytest.ExitCode.INTERNAL_ERROR)))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        error = _attempt(lambda: session._setupstate.teardown_exact(None))
        yield
        self._link.send(m.Goodbye(_coverage.finish(self._meter), error))
        # Launchers kill a job when one rank exits with a failure, so wait until all is reported.
        session.exitstatus = self._link.expect(m.Exit).status


def join(link: Link, identity: _identity.Identity) -> Worker:
    """Wait for the controller, which has no work for the ranks after --help or a usage error."""
    while not isinstance(order := link.receive(), m.Welcome):
        if isinstance(order, m.Exit):
            os._exit(order.status)
    return Worker(link, identity, order)


def _recover(session: pytest.Session, order: m.Recover) -> None:
    _hvdlib.abort("the test left hvdlib in a state that the next must not inherit")
    if order.all_fixtures:
        # Their finalizers meet an aborted runtime, and the test has been blamed already.
        with contextlib.suppress(Exception):
            session._setupstate.teardown_exact(None)
    _hvdlib.reset(restart=order.restart)


def _attempt(work: Callable[[], None]) -> str | None:
    try:
        work()
    except (Exception, pytest.fail.Exception, pytest.skip.Exception):
        return traceback.format_exc()
    return None


class _Mute(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)
