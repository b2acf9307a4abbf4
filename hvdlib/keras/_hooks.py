"""Puts a `Distribution` in the way of an optimizer's gradients.

The hooks are attributes of the instance. Its class stays what it was, and so every format saves it
as a plain optimizer.

Gradients must be reduced before loss scaling looks for an overflow, or ranks would disagree about
skipping the update. `compile()` adds the `LossScaleOptimizer` by itself, so the hook for that is on
its class, and does nothing unless the optimizer inside is distributed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from hvdlib.keras._optimizer.step import ATTRIBUTE, Distribution, distribution_of
from hvdlib.keras._optimizer_kinds import family, is_legacy, unwrapped
from hvdlib.keras._version import backend_of, is_tf_keras, keras_of, private

F = TypeVar("F", bound=Callable[..., Any])


def attach(optimizer: Any, distribution: Distribution) -> None:
    library = keras_of(optimizer)
    hooks: dict[str, Callable[..., Any]]
    if is_tf_keras(optimizer):
        hooks = {"apply_gradients": _apply_gradients}
        if is_legacy(optimizer):
            hooks["get_gradients"] = _get_gradients
        else:
            hooks["aggregate_gradients"] = _aggregate_gradients
            hooks["compute_gradients"] = _compute_gradients
        scalers = library.mixed_precision.LossScaleOptimizer.__subclasses__()
        for scaler in scalers:
            _hook_class(scaler, "apply_gradients", _apply_gradients)
    else:
        hooks = {"apply": _apply}
        _hook_class(library.optimizers.LossScaleOptimizer, "apply", _apply)
    hooks["get_config"] = _get_config
    if library.backend.backend() != "torch":
        hooks["_trackable_children"] = _trackable_children
    # Past __setattr__, which would track them as state.
    attributes = vars(optimizer)
    for name, hook in hooks.items():
        attributes[name] = functools.partial(
            hook, private(type(optimizer), name, library), optimizer
        )
    attributes[ATTRIBUTE] = distribution
    attributes["register_local_var"] = distribution.register_local_var


def _hook_class(cls: type, name: str, hook: Callable[..., Any]) -> None:
    original = getattr(cls, name)
    if getattr(original, "hook", None) is hook:
        return

    @_unconverted
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return hook(original, self, *args, **kwargs)

    vars(method)["hook"] = hook
    setattr(cls, name, method)


def _unconverted(function: F) -> F:
    """As AutoGraph's `do_not_convert`, which would import TensorFlow. It only saves time."""
    vars(function)["autograph_info__"] = None
    return function


def _due(optimizer: Any) -> Distribution | None:
    """The distribution that has yet to see the gradients given to `optimizer`."""
    inner = unwrapped(optimizer)
    distribution = distribution_of(inner)
    if distribution is None and any(map(distribution_of, family(inner))):
        raise ValueError(
            "under loss scaling, wrap the MultiOptimizer itself in DistributedOptimizer, rather "
            "than the optimizers that it holds"
        )
    return None if distribution is None or distribution.applying else distribution


@_unconverted
def _apply(original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    distribution = _due(optimizer)
    if distribution is None or (trainable_variables is None and not optimizer.built):
        return original(optimizer, grads, trainable_variables)
    if trainable_variables is None:
        trainable_variables = private(optimizer, "_trainable_variables")
    variables = list(trainable_variables)

    def apply(reduced: list[Any]) -> Any:
        return original(optimizer, reduced, variables)

    step = backend_of(keras_of(optimizer)).outside_compiler(distribution.step)
    return step(optimizer, list(grads), variables, apply)


@_unconverted
def _apply_gradients(
    original: Any, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any
) -> Any:
    distribution = _due(optimizer)
    if distribution is None:
        return original(optimizer, grads_and_vars, *args, **kwargs)
    gradients, variables = _unzip(grads_and_vars)

    def apply(reduced: list[Any]) -> Any:
        return original(optimizer, list(zip(reduced, variables, strict=True)), *args, **kwargs)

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


@_unconverted
def _aggregate_gradients(original: Any, optimizer: Any, grads_and_vars: Any) -> Any:
    distribution = _due(optimizer)
    if distribution is None:
        return original(optimizer, grads_and_vars)
    pairs = original(optimizer, _reduce_early(distribution, optimizer, grads_and_vars))
    backend_of(keras_of(optimizer)).note_reduced(*_unzip(pairs))
    return pairs


@_unconverted
def _compute_gradients(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    return _hand_out(optimizer, original(optimizer, *args, **kwargs))


@_unconverted
def _get_gradients(original: Any, optimizer: Any, loss: Any, params: Any) -> Any:
    gradients = original(optimizer, loss, params)
    variables = backend_of(keras_of(optimizer)).flatten(params)
    return _unzip(_hand_out(optimizer, list(zip(gradients, variables, strict=True))))[0]


def _hand_out(optimizer: Any, grads_and_vars: Any) -> Any:
    """As in Horovod, a program that asks the optimizer for gradients gets them reduced. Those that
    are to be accumulated wait for the last pass."""
    distribution = _due(optimizer)
    if distribution is None or distribution.options.backward_passes_per_step > 1:
        return grads_and_vars
    pairs = _reduce_early(distribution, optimizer, grads_and_vars)
    backend_of(keras_of(optimizer)).note_reduced(*_unzip(pairs))
    return pairs


def _reduce_early(distribution: Distribution, optimizer: Any, grads_and_vars: Any) -> list[Any]:
    gradients, variables = _unzip(grads_and_vars)
    origins = backend_of(keras_of(optimizer)).origins(gradients, variables)
    reduced = distribution.reduce(optimizer, gradients, variables, origins)
    return list(zip(reduced, variables, strict=True))


def _unzip(grads_and_vars: Any) -> tuple[list[Any], list[Any]]:
    pairs = list(grads_and_vars)
    return [gradient for gradient, _ in pairs], [variable for _, variable in pairs]


def _get_config(original: Any, optimizer: Any) -> Any:
    config = original(optimizer)
    if isinstance(config.get("name"), str):
        return config | {"name": vars(optimizer)[ATTRIBUTE].recording_name(config["name"])}
    return config


def _trackable_children(
    original: Any, optimizer: Any, save_type: str = "checkpoint", **kwargs: Any
) -> Any:
    """A saved train step needs the sums and counts that it adds to. Checkpoints do without them,
    and so stay those of a plain optimizer."""
    children = dict(original(optimizer, save_type, **kwargs))
    if save_type == "savedmodel":
        distribution = vars(optimizer)[ATTRIBUTE]
        held = [v for window in distribution.windows.values() for v in window.variables]
        held += [e.counter for e in distribution.monitor.events.values() if e.counter is not None]
        children |= {f"_accumulator_{index}": variable for index, variable in enumerate(held)}
    return children
