"""Models of what the CUDA runtime and CuPy ask of the driver. Neither runs on the stand-in."""

import ctypes
from types import SimpleNamespace


class CudaError(RuntimeError):
    pass


def call(function, *arguments):
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise CudaError(f"{function}: {'invalid device ordinal' if status == 101 else status}")


def device_count():
    count = ctypes.c_int()
    try:
        call("cuInit", 0)
    except CudaError:
        return 0
    call("cuDeviceGetCount", ctypes.byref(count))
    return count.value


def set_device(index):
    context = ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), index)
    call("cuCtxSetCurrent", context)


def current_device():
    call("cuCtxGetDevice", ctypes.byref(device := ctypes.c_int()))
    return device.value


def cupy(count=device_count):
    return SimpleNamespace(
        __spec__=None,
        cuda=SimpleNamespace(
            Device=lambda index: SimpleNamespace(use=lambda: set_device(index)),
            runtime=SimpleNamespace(getDeviceCount=count, CUDARuntimeError=CudaError),
        ),
    )
