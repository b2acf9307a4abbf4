"""Collectives on any Python object, and comparing a value across the ranks."""

from __future__ import annotations

import hashlib
import itertools
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from _hvdbase.ranks import who_gave_what
from hvdlib import _native
from hvdlib._core.arrays import Array
from hvdlib._core.envelopes import envelope_for
from hvdlib._core.numpy_api import allgather, broadcast, broadcast_
from hvdlib._core.process_set import ProcessSet, global_process_set, usable
from hvdlib._errors import HorovodInternalError, MismatchError
from hvdlib._native import Role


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
    """Returns the root's Python object on every rank.

    The root gets its own object back, and the other ranks get copies. If the root cannot pickle it,
    the root raises that error and the others raise `HorovodInternalError`.

    Args:
        obj: Anything that cloudpickle can pickle. It is ignored on the other ranks.
        root_rank: The sender, as `rank()` numbers it. That holds within a process set too.
    """
    rank = global_process_set.rank() or 0
    is_root = rank == root_rank
    payload, error = _pack(obj) if is_root else (b"", None)
    envelope = envelope_for(process_set, "broadcast_object", name)
    own = envelope.header(rank, payload) if is_root else bytes(envelope.header_bytes)
    header = broadcast(_as_array(own), root_rank, name, process_set).tobytes()
    if is_root:
        data = _as_array(bytearray(payload))
    else:
        data = np.empty(envelope.read(header, root_rank)[1], np.uint8)
    broadcast_(data, root_rank, name, process_set)
    if error is not None:
        raise error
    if is_root:
        return obj
    envelope.check(header, data.data)
    return _unpack(data)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Returns a list of every member's Python object, in rank order.

    The entry of a rank that has called `join` is None. If a rank cannot pickle its object, it
    raises that error and the others raise `HorovodInternalError`.

    Args:
        obj: Anything that cloudpickle can pickle.
    """
    payload, error = _pack(obj)
    envelope = envelope_for(process_set, "allgather_object", name)
    own = envelope.header(global_process_set.rank() or 0, payload)
    data = allgather(_as_array(own + payload), name, process_set)
    if error is not None:
        raise error
    pickles = {}
    while data.size:
        header, data = data[: len(own)].tobytes(), data[len(own) :]
        sender, length = envelope.read(header)
        pickles[sender], data = data[:length], data[length:]
        envelope.check(header, pickles[sender].data)
    members = usable(process_set).ranks
    return [_unpack(pickles[rank]) if rank in pickles else None for rank in members]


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


V = TypeVar("V")


def exchange(
    value: V, name: str, process_set: ProcessSet, role: Role = Role.PROGRAM
) -> dict[int, V]:
    """The members' values by rank, leaving out those that have called `join`.

    If all have the same repr, the result holds this rank's alone, and costs one small allreduce
    however many ranks there are.
    """
    return counted_exchange(value, name, process_set, role)[0]


def counted_exchange(
    value: V, name: str, process_set: ProcessSet, role: Role = Role.PROGRAM
) -> tuple[dict[int, V], int]:
    """As `exchange`, and the number of members that have not called `join`."""
    binding = usable(process_set)
    # Unequal digests average to one of them only by a collision.
    own = digest(value)
    total, active = _native.sum_and_count(binding.native_set, own, name, role)
    if total == own * active:
        return {binding.ranks[binding.index or 0]: value}, active
    values = zip(binding.ranks, allgather_object(value, name, process_set), strict=True)
    return {rank: given for rank, given in values if given is not None}, active


def digest(value: object) -> int:
    """Of its repr. Six bytes leave room for the sum of all ranks'."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=6).digest(), "little")


def first_difference(subject: str, lists: Mapping[int, Sequence[str]]) -> MismatchError | None:
    """The error to raise unless every rank has the same list of descriptions."""
    if len(lists) == 1:
        return None
    for entries in itertools.zip_longest(*lists.values(), fillvalue="nothing"):
        if len(set(entries)) > 1:
            sides = who_gave_what(dict(zip(lists, entries, strict=True)))
            return MismatchError(f"ranks disagree about {subject}{sides}", lists)
    return None
