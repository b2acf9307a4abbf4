"""Following a test through its phases on one rank.

pytest, or a plugin that has taken over its protocol, runs the test as it would without hvdtest.
This plugin only watches, tells the controller, and at a few points waits for its answer.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

import pytest

from hvdtest import _pytest_internals as internals
from hvdtest._errors import PeerStoppedError, is_secondary
from hvdtest._integrations import other_plugins
from hvdtest._shared import calls as c
from hvdtest._shared import messages as m
from hvdtest._shared.clock import monotonic
from hvdtest._shared.messages import Outcome, RuntimeAction, Step
from hvdtest._worker import hvdlib_state, hypothesis_sync, serialization
from hvdtest._worker.checked_calls import CheckedCalls
from hvdtest._worker.link import Link
from hvdtest._worker.rank_world import RankWorld

__tracebackhide__ = True

# After these a rank waits before teardown, whose collectives would pair with a peer's body.
_WAIT_BEFORE_TEARDOWN = (Outcome.FAILED, Outcome.SECONDARY, Outcome.UNANSWERED, Outcome.INJECTED)


class Phases:
    def __init__(
        self,
        config: pytest.Config,
        link: Link,
        world: RankWorld,
        leak_tracker: hvdlib_state.LeakTracker,
        calls: CheckedCalls,
    ) -> None:
        self.failures_logged = 0
        self._wide_fixtures = 0  # Being set up, one within another.
        self._wide_definitions: set[pytest.FixtureDef[Any]] = set()
        self._config = config
        self._link = link
        self._world = world
        self._leak_tracker = leak_tracker
        self._calls = calls
        self._timer = other_plugins.RankTimer(link.send)
        config.pluginmanager.register(self._timer)
        self._reset(None)

    @property
    def has_wide_teardown(self) -> bool:
        self._wide_definitions = set(filter(internals.awaits_teardown, self._wide_definitions))
        return bool(self._wide_definitions)

    def _reset(self, command: m.Run | None) -> None:
        self._command = command
        self._attempt = 0
        self._retries = False  # If this attempt fails there may be another.
        self._in_phase = False  # Reports that are made meanwhile are of subtests.
        self._asks_before_body = bool(command and command.has_failed)
        self._sync_seconds = 0.0
        self._errors: dict[str, BaseException | None] = {}
        self._last: pytest.TestReport | None = None
        self._results: list[m.Result] = []
        self._leaks: tuple[str, ...] = ()

    def run(
        self, command: m.Run, item: pytest.Item, following: pytest.Item | None
    ) -> tuple[tuple[m.Result, ...], tuple[str, ...]]:
        """Return what pytest logged, and what the test leaked."""
        self._reset(command)
        self._world.begin(command)
        self._world.in_test = True
        self._leak_tracker.note_test_start()
        with self._calls.test(command, self._world.injector):
            try:
                with self._world.injector.observing():
                    item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
                return tuple(self._results), self._leaks
            finally:
                self._world.in_test = False
                self._reset(None)
                _forget_last_failure()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        self._attempt += 1
        self._calls.enter(c.FIXTURE)
        # An xfail that is shared would hide the strict xpass of a peer.
        shares = not item.get_closest_marker("xfail")
        self._retries = shares and self._attempt <= other_plugins.reruns(item)
        if self._attempt > 1:
            self._link.send(m.Arrived(self._at(Step.STARTED)))
        with self._phase(item, Step.CALLED, shares_a_pass=False):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_innermost(self, item: pytest.Item) -> Generator[None]:
        # Under xdist the controller can only guess which test comes to this group next.
        internals.tear_down_fixtures(item.session, keeping_for=item)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        with self._phase(item, Step.CALLED), hypothesis_sync.in_lockstep(item, self._world):
            # Without a fixture, a peer's set-up is too unlikely to fail to be worth a wait.
            error = self._sync(Step.SET_UP, waits=self._asks_before_body or self._retries)
            if error and self._retries:
                raise other_plugins.copy_failure(error)
            if error:
                raise PeerStoppedError(f"not run, as rank {error.rank} had failed")
            with self._calls.in_phase(c.BODY):
                return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None]:
        # Not known before: hooks that wrap ours may change a report until it is logged.
        outcome: Outcome = Outcome.PASSED
        if self._last is not None and not self._retries:
            outcome = serialization.classify(self._last, self._errors.get(self._last.when or ""))
        has_faults = bool(self._command and self._command.spec.faults)
        self._sync(Step.CALLED, outcome, waits=outcome in _WAIT_BEFORE_TEARDOWN or has_faults)
        internals.after_own_fixtures(item, self._note_leaks)
        with self._phase(item, Step.TORN_DOWN):
            return (yield)

    def _note_leaks(self) -> None:
        self._leaks = self._leak_tracker.leaks()
        self._calls.enter(c.WIDE_FIXTURE)

    @contextlib.contextmanager
    def _phase(self, item: pytest.Item, end: Step, shares_a_pass: bool = True) -> Iterator[None]:
        """Before another attempt, the phase fails on every rank if it does on one.

        Each rank's pytest-rerunfailures then decides alike, and keeps the same fixtures.
        """
        self._in_phase = True
        try:
            yield
        except BaseException as error:
            self._share(error, end)
            raise
        else:
            if shares_a_pass:
                self._share(internals.unittest_failure(item), end)
        finally:
            self._in_phase = False

    def _share(self, error: BaseException | None, step: Step) -> None:
        if not self._retries:
            return
        own = other_plugins.describe_failure(error, self._world.rank)
        if error is not None and own is None:
            return
        is_cause = error is not None and not is_secondary(error)
        shared = self._sync(step, error=own if is_cause else None)
        if shared and not is_cause:
            raise other_plugins.copy_failure(shared) from None

    def _at(self, step: Step) -> m.Position:
        return m.Position(self._attempt, step)

    def _sync(
        self,
        step: Step,
        outcome: Outcome = Outcome.PASSED,
        error: m.PeerError | None = None,
        *,
        waits: bool = True,
    ) -> m.PeerError | None:
        if not waits or self._command is None or self._world.size == 1 or self._link.is_inherited:
            self._link.send(m.Arrived(self._at(step), outcome))
            return None
        began = monotonic()
        details = (self._at(step), outcome, self._retries, error, hvdlib_state.is_initialized())
        with self._timer.paused():
            answer: m.Proceed = self._link.ask(lambda serial: m.SyncPoint(serial, *details))
        if answer.hvdlib:
            hvdlib_state.abort("the test did not pass")
        if answer.hvdlib in (RuntimeAction.RESTART, RuntimeAction.SHUTDOWN):
            hvdlib_state.reset(restart=answer.hvdlib == RuntimeAction.RESTART)
        self._sync_seconds += monotonic() - began
        return answer.error

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        if call.excinfo is not None and not self._in_phase:
            self._link.send(m.FormattingTraceback())
        report = yield
        error = call.excinfo.value if call.excinfo else None
        self._errors["subtest" if self._in_phase else call.when] = error
        if not self._in_phase:
            report.duration, self._sync_seconds = (
                max(0.0, report.duration - self._sync_seconds),
                0.0,
            )
            self._last = report
            if not report.passed or report.sections:
                self._link.send(m.Reported(self._result(report)))
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        session: pytest.Session = self._config.pluginmanager.get_plugin("session")  # type: ignore[assignment]
        before = session.testsfailed
        report.rank = self._world.rank  # type: ignore[attr-defined]
        yield
        if self._command is not None:
            self.failures_logged += session.testsfailed > before
            self._results.append(self._result(report))

    def _result(self, report: pytest.TestReport) -> m.Result:
        when: Any = report.when
        outcome = serialization.classify(
            report, self._errors.get("subtest" if self._in_phase else when)
        )
        is_rerun = report.outcome not in ("passed", "failed", "skipped")
        result = m.Result(
            outcome,
            None,
            when,
            report.duration,
            self._attempt,
            subtest=self._in_phase,
            rerun_as=report.outcome if is_rerun else None,
        )
        # A silent pass would add nothing to the first rank's report.
        says = report.sections or report.user_properties or hasattr(report, "wasxfail")
        if report.passed and not (
            says or self._in_phase or (self._command and self._command.first)
        ):
            return result
        data = serialization.serialize(self._config, report)
        data.pop("rank", None)
        return replace(result, report=data | {"outcome": "failed"} if is_rerun else data)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        self._asks_before_body |= not internals.is_parameter(fixturedef)
        if fixturedef.scope == "function":
            return (yield)
        self._wide_fixtures += 1
        self._wide_definitions.add(fixturedef)
        self._link.send(m.InWideFixture(now=True))
        try:
            with self._world.injector.paused(), self._calls.in_phase(c.WIDE_FIXTURE):
                return (yield)
        finally:
            self._leak_tracker.note_wide_fixture()
            self._wide_fixtures -= 1
            self._link.send(m.InWideFixture(now=self._wide_fixtures > 0))


def _forget_last_failure() -> None:
    """pytest keeps it for debuggers, and with its frames the requests that the test has dropped."""
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
