"""Finds the implementation for the backend of a Keras. Only those in use are ever imported."""

from __future__ import annotations

from typing import Any

from hvdlib.keras._backends.protocol import Backend
from hvdlib.keras._version import BACKENDS

_loaded: dict[str, Backend] = {}


def backend_of(library: Any) -> Backend:
    name = library.backend.backend()
    if name not in _loaded:
        _loaded[name] = _load(name)
    return _loaded[name]


def _load(name: str) -> Backend:
    """Here mypy checks each module against the protocol."""
    if name == "tensorflow":
        from hvdlib.keras._backends import tensorflow

        return tensorflow
    if name == "torch":
        from hvdlib.keras._backends import torch

        return torch
    raise ValueError(f"hvdlib.keras supports the backends {BACKENDS} of Keras, not {name}")
