"""A worker's side of the `world` fixture."""

from __future__ import annotations

import atexit
from pathlib import Path
from pickle import dumps, loads
from typing import TYPE_CHECKING, Any, TypeVar

from hvdtest._errors import PeerStoppedError
from hvdtest._shared.case import Spec
from hvdtest._shared.channel import MOST_MESSAGE_BYTES
from hvdtest._shared.messages import Gather, GatherFailed, Purpose, Result, Run
from hvdtest._shared.rank_identity import Identity
from hvdtest._worker import mpi_state
from hvdtest._worker.injection import Injector
from hvdtest._worker.link import Link

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_T = TypeVar("_T")


class RankWorld:
    def __init__(self, link: Link, identity: Identity, why_without_mpi: str) -> None:
        self.rank = identity.rank
        self.size = identity.size
        self.injector = Injector(link, self.rank, Spec())
        self.in_test = False
        self.communicators: list[Intracomm] = []  # Never freed, as a fixture may still hold one.
        self._link = link
        self._launcher = identity.launcher
        self._why_without_mpi = why_without_mpi
        self._folder = Path()
        self._current: Intracomm | None = None

    def begin(self, command: Run) -> None:
        self.injector = Injector(self._link, self.rank, command.spec)
        self._folder = Path(command.folder)

    def communicator(self) -> Intracomm:
        __tracebackhide__ = True
        if not self._current:  # Also if a test has freed it.
            self._current = self._create_communicator()
            self.communicators.append(self._current)
        return self._current

    def drop_messages(self) -> tuple[str, ...]:
        return tuple(text for comm in self.communicators for text in mpi_state.drop_messages(comm))

    def forget_communicator(self) -> None:
        """A failed test may leave it in the middle of a collective."""
        self._current = None

    def _create_communicator(self) -> Intracomm:
        __tracebackhide__ = True
        if self.size > 1 and not self._launcher.may_start_mpi:
            raise RuntimeError(
                f"world.comm needs ranks started by an MPI launcher, but {self._why_without_mpi}"
            )
        everyone: Intracomm = _initialized_mpi().COMM_WORLD
        if everyone.size != self.size:
            raise RuntimeError(
                f"MPI sees {everyone.size} rank(s) where {self.size} were started: "
                "mpi4py does not use the MPI library that the launcher belongs to"
            )
        # Unlike Dup, this cannot pair up with a collective that the test has on COMM_WORLD.
        group = everyone.Get_group()
        communicator = everyone.Create_group(group)
        group.Free()
        return communicator

    def folder(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        return self._folder

    def step(self) -> None:
        __tracebackhide__ = True
        self.injector.reach("step")

    def gather(self, value: _T, /) -> list[_T]:
        __tracebackhide__ = True
        return self.exchange(Purpose.GATHER, value)[0]

    def exchange(
        self,
        purpose: Purpose,
        value: object,
        ending: Result | None = None,
    ) -> tuple[list[Any], bool]:
        """Return every rank's value, and whether hvdlib was aborted to get them all here."""
        __tracebackhide__ = True
        if not self.in_test or self._link.is_inherited:
            raise RuntimeError("world.gather() was used outside a test")
        payload = dumps(value)
        # The answer holds every rank's, and must fit into one message.
        if len(payload) > (most := MOST_MESSAGE_BYTES // 2 // self.size):
            raise ValueError(f"world.gather() takes {most} bytes a rank, and got {len(payload)}")
        answer = self._link.ask(lambda serial: Gather(serial, purpose, payload, ending))
        if isinstance(answer, GatherFailed):
            raise PeerStoppedError(answer.reason)
        return [None if p is None else loads(p) for p in answer.payloads], answer.aborted


def _initialized_mpi() -> Any:
    from mpi4py import MPI

    if not MPI.Is_initialized():  # The suite has turned mpi4py's automatic start off.
        MPI.Init_thread()
        atexit.register(lambda: None if MPI.Is_finalized() else MPI.Finalize())
    return MPI
