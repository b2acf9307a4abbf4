"""How far apart the CPUs of ranks 0 and 1 are. A hypervisor may move them at any moment."""

import ctypes
import mmap
import os
import statistics
import time
from collections.abc import Sequence

from hvdbench._rank.native import compile_and_load

_BLOCKS, _TRIPS = 5, 200


class Probe:
    """Ranks 0 and 1 each have one, and call it together. `cpus` are theirs."""

    def __init__(self, rank: int, cpus: Sequence[int], folder: str) -> None:
        self._rank, self._cpu = rank, cpus[rank]
        self._round_trips = compile_and_load("round_trip.c").round_trips
        with open(os.path.join(folder, "round-trips"), "a+b") as file:
            file.truncate(mmap.PAGESIZE)
            self._count = ctypes.c_uint.from_buffer(mmap.mmap(file.fileno(), mmap.PAGESIZE))

    def round_trip(self) -> float:
        """Seconds for a cache line to go to the other rank and come back."""
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {self._cpu})
        times = []
        for _ in range(_BLOCKS):
            start = time.perf_counter()
            self._round_trips(ctypes.byref(self._count), self._rank, _TRIPS)
            times.append((time.perf_counter() - start) / _TRIPS)
        os.sched_setaffinity(0, allowed)
        return statistics.median(times)
