"""mpi4py as one of the recorder's libraries."""

from __future__ import annotations

from mpi4py import MPI

from hvdtest._checker.mpi.buffers import Buffers, datatype_of
from hvdtest._checker.mpi.collectives import Collectives
from hvdtest._checker.mpi.communicators import LIBRARY, Comm, Communicators
from hvdtest._checker.mpi.messages import Messages
from hvdtest._checker.mpi.probes import Probes
from hvdtest._checker.mpi.requests import Request, Requests, Status
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._shared import calls as c
from hvdtest._shared.clock import monotonic

_ARRIVAL_TIMEOUT = 2.0
_REPEATABLE = (
    *("Ibcast", "Ireduce", "Iallreduce", "Iscan", "Iexscan", "Ireduce_scatter_block"),
    *("Igather", "Iscatter", "Iallgather", "Ialltoall"),
)
_is_initialized, _is_finalized = MPI.Is_initialized, MPI.Is_finalized


class Adapter:
    def __init__(self, recorder: Recorder) -> None:
        buffers = Buffers()
        self._comms = Communicators(recorder)
        self._requests = Requests(recorder, buffers)
        self._requests.install()
        Collectives(recorder, self._comms, buffers, self._requests).install()
        messages = Messages(recorder, self._comms, buffers, self._requests)
        messages.install()
        self._probes = Probes(recorder, self._comms, buffers, messages, self._requests)
        self._probes.install()
        recorder.libraries[LIBRARY] = self

    def refresh(self) -> None:
        if not _is_finalized():
            self._requests.refresh()

    def counts(self) -> dict[int, int]:
        return {}

    def end_test(self) -> bool:
        if _is_finalized():
            return False
        self._probes.taken.end_test()
        return self._requests.end_test()

    def restart(self, command: c.Restart) -> None:
        """Communicators keep their ids."""

    def make_counterpart(self, call: c.Call, caller: int) -> None:
        if _is_finalized() or not _is_initialized():
            return
        self._comms.start()  # This rank may have made no call yet.
        if (comm := self._comms.objects.get(call.comm)) is None:
            self._comms.freed.reserve_for_good(call.comm)
        elif call.kind == c.SEND:
            self._discard(comm, caller, call.tag)
        elif call.kind == c.COLLECTIVE and call.name.startswith("I"):
            self._requests.keep(*_join(comm, call))

    def _discard(self, comm: MPI.Intracomm, source: int, tag: int) -> None:
        status, deadline = Status(), monotonic() + _ARRIVAL_TIMEOUT
        while not Comm.Iprobe(comm, source, tag, status):
            if monotonic() > deadline:
                return
        request = Comm.Irecv(comm, bytearray(status.Get_count()), source, tag)
        while not Request.Test(request) and monotonic() < deadline:
            pass
        self._requests.keep(request)


def _join(comm: MPI.Intracomm, call: c.Call) -> tuple[object, object]:
    """Return a request and its buffers.

    Any nonblocking collective keeps MPI's own count of them equal on all members.
    """
    name, size = call.sent or call.received or (None, ())
    if isinstance(size, tuple) or call.op == "user-defined" or call.name not in _REPEATABLE:
        return Comm.Ibarrier(comm), None
    datatype = datatype_of(name)
    source, target = ([bytearray(size * comm.size), size // datatype.size, datatype] for _ in "st")
    options = {} if call.peer == c.ANY else {"root": call.peer}
    if call.op is not None:
        options["op"] = getattr(MPI, call.op)
    if call.name == "Ibcast":
        return Comm.Ibcast(comm, target, **options), target
    return getattr(Comm, call.name)(comm, source, target, **options), (source, target)
