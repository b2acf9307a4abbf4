"""A controller's groups: which one a test needs, and starting, reusing and ending them."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import pytest

from hvdtest._controller.connections import Group, StartError
from hvdtest._controller.group_loss import QuitError
from hvdtest._controller.groups.processes import Origin, Processes, find_launcher
from hvdtest._controller.groups.worker_group import Crew
from hvdtest._controller.reporting import terminal_output
from hvdtest._controller.scheduling.matching import Test
from hvdtest._controller.scheduling.run import Limits, TestRun
from hvdtest._integrations import coverage_data, last_failed, other_plugins, torch_distributed
from hvdtest._settings import EXIT_STATUS, LAUNCHED_SIZE, SETTINGS
from hvdtest._shared import messages as m
from hvdtest._shared.case import Spec
from hvdtest._shared.channel import Listener
from hvdtest._sim import gpus

# Starting and collecting get at least this long, however short the tests' timeout.
_LEAST_PATIENCE = 120.0
# Likewise for exiting, and for following the first rank that has collected.
_LEAST_LAG = 30.0

_serial = itertools.count()


def kind(spec: Spec) -> Hashable:
    """What a test needs of its processes."""
    return (spec.size, spec.mpi, spec.simulated_gpus, spec.fresh, tuple(spec.env.items()))


class Crews:
    def __init__(self, session: pytest.Session, origin: Origin | None) -> None:
        self.check: Callable[[], None] = lambda: None  # Called during waits for started groups.
        self.on_delay: Callable[[TestRun], None] | None = None  # For the launched group.
        self.master = "127.0.0.1"
        self.started: list[Crew] = []
        self.whole: set[Hashable] = set()  # The keys of groups that collect everything.
        self._session = session
        self._config = config = session.config
        self._settings = config.stash[SETTINGS]
        self.origin = origin or Origin(config.invocation_params.args, config.invocation_params.dir)
        self._crews: dict[Hashable, Crew] = {}
        self._unstartable: dict[Hashable, str] = {}
        self.patience = max(self._settings.timeout, _LEAST_PATIENCE)
        self._lag = max(self._settings.timeout, _LEAST_LAG)

    def get(self, key: Hashable) -> Crew | None:
        return self._crews.get(key)

    def start(
        self, key: Hashable, spec: Spec, files: Iterable[str], launched: Crew | None = None
    ) -> Crew:
        """Raises `StartError` or `QuitError`."""
        if key in self._unstartable:
            raise StartError(self._unstartable[key])
        try:
            crew = self._crews[key] = launched or self._spawn(key, spec)
            self.started.append(crew)
            welcome = m.Welcome(
                basetemp=str(self._basetemp() / f"group{next(_serial)}"),
                files=None if key in self.whole else frozenset(files),
                launched_size=self._config.stash.get(LAUNCHED_SIZE, None),
                coverage=coverage_data.describe(),
                options=other_plugins.seeds(self._config),
                master=torch_distributed.choose_master(self.master if launched else "127.0.0.1"),
            )
            crew.collect(welcome, self.patience, self._lag, lambda t: self._prepare(t, crew))
        except StartError as error:
            text = str(error)
            if (failed := self._crews.get(key)) and failed.processes:
                text += f"\n\n{failed.processes.log()}".rstrip()
            self.discard(key)
            self._unstartable[key] = text
            raise StartError(text) from None
        collections = {rank: collected.cases for rank, collected in crew.collected.items()}
        with terminal_output.REPORTING:
            last_failed.remember(self._config, crew.tests, collections)
        return crew

    def _spawn(self, key: Hashable, spec: Spec) -> Crew:
        if spec.simulated_gpus:
            try:
                spec = replace(
                    spec, env=gpus.driver_environment(self._basetemp() / "cuda", spec.env)
                )
            except gpus.BuildError as error:
                raise StartError(str(error)) from None
        launcher = find_launcher(self._settings.launcher) if spec.mpi else None
        quiet = self._config.getoption("capture", None) == "fd"
        listener = Listener.open()
        try:
            processes = Processes(self.origin, spec, launcher, listener.invitation, quiet=quiet)
        except BaseException:
            listener.close()
            raise
        crew = self._crews[key] = Crew(Group(spec.size, one_host=True), processes)
        crew.group.check = self.check
        crew.group.admit(listener, self.patience, processes.check)
        return crew

    def _prepare(self, test: Test, crew: Crew) -> tuple[Limits, str]:
        own = test.case.spec.timeout
        limits = Limits(
            timeout=own or self._settings.timeout,
            grace=self._settings.grace,
            is_default=own is None and not self._settings.has_timeout,
            on_delay=None if crew.processes else self.on_delay,
        )
        name = re.sub(r"\W", "_", test.case.nodeid.rpartition("::")[2])[:30]
        return limits, str(self._basetemp() / f"{name}-world{next(_serial)}")

    def rest(self, but: Hashable = None) -> None:
        for key, crew in self._crews.items():
            if key != but and crew.pacer.is_level:
                crew.group.tell(crew.group.alive, m.Rest())

    def discard(self, key: Hashable) -> None:
        if crew := self._crews.pop(key, None):
            crew.dismiss()

    def retire(self, key: Hashable) -> str:
        """End a group's sessions, and return what fails the run though no test has failed."""
        crew = self._crews[key]
        crew.pacer.level(for_good=True)
        if loss := crew.pacer.loss:
            self.discard(key)
            return f"in a test that ranks had begun when the run stopped, {loss.headline}"
        problems = [crew.finish(self._lag)]
        records = {rank: goodbye.records for rank, goodbye in crew.group.goodbyes.items()}
        terminal_output.pass_on(self._config, records, crew.group.size, "config", "")
        if chosen := crew.chosen_status(needs_tests=key in self.whole):
            self._config.stash[EXIT_STATUS] = chosen[0]
            problems.append(chosen[1])
        if any(problems) and crew.processes:
            problems.append(crew.processes.log().strip())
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
            for key, crew in list(self._crews.items()):
                if interrupted:
                    crew.interrupt(self._settings.grace)
                elif problem := self.retire(key):
                    terminal_output.say(self._config, problem)
                    with terminal_output.REPORTING:
                        self._session.testsfailed += 1
                        self._config.stash.setdefault(EXIT_STATUS, 1)
                    if not self._session.shouldfail:
                        self._session.shouldfail = problem.partition("\n")[0]
        except QuitError as error:
            raise error.as_pytest_would() from None
        finally:
            while self._crews:
                self._crews.popitem()[1].dismiss()

    def _basetemp(self) -> Path:
        factory: pytest.TempPathFactory = self._config._tmp_path_factory  # type: ignore[attr-defined]
        return factory.getbasetemp()
