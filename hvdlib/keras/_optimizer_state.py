"""An optimizer's variables, and which of them belong to which weight."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from hvdlib.keras._optimizer_kinds import family, is_built, is_legacy, scales_loss
from hvdlib.keras._variables import identity, is_variable, label
from hvdlib.keras._version import is_tf_keras, keras_of, private

# Lists of variables that are not in step with the weights, or are the weights.
_NOT_SLOTS = ("_variables", "_trainable_variables")


def shared_state(optimizer: Any, weights: list[Any], local: set[int]) -> list[Any]:
    """The optimizer's variables, but for the slots of those `weights` that are `local`."""
    shared = []
    for member in family(optimizer):
        state = _state(member)
        if local and is_built(member) and family(member) == [member]:
            owners = {identity(s): identity(w) for w in weights for s in _slots(member, w)}
            _refuse_orphans(member, state, owners, [w for w in weights if identity(w) in local])
            state = [variable for variable in state if owners.get(identity(variable)) not in local]
        shared += state
    return shared


def _state(optimizer: Any) -> list[Any]:
    """Without that of the optimizers inside it."""
    if not is_tf_keras(optimizer):
        inner = {identity(v) for member in family(optimizer)[1:] for v in member.variables}
        return [variable for variable in optimizer.variables if identity(variable) not in inner]
    if scales_loss(optimizer):
        if not optimizer.dynamic:
            return []
        scale = private(optimizer, "_loss_scale")
        return [private(scale, name) for name in ("current_loss_scale", "counter")]
    if is_legacy(optimizer):
        # These two are created on first use, which may have come on some ranks only.
        first, _ = optimizer.iterations, getattr(optimizer, "learning_rate", None)
        hyperparameters = [value for _, value in sorted(private(optimizer, "_hyper").items())]
        return [first, *optimizer.weights, *filter(is_variable, hyperparameters)]
    return [*optimizer.variables, *filter(is_variable, [private(optimizer, "_learning_rate")])]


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
    table = "_index_dict" if is_tf_keras(optimizer) else "_trainable_variables_indices"
    indices, key = private(optimizer, table), private(optimizer, "_var_key")(weight)
    if key not in indices:
        return
    for name, held in vars(optimizer).items():
        if name in _NOT_SLOTS or name.startswith("_self_"):
            continue
        if isinstance(held, Sequence) and len(held) == len(indices):
            yield from filter(is_variable, [held[indices[key]]])
        elif isinstance(held, Mapping):
            yield from filter(is_variable, [held.get(key), held.get(label(weight))])


def _refuse_orphans(
    optimizer: Any, state: list[Any], owners: dict[int, int], local: list[Any]
) -> None:
    shapes = {tuple(weight.shape) for weight in local} - {()}
    for variable in state:
        if identity(variable) not in owners and tuple(variable.shape) in shapes:
            library = keras_of(optimizer)
            raise NotImplementedError(
                f"cannot tell whether {label(variable)} of {type(optimizer).__name__} "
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
    name = "momentums" if isinstance(optimizer, kinds.SGD) else "_momentums"
    return list(filter(is_variable, private(optimizer, name))) if optimizer.momentum else []
