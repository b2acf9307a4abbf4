"""Ranks that mpirun started: the same processes serve every contender in turn.

Every rank runs the whole matrix, and takes the same decisions because all see the same replies.
These ranks cannot be replaced, so a crash or a hang ends the run.
"""

import importlib
import os
import sys
import threading
import traceback
from typing import Any

from hvdbench._contenders import Contender, Mpi
from hvdbench._group import GroupFailure
from hvdbench._worker import Message, Worker, load_library


def under_mpirun() -> bool:
    return any(name in os.environ for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"))


class World:
    """The job that this process was launched into."""

    def __init__(self) -> None:
        try:
            mpi = importlib.import_module("mpi4py.MPI")
        except (ImportError, RuntimeError) as error:
            raise GroupFailure(f"running under mpirun needs mpi4py: {error}") from error
        vendor, numbers = mpi.get_vendor()
        self.mpi = Mpi(sys.executable, vendor, ".".join(map(str, numbers)))
        self.comm: Any = mpi.COMM_WORLD
        self.rank: int = self.comm.rank
        self.size: int = self.comm.size
        launched = os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("PMI_SIZE")
        if launched is not None and int(launched) != self.size:
            raise GroupFailure(f"this mpirun does not belong to {vendor}, which mpi4py loads")


class LaunchedGroup:
    def __init__(self, contender: Contender, world: World, timeout: float) -> None:
        self._name = contender.name
        self._world = world
        self._timeout = timeout
        self._worker = Worker(load_library(contender.backend))
        self._cell = ""

    def ask(self, request: Message) -> list[Message]:
        if request["step"] == "prepare":
            self._cell = f"{request['count']} x {request['dtype']}"
        watchdog = threading.Timer(self._timeout, self._abort, [f"hung for {self._timeout:g} s"])
        watchdog.daemon = True
        watchdog.start()
        try:
            # A process holds one hvdlib runtime at a time, and the next step may be for another.
            with self._worker.session():
                reply = self._worker.answer(request)
            return list(self._world.comm.allgather(reply))
        except Exception:
            self._abort(f"crashed\n{traceback.format_exc()}")
            raise
        finally:
            watchdog.cancel()

    def close(self) -> None:
        """Nothing is held between steps."""

    def _abort(self, what: str) -> None:
        where = f"{self._name}, {self._cell}, rank {self._world.rank}"
        print(f"hvdbench: {where}: {what}", file=sys.stderr, flush=True)
        os._exit(1)  # mpirun ends the other ranks.
