"""What the arguments of mpi4py's collectives say."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Sized
from operator import index
from typing import Any

from mpi4py import MPI

from hvdtest._checker.mpi.buffers import Buffers
from hvdtest._checker.mpi.communicators import Edges
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._shared import calls as c
from hvdtest._shared.calls import Terms

_OPS: tuple[str, ...] = ("SUM", "PROD", "MAX", "MIN", "MAXLOC", "MINLOC")
_OPS += ("LAND", "LOR", "LXOR", "BAND", "BOR", "BXOR")

# What each of so many blocks of a buffer holds.
_Parts = Callable[[Any, int], c.Data | None]


def _is_in_place(spec: Any) -> bool:
    return spec is None or spec is MPI.IN_PLACE


def _root(comm: Communicator, root: Any) -> int:
    if not 0 <= (rank := index(root)) < comm.size:
        raise ValueError(root)
    return rank


def _own(data: c.Data | None, rank: int) -> c.Data | None:
    return data if data is None or isinstance(data[1], int) else (data[0], data[1][rank])


def _by_member(comm: Communicator, ends: Sequence[int], parts: _Parts, spec: Any) -> c.Data | None:
    """A member may be at the end of several edges, and an edge may end in `PROC_NULL`."""
    if (data := parts(spec, len(ends)) if ends else (None, 0)) is None:
        return None
    (name, sizes), totals = data, [0] * comm.size
    for edge, member in enumerate(ends):
        if member >= 0:
            totals[member] += sizes if isinstance(sizes, int) else sizes[edge]
    return name, tuple(totals)


class Arguments:
    """A method for each list of arguments. They raise for what mpi4py will refuse.

    `name` is that of the operation.
    """

    def __init__(self, buffers: Buffers, edges: Callable[[int], Edges]) -> None:
        self._data, self._vector = buffers.data, buffers.vector
        self._typed_vector, self._edges = buffers.typed_vector, edges
        self._ops = {getattr(MPI, name).handle: name for name in _OPS}

    def by_name(self) -> dict[str, Callable[..., Terms]]:
        data, vector = self._data, self._vector
        buffers: dict[str, Callable[..., Terms]] = {
            "Barrier": self.unknown,
            "Bcast": self.bcast,
            "Reduce": self.reduce,
            "Reduce_scatter_block": self.reduce_scatter_block,
            "Reduce_scatter": self.reduce_scatter,
            **dict.fromkeys(("Allreduce", "Scan", "Exscan"), self.allreduce),
            "Alltoallw": self.alltoall(self._typed_vector),
            "Neighbor_alltoallw": self.neighbours(self._typed_vector, self._typed_vector),
        }
        for v, parts in (("", data), ("v", vector)):
            buffers |= {
                f"Gather{v}": self.gather(parts),
                f"Scatter{v}": self.scatter(parts),
                f"Allgather{v}": self.allgather(parts),
                f"Alltoall{v}": self.alltoall(parts),
                f"Neighbor_allgather{v}": self.neighbours(lambda spec, _: data(spec), parts),
                f"Neighbor_alltoall{v}": self.neighbours(parts, parts),
            }
        plain = ("barrier", "allgather", "neighbor_allgather", "neighbor_alltoall")
        named = buffers | {f"I{name.lower()}": terms for name, terms in buffers.items()}
        named |= {f"{name}_init": terms for name, terms in buffers.items()}
        named |= dict.fromkeys(plain, self.unknown)
        named |= dict.fromkeys(("bcast", "gather"), self.rooted_object)
        named |= dict.fromkeys(("allreduce", "scan", "exscan"), self.allreduce_object)
        named |= {"scatter": self.scatter_object, "alltoall": self.alltoall_object}
        return named | {"reduce": self.reduce_object}

    def unknown(self, name: str, /, *_: Any, **__: Any) -> Terms:
        return Terms(name)

    def _op(self, op: Any) -> str:
        if not (isinstance(op, MPI.Op) and op):
            raise TypeError(op)
        return self._ops.get(op.handle, "user-defined")

    def bcast(
        self, name: str, comm: Communicator, buf: Any, root: Any = 0, info: Any = None
    ) -> Terms:
        if (root := _root(comm, root)) == comm.rank:
            return Terms(name, root, sent=self._data(buf), source=buf)
        return Terms(name, root, received=self._data(buf), target=buf)

    def allreduce(
        self,
        name: str,
        comm: Communicator,
        sendbuf: Any,
        recvbuf: Any,
        op: Any = MPI.SUM,
        info: Any = None,
    ) -> Terms:
        source = None if _is_in_place(sendbuf) else sendbuf
        data = self._data(recvbuf)
        if source is not None and self._data(source) != data:
            raise ValueError(sendbuf, recvbuf)
        return Terms(name, c.ANY, self._op(op), data, data, source, recvbuf)

    def reduce(
        self,
        name: str,
        comm: Communicator,
        sendbuf: Any,
        recvbuf: Any,
        op: Any = MPI.SUM,
        root: Any = 0,
        info: Any = None,
    ) -> Terms:
        if (root := _root(comm, root)) == comm.rank:
            return self.allreduce(name, comm, sendbuf, recvbuf, op)._replace(root=root)
        return Terms(name, root, self._op(op), self._data(sendbuf), source=sendbuf)

    def reduce_scatter_block(
        self,
        name: str,
        comm: Communicator,
        sendbuf: Any,
        recvbuf: Any,
        op: Any = MPI.SUM,
        info: Any = None,
    ) -> Terms:
        data = self._data(recvbuf if _is_in_place(sendbuf) else sendbuf, comm.size)
        return Terms(name, c.ANY, self._op(op), data, data, target=recvbuf)

    def reduce_scatter(
        self,
        name: str,
        comm: Communicator,
        sendbuf: Any,
        recvbuf: Any,
        recvcounts: Any = None,
        op: Any = MPI.SUM,
        info: Any = None,
    ) -> Terms:
        is_bare = recvcounts is not None and not isinstance(recvbuf, list | tuple)
        sent = self._vector([recvbuf, list(recvcounts)], comm.size) if is_bare else None
        return Terms(name, c.ANY, self._op(op), sent, _own(sent, comm.rank))

    def gather(self, parts: _Parts) -> Callable[..., Terms]:
        to_all = self.allgather(parts)

        def terms(
            name: str,
            comm: Communicator,
            sendbuf: Any,
            recvbuf: Any,
            root: Any = 0,
            info: Any = None,
        ) -> Terms:
            if (root := _root(comm, root)) == comm.rank:
                return to_all(name, comm, sendbuf, recvbuf)._replace(root=root)
            return Terms(name, root, sent=self._data(sendbuf), source=sendbuf)

        return terms

    def scatter(self, parts: _Parts) -> Callable[..., Terms]:
        def terms(
            name: str,
            comm: Communicator,
            sendbuf: Any,
            recvbuf: Any,
            root: Any = 0,
            info: Any = None,
        ) -> Terms:
            if (root := _root(comm, root)) != comm.rank:
                return Terms(name, root, received=self._data(recvbuf), target=recvbuf)
            sent = parts(sendbuf, comm.size)
            received = _own(sent, root) if _is_in_place(recvbuf) else self._data(recvbuf)
            return Terms(name, root, None, sent, received, sendbuf if parts == self._data else None)

        return terms

    def allgather(self, parts: _Parts) -> Callable[..., Terms]:
        def terms(
            name: str, comm: Communicator, sendbuf: Any, recvbuf: Any, info: Any = None
        ) -> Terms:
            received = parts(recvbuf, comm.size)
            source = None if _is_in_place(sendbuf) else sendbuf
            sent = _own(received, comm.rank) if source is None else self._data(source)
            target = recvbuf if parts == self._data else None
            return Terms(name, c.ANY, None, sent, received, source, target)

        return terms

    def alltoall(self, parts: _Parts) -> Callable[..., Terms]:
        def terms(
            name: str, comm: Communicator, sendbuf: Any, recvbuf: Any, info: Any = None
        ) -> Terms:
            received = parts(recvbuf, comm.size)
            source = None if _is_in_place(sendbuf) else sendbuf
            sent = received if source is None else parts(source, comm.size)
            whole = (source, recvbuf) if parts == self._data else ()
            return Terms(name, c.ANY, None, sent, received, *whole)

        return terms

    def neighbours(self, sends: _Parts, receives: _Parts) -> Callable[..., Terms]:
        def terms(
            name: str, comm: Communicator, sendbuf: Any, recvbuf: Any, info: Any = None
        ) -> Terms:
            sources, destinations = self._edges(comm.id)
            sent = _by_member(comm, destinations, sends, sendbuf)
            received = _by_member(comm, sources, receives, recvbuf)
            if sent and received and not (sources and destinations):  # So that the types agree.
                kind = sent[0] or received[0]
                sent, received = (kind, sent[1]), (kind, received[1])
            return Terms(name, c.ANY, None, sent, received)

        return terms

    def rooted_object(
        self, name: str, comm: Communicator, obj: Any = None, root: Any = 0, **_: Any
    ) -> Terms:
        return Terms(name, _root(comm, root))

    def scatter_object(self, name: str, comm: Communicator, sendobj: Any, root: Any = 0) -> Terms:
        if (root := _root(comm, root)) == comm.rank:
            self.alltoall_object(name, comm, sendobj)
        return Terms(name, root)

    def alltoall_object(self, name: str, comm: Communicator, sendobj: Any) -> Terms:
        if isinstance(sendobj, Sized) and len(sendobj) != comm.size:
            raise ValueError(sendobj)
        return Terms(name)

    def allreduce_object(
        self, name: str, comm: Communicator, sendobj: Any, op: Any = MPI.SUM
    ) -> Terms:
        """A function may do what a predefined operation does."""
        return Terms(name, op=self._ops.get(op.handle) if isinstance(op, MPI.Op) else None)

    def reduce_object(
        self, name: str, comm: Communicator, sendobj: Any, op: Any = MPI.SUM, root: Any = 0
    ) -> Terms:
        return self.allreduce_object(name, comm, sendobj, op)._replace(root=_root(comm, root))
