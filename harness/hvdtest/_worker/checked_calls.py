"""Putting the checker of calls into a worker, as the test's libraries are imported."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from hvdtest import _checker
from hvdtest._checker.recording.board import Board
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._checker.recording.schedule import Schedule
from hvdtest._checker.torch import internals as torch_internals
from hvdtest._integrations.imports import after_import
from hvdtest._shared import calls as c
from hvdtest._shared.messages import Run
from hvdtest._shared.rank_identity import Identity
from hvdtest._worker import hvdlib_state
from hvdtest._worker.injection import Injector
from hvdtest._worker.link import Link


class CheckedCalls:
    """Without `install`, it does nothing."""

    def __init__(self, link: Link, identity: Identity, folder: Path) -> None:
        self._link, self._identity, self._folder = link, identity, folder
        self._recorder = Recorder(identity.rank, identity.size, link.send)
        self._torch: Any = None
        self._is_passed_over = False

    def install(self) -> None:
        recorder, identity = self._recorder, self._identity
        if identity.one_host:
            recorder.board = Board(self._folder / "board", identity.rank, identity.size)
        recorder.compiled.watch_ctypes()
        self._link.attach(recorder)
        after_import("mpi4py.MPI", self._intercept_mpi)
        after_import(torch_internals.MODULE, self._intercept_torch)

    def _intercept_mpi(self, mpi: ModuleType) -> None:
        is_recent = hasattr(getattr(mpi, "Comm", None), "fromhandle")  # From mpi4py 4.
        if is_recent and "mpi" not in self._recorder.libraries:
            vars(sys.modules["mpi4py"]).setdefault("MPI", mpi)
            from hvdtest._checker.mpi.adapter import Adapter

            Adapter(self._recorder)

    def _intercept_torch(self, c10d: ModuleType) -> None:
        torch_internals.around_creation(c10d, self._create_group)
        torch_internals.before_init(c10d, lambda: self._torch and self._torch.destroy_abandoned())

    def _create_group(self, given: Mapping[str, Any], create: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        if self._link.is_inherited:
            return create()
        if self._torch is None:  # Only now is torch imported to the end.
            from hvdtest._checker.torch.adapter import Adapter

            self._torch = Adapter(self._recorder)
        made = self._torch.create(given, create)
        self._is_passed_over = self._is_passed_over or hvdlib_state.pass_over(_checker.__file__)
        return made

    @contextlib.contextmanager
    def test(self, command: Run, injector: Injector) -> Iterator[None]:
        recorder, spec = self._recorder, command.spec
        recorder.origin = c.Origin(command.number, c.FIXTURE)
        recorder.is_on, recorder.is_strict = spec.check != "off", spec.check == "strict"
        recorder.holds = spec.is_checked
        recorder.reach = injector.reach if injector.is_active else None
        if spec.seed is not None:
            statuses = None if recorder.board is None else recorder.board.statuses
            recorder.schedule = Schedule(spec.seed, recorder.rank, command.number, statuses)
        try:
            yield
        finally:
            if recorder.schedule is not None:
                recorder.schedule.note_blocked()
            recorder.holds, recorder.reach, recorder.schedule = False, None, None
            recorder.end_test()
            recorder.is_on, recorder.is_strict, recorder.origin = True, False, c.Origin()

    def enter(self, phase: str) -> str:
        """Return the phase that this ends."""
        test, previous = self._recorder.origin
        self._recorder.origin = c.Origin(test, phase)
        return previous

    @contextlib.contextmanager
    def in_phase(self, phase: str) -> Iterator[None]:
        previous = self.enter(phase)
        try:
            yield
        finally:
            self.enter(previous)

    def end_session(self) -> None:
        """The controller will soon read no more."""
        self._recorder.stop()
