"""What differs between the optimizers of Keras 3, of tf-keras, and its legacy ones."""

from __future__ import annotations

from typing import Any

from hvdlib.keras._variables import is_variable
from hvdlib.keras._version import backend_of, is_tf_keras, keras_of, private


def is_legacy(optimizer: Any) -> bool:
    return is_tf_keras(optimizer) and isinstance(
        optimizer, keras_of(optimizer).optimizers.legacy.Optimizer
    )


def is_optimizer(thing: object) -> bool:
    return isinstance(thing, keras_of(thing).optimizers.Optimizer) or is_legacy(thing)


def scales_loss(optimizer: Any) -> bool:
    return isinstance(optimizer, keras_of(optimizer).mixed_precision.LossScaleOptimizer)


def unwrapped(optimizer: Any) -> Any:
    return optimizer.inner_optimizer if scales_loss(optimizer) else optimizer


def family(optimizer: Any) -> list[Any]:
    """The optimizer and all those that it delegates to."""
    if scales_loss(optimizer):
        return [optimizer, *family(optimizer.inner_optimizer)]
    multi: Any = getattr(keras_of(optimizer).optimizers, "MultiOptimizer", ())
    if isinstance(optimizer, multi):
        return [optimizer, *optimizer.optimizers]
    return [optimizer]


def learning_rate(optimizer: Any) -> float | None:
    """That of the next step, of an optimizer that delegates to no other."""
    library = keras_of(optimizer)
    backend = backend_of(library)
    if is_legacy(optimizer):
        rate = getattr(optimizer, "learning_rate", None)
    elif is_tf_keras(optimizer):
        rate = private(optimizer, "_learning_rate")
    else:
        rate = optimizer.learning_rate
    if is_variable(rate):
        return float(backend.get_number(rate))
    if rate is None or backend.in_v1_graph():  # where evaluating it would add nodes each time
        return None
    if isinstance(rate, library.optimizers.schedules.LearningRateSchedule):
        rate = rate(optimizer.iterations)
    return float(rate() if callable(rate) else rate)


def is_built(optimizer: Any) -> bool:
    if not is_tf_keras(optimizer):
        return bool(optimizer.built)
    inner = unwrapped(optimizer)
    if is_legacy(inner):
        # Reading the learning rate creates the other hyperparameters too, but no slots.
        return bool(inner.get_slot_names())
    return hasattr(inner, "_index_dict")


def build(optimizer: Any, variables: list[Any]) -> None:
    if is_legacy(optimizer):
        private(optimizer, "_create_all_weights")(variables)
    elif is_tf_keras(optimizer):
        optimizer.build(variables)
    elif not optimizer.built:
        with keras_of(optimizer).name_scope(optimizer.name):
            optimizer.build(variables)
        optimizer.built = True
