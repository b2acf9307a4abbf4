"""One rank of one contender.

Further MPI environments run this file by its path and hold only NumPy and mpi4py, so it imports
nothing else of hvdbench, and hvdlib only to measure it.

A cell takes three kinds of step: `prepare` allocates and checks, `time` takes one sample, and
`finish` checks again and frees. Requests and replies are dictionaries, sent as lines of JSON.
"""

import contextlib
import ctypes
import faulthandler
import importlib
import json
import os
import re
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from numpy.random import default_rng
from numpy.typing import NDArray

Message = dict[str, Any]

# The check's data repeats with this period: a prime, so that a misplaced chunk shows.
_PERIOD = 8191
# Sums stay at or below this, which every dtype holds exactly.
_LARGEST_SUM = 127
_HALF_PRECISION = ("float16", "bfloat16")


class Library(Protocol):
    rank: int
    size: int

    def open(self) -> None: ...
    def close(self) -> None: ...
    def barrier(self) -> None: ...
    def supports(self, dtype: np.dtype[Any]) -> bool: ...
    def allreduce(self, array: NDArray[Any], calls: int) -> None: ...


class Hvdlib:
    rank: int
    size: int

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._hvd = importlib.import_module("hvdlib")
        if backend == "mpi":
            # MPI's own start-up memory is not counted against the peers either.
            importlib.import_module("mpi4py.MPI")

    def open(self) -> None:
        os.environ["HVDLIB_BACKEND"] = self._backend
        self._hvd.init()
        self.rank, self.size = self._hvd.rank(), self._hvd.size()

    def close(self) -> None:
        self._hvd.shutdown()

    def barrier(self) -> None:
        self._hvd.barrier()

    def supports(self, dtype: np.dtype[Any]) -> bool:
        return True

    def allreduce(self, array: NDArray[Any], calls: int) -> None:
        allreduce, op = self._hvd.allreduce_, self._hvd.Sum
        for _ in range(calls):
            allreduce(array, op=op)


class Mpi4py:
    def __init__(self) -> None:
        # The thread level stays at mpi4py's default. Below it MPICH is quicker on tiny arrays, but
        # picks an algorithm that is slower on large ones.
        self._mpi = importlib.import_module("mpi4py.MPI")
        self._world = self._mpi.COMM_WORLD
        self.rank: int = self._world.rank
        self.size: int = self._world.size

    def open(self) -> None:
        """Importing mpi4py has initialised MPI, which can be done only once."""

    def close(self) -> None:
        """mpi4py finalises MPI at exit."""

    def barrier(self) -> None:
        self._world.Barrier()

    def supports(self, dtype: np.dtype[Any]) -> bool:
        if dtype.name in _HALF_PRECISION:
            try:
                self._mpi.SUM.Reduce_local(np.zeros(1, dtype), np.zeros(1, dtype))
            except (self._mpi.Exception, BufferError, KeyError, TypeError, ValueError):
                return False
        return True

    def allreduce(self, array: NDArray[Any], calls: int) -> None:
        allreduce, in_place, op = self._world.Allreduce, self._mpi.IN_PLACE, self._mpi.SUM
        for _ in range(calls):
            allreduce(in_place, array, op)


def load_library(backend: str | None) -> Library:
    """hvdlib on the given backend, or mpi4py for None."""
    return Mpi4py() if backend is None else Hvdlib(backend)


def _contribution(rank: int, size: int, imaginary: bool) -> NDArray[Any]:
    """One period of a rank's data. In very large jobs the ranks take turns to be non-zero."""
    turns = -(-2 * size // _LARGEST_SUM)
    largest = _LARGEST_SUM // -(-size // turns)
    values = default_rng(rank).integers(1, largest, _PERIOD, endpoint=True)
    values *= np.arange(_PERIOD) % turns == rank % turns
    return values + 1j * values[::-1] if imaginary else values


def _periods(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Views small enough that no temporary of the check shows in the memory figure."""
    return (array[start : start + _PERIOD] for start in range(0, array.size, _PERIOD))


def _memory(field: str) -> int:
    with open("/proc/self/status") as status:
        match = re.search(rf"^{field}:\s*(\d+) kB", status.read(), re.MULTILINE)
    return int(match[1]) * 1024 if match else 0


def _reset_peak_memory() -> bool:
    try:
        with open("/proc/self/clear_refs", "w") as control:
            control.write("5")
    except OSError:
        return False
    return True


def _return_freed_memory() -> None:
    """A freed array that glibc keeps resident would be charged to the next collective."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class Worker:
    def __init__(self, library: Library) -> None:
        self.library = library
        self._array: NDArray[Any] = np.empty(0)
        self._baseline = 0
        # glibc maps large blocks afresh until it has seen a larger one freed, as any real program
        # soon does. Before that, an MPI's temporary buffers cost page faults on every call.
        np.empty(31 << 20, np.uint8)

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Open the library. Whatever becomes resident from here on, but the array, is its cost."""
        _contribution(0, 1, False)  # Pages in the code that the check runs.
        _return_freed_memory()
        self._baseline = _memory("VmRSS") - self._array.nbytes
        self.library.open()
        yield
        self.library.close()

    def answer(self, request: Message) -> Message:
        measurable = _reset_peak_memory()
        if request["step"] == "prepare":
            reply = self._prepare(request["dtype"], request["count"])
        elif request["step"] == "time":
            reply = {"seconds": self._time(request["calls"])}
        else:
            timed = sum(int(np.count_nonzero(part)) for part in _periods(self._array))
            reply = {"wrong": max(timed, self._check())}
        if measurable:
            reply["extra_bytes"] = max(0, _memory("VmHWM") - self._baseline - self._array.nbytes)
        if request["step"] == "finish":
            self._array = np.empty(0)
            _return_freed_memory()
        return reply

    def _prepare(self, name: str, count: int) -> Message:
        if name == "bfloat16" and not self._learn_bfloat16():
            return {"missing": "bfloat16 needs the ml_dtypes package"}
        if not self.library.supports(np.dtype(name)):
            return {"missing": f"cannot sum {name}"}
        self._array = np.empty(count, name)
        wrong = self._check()
        # Any other value would overflow when summed in place over and over.
        self._array.fill(0)
        return {"wrong": wrong}

    def _learn_bfloat16(self) -> bool:
        """The import is slow, so it waits until needed. Its memory is not the library's."""
        before = _memory("VmRSS")
        try:
            importlib.import_module("ml_dtypes")
        except ImportError:
            return False
        self._baseline += _memory("VmRSS") - before
        return True

    def _check(self) -> int:
        dtype, size = self._array.dtype, self.library.size
        imaginary = dtype.kind == "c"
        mine = _contribution(self.library.rank, size, imaginary).astype(dtype)
        total = sum(_contribution(rank, size, imaginary) for rank in range(size))
        expected = np.asarray(total).astype(dtype)
        for part in _periods(self._array):
            part[:] = mine[: part.size]
        self.library.allreduce(self._array, 1)
        return sum(
            int(np.count_nonzero(part != expected[: part.size])) for part in _periods(self._array)
        )

    def _time(self, calls: int) -> float:
        # The ranks have just woken, and another contender has had the caches.
        self.library.allreduce(self._array, max(1, calls // 4))
        self.library.barrier()
        start = time.perf_counter()
        self.library.allreduce(self._array, calls)
        return (time.perf_counter() - start) / calls


def _exit_with_controller(channel: socket.socket) -> None:
    poller = select.poll()
    poller.register(channel, select.POLLRDHUP)
    poller.poll()
    os._exit(1)


def _bind(cpus: list[int]) -> None:
    """Bind before any library starts, as an MPI launcher would."""
    names = ("HVDLIB_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
    rank = next((int(os.environ[name]) for name in names if name in os.environ), None)
    if cpus and rank is not None:
        os.sched_setaffinity(0, {cpus[rank]})


def _serve(settings: Message) -> None:
    faulthandler.enable()
    _bind(settings["cpus"])
    channel = socket.socket(socket.AF_UNIX)
    channel.connect(settings["socket"])
    threading.Thread(target=_exit_with_controller, args=[channel], daemon=True).start()
    worker = Worker(load_library(settings["backend"]))
    with channel.makefile("rb") as requests, worker.session():
        reply: Message = {"size": worker.library.size}
        while True:
            channel.sendall(json.dumps(reply).encode() + b"\n")
            request = json.loads(requests.readline())
            if request["step"] == "stop":
                return
            reply = worker.answer(request)


if __name__ == "__main__":
    try:
        _serve(json.loads(sys.argv[1]))
    except Exception:
        # An ordinary exit would wait in MPI_Finalize for ranks that are waiting for this one.
        traceback.print_exc()
        os._exit(1)
