"""Pins PyTorch to this rank's GPU."""

from __future__ import annotations

import torch

from hvdlib._devices.choice import pin
from hvdlib.torch._internals import count_gpus


def pin_device(allow_sharing: bool | None = None) -> int | None:
    """Makes `local_device()` the device that "cuda" means in this thread, and returns it.

    Without a GPU it does nothing and returns None. It waits for no other rank. It raises
    `DeviceError` if this process has used another GPU, or if other ranks get the same one and
    `allow_sharing`, which defaults to HVDLIB_ALLOW_GPU_SHARING, is false.
    """
    return pin("PyTorch", count_gpus, lambda index, _: torch.cuda.set_device(index), allow_sharing)
