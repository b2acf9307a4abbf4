"""Finding the ranks whose waits can never end.

A rank that may still act could make any call, so whoever waits for it may act too. Those that are
left when nobody more can be added are stuck. Time plays no part: a slow rank is one that may act.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from hvdtest._checker.analysis.model import Comm, Model
from hvdtest._shared import calls as c
from hvdtest._shared.calls import Call

# The logs prove a deadlock. This is a margin for what they lack, such as a thread that is waking.
MARGIN = 0.5


@dataclass(frozen=True)
class Need:
    """`call` completes only once all of `ranks` act, or with `is_any` one of them."""

    comm: Comm
    call: Call
    ranks: frozenset[int]
    is_any: bool = False

    def may_be_met(self, acting: Collection[int]) -> bool:
        return (any if self.is_any else all)(rank in acting for rank in self.ranks)


@dataclass(frozen=True)
class Blocked:
    """A thread's wait, with the needs of it that are not yet met."""

    rank: int
    wait: c.Wait
    needs: tuple[Need, ...]

    def may_end(self, acting: Collection[int]) -> bool:
        if self.wait.is_held and not any(call.blocks for call in self.wait.needs):
            return True  # It is only being compared.
        if not self.needs or (not self.wait.needs_all and len(self.needs) < len(self.wait.needs)):
            return True
        return (all if self.wait.needs_all else any)(need.may_be_met(acting) for need in self.needs)


def find_need(model: Model, rank: int, call: Call) -> Need | None:
    """`None` if it can complete as things are, or if that is not known."""
    comm = model.comms.get(call.comm)
    if comm is None or not comm.is_shared or comm.declared.times_out:
        return None
    if call.kind == c.COLLECTIVE:
        missing = comm.order.missing(call.number)
        is_open = missing and comm.order.at(call.number).get(rank) == call
        if not is_open or (model.is_doubtful(comm) and not is_needed_by_peers(comm, rank, call)):
            return None
        return Need(comm, call, frozenset(missing))
    channels, place = comm.channels, comm.places[rank]
    if channels.is_waived:
        return None
    if call.peer == c.ANY:
        is_met = channels.has_message_for(place, call)
        return None if is_met else Need(comm, call, frozenset(comm.members), is_any=True)
    if call.kind == c.SEND:
        is_met = not channels.is_unpaired(place, call) or model.is_awaited(comm, rank, call)
    elif comm.is_mpi:
        is_met = channels.has_message_for(place, call)
    else:  # torch's receives are logged as they are posted.
        is_met = not channels.is_unpaired(place, call)
    return None if is_met else Need(comm, call, frozenset([comm.members[call.peer]]))


def is_needed_by_peers(comm: Comm, rank: int, call: Call) -> bool:
    """Whether no peer can have come through this held collective by way of compiled code."""
    name, data = call.operation.lower(), call.sent or call.received
    if not call.blocks or (data is not None and not data[1]) or name.endswith((c.VARYING, "_init")):
        return False
    if name in ("bcast", "scatter"):
        return call.peer == comm.places[rank]
    return call.peer == c.ANY and "scan" not in name and "neighbor" not in name


def find_stuck(
    model: Model,
    ranks: Collection[int],
    waits: Mapping[int, tuple[c.Wait, ...]],
    gathering: Mapping[int, Collection[int]],
) -> dict[int, list[Blocked]]:
    """`waits` has every rank that does not act of its own accord, even if it has none.

    Those that are `gathering` go on once certain ranks have joined them.
    """
    stuck = {
        rank: [
            Blocked(
                rank, wait, tuple(filter(None, (find_need(model, rank, n) for n in wait.needs)))
            )
            for wait in its
        ]
        for rank, its in waits.items()
    }
    acting = set(ranks) - stuck.keys()
    while freed := {
        rank
        for rank, blocked in stuck.items()
        if any(each.may_end(acting) for each in blocked)
        or (rank in gathering and acting.issuperset(gathering[rank]))
    }:
        acting |= freed
        stuck = {rank: blocked for rank, blocked in stuck.items() if rank not in freed}
    return stuck
