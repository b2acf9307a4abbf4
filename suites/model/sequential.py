"""What a job must do, worked out from its scripts in one process.

It pairs calls by the documented rules alone, and knows nothing of how the scripts were generated.
"""

import itertools
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

import numpy as np

from collectives.oracle import assert_equal, exchanged, reduced, share
from model.steps import AddSet, Join, Message, Raised, Reject, RemoveSet, Submit, Wait


@dataclass(frozen=True)
class Side:
    """One rank's part in an operation."""

    step: Submit
    awaited: bool
    rejections: tuple  # of unnamed calls on this set, since the last that was accepted


def check(job, outcomes):
    """`outcomes` holds, for each rank, the outcome of each step by label."""
    operations = defaultdict(dict)
    for rank, script in enumerate(job.scripts):
        _check_local_steps(rank, script, outcomes[rank])
        for key, side in _sides(script, len(job.scripts)):
            operations[key][rank] = side

    joins = [[step for step in script if isinstance(step, Join)] for script in job.scripts]
    for (members, generation, _, _), sides in operations.items():
        is_global = len(members) == len(job.scripts)
        joined = [rank for rank in members if is_global and len(joins[rank]) > generation]
        for rank, side in sides.items():
            if side.awaited:
                _check_operation(rank, sides, joined, outcomes[rank][side.step.label])
    for steps in itertools.zip_longest(*joins):
        _check_join({rank: outcomes[rank][s.label] for rank, s in enumerate(steps) if s}, steps)
    _check_messages(job, outcomes)


def _check_messages(job, outcomes):
    """Between two ranks, the messages of a set and tag go to the receives in the order of both."""
    sent = defaultdict(deque)
    steps = [
        (r, s) for r, script in enumerate(job.scripts) for s in script if isinstance(s, Message)
    ]
    for rank, step in steps:
        if step.sends:
            sent[step.members, rank, step.peer, step.tag].append(step)
    for rank, step in steps:
        if step.sends:
            continue
        outcome = outcomes[rank][step.label]
        case = f"rank {rank} got {outcome} from {step}"
        assert step.peer is not None or not _error(outcome), case
        source = outcome[0] if step.peer is None else step.peer
        assert sent[step.members, source, rank, step.tag], case
        send = sent[step.members, source, rank, step.tag].popleft()
        fits = (send.dtype, send.shape) == (step.dtype, step.shape)
        if fits:
            assert not _error(outcome), case
            assert outcome[0] == source, case
            assert_equal(outcome[1], send.tensor(source), case)
        else:
            assert _error(outcome) == "MismatchError", case
            assert outcome.ranks == sorted({source, rank}), case
        is_told = not fits and send.tensor(source).nbytes > 128 << 10
        assert _error(outcomes[source][send.label]) == ("MismatchError" if is_told else None), case


def _sides(script, size):
    """Calls pair up by set, name, and how often that name (or none) has been used on the set.
    Counting starts again in each *generation*: after a join, or when a set is added."""
    awaited = {step.label for step in script if isinstance(step, Wait)}
    generations, uses, rejections = Counter(), Counter(), defaultdict(tuple)
    for step in script:
        members = getattr(step, "members", tuple(range(size)))
        scope = (members, generations[members])
        if isinstance(step, Join | AddSet):
            generations[members] += 1
        elif isinstance(step, Reject) and step.name is None:
            rejections[scope] += (step,)
        elif isinstance(step, Submit):
            uses[scope, step.name] += 1
            before = () if step.name else rejections.pop(scope, ())
            side = Side(step, step.blocking or step.label in awaited, before)
            yield (*scope, step.name, uses[scope, step.name]), side


def _check_local_steps(rank, script, outcomes):
    ids = {}
    for step in script:
        outcome = outcomes.get(step.label)
        case = f"rank {rank} got {outcome} from {step}"
        if isinstance(step, AddSet):
            ids[step.members] = next(n for n in itertools.count(1) if n not in ids.values())
            assert outcome == ids[step.members], case
        elif isinstance(step, RemoveSet):
            del ids[step.members]
            assert outcome is True, case
        elif isinstance(step, Reject):
            assert _error(outcome) == "ValueError", case


def _check_join(outcomes, steps):
    if None in steps:
        assert set(map(_error, outcomes.values())) == {"PeerLostError"}, f"join gave {outcomes}"
    else:
        assert outcomes[0] in range(len(steps)), f"join gave {outcomes}"
        assert all(last == outcomes[0] for last in outcomes.values()), f"join gave {outcomes}"


def _check_operation(rank, sides, joined, outcome):
    step = sides[rank].step
    case = f"rank {rank} got {outcome if _error(outcome) else 'a result'} from {step}"
    absent = [member for member in step.members if member not in sides]
    needs_a_lost_rank = not set(absent) <= set(joined)
    # A rank that shuts down without waiting races with those that have yet to submit.
    may_be_lost = not all(side.awaited for side in sides.values())

    if needs_a_lost_rank or (may_be_lost and _error(outcome) == "PeerLostError"):
        assert _error(outcome) == "PeerLostError", case
        assert outcome.ranks, case
        assert set(outcome.ranks) <= set(step.members) - {rank}, case
    elif blamed := _mismatched(sides, step, absent):
        assert _error(outcome) == "MismatchError", case
        assert outcome.ranks == blamed, case
    else:
        assert _error(outcome) is None, case
        for actual, expected in zip(outcome, _results(rank, sides, step), strict=True):
            assert_equal(actual, expected, case)


def _mismatched(sides, step, absent):
    disagree = len({side.step.call for side in sides.values()}) > 1
    histories = {
        (len(side.rejections), any(last.from_the_usual_line for last in side.rejections[-1:]))
        for side in sides.values()
    }
    # A call rejected on the line of this one may have been the counterpart of the peers' call.
    slipped = len(histories) > 1 and any(usual for _, usual in histories)
    if disagree or slipped:
        return list(step.members)
    if step.call.kind in ("alltoall", "reducescatter", "reduce", "gather", "scatter"):
        return absent
    return [rank for rank in absent if rank == step.call.root]


def _results(rank, sides, step):
    call, index, size = step.call, step.members.index(rank), len(step.members)
    present = sorted(sides)
    for inputs in zip(*(sides[member].step.inputs(member) for member in present), strict=True):
        if call.kind in ("reduce", "gather") and rank != call.root:
            return
        if call.kind in ("allgather", "gather"):
            yield np.concatenate(inputs)
        elif call.kind == "scatter":
            ends = np.cumsum(sides[call.root].step.splits(call.root))
            yield np.split(inputs[present.index(call.root)], ends)[index]
        elif call.kind == "broadcast":
            yield inputs[present.index(call.root)]
        elif call.kind == "alltoall":
            splits = [sides[member].step.splits(member) for member in present]
            yield exchanged(inputs, splits, index)
            yield np.array([counts[index] for counts in splits], "int32")
        else:
            total = reduced(inputs, call.op, postscale=call.postscale, size=size)
            yield share(total, index, size) if call.kind == "reducescatter" else total


def _error(outcome):
    return outcome.error if isinstance(outcome, Raised) else None
