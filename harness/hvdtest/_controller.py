"""Deciding which group runs each test, and starting, reusing and replacing groups."""

from __future__ import annotations

import builtins
import contextlib
import itertools
import os
import re
import shlex
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pytest

from hvdtest import _coverage, _stand_in
from hvdtest import _messages as m
from hvdtest._case import Case
from hvdtest._channel import Listener
from hvdtest._crew import Crew, DifferenceError
from hvdtest._group import Group, StartError
from hvdtest._round import Ending, QuitError, Rounds
from hvdtest._settings import LAUNCHED_SIZE, SETTINGS
from hvdtest._spawn import Origin, Processes, find_launcher
from hvdtest._trial import Trial, describe_trouble
from hvdtest._verdict import Judge

# Starting, collecting and exiting get at least this long, however short the tests' timeout.
_LEAST_PATIENCE = 120.0
_LAUNCHED = "launched"

Log = Callable[[pytest.TestReport], None]

# All lanes share these. pytest's reporters and counts are for one thread at a time.
REPORTING = threading.RLock()
_serial = itertools.count()


class Controller:
    def __init__(self, session: pytest.Session, launched: Crew | None = None) -> None:
        self.launched_loss: str | None = None  # Why the user's own ranks can run no more.
        self.check: Callable[[], None] = lambda: None  # Called during waits for other groups.
        self._session = session
        self._config = config = session.config
        self._settings = config.stash[SETTINGS]
        self._origin = Origin(config.invocation_params.args, config.invocation_params.dir)
        self._launched = launched
        self._crews: dict[Hashable, Crew] = {_LAUNCHED: launched} if launched else {}
        self._unstartable: dict[Hashable, str] = {}
        self._files: dict[Hashable, set[str]] = {}
        self._following: dict[str, Case] = {}
        self._last = session.items[-1].nodeid if session.items else None
        self.patience = max(self._settings.timeout, _LEAST_PATIENCE)

    def plan(self, cases: Sequence[Case]) -> None:
        """Learn the order of the tests, so that ranks collect and keep no more than they need."""
        previous: dict[Hashable, Case] = {}
        for case in cases:
            if case.problem is None:
                key = self._key(case)
                self._files.setdefault(key, set()).add(case.path)
                if key in previous:
                    self._following[previous[key].nodeid] = case
                previous[key] = case

    def uses_launched_ranks(self, case: Case) -> bool:
        return self._key(case) == _LAUNCHED

    def welcome(self, files: Iterable[str] | None) -> m.Welcome:
        return m.Welcome(
            basetemp=str(self._basetemp() / f"group{next(_serial)}"),
            files=None if files is None else frozenset(files),
            launched_size=self._config.stash.get(LAUNCHED_SIZE, None),
            coverage=_coverage.describe(),
        )

    def run(self, case: Case, log: Log) -> pytest.TestReport:
        """Log the test's reports, except that of its teardown, which is returned."""
        judge = Judge(self._config, case, self._replay_advice(case))
        key = self._key(case)
        try:
            try:
                crew = self._prepare(key, case)
            except StartError as error:
                if isinstance(error, DifferenceError):
                    self._session.shouldfail = "the ranks collected different tests"
                log(judge.blame(judge.passed("setup"), str(error)))
                return judge.passed("teardown")
            return self._run_on(crew, key, case, judge, log)
        except QuitError as error:
            if error.status is None:
                raise KeyboardInterrupt from None
            self._discard(key, str(error))
            pytest.exit(str(error), error.status)

    def _run_on(
        self, crew: Crew, key: Hashable, case: Case, judge: Judge, log: Log
    ) -> pytest.TestReport:
        def show_early(results: dict[int, m.Arrived]) -> None:
            text = judge.merge("call", Ending(dict(results))).longreprtext
            self.say(f"{case.nodeid} has failed; waiting for ranks that are still busy\n{text}")

        def log_with_context(report: pytest.TestReport) -> None:
            if trial.loss and crew.processes is not None and (output := crew.processes.log()):
                report.sections.append(("Output of the launcher", output))
            log(report)
            # The summary may be a long way off, unless the loss or the last test ends the run.
            goes_on = crew is not self._launched and case.nodeid != self._last
            if trial.blocked and report.failed and goes_on:
                self.say(f"{case.nodeid} has failed; replacing its ranks\n{report.longreprtext}")

        spec = case.spec
        rounds = Rounds(
            crew.group,
            range(spec.size),
            timeout=spec.timeout or self._settings.timeout,
            grace=self._settings.grace,
            faults=spec.faults,
            on_delay=show_early if crew is self._launched else None,
        )
        following = self._following.get(case.nodeid)
        # Fixtures belong to the ranks that set them up, so none survives a change of size.
        shares_fixtures = following is not None and following.spec.size == spec.size
        name = re.sub(r"\W", "_", case.nodeid.rpartition("::")[2])[:30]
        folder = self._basetemp() / f"{name}-world{next(_serial)}"
        order = m.Run(
            case, following.nodeid if following and shares_fixtures else None, str(folder)
        )
        trial = Trial(crew.group, rounds, judge, log_with_context)
        teardown = trial.run(order, setup_only=self._config.getoption("setuponly", False))
        self.pass_on(trial.warnings, "runtest", case.nodeid)
        if trial.loss:
            self._discard(key, trial.loss)
        elif following is None and crew is not self._launched and (problem := self._retire(key)):
            judge.blame(teardown, problem)
        return teardown

    def _key(self, case: Case) -> Hashable:
        """Tests with equal keys share a group."""
        spec = case.spec
        if spec.fresh:
            return ("fresh", case.nodeid)
        if spec.simulated_gpus:
            return ("simulated GPUs", spec.size, spec.mpi)
        if self._launched and spec.mpi and 1 < spec.size <= self._launched.group.size:
            return _LAUNCHED
        return (spec.size, spec.mpi)

    def _prepare(self, key: Hashable, case: Case) -> Crew:
        if case.problem is not None:
            raise StartError(case.problem)
        if key in self._unstartable:
            raise StartError(self._unstartable[key])
        if key not in self._crews:
            try:
                self._start(key, case)
            except StartError as error:
                text = str(error)
                if (crew := self._crews.get(key)) and crew.processes:
                    text += f"\n\n{crew.processes.log()}".rstrip()
                self._discard(key, text)
                self._unstartable[key] = text
                raise type(error)(text) from None
        crew = self._crews[key]
        if case.nodeid not in crew.nodeids:
            raise StartError(crew.explain_absence(case.nodeid))
        if crew.size_in_use != case.spec.size:
            everyone = range(crew.group.size)
            rounds = Rounds(crew.group, everyone, timeout=self.patience, grace=self.patience)
            if trouble := describe_trouble(rounds.play(m.Resize(case.spec.size))):
                self._discard(key, loss := f"the job could not change to {case.spec.size} ranks")
                raise StartError(f"{loss}\n{trouble}")
            crew.size_in_use = case.spec.size
        return crew

    def _start(self, key: Hashable, case: Case) -> None:
        spec = case.spec
        if spec.simulated_gpus:
            spec = replace(spec, env=_stand_in.environment(self._basetemp() / "cuda", spec.env))
        launcher = find_launcher(self._settings.launcher) if spec.mpi else None
        quiet = self._config.getoption("capture", None) == "fd"
        listener = Listener.open()
        try:
            processes = Processes(self._origin, spec, launcher, listener.invitation, quiet=quiet)
        except BaseException:
            listener.close()
            raise
        crew = self._crews[key] = Crew(Group(spec.size, one_host=True), processes)
        crew.group.check = self.check
        crew.group.admit(listener, self.patience, processes.check)
        crew.collect(self.welcome(self._files.get(key, {case.path})), self.patience)

    def _discard(self, key: Hashable, reason: str) -> None:
        if crew := self._crews.pop(key, None):
            crew.dismiss()
        if key == _LAUNCHED:
            self.launched_loss = reason

    def _retire(self, key: Hashable) -> str:
        problem = self._crews[key].finish(self.patience)
        self._crews.pop(key).dismiss()
        return problem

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
                elif problem := self._retire(key):
                    self.say(problem)
                    with REPORTING:
                        self._session.testsfailed += 1
                    if not self._session.shouldfail:
                        self._session.shouldfail = problem.partition("\n")[0]
        finally:
            while self._crews:
                self._crews.popitem()[1].dismiss()

    def pass_on(self, recorded: Iterable[m.RecordedWarning], when: str, nodeid: str) -> None:
        """Show the ranks' warnings, once each."""
        for warning in dict.fromkeys(recorded):
            category = getattr(builtins, warning.category, None) or type(
                warning.category, (Warning,), {}
            )
            message = warnings.WarningMessage(
                category(warning.message), category, warning.filename, warning.lineno
            )
            details = {"warning_message": message, "when": when, "nodeid": nodeid, "location": None}
            with REPORTING:
                self._config.hook.pytest_warning_recorded.call_historic(kwargs=details)

    def say(self, text: str) -> None:
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            with REPORTING:
                terminal.write(f"\n{text}\n", flush=True)

    def _replay_advice(self, case: Case) -> str:
        if case.spec.seed is None:
            return ""
        file = os.path.relpath(case.path, self._origin.folder)
        test = f"{file}::{case.nodeid.partition('::')[2]}"
        command = ["pytest", test, f"--ranks-seed={case.spec.seed}"]
        if self._settings.sizes:
            command.append(f"--ranks={','.join(map(str, self._settings.sizes))}")
        return f"Replay this schedule with: {shlex.join(command)}"

    def _basetemp(self) -> Path:
        factory: pytest.TempPathFactory = self._config._tmp_path_factory  # type: ignore[attr-defined]
        return factory.getbasetemp()
