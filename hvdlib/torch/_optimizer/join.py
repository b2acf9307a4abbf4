"""`join`, which leaves all ranks with the same weights, optimizer state and gradients."""

from __future__ import annotations

from hvdlib._core.dispatch import Adasum
from hvdlib._core.objects import broadcast_object, exchange
from hvdlib._core.process_set import global_process_set, has_peers
from hvdlib.torch._broadcast.optimizer_state import broadcast_optimizer_state
from hvdlib.torch._broadcast.parameters import broadcast_parameters
from hvdlib.torch._collectives import plain_join
from hvdlib.torch._optimizer import sync
from hvdlib.torch._optimizer.controller import Controller, controllers
from hvdlib.torch._optimizer.gradient import LOCAL
from hvdlib.torch._optimizer.parameters import reset_detectors
from hvdlib.torch._optimizer.reducer import Reducer
from hvdlib.torch._optimizer.replica_check import Verifier
from hvdlib.torch._optimizer.report import Stage

_NAME = "optimizers after join()"


def join(device: int = -1) -> int:
    """Lets the other ranks go on without this one, and waits until all have called `join`.

    Call it when a rank has run out of batches. Until all have joined, this rank adds nothing to
    reductions, and `Average` still divides by the full size. Gradients that it has accumulated go
    into the others' next step. `hvdlib.join` lists the effect on each collective.

    When it returns, every `DistributedOptimizer` on the global process set has the same weights,
    `state_dict()`, gradients and `GradScaler` state on all ranks. A model's buffers and a
    scheduler's state are not copied. Nor is the scale of a `GradScaler` that a rank has never used,
    which leads to a `DivergenceError`.

    Args:
        device: Has no effect. It is accepted for Horovod's sake.

    Returns:
        The rank that joined last.
    """
    if not has_peers(global_process_set):
        return plain_join(device)
    group = sync.group_of(global_process_set)
    group.follow_binding(global_process_set)
    for reducer in group.reducers:
        sync.recover(reducer)
    unfinished = list(filter(_has_local_passes, group.reducers))
    sync.sync_after_backward(unfinished)
    last = plain_join(device)
    for reducer in group.reducers:  # The ranks may have counted different steps.
        reducer.late_check.restart()
    _align(group, last, unfinished)
    return last


def _has_local_passes(reducer: Reducer) -> bool:
    reducer.refresh()
    is_local = (g.observe() is not None and g.state is LOCAL for g in reducer.gradients)
    return reducer.passes > 0 and any(is_local)


def _align(group: sync.ReducerGroup, last: int, unfinished: list[Reducer]) -> None:
    alive = {r: found for r in group.reducers if (found := controllers[r]()) is not None}
    own = {group.key(r): (r.steps, r.syncs, r not in unfinished) for r in alive}
    given = exchange(own, _NAME, global_process_set)
    for key, (reducer, controller) in zip(own, alive.items(), strict=True):
        keys = {rank: sync.match(key, keys) for rank, keys in given.items()}
        progress = {rank: given[rank][key] for rank, key in keys.items() if key is not None}
        # One that some ranks lack has been dropped, and awaits the others' garbage collection.
        if len(progress) == len(given) and len(set(progress.values())) > 1:
            source = max(progress, key=lambda rank: (progress[rank], rank == last))
            group.find(keys[source] or key)  # which tells this rank its number
            if len({steps for steps, _, _ in progress.values()}) > 1:
                _copy_optimizer(controller, source)
            _copy_counters(controller.verifier, source)
            if reducer.number is not None:
                _copy_gradients(group, reducer, source)
        reducer.steps = reducer.syncs = 0


def _copy_optimizer(controller: Controller, source: int) -> None:
    broadcast_parameters(controller.verifier.weights(), source)
    # With Adasum, the state follows each rank's own gradients.
    if controller.options.op != Adasum and (wrapper := controller.wrapper()) is not None:
        broadcast_optimizer_state(wrapper, source)


def _copy_counters(verifier: Verifier, source: int) -> None:
    scaler, check = verifier.scaler, verifier.check
    own = check.steps, None if scaler is None else scaler.state_dict()
    steps, scaler_state = broadcast_object(own, source, _NAME)
    if scaler is not None and scaler_state:
        scaler.load_state_dict(scaler_state)
    verifier.scaler_state = scaler_state if scaler is None else None
    if check.enabled:
        check.restart(steps)


def _copy_gradients(group: sync.ReducerGroup, reducer: Reducer, source: int) -> None:
    """The program may go on to step on them, or to add to them."""
    if global_process_set.rank() == source:
        reset_detectors(reducer.gradients)
        group.idle.missed.discard(reducer)
    else:
        reducer.forget_gradients()
        group.idle.missed.add(reducer)
    group.run(reducer, Stage.STEP, True)
    reducer.passes = 0
