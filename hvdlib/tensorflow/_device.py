"""Pins TensorFlow to this rank's GPU."""

from __future__ import annotations

from contextlib import suppress

import tensorflow as tf

from hvdlib._devices.choice import pin, too_late


def pin_device(allow_sharing: bool | None = None) -> int | None:
    """Hides every GPU but this rank's from TensorFlow, which then calls that one `GPU:0`.

    Call it after `init`, and before the first tensor or variable. It waits for no other rank.

    Args:
        allow_sharing: Whether several ranks may get the same GPU. The default is the setting
            `HVDLIB_ALLOW_GPU_SHARING`.

    Returns:
        `local_device()`. Without a GPU it does nothing and returns None.

    Raises:
        DeviceError: TensorFlow has already initialised other GPUs, or another rank gets the same
            GPU and sharing is not allowed.
    """
    return pin("TensorFlow", _count_gpus, _select, allow_sharing)


def _count_gpus() -> int:
    return len(tf.config.list_physical_devices("GPU"))


def _select(index: int, sharing: bool) -> None:
    gpu = tf.config.list_physical_devices("GPU")[index]
    try:
        tf.config.set_visible_devices(gpu, "GPU")
    except RuntimeError as error:
        reason = (
            "TensorFlow has already initialised its devices, as it does for the first tensor or "
            "variable and for tf.config.list_logical_devices()"
        )
        raise too_late(index, reason) from error
    if sharing:
        # Else the first rank takes all the memory. This is refused if the program has set a limit
        # of its own, or has started on the only GPU that it sees.
        with suppress(ValueError, RuntimeError):
            tf.config.experimental.set_memory_growth(gpu, True)
