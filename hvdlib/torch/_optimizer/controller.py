"""What a `DistributedOptimizer` does around the plain optimizer's `step()` and `zero_grad()`."""

from __future__ import annotations

import functools
import math
import numbers
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from hvdlib._core.dispatch import Adasum, Average, Max
from hvdlib._core.process_set import binding_of, has_peers
from hvdlib._core.reduce_options import ReduceOptions
from hvdlib._core.runtime import current_runtime
from hvdlib._core.warnings import warn_caller
from hvdlib._errors import HorovodInternalError
from hvdlib._settings import ReplicaCheckMode
from hvdlib.torch import _internals
from hvdlib.torch._broadcast.optimizer_state import parameters_of
from hvdlib.torch._collectives import allreduce_
from hvdlib.torch._optimizer import backward, replica_check, sync
from hvdlib.torch._optimizer.gradient import PENDING
from hvdlib.torch._optimizer.parameters import Parameters, digest_changes, note_step
from hvdlib.torch._optimizer.reducer import Reducer
from hvdlib.torch._optimizer.report import Stage
from hvdlib.torch._tensors import uncompiled

# As `sync.Digest`, for a given stage.
_Digest = Callable[[Reducer, Stage], int | None]
_ATTRIBUTE = "_hvd_controller"

# Those of the live wrappers, oldest first.
controllers: weakref.WeakKeyDictionary[Reducer, weakref.ref[Controller]] = (
    weakref.WeakKeyDictionary()
)


def controller_of(optimizer: object) -> Controller | None:
    """None unless it is a wrapper itself."""
    return getattr(optimizer, "__dict__", {}).get(_ATTRIBUTE)


class Controller:
    """All the state of one wrapper, and only the wrapper keeps it alive."""

    def __init__(
        self,
        wrapper: Optimizer,
        original: Optimizer,
        options: ReduceOptions,
        names: dict[Tensor, str],
        is_copy: bool,
    ) -> None:
        vars(wrapper)[_ATTRIBUTE] = self
        self.wrapper = weakref.ref(wrapper)
        self.original, self.options, self.names = original, options, names
        self.is_detached = False
        self.is_stepping = False  # within the plain step()
        self.is_bypassed = False  # within the step() of another optimizer on the same groups
        self._is_skipping = self._has_warned = False
        # With Adasum, no gradient is reduced.
        hooks = backward.before_gradient, backward.after_gradient
        parameters = Parameters(None if options.op == Adasum else original, names, hooks)
        self.reducer = Reducer(parameters, options)
        self.verifier = replica_check.Verifier(original, options, names)
        self.reducer.verifier = self.verifier
        _watch_torch()
        controllers[self.reducer] = weakref.ref(self)
        self.reducer.refresh()
        sync.group_of(options.process_set).add(self.reducer, is_copy)

    @property
    def has_peers(self) -> bool:
        return not self.is_detached and has_peers(self.options.process_set)

    def reducers(self) -> list[Reducer]:
        """Its own, and those of newer optimizers that have taken over some of its parameters."""
        reducers = self.reducer.refresh()
        for reducer in reducers:
            sync.recover(reducer)
        return reducers

    def detach(self) -> None:
        self.reducers()
        self.is_detached = True
        self.reducer.late_check.restart()
        self.reducer.parameters.release(self.reducer)
        self.reducer.refresh()
        sync.group_of(self.options.process_set).remove(self.reducer)

    @contextmanager
    def skipping(self) -> Iterator[None]:
        before, self._is_skipping = self._is_skipping, True
        try:
            yield
        finally:
            self._is_skipping = before

    def synchronize(self) -> None:
        self._sync(Stage.SYNCHRONIZE, digest_of_all)

    @uncompiled
    def _sync(self, stage: Stage, digest: _Digest, note: object = None) -> Any:
        if not self.has_peers:
            return None
        reducers, process_set = self.reducers(), self.options.process_set
        for other in (reducer.options for reducer in reducers):
            if other.op != self.options.op or other.process_set is not process_set:
                raise ValueError(
                    "two DistributedOptimizers share a parameter, but differ in op or process_set, "
                    "and it has only one gradient; detach() the one that is no longer used"
                )
        was_edited = not self._has_warned and any(map(_has_edited_window, reducers))
        notes = sync.group_of(process_set).sync(reducers, stage, lambda r: digest(r, stage), note)
        for reducer in reducers:
            reducer.syncs += 1
        if was_edited:
            self._has_warned = True
            warn_caller(
                "gradients were changed in place, as by clipping, before they were reduced: this "
                "rank ran fewer than backward_passes_per_step passes. Call synchronize() first"
            )
        return notes

    @uncompiled
    def before_step(self, digest: _Digest) -> None:
        """Reduces what `digest` shows to need it, and runs the replica check."""
        if not self.has_peers:
            return
        group = sync.group_of(self.options.process_set)
        group.follow_binding(self.options.process_set)
        if self._is_skipping and current_runtime().settings.replica_check is ReplicaCheckMode.OFF:
            return
        step = self.verifier.describe_step(group.key(self.reducer), self.reducer.late_check.is_late)
        digest = digest_of_nothing if self._is_skipping else digest
        try:
            replica_check.verify(self.verifier, group, self._sync(Stage.STEP, digest, step))
        except HorovodInternalError:
            self.abandon_step(at_once=False)
            raise

    @uncompiled
    def after_step(self) -> None:
        self.verifier.check.steps += 1
        self.reducer.steps += 1
        for reducer in self.reducer.refresh():
            reducer.passes = 0
        steady, is_exact = self.reducer.steady, self.options.op != Average
        if steady is None or not steady.native.note_step(is_exact):
            note_step(self.reducer.parameters, is_exact)

    def after_bypass(self) -> None:
        """Another optimizer has stepped instead, as in SAM. The replica check follows that."""
        self.is_bypassed = False
        self.reducer.steps += 1
        if (check := self.verifier.check).enabled:
            check.steps += 1
            with self.skipping():
                self.before_step(digest_of_nothing)

    @uncompiled
    def before_zero_grad(self) -> None:
        for reducer in self.reducers():
            reducer.passes = 0
            reducer.begin_step()
        sync.group_of(self.options.process_set).idle.forget_postponed()
        if (steady := self.reducer.steady) is not None and steady.native.clear():
            return
        for gradient in self.reducer.parameters:
            if gradient.state is not PENDING:  # as it may be if a hook calls this
                gradient.clear()

    def evaluate(self, closure: Callable[[], Any], losses: list[tuple[Any, Any]]) -> Any:
        """An optimizer such as LBFGS decides by the loss, so all ranks must show it the same.

        `losses` gets this rank's loss, and the reduced one that is returned.
        """
        loss = closure()
        if self._is_skipping or not self.has_peers:
            return loss
        self._sync(Stage.STEP, digest_of_all)
        is_tensor = isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()
        value = loss.item() if is_tensor else loss if isinstance(loss, numbers.Real) else None
        reduced = torch.tensor(float(value or 0), dtype=torch.float64, device="cpu")
        op, process_set = self.options.op, self.options.process_set
        allreduce_(reduced, name="loss of a closure", op=op, process_set=process_set)
        if value is None:
            return loss
        common = torch.full_like(loss, reduced.item()) if is_tensor else reduced.item()
        losses.append((loss, common))
        return common

    def before_unscaling(self) -> None:
        """GradScaler may skip step(), so this is the last moment for a reduction that is due."""
        if self.options.op == Adasum:
            self._spread_overflow()
            return
        try:
            self.synchronize()
        except HorovodInternalError:
            self.abandon_step(at_once=False)
            raise

    def _spread_overflow(self) -> None:
        """Where gradients stay local, all ranks must still skip the same steps."""
        if not self.has_peers:
            return
        gradients = (p.grad for p in parameters_of(self.original) if p.grad is not None)
        values = [_internals.sparse_values(g) if g.is_sparse else g for g in gradients]
        overflow = torch.tensor(any(not v.isfinite().all() for v in values), device="cpu")
        if allreduce_(overflow.int(), name="overflow before Adasum", op=Max):
            for value in values:
                value.detach().fill_(math.inf)

    def abandon_step(self, at_once: bool = True) -> None:
        """A GradScaler would take the next gradients for unscaled already. Until there are such,
        the program may still try this step again."""
        if (wrapper := self.wrapper()) is not None:
            _internals.forget_fused_scale(wrapper)
        if (scaler := self.verifier.scaler) is not None:
            self.reducer.on_next_step = functools.partial(_internals.forget_unscaling, scaler)
        if at_once:
            self.reducer.begin_step()


def digest_of_all(reducer: Reducer, stage: Stage) -> int | None:
    if reducer.steady is None and reducer.uses_gpu:
        return reducer.late_check.digest(reducer.gradients, stage, reducer.verifier.rates_on_gpu())
    parts = None if reducer.steady is None else reducer.steady.native.digest_changes()
    return digest_changes(reducer.gradients, stage) if parts is None else hash(parts)


def digest_of_passes(reducer: Reducer, _: Stage) -> int | None:
    """Before a closure runs, which will replace what an earlier step has left."""
    return None if reducer.passes else 0


def digest_of_nothing(*_: object) -> int:
    return 0


def _has_edited_window(reducer: Reducer) -> bool:
    return reducer.is_window_short and any(
        gradient.observe() is not None and gradient.was_surely_edited_locally
        for gradient in reducer.gradients
    )


@functools.cache
def _watch_torch() -> None:
    """For the calls that a program makes to other objects than the wrapper."""
    _internals.on_unscale.append(_before_unscaling)
    register_optimizer_step_pre_hook(_before_any_step)
    register_optimizer_step_post_hook(_after_any_step)


def _responsible_for(optimizer: Any) -> Controller | None:
    """Its own, or that of the newest wrapper that shares its groups. None after shutdown()."""
    groups = getattr(optimizer, "param_groups", None)
    alive = [found for reference in controllers.values() if (found := reference()) is not None]
    sharing = [found for found in alive if found.original.param_groups is groups]
    found = next((c for c in sharing if c.wrapper() is optimizer), sharing[-1] if sharing else None)
    return (
        found if found is not None and binding_of(found.options.process_set) is not None else None
    )


def _before_unscaling(scaler: Any, optimizer: Any) -> None:
    if (controller := _responsible_for(optimizer)) is not None:
        controller.verifier.note_scaler(scaler)
        controller.before_unscaling()


def _bypassed_by(optimizer: Any) -> Controller | None:
    is_other = not is_compiling() and _ATTRIBUTE not in vars(optimizer)
    return _responsible_for(optimizer) if is_other else None


def _before_any_step(optimizer: Any, *_: object) -> None:
    if (controller := _bypassed_by(optimizer)) is not None:
        controller.is_bypassed = not controller.is_stepping


def _after_any_step(optimizer: Any, *_: object) -> None:
    if (controller := _bypassed_by(optimizer)) is not None and controller.is_bypassed:
        controller.after_bypass()
