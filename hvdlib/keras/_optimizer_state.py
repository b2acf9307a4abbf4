"""What an optimizer holds: other optimizers, its variables, and which belong to which weight.

These differ between the optimizers of Keras 3, those of tf-keras, and its legacy ones. A *slot* is
Keras's word for an optimizer's variable that belongs to one weight, such as a momentum.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from hvdlib.keras import _patches
from hvdlib.keras._variables import as_list, identity, is_variable, variable_name
from hvdlib.keras._version import is_tf_keras, keras_of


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


def with_inner(optimizer: Any) -> list[Any]:
    """The optimizer and all those that it delegates to."""
    if scales_loss(optimizer):
        return [optimizer, *with_inner(optimizer.inner_optimizer)]
    multi: Any = getattr(keras_of(optimizer).optimizers, "MultiOptimizer", ())
    if isinstance(optimizer, multi):
        return [optimizer, *optimizer.optimizers]
    return [optimizer]


def optimizers_of(model: Any) -> list[Any]:
    """Those among the model's attributes, such as the two of a GAN."""

    def candidates() -> Iterator[Any]:
        yield from as_list(getattr(model, "optimizer", None))
        for value in _patches.attributes_of(model).values():
            yield from value.values() if isinstance(value, Mapping) else as_list(value)

    return list({id(found): found for found in candidates() if is_optimizer(found)}.values())


def is_built(optimizer: Any) -> bool:
    if not is_tf_keras(optimizer):
        return bool(optimizer.built)
    inner = unwrapped(optimizer)
    if is_legacy(inner):
        # Reading the learning rate creates the other hyperparameters too, but no slots.
        return bool(inner.get_slot_names())
    return _patches.has_index(inner)


def build(optimizer: Any, variables: list[Any]) -> None:
    if is_legacy(optimizer):
        _patches.build_legacy(optimizer, variables)
    elif is_tf_keras(optimizer):
        optimizer.build(variables)
    elif not optimizer.built:
        with keras_of(optimizer).name_scope(optimizer.name):
            optimizer.build(variables)
        optimizer.built = True


def shared_state(optimizer: Any, weights: list[Any], local: set[int]) -> list[Any]:
    """The optimizer's variables, but for the slots of those `weights` that are `local`."""
    shared = []
    for member in with_inner(optimizer):
        state = _state(member)
        if local and is_built(member) and with_inner(member) == [member]:
            owners = {identity(s): identity(w) for w in weights for s in _slots(member, w)}
            _refuse_unattributed(
                member, state, owners, [w for w in weights if identity(w) in local]
            )
            state = [variable for variable in state if owners.get(identity(variable)) not in local]
        shared += state
    return shared


def _state(optimizer: Any) -> list[Any]:
    """Without that of the optimizers inside it."""
    if not is_tf_keras(optimizer):
        inner = {identity(v) for member in with_inner(optimizer)[1:] for v in member.variables}
        return [variable for variable in optimizer.variables if identity(variable) not in inner]
    if scales_loss(optimizer):
        return _patches.loss_scale_variables(optimizer) if optimizer.dynamic else []
    if is_legacy(optimizer):
        # These two are created on first use, which may have come on some ranks only.
        first, _ = optimizer.iterations, getattr(optimizer, "learning_rate", None)
        hyperparameters = _patches.legacy_hyperparameters(optimizer)
        return [first, *optimizer.weights, *filter(is_variable, hyperparameters)]
    return [*optimizer.variables, *filter(is_variable, [_patches.given_learning_rate(optimizer)])]


def slots_of(optimizer: Any, weight: Any) -> list[Any]:
    return list(_slots(optimizer, weight)) if is_built(optimizer) else []


def own_variables(optimizer: Any) -> list[Any]:
    """Those that exist. Each update writes some of them."""
    return list(optimizer.weights if is_legacy(optimizer) else optimizer.variables)


def _slots(optimizer: Any, weight: Any) -> Iterator[Any]:
    """Keras records no owner, but optimizers keep slots in a list that follows the weights, or in a
    dict by weight."""
    if is_legacy(optimizer):
        for name in optimizer.get_slot_names():
            with suppress(KeyError):
                yield optimizer.get_slot(weight, name)
        return
    indices, key = _patches.slot_index(optimizer, weight)
    if key not in indices:
        return
    for held in _patches.possible_slots(optimizer):
        if isinstance(held, Sequence) and len(held) == len(indices):
            yield from filter(is_variable, [held[indices[key]]])
        elif isinstance(held, Mapping):
            yield from filter(is_variable, [held.get(key), held.get(variable_name(weight))])


def _refuse_unattributed(
    optimizer: Any, state: list[Any], owners: dict[int, int], local: list[Any]
) -> None:
    shapes = {tuple(weight.shape) for weight in local} - {()}
    for variable in state:
        if identity(variable) not in owners and tuple(variable.shape) in shapes:
            library = keras_of(optimizer)
            raise NotImplementedError(
                f"cannot tell whether {variable_name(variable)} of {type(optimizer).__name__} "
                f"({library.__name__} {library.__version__}) is a slot of a local variable; keep "
                "slots in a list that has one entry for each variable given to build()"
            )


def velocities(optimizer: Any, model: Any) -> list[Any]:
    """The slots of SGD and RMSprop that add up steps with the learning rate already in them."""
    kinds = keras_of(optimizer).optimizers
    if is_legacy(optimizer):
        # A model has no weights to ask for until its first step, and then no slots either.
        if "momentum" not in optimizer.get_slot_names():
            return []
        found = []
        for weight in model.trainable_weights:
            with suppress(KeyError):
                found.append(optimizer.get_slot(weight, "momentum"))
        return found
    if not isinstance(optimizer, kinds.SGD | kinds.RMSprop) or not is_built(optimizer):
        return []
    return list(filter(is_variable, _patches.momentums(optimizer))) if optimizer.momentum else []
