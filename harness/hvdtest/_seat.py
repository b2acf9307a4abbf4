"""A worker's side of the `world` fixture."""

from __future__ import annotations

import atexit
import contextlib
import pickle
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from hvdtest._case import Spec
from hvdtest._errors import PeerStoppedError
from hvdtest._identity import Identity
from hvdtest._link import Link
from hvdtest._messages import Arrived, Gather, Gathered, Refused, Run
from hvdtest._schedule import Schedule

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_T = TypeVar("_T")


class RankSeat:
    def __init__(self, link: Link, identity: Identity) -> None:
        self.rank = identity.rank
        self.size = identity.size
        self.schedule = Schedule(link, self.rank, Spec())
        self._link = link
        self._identity = identity
        self._folder = Path()
        self._communicators: dict[int, Intracomm] = {}

    def begin(self, order: Run) -> None:
        self.size = order.case.spec.size
        self.schedule = Schedule(self._link, self.rank, order.case.spec)
        self._folder = Path(order.folder)

    def wake_mpi(self) -> None:
        """MPI_Init waits for every launched rank, so it must happen before some go to sleep."""
        if self._identity.launcher != "hvdrun":
            # mpi4py raises RuntimeError when it finds no MPI library. Then no test can use it.
            with contextlib.suppress(ImportError, RuntimeError):
                _initialized_mpi()

    def communicator(self) -> Intracomm:
        __tracebackhide__ = True
        if self.size not in self._communicators:
            self._communicators[self.size] = self._create_communicator()
        return self._communicators[self.size]

    def forget_communicators(self) -> None:
        """A failed test may leave messages behind. Not freed, as a fixture may still hold one."""
        self._communicators.clear()

    def _create_communicator(self) -> Intracomm:
        __tracebackhide__ = True
        if self.size > 1 and self._identity.launcher == "hvdrun":
            raise RuntimeError(
                "world.comm needs ranks started by an MPI launcher. These are plain processes, "
                "because of mpi=False, a fault that removes a rank, --ranks-launcher=none or "
                "hvdrun, or because mpirun or mpi4py was not found"
            )
        mpi = _initialized_mpi()
        everyone: Intracomm = mpi.COMM_WORLD
        if everyone.size != self._identity.size:
            raise RuntimeError(
                f"MPI sees {everyone.size} rank(s) where {self._identity.size} were started: "
                "mpi4py does not use the MPI library that the launcher belongs to"
            )
        group = everyone.Get_group()
        members = group.Incl(range(self.size))
        communicator = everyone.Create_group(members)
        members.Free()
        group.Free()
        return communicator

    def folder(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        return self._folder

    def step(self) -> None:
        __tracebackhide__ = True
        self.schedule.reach("step")

    def gather(self, value: _T, /) -> list[_T]:
        __tracebackhide__ = True
        return self.exchange("gather", value)[0]

    def exchange(
        self,
        purpose: Literal["gather", "draw", "example"],
        value: object,
        ending: Arrived | None = None,
    ) -> tuple[list[Any], bool]:
        """Return every rank's value, and whether hvdlib was aborted to get them all here."""
        __tracebackhide__ = True
        self._link.send(Gather(purpose, pickle.dumps(value), ending))
        match self._link.receive():
            case Gathered(payloads, aborted):
                return [None if p is None else pickle.loads(p) for p in payloads], aborted
            case Refused(reason):
                raise PeerStoppedError(reason)
            case other:
                raise RuntimeError(f"world.gather() was used outside a test, and met {other}")


def _initialized_mpi() -> Any:
    from mpi4py import MPI

    if not MPI.Is_initialized():  # The suite has turned mpi4py's automatic start off.
        MPI.Init_thread()
        atexit.register(lambda: None if MPI.Is_finalized() else MPI.Finalize())
    return MPI
