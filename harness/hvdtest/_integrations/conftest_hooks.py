"""conftest files in a controller whose ranks do the collecting.

They are written for the job's ranks, which run all their hooks. The controller is a job of one and
loads them only for their options and their reporting, so nothing that they do here decides the run.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Generator, Iterator
from typing import Any

import pluggy
import pytest

from hvdtest import _pytest_internals as internals

# What these do belongs to the tests, and must not happen one more time.
_FOR_RANKS = (
    "pytest_cmdline_main",
    "pytest_sessionstart",
    "pytest_collection",
    "pytest_collection_finish",
    "pytest_runtestloop",
    "pytest_runtest_protocol",
)
# These are of use here only to a plugin that has seen the merged reports.
_CLOSING = ("pytest_sessionfinish", "pytest_unconfigure")


def describe_failure(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        frame for frame in frames if not any(p in frame.filename for p in ("_pytest", "importlib"))
    ]
    lines = [*traceback.format_list(own), *traceback.format_exception_only(error)]
    return "a conftest file failed to load\n" + "".join(lines).rstrip()


@contextlib.contextmanager
def tolerated() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise
    except BaseException:
        pass


def _hooks(config: pytest.Config) -> Iterator[tuple[str, pluggy.HookImpl]]:
    """Those of conftest files, and of the plugins that are defined in them."""
    conftests = internals.conftest_modules(config.pluginmanager)
    namespaces = {id(vars(module)) for module in conftests}
    for name, caller in list(vars(config.pluginmanager.hook).items()):
        for hook in caller.get_hookimpls():
            namespace = getattr(hook.function, "__globals__", None)
            if any(hook.plugin is module for module in conftests) or id(namespace) in namespaces:
                yield name, hook


def _replace(hook: pluggy.HookImpl, call: Callable[[Callable[[], Any]], Any]) -> None:
    """Have `call(work)` run the hook's function, or each half of it if it is a wrapper."""
    function = hook.function

    def wrapper(*arguments: Any) -> Generator[None, Any, Any]:
        halves = function(*arguments)  # type: Any
        call(lambda: next(halves))
        result = yield

        def finish() -> Any:
            try:
                halves.send(result)
            except StopIteration as end:
                return end.value

        return result if (changed := call(finish)) is None else changed

    def plain(*arguments: Any) -> Any:
        return call(lambda: function(*arguments))

    hook.function = wrapper if hook.wrapper or hook.hookwrapper else plain  # type: ignore[misc]


def wrap_summaries(
    config: pytest.Config, around: Callable[[], contextlib.AbstractContextManager[None]]
) -> None:
    """For a rank, to keep what these hooks write."""

    def call(work: Callable[[], Any]) -> Any:
        with around():
            return work()

    for name, hook in _hooks(config):
        if name == "pytest_terminal_summary":
            _replace(hook, call)


class Guard:
    def __init__(self, config: pytest.Config) -> None:
        self.summary: str | None = None  # A rank's, to be shown instead of the one made here.
        self._config = config
        self._guarded: set[pluggy.HookImpl] = set()
        self._session: pytest.Session | None = None

    def pytest_plugin_registered(self) -> None:
        for name, hook in _hooks(self._config):
            if hook not in self._guarded:
                self._guarded.add(hook)
                reports = hasattr(hook.plugin, "pytest_runtest_logreport")
                wanted = name not in _FOR_RANKS and (name not in _CLOSING or reports)
                _replace(hook, self._guard(name) if wanted else lambda _: None)

    def _guard(self, name: str) -> Callable[[Callable[[], Any]], Any]:
        def call(work: Callable[[], Any]) -> Any:
            if name == "pytest_terminal_summary" and self.summary:
                return None
            status = getattr(self._session, "exitstatus", None)
            result = None
            with tolerated():
                result = work()
            if self._session is not None and status is not None:
                self._session.exitstatus = status
            return result

        return call

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.summary:
            terminalreporter.write(self.summary)
