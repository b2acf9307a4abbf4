"""Pins PyTorch to this rank's GPU."""

from __future__ import annotations

import torch

from hvdlib._devices.choice import pin
from hvdlib.torch._internals import count_gpus


def pin_device(allow_sharing: bool | None = None) -> int | None:
    """Makes this rank's GPU, `local_device()`, the device that "cuda" means in this thread.

    Call it after `init` and before anything else uses CUDA. It waits for no other rank.

    Args:
        allow_sharing: Whether other ranks may get the same GPU. The default is the setting
            `HVDLIB_ALLOW_GPU_SHARING`.

    Returns:
        The GPU's index. Without a GPU the call does nothing and returns None.

    Raises:
        DeviceError: This process has already used another GPU, or other ranks get the same one and
            sharing is not allowed.
    """
    return pin("PyTorch", count_gpus, lambda index, _: torch.cuda.set_device(index), allow_sharing)
