"""`DistributedOptimizer`."""

from __future__ import annotations

import copy
import functools
import math
import numbers
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvdlib._calls import Adasum, Average, Max, Min, Product, Sum
from hvdlib._compression import Compressor, NoCompression
from hvdlib._process_set import ProcessSet, global_process_set, has_peers, unusable
from hvdlib.torch import _internals, _meetings
from hvdlib.torch._buckets import Recipe
from hvdlib.torch._collectives import allreduce_
from hvdlib.torch._internals import UNSCALE
from hvdlib.torch._reducer import Reducer
from hvdlib.torch._tensors import untraced

Closure = Callable[[], Any]


@dataclass(frozen=True)
class _Options:
    recipe: Recipe
    names: dict[Tensor, str]
    passes_per_step: int


class Wrapper(Optimizer):
    """Goes before the optimizer's own class in a new one of the same name.

    `state` and `param_groups` stay with the original, which a scheduler may hold.
    """

    _hvd_original: Optimizer
    _hvd_options: _Options
    _hvd_scaler: object = None  # The GradScaler that last unscaled its gradients.

    def _hvd_start(self) -> None:
        """Takes the place of `__init__`."""

    @property
    def state(self) -> Any:
        return self._hvd_original.state

    @state.setter
    def state(self, state: Any) -> None:
        self._hvd_original.state = state

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        # GradScaler tells an optimizer nothing before it looks for overflows, and may then skip
        # step(). This is the last moment at which a rank can take part in a reduction that is due.
        if not torch.compiler.is_compiling() and sys._getframe(1).f_code.co_name == UNSCALE:
            self._hvd_scaler = sys._getframe(1).f_locals.get("self")
            self._hvd_before_unscaling()
        return self._hvd_original.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._hvd_original.param_groups = groups

    @property
    def backward_passes_per_step(self) -> int:
        return self._hvd_options.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    @property
    def process_set(self) -> ProcessSet:
        return self._hvd_options.recipe.process_set

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._hvd_options = replace(self._hvd_options, passes_per_step=_checked_passes(passes))

    def synchronize(self) -> None:
        """Makes `.grad` the reduced gradient on every rank. It reduces nothing twice."""

    def _hvd_before_unscaling(self) -> None:
        self.synchronize()

    def _hvd_abandon_step(self) -> None:
        if self._hvd_scaler is not None:
            _internals.forget_unscaling(self._hvd_scaler, self)

    def skip_synchronize(self) -> AbstractContextManager[None]:
        raise AssertionError("op=Adasum combines the ranks' updates in step(), and cannot skip it")

    def __setstate__(self, state: dict[str, Any]) -> None:
        shared = {key: state[key] for key in _SHARED if key in state}
        vars(self._hvd_original).update(shared)
        super().__setstate__(state)
        for key in shared:
            del vars(self)[key]

    def __reduce__(self) -> tuple[Any, ...]:
        # As the plain optimizer, so that a checkpoint loads without hvdlib.
        return object.__new__, (type(self._hvd_original),), self.__getstate__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Wrapper:
        plain = object.__new__(type(self._hvd_original))
        plain.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        names = copy.deepcopy(self._hvd_options.names, memo)
        return _wrap(plain, replace(self._hvd_options, names=names))

    def _hvd_step(self, *args: Any, **kwargs: Any) -> Any:
        vars(self._hvd_original)["_opt_called"] = True  # or its scheduler warns of a missed step
        return super().step(*args, **kwargs)


_SHARED = ("state", "param_groups")


class _GradientWrapper(Wrapper):
    def _hvd_start(self) -> None:
        options = self._hvd_options
        parameters = functools.partial(_parameters, weakref.proxy(self._hvd_original))
        self._hvd_skipping = False
        self._hvd_reducer = Reducer(
            parameters,
            options.names,
            options.recipe,
            options.passes_per_step,
            _meetings.on_gradient,
        )
        _meetings.enrol(self._hvd_reducer)

    def set_backward_passes_per_step(self, passes: int) -> None:
        super().set_backward_passes_per_step(passes)
        self._hvd_reducer.passes_per_step, self._hvd_reducer.passes = passes, 0

    def synchronize(self) -> None:
        self._hvd_meet(_meetings.SYNCHRONIZE)

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Within it, step() does not communicate. It is never needed after synchronize()."""
        before, self._hvd_skipping = self._hvd_skipping, True
        try:
            yield
        finally:
            self._hvd_skipping = before

    def step(self, closure: Closure | None = None, *args: Any, **kwargs: Any) -> Any:
        losses: list[tuple[Any, Any]] = []
        if not self._hvd_skipping:
            self._hvd_meet(_meetings.STEP, only_from_backward=closure is not None)
        if closure is not None:
            args = (functools.partial(self._hvd_evaluate, closure, losses), *args)
        elif args:
            args = (None, *args)
        result = self._hvd_step(*args, **kwargs)
        for reducer in self._hvd_reducers():
            reducer.note_step(self._hvd_reducer)
        return next((own for own, common in losses if common is result), result)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        for reducer in self._hvd_reducers():
            reducer.note_zero_grad(self._hvd_reducer)
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._hvd_reducer.refresh()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._hvd_reducer.passes = 0

    def _hvd_reducers(self) -> list[Reducer]:
        if torch.compiler.is_compiling():
            return untraced(self._hvd_reducers)()
        reducers = self._hvd_reducer.refresh()
        for reducer in reducers:
            _meetings.recover(reducer)
        return reducers

    def _hvd_meet(self, stage: int, only_from_backward: bool = False) -> None:
        if torch.compiler.is_compiling():
            untraced(self._hvd_meet)(stage, only_from_backward)
            return
        _meetings.meet(
            self._hvd_reducers(),
            stage,
            lambda reducer: reducer.passes > 0 or (not only_from_backward and reducer.unreduced),
        )

    def _hvd_evaluate(self, closure: Closure, losses: list[tuple[Any, Any]]) -> Any:
        """An optimizer such as LBFGS decides by the loss, so all ranks must show it the same."""
        loss, recipe = closure(), self._hvd_options.recipe
        if self._hvd_skipping or not has_peers(recipe.process_set):
            return loss
        self._hvd_meet(_meetings.STEP)
        is_tensor = isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()
        value = loss.item() if is_tensor else loss if isinstance(loss, numbers.Real) else None
        total = torch.tensor(float(value or 0), dtype=torch.float64, device="cpu")
        allreduce_(total, name="loss of a closure", op=recipe.op, process_set=recipe.process_set)
        if value is None:
            return loss
        common = torch.full_like(loss, total.item()) if is_tensor else total.item()
        losses.append((loss, common))
        return common


class _AdasumWrapper(Wrapper):
    """Each rank steps on its own gradients, and Adasum combines the changes to each parameter."""

    def _hvd_before_unscaling(self) -> None:
        """Spreads an overflow, so that all ranks skip the step."""
        if not has_peers(self.process_set):
            return
        gradients = (p.grad for p in _parameters(self._hvd_original) if p.grad is not None)
        values = [g._values() if g.is_sparse else g for g in gradients]
        overflow = torch.tensor(any(not v.isfinite().all() for v in values), device="cpu")
        if allreduce_(overflow.int(), name="overflow before Adasum", op=Max):
            for value in values:
                value.detach().fill_(math.inf)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        recipe = self._hvd_options.recipe
        if not has_peers(recipe.process_set):
            return self._hvd_step(*args, **kwargs)
        parameters = [p.detach() for p in _parameters(self) if p.requires_grad]
        starts = [parameter.clone() for parameter in parameters]
        result = self._hvd_step(*args, **kwargs)
        changes = [parameter - start for parameter, start in zip(parameters, starts, strict=True)]
        # Should the reduction fail, the ranks are left with equal weights.
        for parameter, start in zip(parameters, starts, strict=True):
            parameter.copy_(start)
        recipe.start(changes, "Adasum of an optimizer's updates").wait()
        for parameter, change in zip(parameters, changes, strict=True):
            parameter.add_(change)
        return result


# The optimizer's own step() runs the step hooks. Unless told so, torch would add them here too.
vars(_GradientWrapper.step)["hooked"] = vars(_AdasumWrapper.step)["hooked"] = True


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
    the result when that returns. `step()` reduces whatever is left. `named_parameters` gives the
    names for messages. `groups` and `num_groups` are checked but have no effect: gradients always
    travel in buckets. Ranks outside `process_set` train alone.
    """
    _internals.require()
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer)}")
    if not isinstance(process_set, ProcessSet):
        raise unusable(process_set)
    if op not in (Average, Sum, Adasum, Min, Max, Product):
        raise ValueError(f"op must be Average, Sum, Adasum, Min, Max or Product, not {op!r}")
    if op == Adasum and process_set is not global_process_set:
        raise NotImplementedError("Adasum needs the global process set")
    if gradient_predivide_factor != 1 and op != Average:
        raise ValueError("gradient_predivide_factor needs op=Average")
    if not 0 < gradient_predivide_factor < math.inf:
        raise ValueError(f"gradient_predivide_factor must be positive: {gradient_predivide_factor}")
    if num_groups != 0:
        warnings.warn("num_groups is deprecated; use groups", DeprecationWarning, stacklevel=2)
    _check_groups(num_groups or None if groups is None else groups)
    recipe = Recipe(process_set, op, compression, gradient_predivide_factor, sparse_as_dense)
    names = _checked_names(optimizer, named_parameters)
    if isinstance(optimizer, Wrapper):
        optimizer = optimizer._hvd_original
    return _wrap(optimizer, _Options(recipe, names, _checked_passes(backward_passes_per_step)))


def _wrap(optimizer: Optimizer, options: _Options) -> Wrapper:
    mixin = _AdasumWrapper if options.recipe.op == Adasum else _GradientWrapper
    base: type = type(optimizer)
    wrapper: Wrapper = object.__new__(_subclass(mixin, base))
    # A scheduler leaves a `step` on the instance, which would step the original.
    own = {key: value for key, value in vars(optimizer).items() if key not in (*_SHARED, "step")}
    vars(wrapper).update(own, _hvd_original=optimizer, _hvd_options=options)
    wrapper._hvd_start()
    return wrapper


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {"__module__": "hvdlib.torch"})


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _checked_names(optimizer: Optimizer, named_parameters: Any) -> dict[Tensor, str]:
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError("named_parameters must hold (name, parameter) tuples")
    if repeated := [name for name, count in Counter(n for n, _ in pairs).items() if count > 1]:
        raise ValueError(f"named_parameters repeats the names {repeated}")
    names = {parameter: str(name) for name, parameter in reversed(pairs)}
    listed = enumerate(_parameters(optimizer))
    if unnamed := [f"parameter {index}" for index, parameter in listed if parameter not in names]:
        raise ValueError(f"named_parameters has no name for the optimizer's {', '.join(unnamed)}")
    return names


def _checked_passes(passes: Any) -> int:
    if not isinstance(passes, numbers.Integral) or int(passes) < 1:
        raise ValueError(f"backward_passes_per_step must be a positive integer, not {passes!r}")
    return int(passes)


def _check_groups(groups: Any) -> None:
    if groups is None or (isinstance(groups, int) and groups >= 0):
        return
    if not isinstance(groups, list) or not all(isinstance(g, list | tuple) for g in groups):
        raise ValueError(f"groups must be a count or a list of parameter lists, not {groups!r}")
    members = [member for group in groups for member in group]
    if not all(isinstance(member, Tensor) for member in members):
        raise ValueError("groups must hold lists of parameters")
    if len(set(members)) != len(members):
        raise ValueError("a parameter may be in only one of the groups")
