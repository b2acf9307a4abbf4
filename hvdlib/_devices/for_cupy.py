"""Pins CuPy to this rank's GPU."""

from __future__ import annotations

from typing import Any

from hvdlib._devices.choice import pin


def pin_device(allow_sharing: bool | None = None) -> int | None:
    """Makes `local_device()` CuPy's current device in this thread, and returns it.

    Without a GPU it does nothing and returns None. It waits for no other rank. It raises
    `DeviceError` if this process has used another GPU, or if other ranks get the same one and
    `allow_sharing`, which defaults to HVDLIB_ALLOW_GPU_SHARING, is false.
    """
    return pin("CuPy", _count_gpus, lambda index, _: _cuda().Device(index).use(), allow_sharing)


def _count_gpus() -> int:
    runtime = _cuda().runtime
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError:  # such as a driver that is too old for this CuPy
        return 0


def _cuda() -> Any:
    try:
        import cupy
    except ModuleNotFoundError as error:
        if error.name != "cupy":
            raise
        raise ModuleNotFoundError(
            "hvdlib.pin_device() pins CuPy, which is not installed. For a framework, call the "
            "pin_device() of hvdlib.torch, hvdlib.tensorflow or hvdlib.keras",
            name="cupy",
        ) from None
    return cupy.cuda
