"""Learning what the other ranks think, cheaply when all think alike."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from hvdlib._base.errors import MismatchError, name_ranks
from hvdlib._core.dispatch import ALLREDUCE, Sum
from hvdlib._core.numpy_api import _numpy
from hvdlib._core.objects import allgather_object
from hvdlib._core.process_set import ProcessSet, usable
from hvdlib._native import Role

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
    # Unequal digests average to one of them only by a collision. Six bytes leave room for the sum.
    digest = int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:6], "little")
    sums = np.array([digest, 1], np.int64)
    _numpy._call(ALLREDUCE, (sums,), (None, Sum, 1.0, 1.0, role), name, process_set, in_place=True)
    total, active = sums.tolist()
    if total == digest * active:
        return {binding.ranks[binding.index or 0]: value}, active
    values = zip(binding.ranks, allgather_object(value, name, process_set), strict=True)
    return {rank: given for rank, given in values if given is not None}, active


def first_difference(subject: str, lists: Mapping[int, Sequence[str]]) -> MismatchError | None:
    """The error to raise unless every rank has the same list of descriptions."""
    if len(lists) == 1:
        return None
    for entries in itertools.zip_longest(*lists.values(), fillvalue="nothing"):
        givers: dict[str, list[int]] = {}
        for rank, entry in zip(lists, entries, strict=True):
            givers.setdefault(entry, []).append(rank)
        if len(givers) > 1:
            sides = "".join(f"\n  {name_ranks(ranks)}: {entry}" for entry, ranks in givers.items())
            return MismatchError(f"ranks disagree about {subject}{sides}", lists)
    return None
