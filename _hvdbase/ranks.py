"""How messages name ranks. The engine's `describe_ranks` writes the same form."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import groupby
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 1", "ranks 0, 1" or "ranks 0-511, 513"."""
    ordered, parts = sorted(ranks), []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(parts)


def group_ranks(by_rank: Mapping[int, T]) -> dict[T, list[int]]:
    """The ranks that have each value, in order of each group's lowest rank."""
    groups: dict[T, list[int]] = {}
    for rank in sorted(by_rank):
        groups.setdefault(by_rank[rank], []).append(rank)
    return groups


def who_gave_what(values: Mapping[int, object] | Iterable[object]) -> str:
    """An indented line for each distinct value, given the values by rank."""
    pairs = values.items() if isinstance(values, Mapping) else enumerate(values)
    groups = group_ranks({rank: str(value) for rank, value in pairs})
    return "".join(f"\n  {name_ranks(ranks)}: {value}" for value, ranks in groups.items())
