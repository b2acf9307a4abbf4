"""How reports name sets of ranks."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from itertools import groupby
from typing import TypeVar

_Key = TypeVar("_Key", bound=Hashable)


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 1" or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {spans}" if len(ordered) == 1 else f"ranks {spans}"


def fold(by_rank: Mapping[int, _Key]) -> dict[_Key, list[int]]:
    """Group ranks by value, in order of each group's lowest rank."""
    groups: dict[_Key, list[int]] = {}
    for rank in sorted(by_rank):
        groups.setdefault(by_rank[rank], []).append(rank)
    return groups
