"""Pins Keras's backend to this rank's GPU."""

from __future__ import annotations

import importlib

from hvdlib.keras._version import keras


def pin_device(allow_sharing: bool | None = None) -> int | None:
    """The `pin_device` of `hvdlib.tensorflow` or `hvdlib.torch`, whichever backend is in use."""
    adapter = importlib.import_module(f"hvdlib.{keras.backend.backend()}")
    index: int | None = adapter.pin_device(allow_sharing)
    return index
