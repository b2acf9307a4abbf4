"""`join`, which leaves all ranks with the same weights, optimizer state and gradients."""

from __future__ import annotations

import weakref

from torch.optim import Optimizer

from hvdlib._agreement import exchange
from hvdlib._calls import Adasum
from hvdlib._objects import broadcast_object
from hvdlib._process_set import global_process_set, has_peers
from hvdlib.torch._collectives import collectives
from hvdlib.torch._optimizer import sync
from hvdlib.torch._optimizer.gradient import LOCAL
from hvdlib.torch._optimizer.reducer import Reducer
from hvdlib.torch._optimizer.report import Stage
from hvdlib.torch._optimizer.verification import verifiers
from hvdlib.torch._replicas import broadcast_optimizer_state, broadcast_parameters

_NAME = "optimizers after join()"

wrappers: weakref.WeakKeyDictionary[Reducer, weakref.ref[Optimizer]] = weakref.WeakKeyDictionary()
# The steps and rounds that all ranks had taken at the end of the last join.
_aligned: weakref.WeakKeyDictionary[Reducer, tuple[object, int, int]] = weakref.WeakKeyDictionary()


def join(device: int = -1) -> int:
    """Lets the other ranks go on without this one, and returns the rank that joined last.

    Until all have joined, this rank adds nothing to reductions and no rows to allgather.
    `Average` still divides by the full size. Gradients that this rank has accumulated go into the
    others' next step. Afterwards, all ranks have the weights and the state of each
    `DistributedOptimizer` that took further steps. `device` has no effect.
    """
    if not has_peers(global_process_set):
        return collectives.join(device)
    group = sync.group_of(global_process_set)
    group.follow_binding(global_process_set)
    for reducer in group.reducers:
        sync.recover(reducer)
    sync.sync_after_backward(list(filter(_has_local_passes, group.reducers)))
    last = collectives.join(device)
    if group.reducers:
        _align(group, last)
    return last


def _has_local_passes(reducer: Reducer) -> bool:
    reducer.refresh()
    return any(g.observe() is not None and g.state is LOCAL for g in reducer.gradients)


def _progress(reducer: Reducer) -> tuple[int, int]:
    binding, steps, rounds = _aligned.get(reducer, (None, 0, 0))
    if binding is not reducer.binding:
        steps = rounds = 0
    return verifiers[reducer].steps - steps, reducer.rounds - rounds


def _align(group: sync.ReducerGroup, last: int) -> None:
    own = {group.key(r): _progress(r) for r in group.reducers if any(_progress(r))}
    given = exchange(own, _NAME, global_process_set)
    progress: dict[Reducer, dict[int, tuple[int, int]]] = {}
    for rank, by_key in given.items():
        for key, counts in by_key.items():
            progress.setdefault(group.find(key), dict.fromkeys(given, (0, 0)))[rank] = counts
    for reducer in group.reducers:
        by_rank = progress.get(reducer, {})
        if len(set(by_rank.values())) > 1:
            source = max(by_rank, key=lambda rank: (by_rank[rank], rank == last))
            _copy_optimizer(reducer, source, len({steps for steps, _ in by_rank.values()}) > 1)
            _copy_gradients(group, reducer, source)
        _aligned[reducer] = reducer.binding, verifiers[reducer].steps, reducer.rounds


def _copy_optimizer(reducer: Reducer, source: int, has_stepped: bool) -> None:
    verifier, wrapper = verifiers[reducer], wrappers[reducer]()
    scaler = verifier.scaler
    own = verifier.check.steps, None if scaler is None else scaler.state_dict()
    steps, scaler_state = broadcast_object(own, source, _NAME)
    if scaler is not None and scaler_state:
        scaler.load_state_dict(scaler_state)
    if has_stepped and wrapper is not None:
        broadcast_parameters(verifier.weights(), source)
        if reducer.options.op != Adasum:  # whose state follows each rank's own gradients
            broadcast_optimizer_state(wrapper, source)
    if verifier.check.enabled:
        verifier.check.restart(steps)


def _copy_gradients(group: sync.ReducerGroup, reducer: Reducer, source: int) -> None:
    """The program may go on to step on them, or to add to them."""
    if global_process_set.rank() == source:
        group.absence.missed.discard(reducer)
    else:
        reducer.forget_gradients()
        group.absence.missed.add(reducer)
    group.run(reducer, Stage.STEP, True)
    reducer.passes = 0
