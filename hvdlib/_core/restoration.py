"""Carries process sets over to the next `init` of an elastic run.

Rank 0 has been in the job longest, so its sets count. One that names a rank which the job no longer
has lies *dormant*, and keeps its id for when the job has grown again.
"""

from __future__ import annotations

from collections.abc import Mapping

from hvdlib._core.objects import broadcast_object
from hvdlib._core.process_set import ProcessSet
from hvdlib._core.registration import gather, unknown_to_running_job
from hvdlib._core.runtime import Runtime


def numbered(listed: list[ProcessSet]) -> dict[int, ProcessSet]:
    """The sets that a worker of an elastic job gave to `init`. They need not fit its size."""
    seen = []
    for process_set in listed:
        ranks = process_set.ranks
        if not ranks or len(set(ranks)) != len(ranks) or ranks[0] < 0 or ranks in seen:
            raise ValueError(
                f"in an elastic job, process sets are different lists of distinct ranks: {ranks}"
            )
        seen.append(ranks)
    return dict(enumerate(listed, 1))


def restore_sets(runtime: Runtime, own: Mapping[int, ProcessSet], *, must_match: bool) -> None:
    """`own` are this rank's sets by id. Those that rank 0 lacks are refused, or stay stale."""
    by_ranks = {tuple(process_set.ranks or ()): process_set for process_set in own.values()}
    table = {set_id: process_set.ranks for set_id, process_set in own.items()}
    for set_id, ranks in broadcast_object(table, 0, "hvdlib: restore process sets").items():
        process_set = by_ranks.pop(tuple(ranks), None) or ProcessSet(ranks)
        if ranks[-1] < len(runtime.job.hosts):
            runtime.register(process_set, ranks, gather, set_id)
        else:
            process_set._stale = True
            runtime.dormant[set_id] = process_set
        runtime.restored[tuple(ranks)] = set_id
    if must_match and by_ranks:
        raise unknown_to_running_job(list(next(iter(by_ranks))))
