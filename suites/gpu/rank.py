"""What the ranks of these tests use, on simulated and on real GPUs."""

import ctypes
import os
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

import hvdlib

NCCL_CALLS = (
    "ncclAllReduce",
    "ncclReduce",
    "ncclReduceScatter",
    "ncclBroadcast",
    "ncclAllGather",
    "ncclSend",
    "ncclRecv",
)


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
    return [dtype for dtype in dtypes if is_simulated() or dtype != "bfloat16"]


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


def route(function, *arguments, **options):
    """The NCCL calls that it makes, and "host" if it copies to pinned memory."""
    names = {name: name for name in NCCL_CALLS} | {"host": "bytes to pinned memory"}
    before = {label: counter(name) for label, name in names.items()}
    function(*arguments, **options)
    return {label for label, name in names.items() if counter(name) != before[label]}


def held(stream):
    """Work that is queued on the CuPy stream within the block starts only after it."""
    return held_by_handle(stream.ptr) if is_simulated() else _held_by_a_host_function(stream)


def hold_until_synchronized(handle):
    driver().simHoldUntilSynchronized(ctypes.c_void_p(handle))


def late_compression(handle, copy):
    """A compressor whose result is made only once the stream is synchronized. Simulation only."""

    def decompress(tensor, _):
        hold_until_synchronized(handle)
        return copy(tensor)

    return SimpleNamespace(compress=lambda tensor: (tensor, None), decompress=decompress)


@contextmanager
def held_by_handle(handle):
    driver().simHold(ctypes.c_void_p(handle), 1)
    try:
        yield
    finally:
        driver().simHold(ctypes.c_void_p(handle), 0)


@contextmanager
def _held_by_a_host_function(stream):
    release = threading.Event()
    stream.launch_host_func(lambda _: release.wait(), None)
    try:
        yield
    finally:
        release.set()
