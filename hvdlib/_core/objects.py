"""Collectives on any Python object, pickled with cloudpickle."""

from __future__ import annotations

import pickle
from typing import Any

import cloudpickle
import numpy as np

from hvdlib._base.errors import HorovodInternalError
from hvdlib._core.arrays import Array
from hvdlib._core.numpy_api import allgather, broadcast, broadcast_
from hvdlib._core.process_set import ProcessSet, global_process_set

_FRAME = np.dtype("<u8")


class _Unpicklable:
    """Travels instead of an object that could not, so that no peer is left waiting for it."""

    def __init__(self, rank: int | None, reason: str) -> None:
        self.ranks = [] if rank is None else [rank]
        self.message = f"rank {rank} could not pickle its object: {reason}"


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The object of `root_rank`. What the other ranks pass is ignored."""
    is_root = global_process_set.rank() == root_rank
    payload, error = _pack(obj) if is_root else (b"", None)
    length = int(broadcast(np.array(len(payload), _FRAME), root_rank, name, process_set))
    data = _as_array(bytearray(payload)) if is_root else np.empty(length, np.uint8)
    broadcast_(data, root_rank, name, process_set)
    if error is not None:
        raise error
    return obj if is_root else _unpack(data)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Every member's object, in rank order; None for a rank that has called `join`."""
    payload, error = _pack(obj)
    header = np.array([process_set.rank() or 0, len(payload)], _FRAME).tobytes()
    data = allgather(_as_array(header + payload), name, process_set)
    if error is not None:
        raise error
    objects: list[Any] = [None] * (process_set.size() or 0)
    while data.size:
        member, length = map(int, data[: len(header)].view(_FRAME))
        objects[member] = _unpack(data[len(header) : len(header) + length])
        data = data[len(header) + length :]
    return objects


def _as_array(data: bytes | bytearray) -> Array:
    return np.frombuffer(data, np.uint8)


def _pack(obj: Any) -> tuple[bytes, Exception | None]:
    try:
        return cloudpickle.dumps(obj), None
    except Exception as error:
        return pickle.dumps(_Unpicklable(global_process_set.rank(), repr(error))), error


def _unpack(data: Array) -> Any:
    obj = pickle.loads(data.data)
    if isinstance(obj, _Unpicklable):
        raise HorovodInternalError(obj.message, obj.ranks)
    return obj
