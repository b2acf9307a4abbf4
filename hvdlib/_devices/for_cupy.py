"""Pins CuPy to this rank's GPU."""

from __future__ import annotations

from typing import Any

from hvdlib._devices.choice import pin


def pin_device(allow_sharing: bool | None = None) -> int | None:
    """Makes `local_device()` CuPy's current device in this thread, and returns it.

    Call it straight after `init`, before you create any array. It does not wait for other ranks,
    and you can call it again.

    Args:
        allow_sharing: Whether other ranks may have the same GPU. The default is the setting
            `HVDLIB_ALLOW_GPU_SHARING`.

    Returns:
        The GPU's index, or `None` if there is no GPU. If there is one but CuPy cannot use it, this
        warns and returns `None`.

    Raises:
        DeviceError: This process has already used another GPU, or another rank gets the same one
            and sharing is not allowed.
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
