"""The plugin for a pytest that no launcher started, or for one of its xdist workers."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from hvdtest._case import Case
from hvdtest._controller import Controller


class Plain:
    """Sends `cases` to groups of ranks, and leaves every other test to pytest."""

    def __init__(self, session: pytest.Session, cases: dict[pytest.Item, Case]) -> None:
        self._cases = cases
        self._controller = Controller(session)
        self._controller.plan(list(cases.values()))

    # Innermost, so that the ranks' coverage is in before pytest-cov's wrapper reports it.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        with self._controller.closing():
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        if (case := self._cases.get(item)) is None:
            return None
        hook = item.ihook
        hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        teardown = self._controller.run(case, lambda r: hook.pytest_runtest_logreport(report=r))
        # An ordinary test before this one has kept the fixtures that the two seemed to share.
        local = pytest.CallInfo.from_call(
            lambda: item.session._setupstate.teardown_exact(nextitem),
            "teardown",
            reraise=(pytest.exit.Exception, KeyboardInterrupt),
        )
        if local.excinfo is not None and not teardown.failed:
            teardown = pytest.TestReport.from_item_and_call(item, local)
        hook.pytest_runtest_logreport(report=teardown)
        hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True
