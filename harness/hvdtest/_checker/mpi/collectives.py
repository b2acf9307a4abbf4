"""mpi4py's collectives, among them those that make communicators."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from operator import index
from typing import Any, NamedTuple

from mpi4py import MPI

from hvdtest._checker.mpi.buffers import Buffers
from hvdtest._checker.mpi.communicators import LIBRARY, Comm, Communicators, members_of
from hvdtest._checker.mpi.patching import Method, patch
from hvdtest._checker.mpi.requests import Requests
from hvdtest._checker.recording import frames
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._checker.recording.operations import Operation
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._shared import calls as c

__tracebackhide__ = True

OPS = "SUM PROD MAX MIN LAND LOR LXOR BAND BOR BXOR MAXLOC MINLOC".split()  # noqa: SIM905
_CLASSES = (MPI.Comm, MPI.Intracomm, MPI.Topocomm, MPI.Cartcomm)
_CREATORS = (
    *("Dup", "Clone", "Dup_with_info", "Idup", "Idup_with_info", "Create", "Split", "Split_type"),
    *("Create_cart", "Create_graph", "Create_dist_graph", "Create_dist_graph_adjacent", "Sub"),
)
# Methods that make the same call of MPI.
_SAME = {"barrier": "Barrier", "Clone": "Dup", "Dup_with_info": "Dup", "Idup_with_info": "Idup"}


class _Terms(NamedTuple):
    """`source` and `target` are the arguments of which the call reads, or writes, every byte."""

    root: int = c.ANY
    op: str | None = None
    sent: c.Data | None = None
    received: c.Data | None = None
    source: Any = None
    target: Any = None


def _is_in_place(spec: Any) -> bool:
    return spec is None or spec is MPI.IN_PLACE


def _root(comm: Communicator, root: Any) -> int:
    if not 0 <= (rank := index(root)) < comm.size:
        raise ValueError(root)
    return rank


def _own(data: c.Data | None, rank: int) -> c.Data | None:
    return data if data is None or isinstance(data[1], int) else (data[0], data[1][rank])


class _Arguments:
    """A method for each list of arguments. They raise for what mpi4py will refuse."""

    def __init__(self, buffers: Buffers) -> None:
        self._data, self._vector = buffers.data, buffers.vector
        self._ops = {getattr(MPI, name).handle: name for name in OPS}

    def by_name(self) -> dict[str, Callable[..., _Terms]]:
        data, vector = self._data, self._vector
        buffers: dict[str, Callable[..., _Terms]] = {
            "Barrier": self.unknown,
            "Bcast": self.bcast,
            "Reduce": self.reduce,
            "Reduce_scatter_block": self.reduce_scatter_block,
            "Reduce_scatter": self.reduce_scatter,
            **dict.fromkeys(("Allreduce", "Scan", "Exscan"), self.allreduce),
            **dict.fromkeys(("Alltoallw", "Neighbor_alltoallw"), self.unknown),
        }
        for v, parts in (("", data), ("v", vector)):
            buffers |= {
                f"Gather{v}": self.gather(parts),
                f"Scatter{v}": self.scatter(parts),
                f"Allgather{v}": self.allgather(parts),
                f"Alltoall{v}": self.alltoall(parts),
                f"Neighbor_allgather{v}": self.unknown,
                f"Neighbor_alltoall{v}": self.unknown,
            }
        plain = ("barrier", "allgather", "alltoall", "neighbor_allgather", "neighbor_alltoall")
        named = buffers | {f"I{name.lower()}": terms for name, terms in buffers.items()}
        named |= {f"{name}_init": terms for name, terms in buffers.items()}
        named |= dict.fromkeys(plain, self.unknown)
        named |= dict.fromkeys(("bcast", "gather", "scatter"), self.rooted_object)
        named |= dict.fromkeys(("allreduce", "scan", "exscan"), self.allreduce_object)
        return named | {"reduce": self.reduce_object}

    def unknown(self, /, *_: Any, **__: Any) -> _Terms:
        return _Terms()

    def _op(self, op: Any) -> str:
        if not (isinstance(op, MPI.Op) and op):
            raise TypeError(op)
        return self._ops.get(op.handle, "user-defined")

    def bcast(self, comm: Communicator, buf: Any, root: Any = 0, info: Any = None) -> _Terms:
        if (root := _root(comm, root)) == comm.rank:
            return _Terms(root, sent=self._data(buf), source=buf)
        return _Terms(root, received=self._data(buf), target=buf)

    def allreduce(
        self, comm: Communicator, sendbuf: Any, recvbuf: Any, op: Any = MPI.SUM, info: Any = None
    ) -> _Terms:
        source = None if _is_in_place(sendbuf) else sendbuf
        data = self._data(recvbuf if source is None else source)
        return _Terms(c.ANY, self._op(op), data, data, source, recvbuf)

    def reduce(
        self,
        comm: Communicator,
        sendbuf: Any,
        recvbuf: Any,
        op: Any = MPI.SUM,
        root: Any = 0,
        info: Any = None,
    ) -> _Terms:
        if (root := _root(comm, root)) == comm.rank:
            return self.allreduce(comm, sendbuf, recvbuf, op)._replace(root=root)
        return _Terms(root, self._op(op), self._data(sendbuf), source=sendbuf)

    def reduce_scatter_block(
        self, comm: Communicator, sendbuf: Any, recvbuf: Any, op: Any = MPI.SUM, info: Any = None
    ) -> _Terms:
        data = self._data(recvbuf if _is_in_place(sendbuf) else sendbuf, comm.size)
        return _Terms(c.ANY, self._op(op), data, data, target=recvbuf)

    def reduce_scatter(
        self,
        comm: Communicator,
        sendbuf: Any,
        recvbuf: Any,
        recvcounts: Any = None,
        op: Any = MPI.SUM,
        info: Any = None,
    ) -> _Terms:
        is_bare = recvcounts is not None and not isinstance(recvbuf, list | tuple)
        sent = self._vector([recvbuf, list(recvcounts)], comm.size) if is_bare else None
        return _Terms(c.ANY, self._op(op), sent, _own(sent, comm.rank))

    def gather(self, parts: Callable[[Any, int], c.Data | None]) -> Callable[..., _Terms]:
        to_all = self.allgather(parts)

        def terms(
            comm: Communicator, sendbuf: Any, recvbuf: Any, root: Any = 0, info: Any = None
        ) -> _Terms:
            if (root := _root(comm, root)) == comm.rank:
                return to_all(comm, sendbuf, recvbuf)._replace(root=root)
            return _Terms(root, sent=self._data(sendbuf), source=sendbuf)

        return terms

    def scatter(self, parts: Callable[[Any, int], c.Data | None]) -> Callable[..., _Terms]:
        def terms(
            comm: Communicator, sendbuf: Any, recvbuf: Any, root: Any = 0, info: Any = None
        ) -> _Terms:
            if (root := _root(comm, root)) != comm.rank:
                return _Terms(root, received=self._data(recvbuf), target=recvbuf)
            sent = parts(sendbuf, comm.size)
            received = _own(sent, root) if _is_in_place(recvbuf) else self._data(recvbuf)
            return _Terms(root, None, sent, received, sendbuf if parts == self._data else None)

        return terms

    def allgather(self, parts: Callable[[Any, int], c.Data | None]) -> Callable[..., _Terms]:
        def terms(comm: Communicator, sendbuf: Any, recvbuf: Any, info: Any = None) -> _Terms:
            received = parts(recvbuf, comm.size)
            source = None if _is_in_place(sendbuf) else sendbuf
            sent = _own(received, comm.rank) if source is None else self._data(source)
            target = recvbuf if parts == self._data else None
            return _Terms(c.ANY, None, sent, received, source, target)

        return terms

    def alltoall(self, parts: Callable[[Any, int], c.Data | None]) -> Callable[..., _Terms]:
        def terms(comm: Communicator, sendbuf: Any, recvbuf: Any, info: Any = None) -> _Terms:
            received = parts(recvbuf, comm.size)
            source = None if _is_in_place(sendbuf) else sendbuf
            sent = received if source is None else parts(source, comm.size)
            whole = (source, recvbuf) if parts == self._data else ()
            return _Terms(c.ANY, None, sent, received, *whole)

        return terms

    def rooted_object(self, comm: Communicator, obj: Any = None, root: Any = 0, **_: Any) -> _Terms:
        return _Terms(_root(comm, root))

    def allreduce_object(self, comm: Communicator, sendobj: Any, op: Any = MPI.SUM) -> _Terms:
        """A function may do what a predefined operation does."""
        return _Terms(op=self._ops.get(op.handle) if isinstance(op, MPI.Op) else None)

    def reduce_object(
        self, comm: Communicator, sendobj: Any, op: Any = MPI.SUM, root: Any = 0
    ) -> _Terms:
        return self.allreduce_object(comm, sendobj, op)._replace(root=_root(comm, root))


class Collectives:
    def __init__(
        self, recorder: Recorder, comms: Communicators, buffers: Buffers, requests: Requests
    ) -> None:
        self._recorder, self._comms, self._buffers = recorder, comms, buffers
        self._requests = requests
        self._terms = _Arguments(buffers).by_name()

    def install(self) -> None:
        patch(_CLASSES, self._terms, self._collective)
        patch(_CLASSES, _CREATORS, self._creator)
        patch(_CLASSES, ["Create_group"], self._creator_in_group)
        patch(_CLASSES, ["Free", "free", "Disconnect"], self._destructor)

    def _collective(self, name: str, method: Method) -> Method:
        recorder, comms, describe = self._recorder, self._comms, self._terms[name]
        is_persistent = name.endswith("_init")
        blocks = not (is_persistent or name.startswith("I"))
        operation = _SAME.get(name, name)
        if name.lower().removesuffix("_init").endswith(("v", "reduce_scatter")):
            operation += c.VARYING

        def checked(self_: Any, /, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe().f_back
            if (comm := comms.checked(self_, caller)) is None:
                return self._unchecked(is_persistent, method, self_, args, kwargs)
            try:
                terms = describe(comm, *args, **kwargs)
            except Exception:
                terms = None
            if terms is None:  # It may fail on this rank alone, while the others go on.
                recorder.waive(comm, c.COLLECTIVE)
                return self._unchecked(is_persistent, method, self_, args, kwargs)
            progress = comms.progress[comm.id]
            if recorder.reach:
                recorder.step(progress, blocks=blocks, takes_turn=not blocks)
            root, op, sent, received, _, _ = terms
            call = c.Call(
                c.COLLECTIVE,
                comm.id,
                comm.count,
                name,
                frames.sites(caller),
                recorder.origin,
                root,
                c.ANY,
                sent,
                received,
                operation,
                op,
                blocks,
            )
            recorder.enter(comm, call, progress)
            if blocks or is_persistent:
                return self._unchecked(is_persistent, method, self_, args, kwargs)
            return self._start(comm, call, terms, method, (self_, *args), kwargs)

        return checked

    def _unchecked(
        self, is_persistent: bool, method: Method, comm: Any, args: Any, kwargs: Any
    ) -> Any:
        result = method(comm, *args, **kwargs)
        if is_persistent:
            self._requests.define(result, None)
        return result

    def _start(
        self,
        comm: Communicator,
        call: c.Call,
        terms: _Terms,
        method: Method,
        args: Any,
        kwargs: Any,
    ) -> Any:
        source, target = terms.source, terms.target
        guards = [self._requests.guard(source)] if source is not None else []
        delivery = []
        if target is not None and (late := self._requests.deliver_late(target)):
            stand_in, guard, pair = late
            args = [stand_in if each is target else each for each in args]
            kwargs = {key: stand_in if each is target else each for key, each in kwargs.items()}
            guards.append(guard)
            delivery.append(pair)
        try:
            request = method(*args, **kwargs)
        except Exception:
            self._recorder.waive(comm, c.COLLECTIVE)
            raise
        operation = Operation(request, call, comm, guards, delivery)
        operation.buffers = (args, kwargs)
        self._requests.add(operation)
        return request

    def _creator(self, name: str, method: Method) -> Method:
        """Also while checks are off, since a later test may use what it makes."""
        recorder, comms, blocks = self._recorder, self._comms, not name.startswith("I")

        def checked(self_: Any, /, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe().f_back
            if frames.owner(caller) is frames.OWN or (parent := comms.find(self_)) is None:
                return method(self_, *args, **kwargs)
            call = self._call(parent, name, frames.sites(caller))._replace(blocks=blocks)
            if recorder.is_on:
                recorder.enter(parent, call, comms.progress[parent.id])
            made = method(self_, *args, **kwargs)
            if blocks:
                self._adopt(made, parent, call)
            elif recorder.is_on:
                # It cannot be marked before it exists, and its id cannot wait until then.
                declared = self._declared(parent, parent.members, call)
                operation = Operation(made[1], call, parent)
                operation.then = functools.partial(comms.add, made[0], declared)
                self._requests.add(operation)
            return made

        return checked

    def _creator_in_group(self, name: str, method: Method) -> Method:
        recorder, comms = self._recorder, self._comms

        def checked(self_: Any, /, group: Any, tag: Any = 0) -> Any:
            caller = sys._getframe().f_back
            parent = None if frames.owner(caller) is frames.OWN else comms.find(self_)
            if parent is None or not (isinstance(group, MPI.Group) and group):
                return method(self_, group, tag)
            is_world = caller is not None and caller.f_globals["__name__"].startswith("hvdtest.")
            call = self._call(parent, c.WORLD_COMM if is_world else name, frames.sites(caller))
            call = call._replace(tag=index(tag), operation=name)
            if recorder.is_on and recorder.rank in (members := members_of(group)):
                recorder.await_members(parent, members, call, comms.progress[parent.id])
            made = method(self_, group, tag)
            self._adopt(made, parent, call)
            return made

        return checked

    def _call(self, comm: Communicator, name: str, sites: c.Sites) -> c.Call:
        where = (c.COLLECTIVE, comm.id, comm.count, name, sites, self._recorder.origin)
        return c.Call(*where, operation=_SAME.get(name, name), blocks=True)

    def _adopt(self, comm: Any, parent: Communicator, call: c.Call) -> None:
        if comm:
            members = members_of(group := Comm.Get_group(comm))
            group.Free()
            self._comms.add(comm, self._declared(parent, members, call))

    def _declared(self, parent: Communicator, members: tuple[int, ...], call: c.Call) -> c.Declared:
        identity = parent.child_id(members, call.tag)
        return c.Declared(identity, call.name, members, LIBRARY, call.sites)

    def _destructor(self, name: str, method: Method) -> Method:
        def checked(self_: Any, /) -> None:
            mark = None if MPI.Is_finalized() else self._comms.mark_of(self_)
            method(self_)
            if not self_:
                self._comms.remove(mark)

        return checked
