"""Which of mpi4py's communicators the checker knows, and what they are to it.

It knows `COMM_WORLD`, `COMM_SELF` and the intracommunicators that mpi4py has made from known ones.
Calls on any other pass unseen, on all of its members alike.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from mpi4py import MPI

from hvdtest._checker.mpi.freed import FreedContexts
from hvdtest._checker.mpi.patching import Method, unpatched
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._shared import calls as c

LIBRARY = "mpi"
Comm = unpatched(MPI.Intracomm)
# Taken before a test can put a mock in their place.
_WORLD, _SELF = MPI.COMM_WORLD, MPI.COMM_SELF
_RARE_TAG = 32766
_TOPOLOGIES: dict[int, type[MPI.Topocomm]] = {
    MPI.CART: MPI.Cartcomm,
    MPI.GRAPH: MPI.Graphcomm,
    MPI.DIST_GRAPH: MPI.Distgraphcomm,
}

Edges = tuple[list[int], list[int]]  # A rank's sources and destinations.


class Communicators:
    """An attribute marks each, so that MPI itself forgets one that compiled code frees."""

    def __init__(self, recorder: Recorder) -> None:
        self.objects: dict[int, MPI.Intracomm] = {}
        self.progress: dict[int, Callable[[], object]] = {}
        self.freed = FreedContexts()
        self._recorder = recorder
        self._known: dict[int | None, Communicator] = {}
        self._marks = itertools.count(1)
        self._keyval: int | None = None
        self._attributes_keyval: int | None = None  # Set where the program has set attributes.
        self._starting = threading.RLock()
        self._is_started = False

    def checked(self, comm: Any, caller: FrameType | None) -> Communicator | None:
        """`None` for a call that is to go straight to mpi4py."""
        return self.find(comm) if self._recorder.sees(caller) else None

    def find(self, comm: Any) -> Communicator | None:
        if not (isinstance(comm, MPI.Intracomm) and comm):
            return None
        if not self._is_started:
            self.start()
        try:
            known = self._known.get(Comm.Get_attr(comm, self._keyval))
        except MPI.Exception:  # A stale handle, which the call itself will refuse.
            return None
        if known is None and comm.handle in self.freed.handles:
            raise MPI.Exception(MPI.ERR_COMM)
        return known

    def start(self) -> None:
        with self._starting:
            if self._keyval is None:
                self._add_predefined()
                self._is_started = True

    def _add_predefined(self) -> None:
        rank, size = self._recorder.rank, self._recorder.size
        self._keyval = Comm.Create_keyval(nopython=True)
        self._attributes_keyval = Comm.Create_keyval(copy_fn=True, nopython=True)
        if (_WORLD.rank, _WORLD.size) == (rank, size):
            self.add(_WORLD, c.Declared(c.COMM_WORLD, "COMM_WORLD", tuple(range(size)), LIBRARY))
            self.add(_SELF, c.Declared(rank + 1, "COMM_SELF", (rank,), LIBRARY))

    def add(self, comm: MPI.Intracomm, declared: c.Declared) -> None:
        known = self._known[mark := next(self._marks)] = self._recorder.declare(declared)
        alias = self.objects[known.id] = MPI.Intracomm(comm)
        self.progress[known.id] = functools.partial(Comm.Iprobe, alias, known.rank, _RARE_TAG)
        Comm.Set_attr(comm, self._keyval, mark)

    def edges(self, identity: int) -> Edges:
        comm = self.objects[identity]
        return _TOPOLOGIES[comm.topology](comm).inoutedges

    def note_attribute(self, comm: Any) -> None:
        if self.find(comm):
            Comm.Set_attr(comm, self._attributes_keyval, 1)

    def destroy(self, comm: Any, method: Method, *, is_free: bool) -> None:
        """Call `method`, which is `Free` or `Disconnect`."""
        is_unknown = self._keyval is None or MPI.Is_finalized() or comm in (_WORLD, _SELF)
        if is_unknown or not (known := self.find(comm)):
            method(comm)
            return
        mark = Comm.Get_attr(comm, self._keyval)
        if is_free and self._recorder.holds and not self._may_have_callbacks(comm):
            self.freed.reserve(known.id, comm)
        method(comm)
        if not comm:
            del self._known[mark]
            del self.objects[known.id], self.progress[known.id]
            self._recorder.forget(known)

    def _may_have_callbacks(self, comm: MPI.Intracomm) -> bool:
        """MPICH deletes attributes only when the context is given up."""
        has_attributes = Comm.Get_attr(comm, self._attributes_keyval) is not None
        return has_attributes or self._recorder.compiled.refresh()


def members_of(group: MPI.Group) -> tuple[int, ...]:
    everyone = Comm.Get_group(_WORLD)
    try:
        return tuple(group.Translate_ranks(None, everyone))
    finally:
        everyone.Free()
