"""`DistributedOptimizer`, which only tells the reducer what the program does."""

from __future__ import annotations

import copy
import functools
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvdlib._core.compression import Compressor, NoCompression
from hvdlib._core.dispatch import Adasum, Average, Max
from hvdlib._core.process_set import ProcessSet, global_process_set, has_peers
from hvdlib._core.runtime import current_runtime
from hvdlib._core.warnings import warn_caller
from hvdlib._errors import HorovodInternalError
from hvdlib.torch import _internals
from hvdlib.torch._collectives import allreduce_
from hvdlib.torch._optimizer import backward, registry, replica_check, sync
from hvdlib.torch._optimizer.gradient import IN_FLIGHT
from hvdlib.torch._optimizer.options import (
    Options,
    PendingAllreduce,
    check_groups,
    checked_names,
    checked_passes,
    parameters_of,
)
from hvdlib.torch._optimizer.parameters import Parameters, note_step, survey
from hvdlib.torch._optimizer.reducer import Reducer
from hvdlib.torch._optimizer.report import Stage
from hvdlib.torch._tensors import uncompiled

Closure = Callable[[], Any]
_SHARED = ("state", "param_groups")


def _delegated(name: str) -> Any:
    return property(
        lambda self: getattr(self._hvd_original, name),
        lambda self, value: setattr(self._hvd_original, name, value),
    )


class Wrapper(Optimizer):
    """Goes before the optimizer's own class in a new one of the same name.

    `state` and `param_groups` stay with the original, which a scheduler may hold.
    """

    state = _delegated("state")
    param_groups = _delegated("param_groups")

    def _hvd_start(self, original: Optimizer, options: Options, passes: int, is_copy: bool) -> None:
        """Takes the place of `__init__`."""
        self._hvd_original, self._hvd_options = original, options
        self._hvd_is_skipping = self._hvd_is_detached = self._hvd_has_warned = False
        self._hvd_is_stepping = self._hvd_is_bypassed = False
        # With Adasum, no gradient is reduced.
        hooks = backward.before_gradient, backward.after_gradient
        parameters = Parameters(None if options.op == Adasum else original, options.names, hooks)
        self._hvd_reducer = reducer = Reducer(parameters, options, passes)
        self._hvd_verifier = replica_check.Verifier(original, options)
        replica_check.verifiers[reducer] = self._hvd_verifier
        registry.register(reducer, self)
        reducer.refresh()
        sync.group_of(options.process_set).enrol(reducer, is_copy)

    @property
    def backward_passes_per_step(self) -> int:
        return self._hvd_reducer.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    @property
    def process_set(self) -> ProcessSet:
        return self._hvd_options.process_set

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._hvd_reducer.passes_per_step, self._hvd_reducer.passes = checked_passes(passes), 0

    def synchronize(self) -> None:
        """Makes `.grad` the reduced gradient on every rank. It reduces only what has changed."""
        self._hvd_sync(Stage.SYNCHRONIZE, _survey_all)

    def skip_synchronize(self) -> AbstractContextManager[None]:
        """Within it, step() reduces nothing. It is never needed after synchronize()."""
        return self._hvd_skipping()

    @contextmanager
    def _hvd_skipping(self) -> Iterator[None]:
        before, self._hvd_is_skipping = self._hvd_is_skipping, True
        try:
            yield
        finally:
            self._hvd_is_skipping = before

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes within it stay on this rank. What they leave in `.grad` is reduced by
        the next pass outside it, by synchronize() or by step()."""
        before = {reducer: reducer.syncs_passes for reducer in self._hvd_reducers()}
        for reducer in before:
            reducer.syncs_passes = False
        try:
            yield
        finally:
            for reducer, syncs_passes in before.items():
                reducer.syncs_passes = syncs_passes

    def detach(self) -> None:
        """Makes it a plain optimizer for good: neither backward() nor step() communicates."""
        self._hvd_reducers()
        self._hvd_is_detached = True
        self._hvd_reducer.parameters.release(self._hvd_reducer)
        self._hvd_reducer.refresh()
        sync.group_of(self.process_set).remove(self._hvd_reducer)

    def step(self, closure: Closure | None = None, *args: Any, **kwargs: Any) -> Any:
        losses: list[tuple[Any, Any]] = []
        self._hvd_before_step(_survey_all if closure is None else _survey_passes)
        if closure is not None:
            args = (functools.partial(self._hvd_evaluate, closure, losses), *args)
        elif args:
            args = (None, *args)
        result = self._hvd_step(*args, **kwargs)
        return next((own for own, common in losses if common is result), result)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._hvd_before_zero_grad()
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._hvd_reducer.refresh()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._hvd_reducer.passes = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        shared = {key: state[key] for key in _SHARED if key in state}
        vars(self._hvd_original).update(shared)
        super().__setstate__(state)
        for key in shared:
            del vars(self)[key]

    def __reduce__(self) -> tuple[Any, ...]:
        # As the plain optimizer, so that a checkpoint loads without hvdlib.
        return object.__new__, (type(self._hvd_original),), self.__getstate__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Optimizer:
        plain = object.__new__(type(self._hvd_original))
        plain.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        options = replace(self._hvd_options, names=copy.deepcopy(self._hvd_options.names, memo))
        wrapper = _wrap(plain, options, self.backward_passes_per_step, is_copy=True)
        if self._hvd_is_detached:
            wrapper.detach()
        return wrapper

    @property
    def _hvd_has_peers(self) -> bool:
        return not self._hvd_is_detached and has_peers(self.process_set)

    def _hvd_reducers(self) -> list[Reducer]:
        reducers = self._hvd_reducer.refresh()
        for reducer in reducers:
            sync.recover(reducer)
        return reducers

    @uncompiled
    def _hvd_sync(self, stage: Stage, how: Callable[..., int | None], note: object = None) -> Any:
        if not self._hvd_has_peers:
            return None
        reducers = self._hvd_reducers()
        for other in (reducer.options for reducer in reducers):
            if other.op != self._hvd_options.op or other.process_set is not self.process_set:
                raise ValueError(
                    "two DistributedOptimizers share a parameter, but differ in op or process_set, "
                    "and it has only one gradient; detach() the one that is no longer used"
                )
        was_edited = not self._hvd_has_warned and any(map(_has_edited_window, reducers))
        notes = sync.group_of(self.process_set).sync(reducers, stage, lambda r: how(r, stage), note)
        for reducer in reducers:
            reducer.syncs += 1
        if was_edited:
            self._hvd_has_warned = True
            warn_caller(
                "gradients were changed in place, as by clipping, before they were reduced: this "
                "rank ran fewer than backward_passes_per_step passes. Call synchronize() first"
            )
        return notes

    @uncompiled
    def _hvd_before_step(self, how: Callable[..., int | None]) -> None:
        if not self._hvd_has_peers:
            return
        group = sync.group_of(self.process_set)
        group.follow_binding(self.process_set)
        if self._hvd_is_skipping and current_runtime().settings.replica_check == "off":
            return
        step = self._hvd_verifier.announce(group.key(self._hvd_reducer))
        how = _survey_nothing if self._hvd_is_skipping else how
        try:
            replica_check.verify(
                self._hvd_verifier.check, group, self._hvd_sync(Stage.STEP, how, step)
            )
        except HorovodInternalError:
            self._hvd_abandon_step(at_once=False)
            raise

    def _hvd_step(self, *args: Any, **kwargs: Any) -> Any:
        vars(self._hvd_original)["_opt_called"] = True  # or its scheduler warns of a missed step
        self._hvd_is_stepping, self._hvd_is_bypassed = True, False
        try:
            result = super().step(*args, **kwargs)
        finally:
            self._hvd_is_stepping = False
        self._hvd_after_step()
        return result

    @uncompiled
    def _hvd_after_step(self) -> None:
        self._hvd_verifier.check.steps += 1
        self._hvd_reducer.steps += 1
        for reducer in self._hvd_reducer.refresh():
            reducer.passes = 0
        note_step(self._hvd_reducer.parameters, is_exact=self._hvd_options.op != Average)

    def _hvd_after_bypass(self) -> None:
        """Another optimizer has stepped in its place, as in SAM. The replica check follows that."""
        self._hvd_is_bypassed = False
        self._hvd_reducer.steps += 1
        if (check := self._hvd_verifier.check).enabled:
            check.steps += 1
            with self._hvd_skipping():
                self._hvd_before_step(_survey_nothing)

    @uncompiled
    def _hvd_before_zero_grad(self) -> None:
        for reducer in self._hvd_reducers():
            reducer.passes = 0
            reducer.begin_step()
        sync.group_of(self.process_set).absence.forget_postponed()
        for gradient in self._hvd_reducer.parameters:
            if gradient.state is not IN_FLIGHT:  # as it may be if a hook calls this
                gradient.clear()

    def _hvd_evaluate(self, closure: Closure, losses: list[tuple[Any, Any]]) -> Any:
        """An optimizer such as LBFGS decides by the loss, so all ranks must show it the same."""
        loss = closure()
        if self._hvd_is_skipping or not self._hvd_has_peers:
            return loss
        self._hvd_sync(Stage.STEP, _survey_all)
        is_tensor = isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()
        value = loss.item() if is_tensor else loss if isinstance(loss, numbers.Real) else None
        total = torch.tensor(float(value or 0), dtype=torch.float64, device="cpu")
        op = self._hvd_options.op
        allreduce_(total, name="loss of a closure", op=op, process_set=self.process_set)
        if value is None:
            return loss
        common = torch.full_like(loss, total.item()) if is_tensor else total.item()
        losses.append((loss, common))
        return common

    def _hvd_before_unscaling(self) -> None:
        """GradScaler may skip step(), so this is the last moment for a reduction that is due."""
        try:
            self._hvd_sync(Stage.SYNCHRONIZE, _survey_all)
        except HorovodInternalError:
            self._hvd_abandon_step(at_once=False)
            raise

    def _hvd_abandon_step(self, at_once: bool = True) -> None:
        """A GradScaler would take the next gradients for unscaled already. Until there are such,
        the program may still try this step again."""
        _internals.forget_fused_scale(self)
        if (scaler := self._hvd_verifier.scaler) is not None:
            self._hvd_reducer.on_next_step = functools.partial(_internals.forget_unscaling, scaler)
        if at_once:
            self._hvd_reducer.begin_step()


class _AdasumWrapper(Wrapper):
    """Each rank steps on its own gradients, and Adasum combines the changes to each parameter."""

    def synchronize(self) -> None:
        """Does nothing."""

    def skip_synchronize(self) -> AbstractContextManager[None]:
        raise AssertionError("op=Adasum combines the ranks' updates in step(), and cannot skip it")

    def _hvd_before_unscaling(self) -> None:
        """Spreads an overflow, so that all ranks skip the step."""
        if not self._hvd_has_peers:
            return
        gradients = (p.grad for p in parameters_of(self._hvd_original) if p.grad is not None)
        values = [g._values() if g.is_sparse else g for g in gradients]
        overflow = torch.tensor(any(not v.isfinite().all() for v in values), device="cpu")
        if allreduce_(overflow.int(), name="overflow before Adasum", op=Max):
            for value in values:
                value.detach().fill_(math.inf)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        if not self._hvd_has_peers:
            return self._hvd_step(*args, **kwargs)
        self._hvd_before_step(_survey_nothing)
        parameters = [p.detach() for _, p in self._hvd_verifier.weights() if p.requires_grad]
        starts = [parameter.clone() for parameter in parameters]
        result = self._hvd_step(*args, **kwargs)
        changes = [parameter - start for parameter, start in zip(parameters, starts, strict=True)]
        # Should the reduction fail, the ranks are left with equal weights.
        for parameter, start in zip(parameters, starts, strict=True):
            parameter.copy_(start)
        PendingAllreduce(self._hvd_options, changes, "Adasum of an optimizer's updates").wait()
        for parameter, change in zip(parameters, changes, strict=True):
            parameter.add_(change)
        return result


# The optimizer's own step() runs the step hooks. Unless told so, torch would add them here too.
vars(Wrapper.step)["hooked"] = vars(_AdasumWrapper.step)["hooked"] = True


def _survey_all(reducer: Reducer, stage: Stage) -> int | None:
    return survey(reducer.gradients, stage)


def _survey_passes(reducer: Reducer, _: Stage) -> int | None:
    """Before a closure runs, which will replace what an earlier step has left."""
    return None if reducer.passes else 0


def _survey_nothing(*_: object) -> int:
    return 0


def _has_edited_window(reducer: Reducer) -> bool:
    return reducer.is_window_short and any(
        gradient.observe() is not None and gradient.was_surely_edited_locally
        for gradient in reducer.gradients
    )


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = NoCompression,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Wrapper:
    """An optimizer that steps on the gradients of all ranks, combined by `op`.

    They are reduced during every `backward_passes_per_step`-th backward pass, and `.grad` holds
    the result when that returns. `step()` reduces whatever is left, and verifies that the ranks
    hold the same weights. With `named_parameters` they pair by name, and otherwise by position.
    `groups` and `num_groups` are checked but have no effect: gradients always travel in buckets.
    Ranks outside `process_set` train alone.
    """
    _internals.require()
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer)}")
    if num_groups != 0:
        warnings.warn("num_groups is deprecated; use groups", DeprecationWarning, stacklevel=2)
    check_groups(num_groups or None if groups is None else groups)
    names = checked_names(optimizer, named_parameters)
    options = Options(
        process_set, op, compression, gradient_predivide_factor, sparse_as_dense, names
    )
    if isinstance(optimizer, Wrapper):
        optimizer = optimizer._hvd_original
    return _wrap(optimizer, options, checked_passes(backward_passes_per_step), is_copy=False)


def _wrap(optimizer: Optimizer, options: Options, passes: int, is_copy: bool) -> Wrapper:
    base: type = type(optimizer)
    wrapper: Wrapper = object.__new__(
        _subclass(_AdasumWrapper if options.op == Adasum else Wrapper, base)
    )
    # A scheduler leaves a `step` on the instance, which would step the original.
    vars(wrapper).update({k: v for k, v in vars(optimizer).items() if k not in (*_SHARED, "step")})
    wrapper._hvd_start(optimizer, options, passes, is_copy)
    return wrapper


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {"__module__": "hvdlib.torch"})
