"""The text of findings. The first line of each stands by itself."""

from __future__ import annotations

import linecache
import os
from collections.abc import Collection, Iterable, Mapping, Sequence

from _hvdbase.ranks import group_ranks, name_ranks
from hvdtest._checker.analysis.deadlock import Blocked, Need
from hvdtest._checker.analysis.model import Comm, Crossing, Mismatch, Misuse
from hvdtest._shared import calls as c
from hvdtest._shared.calls import Call
from hvdtest._shared.datatypes import width

DEADLOCK = "deadlock: "
_MOST_LISTED = 8
_UNBUFFERED = "Strict checks are on: such a send returns early only if the library buffers it."


def disagreement(comm: Comm, calls: Mapping[int, Call], difference: str) -> str:
    if comm.parent is not None:
        return _with_calls(f"{name_ranks(calls)} have not made the same groups before", comm, calls)
    described = group_ranks({rank: _call(comm, call) for rank, call in calls.items()})
    sides = [f"{text} on {name_ranks(ranks)}" for text, ranks in described.items()]
    listed = ", ".join(sides[:3]) + ", ..." * (len(sides) > 3)
    return _with_calls(
        f"collectives disagree in {difference} on {_comm(comm)}: {listed}", comm, calls
    )


def mismatch(found: Mismatch) -> str:
    comm, ((sender, send), (receiver, receive)) = found.comm, found.calls
    headline = (
        f"a message and its receive disagree in {found.difference} on {_comm(comm)}: "
        f"{_call(comm, send)} on rank {sender}, {_call(comm, receive)} on rank {receiver}"
    )
    return "\n".join([headline, *_calls(comm, found.calls)])


def unreceived(comm: Comm, sends: Sequence[tuple[int, Call]]) -> str:
    rank, first = sends[0]
    count = "a message was" if len(sends) == 1 else f"{len(sends)} messages were"
    headline = f"{count} never received on {_comm(comm)}: {_call(comm, first)} on rank {rank}"
    return "\n".join([headline, *_calls(comm, sends)])


def taken_from_earlier(crossing: Crossing, test: str) -> str:
    comm, send = crossing.comm, crossing.send
    calls = [
        (comm.members[crossing.receive.peer], send),
        (comm.members[send.peer], crossing.receive),
    ]
    return "\n".join([f"this test received a message that {test} had sent", *_calls(comm, calls)])


def taken_from_later(crossing: Crossing, test: str) -> str:
    comm, receive = crossing.comm, crossing.receive
    sender, receiver = comm.members[receive.peer], comm.members[crossing.send.peer]
    headline = (
        f"{DEADLOCK}rank {receiver} waited in {_call(comm, receive)} for rank {sender}, which had "
        f"left the test, and took a message that {test} then lacked"
    )
    return "\n".join([headline, *_calls(comm, [(receiver, receive), (sender, crossing.send)])])


def joined_earlier(comm: Comm, calls: Mapping[int, Call], test: str) -> str:
    headline = f"the ranks may be out of step since a collective of {test} met a later one"
    return _with_calls(headline, comm, calls)


def joined_later(comm: Comm, calls: Mapping[int, Call], test: str) -> str:
    rank, first = min(
        calls.items(), key=lambda each: (each[1].origin.test, each[1].origin.phase != c.BODY)
    )
    ahead = [other for other, call in calls.items() if call.origin != first.origin]
    headline = (
        f"{DEADLOCK}rank {rank} waited in {_call(comm, first)} for {name_ranks(ahead)}, which had "
        f"left the test, and took a call that {test} then lacked"
    )
    return _with_calls(headline, comm, calls)


def misuses(found: Sequence[Misuse]) -> str:
    """Of one kind."""
    first = found[0]
    is_abandoned = isinstance(first.event, c.Abandoned)
    what = "a request was never completed" if is_abandoned else "a buffer changed while in flight"
    if "probe" in first.event.call.name.lower():
        what = "a probed message was never received"
    lines = [f"{what}: {_call(first.comm, first.event.call)} on rank {first.rank}"]
    entries = []
    for each in found:
        on = f" on {_comm(each.comm)}" if each.comm else ""
        text = [_call(each.comm, each.event.call) + on, *_sites(each.event.call.sites)]
        if isinstance(each.event, c.Overwritten):
            text += ["  before it was completed at", *_sites(each.event.sites)]
        entries.append((each.rank, "\n".join(text)))
    return "\n".join(lines + _folded(entries))


def deadlock(
    blocked: Sequence[Blocked],
    others: Mapping[int, str],
    comms: Collection[Comm],
    *,
    is_cause: bool,
) -> str:
    """`others` says what the ranks do that are waited for, and do not wait in a call."""
    waits = sorted(
        ((each, need) for each in blocked for need in each.needs),
        key=lambda pair: (others.keys().isdisjoint(pair[1].ranks), pair[0].rank),
    )
    first, need = waits[0]
    headline = f"rank {first.rank} waits in {_wait(first, need)} for {_peers(first, need)}"
    if len(states := {others.get(rank) for rank in need.ranks - {first.rank}}) == 1:
        state = states.pop() or "is blocked too"
        headline += (
            f", {'each of which' if len(need.ranks - {first.rank}) > 1 else 'which'} {state}"
        )
    entries = []
    for each, need in waits:
        sites = _sites(each.wait.sites)
        if need.call.sites != each.wait.sites:
            sites += ["  begun at", *_sites(need.call.sites[:1])]
        on = "" if need.comm.parent else f" on {_comm(need.comm)}"
        text = f"waits for {_peers(each, need)} in {_wait(each, need)}{on}"
        entries.append((each.rank, "\n".join([text, *sites])))
    awaited = {rank for _, need in waits for rank in need.ranks}
    entries += [(rank, state) for rank, state in sorted(others.items()) if rank in awaited]
    lines = [DEADLOCK * is_cause + headline, *_folded(entries)]
    lines += _near_misses([(each.rank, need.call) for each, need in waits], comms)
    lines += [_UNBUFFERED] * any(need.call.op == c.UNBUFFERED for _, need in waits)
    return "\n".join(lines)


def _near_misses(waits: Sequence[tuple[int, Call]], comms: Collection[Comm]) -> list[str]:
    receivers = {rank for rank, call in waits if call.kind == c.RECEIVE}
    shown = {(rank, call.number) for rank, call in waits if call.kind == c.SEND}
    entries = [
        (rank, "\n".join([f"{_call(comm, send)} on {_comm(comm)}", *_sites(send.sites[:1])]))
        for comm in comms
        for place, send in comm.channels.unpaired(c.SEND)
        if comm.members[send.peer] in receivers
        and (rank := comm.members[place], send.number) not in shown
    ]
    return ["Sent and not received:", *_folded(sorted(entries))] if entries else []


def unseen_collective(comm: Comm, ranks: Collection[int], others: Mapping[int, str]) -> str:
    states = "; ".join(f"{name_ranks(r)} {state}" for state, r in group_ranks(others).items())
    return (
        f"{DEADLOCK}C++ code, such as DDP's, has begun a collective on {name_ranks(ranks)} of "
        f"{_comm(comm)}, but {states}"
    )


def met_unseen(comm: Comm, calls: Mapping[int, Call], unseen: Collection[int]) -> str:
    headline = (
        f"The likely cause: on {_comm(comm)}, a call met a collective that C++ code, such as "
        f"DDP's, had begun on {name_ranks(unseen)}"
    )
    return _with_calls(headline, comm, calls)


def _peers(blocked: Blocked, need: Need) -> str:
    ranks = need.ranks - {blocked.rank} or need.ranks
    return "any of " * (need.is_any and len(ranks) > 1) + name_ranks(ranks)


def _wait(blocked: Blocked, need: Need) -> str:
    call = _call(need.comm, need.call)
    return call if blocked.wait.name == need.call.name else f"{blocked.wait.name}() of {call}"


def _with_calls(headline: str, comm: Comm, calls: Mapping[int, Call]) -> str:
    return "\n".join([headline, *_calls(comm, sorted(calls.items()))])


def _calls(comm: Comm, calls: Iterable[tuple[int, Call]]) -> list[str]:
    return _folded((r, "\n".join([_call(comm, call), *_sites(call.sites)])) for r, call in calls)


def _folded(entries: Iterable[tuple[int, str]]) -> list[str]:
    ranks: dict[str, set[int]] = {}
    for rank, text in entries:
        ranks.setdefault(text, set()).add(rank)
    lines = [f"  {name_ranks(its)}: {text}" for text, its in ranks.items()]
    more = len(lines) - _MOST_LISTED
    return lines[:_MOST_LISTED] + [f"  and {more} more"] * (more > 0)


def _sites(sites: c.Sites) -> list[str]:
    return [f"    {_short(path)}:{n}: {linecache.getline(path, n).strip()}" for path, n in sites]


def _short(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def _comm(comm: Comm) -> str:
    declared = comm.declared
    if not declared.sites or declared.name == c.WORLD_COMM:
        return declared.name
    path, line = declared.sites[0]
    kind = "communicator" if comm.is_mpi else "group"
    return f"the {kind} of {name_ranks(comm.members)} from {declared.name} at {_short(path)}:{line}"


def _call(comm: Comm | None, call: Call) -> str:
    """Peers are numbered as in the program: by communicator for MPI, and globally for torch."""
    if call.name == c.WORLD_COMM:
        return f"the first use of {c.WORLD_COMM}"
    is_mpi = comm is None or comm.is_mpi
    peer = call.peer if is_mpi or comm is None or call.peer == c.ANY else comm.members[call.peer]
    sent, received = _data(call.sent), _data(call.received)
    parts = [sent or received] if sent == received or not (sent and received) else []
    parts = parts or [f"sends {sent}", f"receives {received}"]
    if call.kind == c.COLLECTIVE:
        torchs = "src" if call.operation.startswith(("broadcast", "scatter")) else "dst"
        parts += [f"op={call.op}"] * (call.op is not None)
        parts += [f"{'root' if is_mpi else torchs}={peer}"] * (peer != c.ANY)
    else:
        words = ("dest", "source") if is_mpi else ("dst", "src")
        anyone = "ANY_SOURCE" if is_mpi else "None"
        parts.append(f"{words[call.kind == c.RECEIVE]}={anyone if peer == c.ANY else peer}")
        parts.append(f"tag={'ANY_TAG' if call.tag == c.ANY else call.tag}")
    return f"{call.name}({', '.join(filter(None, parts))})"


def _data(data: c.Data | None) -> str:
    if data is None or data == c.PICKLE:
        return ""
    name, sizes = data
    counts = [n // width(name) for n in (sizes if isinstance(sizes, tuple) else [sizes])]
    shown = counts if isinstance(sizes, tuple) else counts[0]
    name = f"{{{name.replace(',', ', ')}}}" if name and "," in name else name
    return f"{shown} x {name}" if name else f"{shown} bytes"
