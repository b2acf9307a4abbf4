"""One step of a distributed optimizer: accumulate, reduce, apply.

Hooks on the optimizer's methods pass each list of gradients to its `Distribution`, which has the
backend add them up in an `AccumulationWindow` and reduce them, and then calls the plain method.

Gradients must be reduced before loss scaling looks for an overflow, or ranks would disagree about
skipping the update. `compile()` adds the `LossScaleOptimizer` by itself, so the hook for that is on
its class, and does nothing unless the optimizer inside is distributed.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from hvdlib._core.reduce_options import GradientOrigin, ReduceOptions
from hvdlib.keras import _patches
from hvdlib.keras._backends.protocol import AccumulationWindow
from hvdlib.keras._backends.selection import backend_of
from hvdlib.keras._optimizer.replica_check import OptimizerMonitor
from hvdlib.keras._optimizer.saved_options import name_with_options
from hvdlib.keras._optimizer_state import (
    is_built,
    is_legacy,
    own_variables,
    scales_loss,
    unwrapped,
    with_inner,
)
from hvdlib.keras._patches import unconverted
from hvdlib.keras._variables import LocalVariables, backend_variable, identity
from hvdlib.keras._version import is_tf_keras, keras_of

Apply = Callable[[list[Any]], Any]

_ATTRIBUTE = "_distribution_over_ranks"


def distribution_of(optimizer: Any) -> Distribution | None:
    return getattr(optimizer, "__dict__", {}).get(_ATTRIBUTE)


def distributions(optimizers: list[Any]) -> list[Distribution]:
    members = (member for optimizer in optimizers for member in with_inner(optimizer))
    return list(filter(None, map(distribution_of, members)))


class Distribution:
    """All that makes one optimizer distributed."""

    def __init__(self, optimizer: Any, options: ReduceOptions) -> None:
        self._optimizer = optimizer
        self.options = options
        self.monitor = OptimizerMonitor(
            optimizer, options.process_set, options.backward_passes_per_step
        )
        self.local = LocalVariables()
        # True while Keras applies reduced gradients, which may take it through a hook again.
        self.applying = False
        # By the variables updated, since one optimizer may take turns between several lists.
        self.windows: dict[tuple[int, ...], AccumulationWindow] = {}
        self.has_stepped = False
        # Made by from_config, and so not yet given any options by the program.
        self.is_inherited = False
        self.expects_local_variables = False
        self._names: dict[tuple[str, bool], str] = {}
        self._traced = False

    def register_local_var(self, var: Any) -> None:
        """The gradient of this variable, or of this layer's variables, stays on its rank."""
        before = self.local.identities()
        self.local.add(var)
        if self._traced and self.local.identities() != before:
            self.retrace("register_local_var was called")

    def name_with_options(self, name: str) -> str:
        key = name, bool(self.local) or self.expects_local_variables
        if key not in self._names:
            self._names[key] = name_with_options(name, self.options, key[1])
        return self._names[key]

    def retrace(self, since: str) -> None:
        """Renews the traced steps of the optimizer."""
        used = [m for m in with_inner(self._optimizer) if is_legacy(m) or is_built(m)]
        state = [backend_variable(v) for member in used for v in own_variables(member)]
        backend_of(keras_of(self._optimizer)).retrace_updates(state, since)

    def step(
        self,
        outermost: Any,
        gradients: list[Any],
        variables: list[Any],
        apply: Apply,
        aggregated: bool = False,
    ) -> Any:
        """With `aggregated`, the caller says that the gradients are reduced already.

        `outermost` is the optimizer that was called: this one, or a `LossScaleOptimizer` around it.
        """
        if len(gradients) != len(variables):
            raise ValueError(f"got {len(gradients)} gradients for {len(variables)} variables")
        backend = backend_of(keras_of(outermost))
        self.has_stepped = True
        self._traced |= backend.is_tracing()
        # Decided here, because sums of gradients no longer show where they came from.
        origins = backend.take_origins(gradients, variables)
        if aggregated:
            origins = [GradientOrigin.REDUCED] * len(gradients)
        update = partial(self._update, outermost, variables, origins, apply)
        if self.options.backward_passes_per_step == 1:
            result = update(gradients)
        else:
            key = tuple(map(identity, variables))
            if key not in self.windows:
                self.windows[key] = backend.new_window(outermost, gradients, variables)
            result = self.windows[key].add(gradients, self.options, update)
        self.monitor.note_pass(variables)
        return result

    def _update(
        self,
        outermost: Any,
        variables: list[Any],
        origins: list[GradientOrigin],
        apply: Apply,
        sums: list[Any],
    ) -> Any:
        reduced = self.reduce(outermost, sums, variables, origins)
        self.applying = True
        try:
            return apply(reduced)
        finally:
            self.applying = False

    def reduce(
        self,
        outermost: Any,
        gradients: list[Any],
        variables: list[Any],
        origins: list[GradientOrigin],
    ) -> list[Any]:
        backend, options = backend_of(keras_of(outermost)), self.options
        if self.expects_local_variables and not self.local:
            raise ValueError(
                "the optimizer that this one was saved or copied from had local variables; give "
                "them to register_local_var again before the first step"
            )
        local = self.local.identities()
        is_local = [identity(variable) in local for variable in variables]
        if any(is_local) and not all(is_local):
            _refuse_global_clipnorm(outermost)
        shared = [i for i in range(len(variables)) if not is_local[i]]
        results = list(gradients)
        if shared:
            reduced = backend.reduce(
                [gradients[i] for i in shared],
                [variables[i] for i in shared],
                [origins[i] for i in shared],
                options,
            )
            for index, result in zip(shared, reduced, strict=True):
                results[index] = result
        present = [i for i, result in enumerate(results) if result is not None]
        if options.scale_local_gradients:
            for index in present:
                if is_local[index] and origins[index] is GradientOrigin.UNREDUCED:
                    results[index] = backend.divide_by_size(results[index], options.process_set)
        if (
            scales_loss(outermost)
            and present
            and (any(is_local) or GradientOrigin.REDUCED in origins)
        ):
            # An overflow skips the whole update, so every rank must see one that any rank does.
            first, *others = present
            own = [
                results[i] for i in others if is_local[i] or origins[i] is GradientOrigin.REDUCED
            ]
            results[first] = backend.spread_overflow(results[first], own, options.process_set)
        return results


def _refuse_global_clipnorm(optimizer: Any) -> None:
    if any(getattr(member, "global_clipnorm", None) for member in with_inner(optimizer)):
        raise ValueError(
            "global_clipnorm cannot be used with local variables: the norm would differ between "
            "the ranks, and so would their shared weights. Use clipnorm, or a second optimizer."
        )


def attach(optimizer: Any, distribution: Distribution) -> None:
    library = keras_of(optimizer)
    hooks: dict[str, _patches.Hook] = {"get_config": _get_config}
    if not is_tf_keras(optimizer):
        hooks["apply"] = _apply
    elif is_legacy(optimizer):
        hooks |= {"apply_gradients": _apply_gradients, "get_gradients": _get_gradients}
    else:
        hooks["apply_gradients"] = _apply_gradients
        hooks["aggregate_gradients"] = _aggregate_gradients
        hooks["compute_gradients"] = _compute_gradients
    _patches.patch_optimizer(optimizer, hooks)
    _patches.patch_loss_scaling(library, _apply_gradients if is_tf_keras(optimizer) else _apply)
    if library.backend.backend() != "torch":
        _patches.patch_tracked_children(optimizer, _trackable_children)
    # Past __setattr__, which would track them as state.
    vars(optimizer)[_ATTRIBUTE] = distribution
    vars(optimizer)["register_local_var"] = distribution.register_local_var


def _pending_distribution(optimizer: Any) -> Distribution | None:
    """The distribution that has yet to see the gradients given to `optimizer`."""
    inner = unwrapped(optimizer)
    distribution = distribution_of(inner)
    if distribution is None and any(map(distribution_of, with_inner(inner))):
        raise ValueError(
            "under loss scaling, wrap the MultiOptimizer itself in DistributedOptimizer, rather "
            "than the optimizers that it holds"
        )
    return None if distribution is None or distribution.applying else distribution


@unconverted
def _apply(plain: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    distribution = _pending_distribution(optimizer)
    if distribution is None or (trainable_variables is None and not optimizer.built):
        return plain(optimizer, grads, trainable_variables)
    if trainable_variables is None:
        trainable_variables = _patches.built_variables(optimizer)
    variables = list(trainable_variables)

    def apply(reduced: list[Any]) -> Any:
        return plain(optimizer, reduced, variables)

    step = backend_of(keras_of(optimizer)).outside_compiler(distribution.step)
    return step(optimizer, list(grads), variables, apply)


@unconverted
def _apply_gradients(
    plain: Any, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any
) -> Any:
    distribution = _pending_distribution(optimizer)
    if distribution is None:
        return plain(optimizer, grads_and_vars, *args, **kwargs)
    gradients, variables = _unzip(grads_and_vars)

    def apply(reduced: list[Any]) -> Any:
        return plain(optimizer, list(zip(reduced, variables, strict=True)), *args, **kwargs)

    return distribution.step(
        optimizer, gradients, variables, apply, _skips_aggregation(optimizer, args, kwargs)
    )


def _skips_aggregation(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if is_legacy(optimizer):
        names = ["name", "experimental_aggregate_gradients"]
    else:
        names = ["name"] * (unwrapped(optimizer) is optimizer) + ["skip_gradients_aggregation"]
    given = dict(zip(names, args, strict=False)) | kwargs
    return bool(
        given.get("skip_gradients_aggregation")
        or not given.get("experimental_aggregate_gradients", True)
    )


@unconverted
def _aggregate_gradients(plain: Any, optimizer: Any, grads_and_vars: Any) -> Any:
    distribution = _pending_distribution(optimizer)
    if distribution is None:
        return plain(optimizer, grads_and_vars)
    return _marked_reduced(plain(optimizer, _reduce_early(distribution, optimizer, grads_and_vars)))


@unconverted
def _compute_gradients(plain: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    return _reduce_for_program(optimizer, plain(optimizer, *args, **kwargs))


@unconverted
def _get_gradients(plain: Any, optimizer: Any, loss: Any, params: Any) -> Any:
    gradients = plain(optimizer, loss, params)
    variables = backend_of(keras_of(optimizer)).flatten(params)
    return _unzip(_reduce_for_program(optimizer, list(zip(gradients, variables, strict=True))))[0]


def _reduce_for_program(optimizer: Any, grads_and_vars: Any) -> Any:
    """As in Horovod, a program that asks the optimizer for gradients gets them reduced. Those that
    are to be accumulated wait for the last pass."""
    distribution = _pending_distribution(optimizer)
    if distribution is None or distribution.options.backward_passes_per_step > 1:
        return grads_and_vars
    return _marked_reduced(_reduce_early(distribution, optimizer, grads_and_vars))


def _marked_reduced(grads_and_vars: Any) -> Any:
    from hvdlib.keras._backends import tensorflow  # Only tf-keras gives gradients to the program.

    tensorflow.note_reduced(*_unzip(grads_and_vars))
    return grads_and_vars


def _reduce_early(distribution: Distribution, optimizer: Any, grads_and_vars: Any) -> list[Any]:
    gradients, variables = _unzip(grads_and_vars)
    origins = backend_of(keras_of(optimizer)).take_origins(gradients, variables)
    reduced = distribution.reduce(optimizer, gradients, variables, origins)
    return list(zip(reduced, variables, strict=True))


def _unzip(grads_and_vars: Any) -> tuple[list[Any], list[Any]]:
    pairs = list(grads_and_vars)
    return [gradient for gradient, _ in pairs], [variable for _, variable in pairs]


def _get_config(plain: Any, optimizer: Any) -> Any:
    config = plain(optimizer)
    if isinstance(config.get("name"), str):
        return config | {"name": vars(optimizer)[_ATTRIBUTE].name_with_options(config["name"])}
    return config


def _trackable_children(
    plain: Any, optimizer: Any, save_type: str = "checkpoint", **kwargs: Any
) -> Any:
    """A saved train step needs the sums and counts that it adds to. Checkpoints do without them,
    and so stay those of a plain optimizer."""
    children = dict(plain(optimizer, save_type, **kwargs))
    if save_type == "savedmodel":
        distribution = vars(optimizer)[_ATTRIBUTE]
        held = [v for window in distribution.windows.values() for v in window.variables]
        held += [v for event in distribution.monitor.events.values() for v in event.variables]
        children |= {f"_accumulator_{index}": variable for index, variable in enumerate(held)}
    return children
