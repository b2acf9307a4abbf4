"""The plugin for a pytest that collects for itself, or for one of its xdist workers."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from hvdtest import _pytest_internals as internals
from hvdtest._controller.controller import Controller
from hvdtest._shared.case import Case


class LocalCollection:
    """Sends `cases` to groups of ranks, and leaves every other test to pytest."""

    def __init__(self, controller: Controller, cases: dict[pytest.Item, Case]) -> None:
        self._cases = cases
        self._controller = controller

    # Innermost, so that the ranks' coverage is in before pytest-cov's wrapper reports it.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        with self._controller.pool.closing():
            return (yield)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """The ranks have timers of their own."""
        return True if item in self._cases else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        if (case := self._cases.get(item)) is None:
            return None

        def end_fixtures(teardown: pytest.TestReport) -> pytest.TestReport:
            """An ordinary test before this one has kept those that the two seemed to share."""
            local = pytest.CallInfo.from_call(
                lambda: internals.tear_down_fixtures(item.session, keeping_for=nextitem),
                "teardown",
                reraise=(pytest.exit.Exception, KeyboardInterrupt),
            )
            if local.excinfo is None or teardown.failed:
                return teardown
            report = pytest.TestReport.from_item_and_call(item, local)
            report.nodeid = teardown.nodeid
            return report

        self._controller.run(case, item.ihook, end_fixtures)
        if nextitem not in self._cases:
            self._controller.pool.idle()
        return True
