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

from hvdtest._controller.connections import StartError
from hvdtest._controller.controller import Controller, key_of
from hvdtest._controller.group_loss import QuitError
from hvdtest._controller.groups.pool import kind
from hvdtest._controller.groups.processes import Origin
from hvdtest._controller.groups.worker_group import Crew
from hvdtest._controller.local_collection import Plain
from hvdtest._controller.parallel import run_in_lanes
from hvdtest._controller.reporting import terminal_output
from hvdtest._integrations import conftest_hooks
from hvdtest._settings import EXIT_STATUS, LAUNCHED_SIZE, SETTINGS
from hvdtest._shared.case import Case, Spec
from hvdtest._startup import REMOTE

# These rely on tests running in the order of their collection.
_ORDERING_OPTIONS = ("stepwise", "failedfirst", "newfirst")


class Remote:
    """`launched` is the group of the user's `launcher`, and `master` the address of its rank 0."""

    def __init__(
        self,
        origin: Origin | None = None,
        launched: Crew | None = None,
        launcher: str = "",
        master: str = "127.0.0.1",
    ) -> None:
        self.__name__ = REMOTE  # What pytest registers it as.
        self._origin = origin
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
            config.stash[LAUNCHED_SIZE] = self._launched.group.size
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
        self._controller = controller = Controller(session, self._origin)
        try:
            crews = self._start(session, controller)
            self._cases = _choose(crews)
            self._report_collection(session, list(crews.values()))
        except BaseException:
            with controller.crews.closing():
                raise
        if hasattr(config, "workerinput"):
            controller.plan(self._cases)
            cases = dict(zip(session.items, self._cases, strict=True))
            config.pluginmanager.register(Plain(controller, cases), "hvdtest-plain")
        return True

    def _start(self, session: pytest.Session, controller: Controller) -> dict[int, Crew]:
        """Start the groups whose collections count, by size."""
        crews, sizes = controller.crews, session.config.stash[SETTINGS].sizes
        if self._launched is not None:
            crews.check, crews.master = self._check_launcher, self._master
            sizes = (self._launched.group.size,)
        started = {}
        for size in sizes:
            crews.whole.add(key := _key(size))
            try:
                started[size] = crews.start(key, Spec(size), (), self._launched)
            except QuitError as error:
                if error.status:
                    crews.discard(key)
                raise error.as_pytest_would() from None
            except StartError as error:
                terminal_output.say(session.config, str(error))
                raise session.Interrupted(str(error).partition("\n")[0]) from None
            if usage := next((c.error for c in started[size].collected.values() if c.error), None):
                raise pytest.UsageError(usage)
        return started

    def _report_collection(self, session: pytest.Session, crews: list[Crew]) -> None:
        config = session.config
        reports: dict[tuple[str, str], dict[str, Any]] = {}
        for crew in crews:
            records = {rank: collected.records for rank, collected in crew.collected.items()}
            terminal_output.pass_on(config, records, crew.group.size, "collect", "")
            for _, collected in sorted(crew.collected.items()):
                for data in collected.reports:
                    reports.setdefault((data["nodeid"], data["outcome"]), data)
        for data in reports.values():
            report = config.hook.pytest_report_from_serializable(
                config=config, data=copy.deepcopy(data)
            )
            config.hook.pytest_collectreport(report=report)
        session.items = _stand_ins(session, self._cases)
        session.testscollected = len(self._cases)
        if terminal := config.pluginmanager.get_plugin("terminalreporter"):
            if deselected := crews[0].collected[0].deselected:
                # Only their number is shown, but plugins expect objects with a node id.
                terminal.stats["deselected"] = [SimpleNamespace(nodeid=n) for n in deselected]
            terminal._numcollected = len(self._cases) + len(deselected)
        config.hook.pytest_collection_finish(session=session)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        config = session.config
        if (controller := self._controller) is None or hasattr(config, "workerinput"):
            return None
        aside = self._put_off(config)
        in_turn = [case for case in self._cases if case not in aside]
        controller.plan(in_turn)
        try:
            with controller.crews.closing():
                errors = session.testsfailed
                if errors and not config.option.continue_on_collection_errors:
                    raise session.Interrupted(
                        f"{errors} error{'s' * (errors > 1)} during collection"
                    )
                if not config.option.collectonly:
                    self._run(session, controller, in_turn, list(aside))
        finally:
            # Only then is the session of a rank the same as this one.
            if len(started := controller.crews.started) == 1 and not aside:
                if goodbye := started[0].group.goodbyes.get(0):
                    self._guard.summary = goodbye.summary
                if started[0].is_forgiven and not session.shouldfail:
                    config.stash[EXIT_STATUS] = 0
        return True

    def _put_off(self, config: pytest.Config) -> dict[Case, None]:
        """The cases for lanes. Those that could have run on the launched ranks would crowd them."""
        ordered = any(config.getoption(name, False) for name in _ORDERING_OPTIONS)
        if self._launched is None or ordered or config.stash[SETTINGS].lanes == 1:
            return {}
        in_turn = {_key(size) for size in range(2, self._launched.group.size + 1)}
        return dict.fromkeys(case for case in self._cases if key_of(case) not in in_turn)

    def _run(
        self, session: pytest.Session, controller: Controller, cases: list[Case], aside: list[Case]
    ) -> None:
        config = session.config
        for count, case in enumerate(cases, 1):
            controller.run(case, config.hook)
            if controller.launched_loss:
                self._stop(session, case, count, controller.launched_loss)
            _end_if_asked(session)
        if aside:
            controller.crews.rest()
            if terminal := config.pluginmanager.get_plugin("terminalreporter"):
                terminal.ensure_newline()
                terminal.showfspath = False  # The files would take turns.
            run_in_lanes(session, config.stash[SETTINGS].lanes, aside, self._check_launcher)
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
            self._launched.group.raise_if_interrupted()


def _key(size: int) -> Hashable:
    return (kind(Spec(size)), None)


def _choose(crews: dict[int, Crew]) -> list[Case]:
    """Each group has the say on tests of its size, and the largest on all others."""
    return [
        test.case
        for size, crew in crews.items()
        for test in crew.tests
        if size == (test.case.spec.size if test.case.spec.size in crews else max(crews))
    ]


class _StandIn(pytest.Item):
    """A node of the ranks' collection, for xdist and --collect-only."""

    text = ""

    def runtest(self) -> None:
        raise RuntimeError("this test runs on ranks")

    def __repr__(self) -> str:
        return self.text


def _stand_ins(session: pytest.Session, cases: Sequence[Case]) -> list[pytest.Item]:
    collectors: dict[tuple[str, ...], Any] = {(): session}
    items: list[pytest.Item] = []
    for case in cases:
        for depth, text in enumerate(case.nodes[:-1]):
            if (chain := case.nodes[: depth + 1]) not in collectors:
                collectors[chain] = _StandIn.from_parent(
                    collectors[chain[:-1]], name=text, nodeid=""
                )
                collectors[chain].text = text
        name = case.nodeid.rpartition("::")[2]
        parent = collectors[case.nodes[:-1]]
        item = _StandIn.from_parent(parent, name=name, nodeid=case.nodeid, path=Path(case.path))
        item.text = case.nodes[-1] if case.nodes else case.nodeid
        items.append(item)
    return items


def _end_if_asked(session: pytest.Session) -> None:
    if session.shouldfail:
        raise session.Failed(session.shouldfail)
    if session.shouldstop:
        raise session.Interrupted(session.shouldstop)
