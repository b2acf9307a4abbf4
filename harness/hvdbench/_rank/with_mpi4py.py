"""mpi4py on NumPy arrays, with results written into buffers that are allocated once."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from hvdbench._rank.arrays import Arrays
from hvdbench._rank.library import (
    PING_PONG,
    Call,
    Library,
    Loop,
    Message,
    RankInfo,
    Style,
    Unsupported,
    filling,
    ping_pong,
)

_CHUNK_BYTES = 1 << 20
_HALF_PRECISION = ("float16", "bfloat16")
_METHODS = {
    "allgather": "Allgather",
    "broadcast": "Bcast",
    "alltoall": "Alltoall",
    "reducescatter": "Reduce_scatter_block",
}


class Mpi4py(Library):
    def __init__(self, thread_level: str) -> None:
        import mpi4py

        if thread_level:
            mpi4py.rc.thread_level = thread_level
        from mpi4py import MPI

        levels = ("single", "funneled", "serialized", "multiple")
        granted = {getattr(MPI, f"THREAD_{name.upper()}"): name for name in levels}
        self.thread_level = granted[MPI.Query_thread()]
        self._mpi: Any = MPI
        self._world = self._mpi.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size
        self.arrays = Arrays()

    def require(self, collective: str, dtype: str) -> None:
        if dtype in _HALF_PRECISION and collective in ("allreduce", "reducescatter"):
            try:
                self._mpi.SUM.Reduce_local(np.zeros(1, dtype), np.zeros(1, dtype))
            except (self._mpi.Exception, BufferError, KeyError, TypeError, ValueError):
                raise Unsupported(f"cannot sum {dtype}") from None

    def barrier(self) -> None:
        self._world.Barrier()

    def collective(self, call: Call) -> Loop:
        if call.collective == "allreduce":
            return self._allreduce(call.array, call.style)
        world, op, next_root = self._world, self._mpi.SUM, call.next_root
        output = call.array if call.collective == "broadcast" else call.output()
        sent, received = call.array, output
        if call.collective != "reducescatter" and sent.dtype.name in _HALF_PRECISION:
            sent, received = sent.view(np.uint16), received.view(np.uint16)
        if call.collective == PING_PONG:
            send = partial(world.Send, sent, self.partner, 0)
            receive = partial(world.Recv, received, self.partner, 0)
            return ping_pong(self.rank, output, send, receive)
        function = getattr(world, _METHODS[call.collective])
        if call.collective == "broadcast":
            return filling(output, lambda: function(sent, next_root()))
        if call.collective == "reducescatter":
            return filling(output, lambda: function(sent, received, op))
        return filling(output, lambda: function(sent, received))

    def burst(self, arrays: Sequence[Any], style: Style) -> Loop:
        if style != Style.NONBLOCKING:
            parts = [part for array in arrays for part in _parts(array, style)]
            return self._one_by_one(parts, arrays)
        start, wait = self._world.Iallreduce, self._mpi.Request.Waitall
        in_place, op = self._mpi.IN_PLACE, self._mpi.SUM
        return filling(arrays, lambda: wait([start(in_place, array, op) for array in arrays]))

    def _allreduce(self, array: Any, style: Style) -> Loop:
        if style == Style.CHUNKS:
            return self._one_by_one(_parts(array, style), array)
        allreduce, start = self._world.Allreduce, self._world.Iallreduce
        in_place, op = self._mpi.IN_PLACE, self._mpi.SUM
        if style == Style.NONBLOCKING:
            return filling(array, lambda: start(in_place, array, op).Wait())
        return filling(array, lambda: allreduce(in_place, array, op))

    def _one_by_one(self, parts: Sequence[Any], result: Any) -> Loop:
        allreduce, in_place, op = self._world.Allreduce, self._mpi.IN_PLACE, self._mpi.SUM

        def reduce_all() -> None:
            for part in parts:
                allreduce(in_place, part, op)

        return filling(result, reduce_all)


def _parts(array: Any, style: Style) -> list[Any]:
    step = _CHUNK_BYTES // array.itemsize if style == Style.CHUNKS else array.size
    return [array[start : start + step] for start in range(0, array.size, step)]


def load(setup: Message, rank_info: RankInfo) -> Library:
    return Mpi4py(setup["thread_level"])
