"""What a torch program needs beyond torch, to use the timed mode (SIMULATED_TIMING=1)."""

import ctypes
from contextlib import contextmanager

import torch
from cupy import cuda
from cupy._driver import library, pointer

library.simKernelTime.restype = ctypes.c_long


def _call(function, *arguments):
    stream = torch._C._accelerator_getStream(torch._C._accelerator_getDeviceIndex())
    with cuda.Device(stream.device_index):
        return function(pointer(stream.stream_id), *arguments)


def compute(milliseconds):
    """Queues a kernel on the current stream."""
    _call(library.simCompute, ctypes.c_long(round(milliseconds * 1e6)))


def kernel_milliseconds():
    """Of all that the current stream has been given, except NCCL's kernels."""
    return _call(library.simKernelTime) / 1e6


@contextmanager
def held():
    """The current stream, even the default one, starts no work within the block."""
    _call(library.simHold, 1)
    try:
        yield
    finally:
        _call(library.simHold, 0)
