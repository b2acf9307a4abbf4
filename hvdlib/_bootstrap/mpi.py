"""A job's use of MPI, through mpi4py. Importing this module initialises MPI."""

from __future__ import annotations

import atexit
import json
import threading
from collections.abc import Sequence
from typing import Any

from hvdlib import _native
from hvdlib._bootstrap.deadline import Deadline
from hvdlib._bootstrap.identity import chosen_ranks, claimed_mpi_size

try:
    from mpi4py import MPI
except (ImportError, RuntimeError) as error:
    raise ValueError(
        f"this job needs MPI, but mpi4py cannot be loaded ({error}). Install it and an MPI "
        "(pip install mpi4py mpich), or start the job with hvdrun"
    ) from error

_RECORD_BYTES = 1024
_START_TAGS = 1024  # the tags below this are for start-up, the rest for process sets


class MpiJob:
    """A private communicator of the job's ranks.

    It lasts as long as the process, and serves every later `init` of the same ranks. Freeing it
    would let MPI hand its context, and any message that an abort left unread, to the program.
    """

    def __init__(self, comm: MPI.Intracomm) -> None:
        comm.Set_errhandler(MPI.ERRORS_RETURN)
        self.rank: int = comm.rank
        self.size: int = comm.size
        self._comm = comm
        self._starts = 0
        self._sets = 0
        self._abandoned: list[object] = []

    def allgather(self, record: Any, deadline: Deadline) -> list[Any]:
        """Point to point, so that a timeout can name the missing ranks."""
        tag = self._starts % _START_TAGS
        self._starts += 1
        buffers = [bytearray(_RECORD_BYTES) for _ in range(self.size)]
        buffers[self.rank] = bytearray(json.dumps([self._sets, record]).encode())
        peers = [peer for peer in range(self.size) if peer != self.rank]
        waiting = {peer: self._comm.Irecv(buffers[peer], peer, tag) for peer in peers}
        sends = [self._comm.Isend(buffers[self.rank], peer, tag) for peer in peers]
        try:
            while not MPI.Request.Testall([*sends, *waiting.values()]):
                waiting = {peer: request for peer, request in waiting.items() if not request.Test()}
                deadline.pause(waiting)
        except BaseException:
            self._abandoned.append((buffers, waiting, sends))
            raise
        received = [json.loads(buffer.rstrip(b"\0")) for buffer in buffers]
        self._sets = max(sets for sets, _ in received)
        return [record for _, record in received]

    def add_set(self, session: _native.Session, key: int, ranks: Sequence[int]) -> None:
        """Every rank of the job calls this, member or not."""
        most_tag = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767
        tag = _START_TAGS + self._sets % (most_tag - _START_TAGS)
        self._sets += 1
        if self.rank in ranks:
            comm = _subset(self._comm, ranks, tag)
            comm.Set_errhandler(MPI.ERRORS_RETURN)
            index = ranks.index(self.rank)
            session.add_mpi_set(key, ranks, index, _library(), self._comm.handle, tag, comm.handle)

    def ranks_in(self, comm: MPI.Comm) -> list[int]:
        """The job's ranks of the processes in `comm`; -1 for one outside the job."""
        return [] if comm == MPI.COMM_NULL else _translate(comm, self._comm)


_jobs: dict[tuple[int, ...], MpiJob] = {}


def join_job(comm: Any, deadline: Deadline) -> MpiJob:
    """`comm` is None, a list of world ranks or a communicator."""
    _ensure_running()
    world = MPI.COMM_WORLD
    parent = None
    if isinstance(comm, MPI.Comm):
        if comm == MPI.COMM_NULL or comm.Is_inter():
            raise ValueError("comm must be an intracommunicator that includes this process")
        parent, members = MPI.Intracomm(comm), tuple(_translate(comm, world))
    else:
        _check_launcher()
        members = chosen_ranks(comm, world.rank, world.size)
        if members == tuple(range(world.size)):
            parent = world
    if members not in _jobs:
        if parent is None:
            _jobs[members] = MpiJob(_subset(world, members, 0))
        else:
            duplicate, request = parent.Idup()
            while not request.Test():
                deadline.pause([])
            _jobs[members] = MpiJob(duplicate)
    return _jobs[members]


def threads_supported() -> bool:
    return MPI.Query_thread() == MPI.THREAD_MULTIPLE


def respect_thread_level(options: _native.Options) -> None:
    if not threads_supported():
        serialized = MPI.Query_thread() == MPI.THREAD_SERIALIZED
        if not serialized and not MPI.Is_thread_main():
            raise ValueError("MPI was initialised for one thread, and init() runs on another")
        options.limit_threads(0 if serialized else threading.get_ident())


def _ensure_running() -> None:
    if MPI.Is_finalized():
        raise ValueError("MPI has been finalized, and cannot be started again")
    if not MPI.Is_initialized():
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
        atexit.register(_finalize)


def _finalize() -> None:
    if not MPI.Is_finalized():
        MPI.Finalize()


def _check_launcher() -> None:
    claim = claimed_mpi_size()
    if claim and claim[1] > 1 and MPI.COMM_WORLD.size == 1:
        raise ValueError(
            f"the launcher started {claim[1]} ranks ({claim[0]}), but MPI reports 1. The launcher "
            f"and the library that mpi4py loaded ({MPI.get_vendor()[0]}) probably belong to two "
            "different MPIs; use that library's own mpirun"
        )


def _translate(comm: MPI.Comm, into: MPI.Comm) -> list[int]:
    source, target = comm.Get_group(), into.Get_group()
    ranks = source.Translate_ranks(list(range(comm.size)), target)
    source.Free()
    target.Free()
    return [-1 if rank == MPI.UNDEFINED else rank for rank in ranks]


def _subset(comm: MPI.Intracomm, ranks: Sequence[int], tag: int) -> MPI.Intracomm:
    whole = comm.Get_group()
    part = whole.Incl(list(ranks))
    created = comm.Create_group(part, tag)
    part.Free()
    whole.Free()
    return created


def _library() -> _native.MpiLibrary:
    return _native.MpiLibrary(
        path=MPI.__file__,
        byte=MPI.BYTE.handle,
        uint32=MPI.UINT32_T.handle,
        uint64=MPI.UINT64_T.handle,
        float32=MPI.FLOAT.handle,
        float64=MPI.DOUBLE.handle,
        sum=MPI.SUM.handle,
        in_place=int(MPI.IN_PLACE) % 2**64,
        any_source=MPI.ANY_SOURCE,
    )
