"""Horovod's collectives for Keras programs. They take numbers, arrays or tensors, and return the
backend's tensors."""

from __future__ import annotations

from typing import Any

from hvdlib._core.compression import Compressor, NoCompression
from hvdlib._core.dispatch import Average
from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib.keras._backends.selection import backend_of
from hvdlib.keras._version import keras

_backend = backend_of(keras)

Compression = _backend.Compression


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Compressor = NoCompression,
    *,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return _backend.run_collective(
        "allreduce",
        value,
        name=name,
        average=average,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        op=op,
        compression=compression,
        process_set=process_set,
    )


def allgather(
    value: Any, name: str | None = None, *, process_set: ProcessSet = global_process_set
) -> Any:
    return _backend.run_collective("allgather", value, name=name, process_set=process_set)


def broadcast(
    value: Any,
    root_rank: int,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return _backend.run_collective(
        "broadcast", value, root_rank=root_rank, name=name, process_set=process_set
    )


def reducescatter(
    value: Any,
    name: str | None = None,
    op: int = Average,
    *,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return _backend.run_collective(
        "reducescatter", value, name=name, op=op, process_set=process_set
    )


def broadcast_global_variables(root_rank: int) -> None:
    """Broadcasts the variables of the default v1 graph, in the session of tf-keras."""
    if not _backend.in_v1_graph():
        raise RuntimeError(
            "broadcast_global_variables needs a v1 graph; use BroadcastGlobalVariablesCallback "
            "or broadcast_variables"
        )
    from hvdlib.keras._backends import tensorflow

    tensorflow.broadcast_global_variables(root_rank)


def pin_device(allow_sharing: bool | None = None) -> int | None:
    """The `pin_device` of `hvdlib.tensorflow` or `hvdlib.torch`, whichever backend is in use."""
    return backend_of(keras).pin_device(allow_sharing)
