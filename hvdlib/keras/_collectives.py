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
    """Reduces a number, array or tensor over the ranks, and returns a tensor of the backend.

    Args:
        value: It must have the same shape and dtype on every rank.
        name: Matches this call with the call of the same name on the other ranks.
        average: Deprecated. True means `op=Average`, and False means `op=Sum`.
        prescale_factor: Multiplies each rank's value before the reduction.
        postscale_factor: Multiplies the result.
        op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.
        compression: A member of `Compression`, or a compressor of your own.
        process_set: The ranks that take part.
    """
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
    """Concatenates the ranks' values along the first dimension, in rank order.

    Only the first dimension may differ between ranks. See `allreduce` for the arguments.
    """
    return _backend.run_collective("allgather", value, name=name, process_set=process_set)


def broadcast(
    value: Any,
    root_rank: int,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the value of `root_rank` on every rank.

    `root_rank` is a rank of the whole job, even within a process set. See `allreduce` for the
    other arguments.
    """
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
    """Reduces a value over the ranks, and returns this rank's share of the rows.

    If the rows do not divide evenly, the first ranks get one more each. See `allreduce` for the
    arguments.
    """
    return _backend.run_collective(
        "reducescatter", value, name=name, op=op, process_set=process_set
    )


def broadcast_global_variables(root_rank: int) -> None:
    """Broadcasts the variables of the default v1 graph, in the session of tf-keras.

    Raises:
        RuntimeError: There is no v1 graph. Use `BroadcastGlobalVariablesCallback` or
            `broadcast_variables` there.
    """
    if not _backend.in_v1_graph():
        raise RuntimeError(
            "broadcast_global_variables needs a v1 graph; use BroadcastGlobalVariablesCallback "
            "or broadcast_variables"
        )
    from hvdlib.keras._backends import tensorflow

    tensorflow.broadcast_global_variables(root_rank)


def pin_device(allow_sharing: bool | None = None) -> int | None:
    """Makes the backend use this rank's GPU, and returns its index, or None without a GPU.

    It calls `hvdlib.tensorflow.pin_device` or `hvdlib.torch.pin_device`.
    """
    return backend_of(keras).pin_device(allow_sharing)
