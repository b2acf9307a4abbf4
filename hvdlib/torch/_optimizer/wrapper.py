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


# It goes before the optimizer's own class, in a new class of the same name.
class Wrapper(Optimizer):
    """The optimizer that `DistributedOptimizer` returns.

    It is also an instance of the original optimizer's class. It shares `state` and `param_groups`
    with the original, so a scheduler that holds the original keeps working.
    """

    state = _delegated("state")
    param_groups = _delegated("param_groups")

    _hvd_controller: Controller

    @property
    def backward_passes_per_step(self) -> int:
        """The number of backward passes that make up one reduction. You can assign to it."""
        return self._hvd_controller.reducer.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    @property
    def process_set(self) -> ProcessSet:
        """The ranks that share their gradients."""
        return self._hvd_controller.options.process_set

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Sets `backward_passes_per_step`, and starts counting passes from zero again."""
        reducer = self._hvd_controller.reducer
        reducer.passes_per_step, reducer.passes = checked_passes(passes), 0

    def synchronize(self) -> None:
        """Makes `.grad` hold the reduced gradient on every rank. All ranks must call it together.

        `backward()` and `step()` normally do this by themselves. Call it before you read or clip
        gradients that may still be local, or if a backward pass did not reach the model on every
        rank. It reduces only what has changed. With `op=Adasum` it does nothing.

        The program may write to `.grad` in any way: in place, by assignment, or through `.data` or
        NumPy. The result goes into the tensor that the program assigned or kept, so gradients may
        be views of a flat buffer. One that is kept past `zero_grad()` is never overwritten.

        With `op=Sum`, or while some ranks have missed a pass or called `join()`, it matters whether
        a write is an edit of the reduced gradient or a new local gradient. Values that differ
        between ranks after `zero_grad()` or `step()` count as local. So do values that replace,
        before the next `synchronize()`, a gradient that the program filled in itself, as with
        master weights after an overflow. These writes are ambiguous, and raise an error:

        - A change in place after `step()` that is the same on all ranks, unless another optimizer
          has yet to use the gradient.
        - A change between the steps of two optimizers that differs between ranks.
        - Values that are the same on all ranks and replace a reduced gradient that `zero_grad()`
          has discarded.
        - After `synchronize()` on gradients that the program filled in, a change before `step()`
          that differs between ranks, or a change before another `synchronize()` that does not.

        Raises:
            MismatchError: A write was ambiguous, and the gradients have been dropped. Or only some
                ranks have zeroed or removed all their reduced gradients.
        """
        self._hvd_controller.synchronize()

    def skip_synchronize(self) -> AbstractContextManager[None]:
        """Returns a context manager within which `step()` reduces nothing.

        Horovod scripts use it after `synchronize()`. hvdlib does not need it there.

        Raises:
            AssertionError: The optimizer has `op=Adasum`.
        """
        return self._hvd_controller.skipping()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Returns a context manager within which backward passes stay on this rank.

        Such passes may run on some ranks only, and count towards `backward_passes_per_step`. What
        they leave in `.grad` is reduced by the next pass outside the block, by `synchronize()` or
        by `step()`. Call `zero_grad()` to discard it instead.
        """
        before = {reducer: reducer.syncs_passes for reducer in self._hvd_controller.reducers()}
        for reducer in before:
            reducer.syncs_passes = False
        try:
            yield
        finally:
            for reducer, syncs_passes in before.items():
                reducer.syncs_passes = syncs_passes

    def detach(self) -> None:
        """Turns this into a plain optimizer for good. The call is local to this rank.

        Afterwards neither `backward()` nor `step()` communicates.
        """
        self._hvd_controller.detach()

    def step(self, closure: Closure | None = None, *args: Any, **kwargs: Any) -> Any:
        """Reduces any gradients that are still local, and runs the original optimizer's step.

        It also runs the replica check. All ranks must call it equally often.

        Args:
            closure: As in torch. The optimizer sees the reduced gradients and the reduced loss, so
                LBFGS works. `step` still returns this rank's own loss.

        Raises:
            DivergenceError: The ranks hold different weights or learning rates. After a late check
                of gradients on a GPU, its `gap` is NaN. Learning rates and a loss scale that lie on
                the GPU are compared in that check too, and reported one step later.
            MismatchError: See `synchronize`.
        """
        losses: list[tuple[Any, Any]] = []
        self._hvd_controller.before_step(digest_of_all if closure is None else digest_of_passes)
        if closure is not None:
            args = (functools.partial(self._hvd_controller.evaluate, closure, losses), *args)
        elif args:
            args = (None, *args)
        result = self._hvd_plain_step(*args, **kwargs)
        return next((own for own, common in losses if common is result), result)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Discards the gradients, local or reduced. It takes the original optimizer's arguments.

        Zeroing or removing all of the optimizer's gradients by hand counts as the same thing.
        """
        self._hvd_controller.before_zero_grad()
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a parameter group, as in torch. Its parameters need no names."""
        super().add_param_group(param_group)
        self._hvd_controller.reducer.refresh()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the state on this rank, as in torch, and starts counting passes from zero again."""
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
        """Does nothing, since `op=Adasum` combines the ranks' updates in `step()`."""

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
    """Wraps a torch optimizer so that it steps on the gradients of all ranks.

    Gradients are reduced during `backward()`, and `.grad` holds the result when that returns.
    `step()` reduces whatever is left, and verifies that the ranks hold the same weights. Every rank
    must start from the same weights, wrap the same optimizers in the same order, and call `step()`
    equally often. A parameter whose memory format differs between ranks is a `MismatchError`. Two
    threads in `backward()` through wrapped parameters at once are a `RuntimeError`.

    The optimizer may be made before `init`, and kept across `shutdown` and a new `init`. It pickles
    as the plain optimizer. A `deepcopy` stays distributed, so `detach()` a copy that only some
    ranks step. Optimizers that share a parameter need the same `op` and `process_set`.

    Args:
        optimizer: Any `torch.optim.Optimizer`. Its state and its schedulers carry on.
        named_parameters: `(name, parameter)` pairs for all of the optimizer's parameters, usually
            `model.named_parameters()`. Parameters are then matched across the ranks by name, and
            otherwise by position. Names may repeat between optimizers.
        compression: One of `Compression`, or your own compressor. It sees one gradient at a time.
        backward_passes_per_step: The gradients are reduced once in this many backward passes. The
            passes add up, and are not divided by their number.
        op: How the ranks' gradients are combined, usually `Average` or `Sum`. With `Adasum` no
            gradient is reduced. Each rank steps on its own gradients and keeps its own state, and
            Adasum combines the changes to each parameter.
        gradient_predivide_factor: Divides the gradients before the sum, and multiplies the result
            after it. It needs `op=Average`.
        num_groups: A deprecated spelling of `groups`.
        groups: A count, or lists of parameters. It is checked but has no effect, since gradients
            always travel in buckets.
        sparse_as_dense: Reduces sparse gradients as dense tensors instead of gathering their
            entries. `.grad` is sparse either way.
        process_set: The ranks that share their gradients. The other ranks train by themselves.

    Returns:
        An instance of the optimizer's class that also has `synchronize`, `skip_synchronize`,
        `no_sync`, `detach`, `set_backward_passes_per_step`, `backward_passes_per_step` and
        `process_set`.

    Raises:
        ValueError: An argument is invalid, or `named_parameters` repeats or lacks a name.
        NotImplementedError: `op` is `Adasum`, and `process_set` is not the global one.

    Example::

        optimizer = torch.optim.AdamW(model.parameters())
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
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
