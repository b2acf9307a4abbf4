"""`DistributedOptimizer`, which only tells its `Controller` what the program does."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hvdlib._core.compression import Compressor, NoCompression
from hvdlib._core.dispatch import Adasum, Average
from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib._core.reduce_options import ReduceOptions, checked_passes
from hvdlib.torch import _internals
from hvdlib.torch._broadcast.optimizer_state import NAMES_ATTRIBUTE
from hvdlib.torch._optimizer.buckets import start_allreduce
from hvdlib.torch._optimizer.controller import (
    Controller,
    controller_of,
    digest_of_all,
    digest_of_nothing,
    digest_of_passes,
)
from hvdlib.torch._optimizer.parameters import checked_names

Closure = Callable[[], Any]
_SHARED = ("state", "param_groups")


def _delegated(name: str) -> Any:
    return property(
        operator.attrgetter(f"_hvd_controller.original.{name}"),
        lambda self, value: setattr(self._hvd_controller.original, name, value),
    )


class Wrapper(Optimizer):
    """Goes before the optimizer's own class in a new one of the same name.

    `state` and `param_groups` stay with the original, which a scheduler may hold.
    """

    state = _delegated("state")
    param_groups = _delegated("param_groups")

    _hvd_controller: Controller

    @property
    def backward_passes_per_step(self) -> int:
        return self._hvd_controller.reducer.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    @property
    def process_set(self) -> ProcessSet:
        return self._hvd_controller.options.process_set

    def set_backward_passes_per_step(self, passes: int) -> None:
        reducer = self._hvd_controller.reducer
        reducer.passes_per_step, reducer.passes = checked_passes(passes), 0

    def synchronize(self) -> None:
        """Makes `.grad` the reduced gradient on every rank. It reduces only what has changed."""
        self._hvd_controller.synchronize()

    def skip_synchronize(self) -> AbstractContextManager[None]:
        """Within it, step() reduces nothing. It is never needed after synchronize()."""
        return self._hvd_controller.skipping()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes within it stay on this rank. What they leave in `.grad` is reduced by
        the next pass outside it, by synchronize() or by step()."""
        before = {reducer: reducer.syncs_passes for reducer in self._hvd_controller.reducers()}
        for reducer in before:
            reducer.syncs_passes = False
        try:
            yield
        finally:
            for reducer, syncs_passes in before.items():
                reducer.syncs_passes = syncs_passes

    def detach(self) -> None:
        """Makes it a plain optimizer for good: neither backward() nor step() communicates."""
        self._hvd_controller.detach()

    def step(self, closure: Closure | None = None, *args: Any, **kwargs: Any) -> Any:
        losses: list[tuple[Any, Any]] = []
        self._hvd_controller.before_step(digest_of_all if closure is None else digest_of_passes)
        if closure is not None:
            args = (functools.partial(self._hvd_controller.evaluate, closure, losses), *args)
        elif args:
            args = (None, *args)
        result = self._hvd_plain_step(*args, **kwargs)
        return next((own for own, common in losses if common is result), result)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._hvd_controller.before_zero_grad()
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._hvd_controller.reducer.refresh()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._hvd_controller.reducer.passes = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        shared = {key: state[key] for key in _SHARED if key in state}
        vars(self._hvd_controller.original).update(shared)
        super().__setstate__(state)
        for key in shared:
            del vars(self)[key]

    def __reduce__(self) -> tuple[Any, ...]:
        # As the plain optimizer, so that a checkpoint loads without hvdlib.
        return object.__new__, (type(self._hvd_controller.original),), self.__getstate__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Optimizer:
        controller = self._hvd_controller
        plain = object.__new__(type(controller.original))
        plain.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        passes = self.backward_passes_per_step
        options = replace(controller.options, backward_passes_per_step=passes)
        wrapper = _wrap(plain, options, copy.deepcopy(controller.names, memo), is_copy=True)
        if controller.is_detached:
            wrapper.detach()
        return wrapper

    def _hvd_plain_step(self, *args: Any, **kwargs: Any) -> Any:
        controller = self._hvd_controller
        _internals.note_stepped(controller.original)
        controller.is_stepping, controller.is_bypassed = True, False
        try:
            result = super().step(*args, **kwargs)
        finally:
            controller.is_stepping = False
        controller.after_step()
        return result


class _AdasumWrapper(Wrapper):
    """Each rank steps on its own gradients, and Adasum combines the changes to each parameter."""

    def synchronize(self) -> None:
        """Does nothing."""

    def skip_synchronize(self) -> AbstractContextManager[None]:
        raise AssertionError("op=Adasum combines the ranks' updates in step(), and cannot skip it")

    def step(self, *args: Any, **kwargs: Any) -> Any:
        controller = self._hvd_controller
        if not controller.has_peers:
            return self._hvd_plain_step(*args, **kwargs)
        controller.before_step(digest_of_nothing)
        parameters = [p.detach() for _, p in controller.verifier.weights() if p.requires_grad]
        starts = [parameter.clone() for parameter in parameters]
        result = self._hvd_plain_step(*args, **kwargs)
        changes = [parameter - start for parameter, start in zip(parameters, starts, strict=True)]
        # Should the reduction fail, the ranks are left with equal weights.
        for parameter, start in zip(parameters, starts, strict=True):
            parameter.copy_(start)
        start_allreduce(controller.options, changes, "Adasum of an optimizer's updates").wait()
        for parameter, change in zip(parameters, changes, strict=True):
            parameter.add_(change)
        return result


# The plain optimizer's step() runs the step hooks, and these must not run them again.
_internals.exempt_from_step_hooks(Wrapper.step)
_internals.exempt_from_step_hooks(_AdasumWrapper.step)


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
    hold the same weights. Parameters are matched by `named_parameters`, or else by position.
    `groups` and `num_groups` are checked but have no effect: gradients always travel in buckets.
    Ranks outside `process_set` train by themselves.
    """
    _internals.require()
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer)}")
    options = ReduceOptions.checked(
        lambda member: id(member) if isinstance(member, Tensor) else None,
        op=op,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        num_groups=num_groups,
        groups=groups,
        process_set=process_set,
        backward_passes_per_step=backward_passes_per_step,
    )
    names = checked_names(optimizer, named_parameters)
    if isinstance(optimizer, Wrapper) and (controller := controller_of(optimizer)) is not None:
        optimizer = controller.original
    return _wrap(optimizer, options, names, is_copy=False)


def _wrap(
    optimizer: Optimizer, options: ReduceOptions, names: dict[Tensor, str], is_copy: bool
) -> Wrapper:
    base: type = type(optimizer)
    wrapper: Wrapper = object.__new__(
        _subclass(_AdasumWrapper if options.op == Adasum else Wrapper, base)
    )
    # A scheduler leaves a `step` on the instance, which would step the original.
    vars(wrapper).update({k: v for k, v in vars(optimizer).items() if k not in (*_SHARED, "step")})
    vars(wrapper)[NAMES_ATTRIBUTE] = names
    Controller(wrapper, optimizer, options, names, is_copy)  # which attaches itself
    return wrapper


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {"__module__": "hvdlib.torch"})
