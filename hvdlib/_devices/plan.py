"""Gives each rank one of the GPUs that it sees. Every rank computes the same plan.

Ranks are placed in order. A rank takes the least loaded GPU that it can *reach*: one that it sees,
or one to which an earlier rank can move to make room. Among equals it takes the one that moves the
fewest ranks, then the first in its own list. No plan has a lighter heaviest load, so ranks share
only if they must. Ranks that all see the same n GPUs get `local_rank % n`.

Hosts need no mention, because UUIDs differ between machines.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence


def assign(views: Sequence[Sequence[str]]) -> list[str | None]:
    """Each rank's UUID, given the UUIDs that each rank sees."""
    chosen: list[str | None] = [None] * len(views)
    users: defaultdict[str, list[int]] = defaultdict(list)
    for rank, view in enumerate(views):
        movers = dict.fromkeys(view, rank)  # for each reachable GPU, the rank that would go there
        reachable = list(movers)
        for gpu in reachable:  # grows: a breadth-first search
            for user in users[gpu]:
                further = [other for other in views[user] if other not in movers]
                movers |= dict.fromkeys(further, user)
                reachable += further
        target = min(reachable, key=lambda gpu: len(users[gpu]), default=None)
        while target is not None:
            mover = movers[target]
            users[target].append(mover)
            chosen[mover], target = target, chosen[mover]
            if target is not None:
                users[target].remove(mover)
    return chosen
