"""What the ranks of these tests use, on simulated and on real GPUs."""

import ctypes
import os
import re
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import hvdlib

# NCCL's own log is the witness of the route, which hvdlib cannot fake.
NCCL_LOG = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "COLL", "NCCL_DEBUG_FILE": "nccl.%p.log"}


def is_simulated():
    return "SIMULATED_NCCL_FOLDER" in os.environ


def start(device=None, **options):
    """Returns CuPy, on this rank's GPU."""
    import cupy

    hvdlib.init(**options)
    if device is None:
        hvdlib.pin_device(allow_sharing=True)
    else:
        cupy.cuda.Device(device).use()
    return cupy


def usable(dtypes):
    """Real CuPy has no bfloat16 before version 14."""
    import cupy

    has_bfloat16 = is_simulated() or int(cupy.__version__.partition(".")[0]) >= 14
    return [dtype for dtype in dtypes if has_bfloat16 or dtype != "bfloat16"]


def fetched(array):
    """Reads a result through a stream that has never waited for anything."""
    import cupy

    assert isinstance(array, cupy.ndarray), f"{array!r} is not on the GPU"
    with _reader():
        return np.asarray(array.get())


_readers = []


def _reader():
    import cupy

    if not _readers:
        _readers.append(cupy.cuda.Stream(non_blocking=True))
    return _readers[0]


def driver():
    return ctypes.CDLL("libcuda.so.1")


def nccl():
    return ctypes.CDLL(os.environ["HVDLIB_NCCL_LIBRARY"])


def counter(name):
    read = driver().simCounter
    read.restype = ctypes.c_long
    return read(name.encode())


def nccl_calls():
    """How often this process has made each of NCCL's calls that move data."""
    log = Path(f"nccl.{os.getpid()}.log")
    text = log.read_text(errors="replace") if log.exists() else ""
    return Counter(f"nccl{name}" for name in re.findall(r"NCCL INFO (\w+): opCount", text))


def route(function, *arguments, **options):
    """The NCCL calls that it makes, and "host" if it copies to pinned memory.

    Hardware does not show those copies, so there "host" means that NCCL had no part.
    """
    copied = counter("bytes to pinned memory") if is_simulated() else None
    before = nccl_calls()
    function(*arguments, **options)
    calls = set(nccl_calls() - before)
    through_host = counter("bytes to pinned memory") != copied if is_simulated() else not calls
    return calls | {"host"} if through_host else calls


@contextmanager
def no_host_waits():
    """Hardware shows only the waits that torch makes."""
    import torch

    if is_simulated():
        before = counter("host waits")
        yield
        assert counter("host waits") == before
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def held(stream):
    """Work that is queued on the CuPy stream within the block starts only after it."""
    return held_by_handle(stream.ptr)


def held_by_handle(handle):
    hold = _held_by_the_simulation if is_simulated() else _held_by_a_flag
    return hold(ctypes.c_void_p(handle))


def hold_until_synchronized(handle):
    driver().simHoldUntilSynchronized(ctypes.c_void_p(handle))


def late_compression(handle, copy):
    """A compressor whose result is made only once the stream is synchronized. Simulation only."""

    def decompress(tensor, _):
        hold_until_synchronized(handle)
        return copy(tensor)

    return SimpleNamespace(compress=lambda tensor: (tensor, None), decompress=decompress)


@contextmanager
def _held_by_the_simulation(stream):
    driver().simHold(stream, 1)
    try:
        yield
    finally:
        driver().simHold(stream, 0)


@contextmanager
def _held_by_a_flag(stream):
    """Not by a host function, which would hold up those of every other stream."""
    flag, mapped, at_least = ctypes.POINTER(ctypes.c_uint32)(), 2, 0
    assert driver().cuMemHostAlloc(ctypes.byref(flag), ctypes.c_size_t(4), mapped) == 0
    flag[0] = 0
    assert driver().cuStreamWaitValue32_v2(stream, flag, 1, at_least) == 0
    try:
        yield
    finally:
        flag[0] = 1
