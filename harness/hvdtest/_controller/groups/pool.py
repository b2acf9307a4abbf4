"""A controller's groups: which one a test needs, and starting, reusing and ending them."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace

import pytest

from hvdtest import _pytest_internals as internals
from hvdtest._controller.connections import Connections, StartError
from hvdtest._controller.console import REPORTING, Console
from hvdtest._controller.group_loss import QuitError
from hvdtest._controller.groups.processes import (
    Invocation,
    Processes,
    find_launcher,
    why_without_mpi,
)
from hvdtest._controller.groups.worker_group import WorkerGroup
from hvdtest._controller.reporting import terminal_output
from hvdtest._controller.scheduling.matching import Test
from hvdtest._controller.scheduling.run import Limits, TestRun
from hvdtest._integrations import coverage_data, other_plugins, torch_distributed
from hvdtest._settings import EXIT_STATUS, LAUNCHED_SIZE, SETTINGS
from hvdtest._shared import messages as m
from hvdtest._shared.case import Spec
from hvdtest._shared.channel import Listener
from hvdtest._sim import gpus

# Starting and collecting get at least this long, however short the tests' timeout.
_MIN_START_TIMEOUT = 120.0
# Likewise for exiting, and for following the first rank that has collected.
_MIN_LAG = 30.0

_serial = itertools.count()


def requirements(spec: Spec) -> Hashable:
    """What a test needs of its processes."""
    return (spec.size, spec.mpi, spec.simulated_gpus, spec.fresh, tuple(spec.env.items()))


class GroupPool:
    """The running groups, by the `key_of` the cases that share one."""

    def __init__(self, session: pytest.Session, invocation: Invocation | None) -> None:
        self.check: Callable[[], None] = lambda: None  # Called during waits for started groups.
        self.on_delay: Callable[[TestRun], None] | None = None  # For the launched group.
        self.master = "127.0.0.1"
        self.started: list[WorkerGroup] = []
        self.full_collection: set[Hashable] = set()  # The keys of groups that collect everything.
        self._session = session
        self._config = config = session.config
        self._settings = config.stash[SETTINGS]
        self.invocation = invocation or Invocation(
            config.invocation_params.args, config.invocation_params.dir
        )
        self._groups: dict[Hashable, WorkerGroup] = {}
        self._unstartable: dict[Hashable, str] = {}
        self.start_timeout = max(self._settings.timeout, _MIN_START_TIMEOUT)
        self._lag = max(self._settings.timeout, _MIN_LAG)

    def get(self, key: Hashable) -> WorkerGroup | None:
        return self._groups.get(key)

    def start(
        self, key: Hashable, spec: Spec, files: Iterable[str], launched: WorkerGroup | None = None
    ) -> WorkerGroup:
        """Raises `StartError` or `QuitError`."""
        if key in self._unstartable:
            raise StartError(self._unstartable[key])
        try:
            group = self._groups[key] = launched or self._spawn(key, spec)
            self.started.append(group)
            configure = m.Configure(
                basetemp=str(internals.basetemp(self._config) / f"group{next(_serial)}"),
                files=None if key in self.full_collection else frozenset(files),
                launched_size=self._config.stash.get(LAUNCHED_SIZE, None),
                coverage=coverage_data.describe(),
                options=other_plugins.seeds(self._config),
                master=torch_distributed.choose_master(self.master if launched else "127.0.0.1"),
                checks_calls=self._settings.check != "off",
                labels_output=self._config.getoption("capture", "no") != "fd",
                why_without_mpi=why_without_mpi(
                    spec, self._settings.launcher, launched=launched is not None
                ),
            )
            group.connections.console = Console(self._config, spec.size)
            group.collect(
                configure, self.start_timeout, self._lag, lambda t: self._prepare(t, group)
            )
        except StartError as error:
            text = str(error)
            if (failed := self._groups.get(key)) and failed.processes:
                text += f"\n\n{failed.processes.log()}".rstrip()
            self.discard(key)
            self._unstartable[key] = text
            raise StartError(text) from None
        with REPORTING:
            other_plugins.remember_ids(self._config, group.ids_by_rank())
        return group

    def _spawn(self, key: Hashable, spec: Spec) -> WorkerGroup:
        if spec.simulated_gpus:
            folder = internals.basetemp(self._config) / "cuda"
            try:
                spec = replace(spec, env=gpus.driver_environment(folder, spec.env))
            except gpus.BuildError as error:
                raise StartError(str(error)) from None
        launcher = find_launcher(self._settings.launcher) if spec.mpi else None
        quiet = self._config.getoption("capture", None) == "fd"
        listener = Listener.open()
        try:
            processes = Processes(self.invocation, spec, launcher, listener.endpoint, quiet=quiet)
        except BaseException:
            listener.close()
            raise
        group = self._groups[key] = WorkerGroup(Connections(spec.size, one_host=True), processes)
        group.connections.check = self.check
        group.connections.accept_all(listener, self.start_timeout, processes.check)
        return group

    def _prepare(self, test: Test, group: WorkerGroup) -> tuple[Limits, str]:
        own = test.case.spec.timeout
        limits = Limits(
            timeout=own or self._settings.timeout,
            grace=self._settings.grace,
            is_default=own is None and not self._settings.has_timeout,
            on_delay=None if group.processes else self.on_delay,
        )
        name = re.sub(r"\W", "_", test.case.nodeid.rpartition("::")[2])[:30]
        return limits, str(internals.basetemp(self._config) / f"{name}-world{next(_serial)}")

    def idle(self, but: Hashable = None) -> None:
        for key, group in self._groups.items():
            if key != but and group.scheduler.in_lockstep:
                group.connections.send(group.connections.alive, m.Idle())

    def discard(self, key: Hashable) -> None:
        if group := self._groups.pop(key, None):
            group.kill()

    def finish(self, key: Hashable) -> str:
        """End a group's sessions, and return what fails the run though no test has failed."""
        group = self._groups[key]
        group.scheduler.catch_up(for_good=True)
        if loss := group.scheduler.loss:
            self.discard(key)
            return f"in a test that ranks had begun when the run stopped, {loss.headline}"
        problems = [group.finish(self._lag)]
        records = {rank: ended.records for rank, ended in group.connections.session_ends.items()}
        terminal_output.pass_on(self._config, records, group.connections.size, "config", "")
        if chosen := group.chosen_status(needs_tests=key in self.full_collection):
            self._config.stash[EXIT_STATUS] = chosen[0]
            problems.append(chosen[1])
        if any(problems) and group.processes:
            problems.append(group.processes.log().strip())
        self.discard(key)
        return "\n\n".join(filter(None, problems))

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """End every group on leaving, however that comes about."""
        interrupted = False
        try:
            yield
        except KeyboardInterrupt as error:
            interrupted = not isinstance(error, self._session.Interrupted)
            raise
        finally:
            self._close(interrupted)

    def _close(self, interrupted: bool) -> None:
        """What goes wrong now belongs to no test, and fails the session."""
        try:
            for key, group in list(self._groups.items()):
                if interrupted:
                    group.interrupt(self._settings.grace)
                elif problem := self.finish(key):
                    terminal_output.say(self._config, problem)
                    with REPORTING:
                        self._session.testsfailed += 1
                        self._config.stash.setdefault(EXIT_STATUS, 1)
                    if not self._session.shouldfail:
                        self._session.shouldfail = problem.partition("\n")[0]
        except QuitError as error:
            raise error.as_pytest_would() from None
        finally:
            while self._groups:
                self._groups.popitem()[1].kill()
