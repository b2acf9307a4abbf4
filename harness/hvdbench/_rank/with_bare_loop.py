"""The limit for an allreduce: `bare_loop.c` on buffers in shared memory.

hvdlib only introduces the ranks to each other, and has no part in a timed call.
"""

import ctypes
import mmap
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from _hvdbase.syscalls import memfd_create
from hvdbench._rank.arrays import PAGE_BYTES, Arrays
from hvdbench._rank.library import Call, Loop, Message, RankInfo, Style, Unsupported, filling
from hvdbench._rank.native import compile_and_load
from hvdbench._rank.with_hvdlib import Hvdlib

_LINE_BYTES = 64
_ARRIVALS_BYTES = 128  # For each rank, as in the C file.
# Signed integers have the same sums, and the two parts of a complex number are summed apart.
_C_TYPES = {
    "float32": "float",
    "float64": "double",
    "complex64": "float",
    "complex128": "double",
    **{
        f"{sign}int{bits}": f"__UINT{bits}_TYPE__" for sign in ("", "u") for bits in (8, 16, 32, 64)
    },
}


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


@cache
def _allreduce(element: str, ranks: int, crowded: bool) -> Callable[[Any], None]:
    library = compile_and_load("bare_loop.c", ELEMENT=element, RANKS=ranks, CROWDED=int(crowded))
    library.allreduce.restype = None
    return library.allreduce


class _Buffer(np.ndarray[Any, Any]):
    plan: Any  # The `Plan` of the C file.


class _Buffers(Arrays):
    """Allocating is collective. One file holds the barrier, and then each rank's buffer."""

    def __init__(self, hvd: Any) -> None:
        self._hvd = hvd

    def allocate(self, count: int, dtype: str, offset: int | None) -> Any:
        rank, ranks = self._hvd.rank(), self._hvd.size()
        size, offset = count * np.dtype(dtype).itemsize, offset or 0
        header, stride = _whole_pages(ranks * _ARRIVALS_BYTES), _whole_pages(PAGE_BYTES + size)
        memory = self._map(header + ranks * stride)
        buffer = _Buffer(count, dtype, memory, header + rank * stride + offset)
        # Shares meet at the ends of lines, so that no two ranks write the same one.
        lines = -(-(offset + size) // _LINE_BYTES)
        ends = [lines * each // ranks * _LINE_BYTES for each in (rank, rank + 1)]
        begin, end = (min(max(each, offset), offset + size) for each in ends)
        address = self.address(np.frombuffer(memory, np.uint8))
        buffer.plan = (ctypes.c_size_t * 7)(address, address + header, stride, begin, end, rank, 0)
        return buffer

    def _map(self, size: int) -> mmap.mmap:
        with open(memfd_create("hvdbench"), "r+b") as own:
            own.truncate(size)
            path = self._hvd.broadcast_object(f"/proc/{os.getpid()}/fd/{own.fileno()}", 0)
            problem = ""
            try:
                with open(path, "r+b") as first:
                    memory = mmap.mmap(first.fileno(), size)
            except OSError as error:
                problem = f"cannot share memory through {path}: {error.strerror}"
            _agree(self._hvd, problem)
        return memory


def _agree(hvd: Any, problem: str) -> None:
    if problem := max(hvd.allgather_object(problem)):
        raise Unsupported(problem)


class BareLoop(Hvdlib):
    def __init__(self, crowded: bool) -> None:
        super().__init__("auto", "numpy", "cpu")
        self.arrays, self._crowded = _Buffers(self.hvd), crowded

    def require(self, collective: str, dtype: str, op: str) -> None:
        if op != "sum":
            raise Unsupported(f"has no loop for {op}")
        if dtype not in _C_TYPES:
            raise Unsupported(f"has no loop for {dtype}")
        problem = ""
        try:
            _allreduce(_C_TYPES[dtype], self.size, self._crowded)
        except Unsupported as reason:
            problem = str(reason)
        _agree(self.hvd, problem)

    def collective(self, call: Call) -> Loop:
        allreduce = _allreduce(_C_TYPES[call.array.dtype.name], self.size, self._crowded)
        plan = ctypes.byref(call.array.plan)
        return filling(call.array, lambda: allreduce(plan))

    def imitate(self, model: Any, optimizer: Any) -> None:
        """Before each step it sums as many zeros as there are gradients, which stay as they are."""
        self.require("allreduce", "float32", "sum")
        count = sum(parameter.numel() for parameter in model.parameters())
        zeros = self.arrays.allocate(count, "float32", None)
        loop = self.collective(Call("allreduce", Style.PLAIN, zeros, lambda: zeros))

        def before_step(*_: object) -> None:
            loop(1, None)

        optimizer.register_step_pre_hook(before_step)


def load(setup: Message, rank_info: RankInfo) -> BareLoop:
    return BareLoop(crowded=rank_info.ranks_per_cpu > 1)
