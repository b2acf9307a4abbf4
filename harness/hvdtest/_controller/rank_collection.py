"""The plugin for a controller that leaves collection to the ranks: under a launcher, or `--ranks`.

Which tests exist may depend on the job's size, and a module may need the whole job to be imported.
"""

from __future__ import annotations

import copy
import os
import shlex
from collections.abc import Generator, Hashable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from hvdtest import _pytest_internals as internals
from hvdtest._controller.connections import StartError
from hvdtest._controller.controller import Controller, key_of
from hvdtest._controller.group_loss import QuitError
from hvdtest._controller.groups.pool import requirements
from hvdtest._controller.groups.processes import Invocation
from hvdtest._controller.groups.worker_group import WorkerGroup
from hvdtest._controller.local_collection import LocalCollection
from hvdtest._controller.parallel import run_in_parallel
from hvdtest._controller.reporting import terminal_output
from hvdtest._integrations import conftest_hooks
from hvdtest._settings import EXIT_STATUS, LAUNCHED_SIZE, RANK_COLLECTION, SETTINGS
from hvdtest._shared.case import Case, Spec

# These rely on tests running in the order of their collection.
_ORDERING_OPTIONS = ("stepwise", "failedfirst", "newfirst")


class RankCollection:
    """`launched` is the group of the user's `launcher`, and `master` the address of its rank 0."""

    def __init__(
        self,
        invocation: Invocation | None = None,
        launched: WorkerGroup | None = None,
        launcher: str = "",
        master: str = "127.0.0.1",
    ) -> None:
        self.__name__ = RANK_COLLECTION  # What pytest registers it as.
        self._invocation = invocation
        self._launched = launched
        self._launcher = launcher
        self._master = master
        self._parent = os.getppid()
        self._controller: Controller | None = None
        self._cases: list[Case] = []
        self._advice: list[str] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        self._guard = conftest_hooks.Guard(config)
        config.pluginmanager.register(self._guard)
        if self._launched is not None:
            config.stash[LAUNCHED_SIZE] = self._launched.connections.size
            if config.getoption("numprocesses", None) or config.getoption("tx", None):
                raise pytest.UsageError(
                    f"xdist cannot share the ranks of {self._launcher}. Without {self._launcher}, "
                    f"each xdist worker starts ranks of its own:\n  {self._plain_command(config)}"
                )
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool | None:
        config = session.config
        if config.pluginmanager.has_plugin("dsession"):
            return None  # Each xdist worker has ranks of its own.
        self._controller = controller = Controller(session, self._invocation)
        try:
            groups = self._start(session, controller)
            self._cases = _choose(groups)
            self._report_collection(session, list(groups.values()))
        except BaseException:
            with controller.pool.closing():
                raise
        if hasattr(config, "workerinput"):
            controller.plan(self._cases)
            cases = dict(zip(session.items, self._cases, strict=True))
            config.pluginmanager.register(
                LocalCollection(controller, cases), "hvdtest-local-collection"
            )
        return True

    def _start(self, session: pytest.Session, controller: Controller) -> dict[int, WorkerGroup]:
        """Start the groups whose collections count, by size."""
        pool, sizes = controller.pool, session.config.stash[SETTINGS].sizes
        if self._launched is not None:
            pool.check, pool.master = self._check_launcher, self._master
            sizes = (self._launched.connections.size,)
        started = {}
        for size in sizes:
            pool.full_collection.add(key := _key(size))
            try:
                started[size] = pool.start(key, Spec(size), (), self._launched)
            except QuitError as error:
                if error.status:
                    pool.discard(key)
                raise error.as_pytest_would() from None
            except StartError as error:
                terminal_output.say(session.config, str(error))
                raise session.Interrupted(str(error).partition("\n")[0]) from None
            if usage := next((c.error for c in started[size].collected.values() if c.error), None):
                raise pytest.UsageError(usage)
        return started

    def _report_collection(self, session: pytest.Session, groups: list[WorkerGroup]) -> None:
        config = session.config
        reports: dict[tuple[str, str], dict[str, Any]] = {}
        for group in groups:
            records = {rank: collected.records for rank, collected in group.collected.items()}
            terminal_output.pass_on(config, records, group.connections.size, "collect", "")
            for _, collected in sorted(group.collected.items()):
                for data in collected.reports:
                    reports.setdefault((data["nodeid"], data["outcome"]), data)
        for data in reports.values():
            report = config.hook.pytest_report_from_serializable(
                config=config, data=copy.deepcopy(data)
            )
            config.hook.pytest_collectreport(report=report)
        session.items = _placeholders(session, self._cases)
        session.testscollected = len(self._cases)
        if terminal := config.pluginmanager.get_plugin("terminalreporter"):
            if deselected := groups[0].collected[0].deselected:
                # Only their number is shown, but plugins expect objects with a node id.
                terminal.stats["deselected"] = [SimpleNamespace(nodeid=n) for n in deselected]
            internals.set_collected_count(terminal, len(self._cases) + len(deselected))
        config.hook.pytest_collection_finish(session=session)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        config = session.config
        if (controller := self._controller) is None or hasattr(config, "workerinput"):
            return None
        deferred = self._deferred(config)
        in_turn = [case for case in self._cases if case not in deferred]
        controller.plan(in_turn)
        try:
            with controller.pool.closing():
                errors = session.testsfailed
                if errors and not config.option.continue_on_collection_errors:
                    raise session.Interrupted(
                        f"{errors} error{'s' * (errors > 1)} during collection"
                    )
                if not config.option.collectonly:
                    self._run(session, controller, in_turn, list(deferred))
        finally:
            # Only then is the session of a rank the same as this one.
            if len(started := controller.pool.started) == 1 and not deferred:
                if ended := started[0].connections.session_ends.get(0):
                    self._guard.summary = ended.summary
                if started[0].is_status_cleared and not session.shouldfail:
                    config.stash[EXIT_STATUS] = 0
        return True

    def _deferred(self, config: pytest.Config) -> dict[Case, None]:
        """The cases to run last, in parallel: those that the launched ranks could not run."""
        ordered = any(config.getoption(name, False) for name in _ORDERING_OPTIONS)
        if self._launched is None or ordered or config.stash[SETTINGS].parallel_tests == 1:
            return {}
        in_turn = {_key(size) for size in range(2, self._launched.connections.size + 1)}
        return dict.fromkeys(case for case in self._cases if key_of(case) not in in_turn)

    def _run(
        self,
        session: pytest.Session,
        controller: Controller,
        cases: list[Case],
        deferred: list[Case],
    ) -> None:
        config = session.config
        for count, case in enumerate(cases, 1):
            controller.run(case, config.hook)
            if controller.launched_loss:
                self._stop(session, case, count, controller.launched_loss)
            _end_if_asked(session)
        if deferred:
            controller.pool.idle()
            if terminal := config.pluginmanager.get_plugin("terminalreporter"):
                terminal.ensure_newline()
                terminal.showfspath = False  # The files would take turns.
            run_in_parallel(
                session, config.stash[SETTINGS].parallel_tests, deferred, self._check_launcher
            )
            _end_if_asked(session)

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
        size = f"--ranks={config.stash[LAUNCHED_SIZE]}"
        return shlex.join(["pytest", size, *config.invocation_params.args])

    def _check_launcher(self) -> None:
        """We are outside the launcher's reach, and must not carry on once it has been stopped."""
        if os.getppid() != self._parent:
            raise KeyboardInterrupt
        if self._launched is not None:
            self._launched.connections.raise_if_interrupted()


def _key(size: int) -> Hashable:
    return (requirements(Spec(size)), None)


def _choose(groups: dict[int, WorkerGroup]) -> list[Case]:
    """Each group decides which tests of its size exist, and the largest group all others."""
    return [
        test.case
        for size, group in groups.items()
        for test in group.tests
        if size == (test.case.spec.size if test.case.spec.size in groups else max(groups))
    ]


class _Placeholder(pytest.Item):
    """A node of the ranks' collection, for xdist and --collect-only."""

    text = ""

    def runtest(self) -> None:
        raise RuntimeError("this test runs on ranks")

    def __repr__(self) -> str:
        return self.text


def _placeholders(session: pytest.Session, cases: Sequence[Case]) -> list[pytest.Item]:
    collectors: dict[tuple[str, ...], Any] = {(): session}
    items: list[pytest.Item] = []
    for case in cases:
        for depth, text in enumerate(case.nodes[:-1]):
            if (chain := case.nodes[: depth + 1]) not in collectors:
                collectors[chain] = _Placeholder.from_parent(
                    collectors[chain[:-1]], name=text, nodeid=""
                )
                collectors[chain].text = text
        name = case.nodeid.rpartition("::")[2]
        parent = collectors[case.nodes[:-1]]
        item = _Placeholder.from_parent(parent, name=name, nodeid=case.nodeid, path=Path(case.path))
        item.text = case.nodes[-1] if case.nodes else case.nodeid
        items.append(item)
    return items


def _end_if_asked(session: pytest.Session) -> None:
    if session.shouldfail:
        raise session.Failed(session.shouldfail)
    if session.shouldstop:
        raise session.Interrupted(session.shouldstop)
