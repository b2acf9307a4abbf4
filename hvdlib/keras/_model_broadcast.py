"""Which variables the ranks share, and making them equal."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from _hvdbase.ranks import who_gave_what
from hvdlib._core.dispatch import Max
from hvdlib._core.numpy_api import allreduce, broadcast
from hvdlib._core.objects import allgather_object, broadcast_object
from hvdlib._core.process_set import ProcessSet, global_process_set, usable
from hvdlib._errors import MismatchError
from hvdlib.keras._backends.protocol import Backend
from hvdlib.keras._backends.selection import backend_of
from hvdlib.keras._layer_state import after_broadcast, refresh, refuse_other_tables
from hvdlib.keras._optimizer.step import distributions
from hvdlib.keras._optimizer_state import shared_state
from hvdlib.keras._patches import layers_of
from hvdlib.keras._variables import LocalVariables, identity, is_variable, variable_name
from hvdlib.keras._version import keras, keras_of

NAME = "broadcast_variables"


def broadcast_variables(
    variables: Iterable[Any], root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Overwrites the variables with those of `root_rank`. Call it outside any graph.

    Use it before the first step of a custom loop. What a layer derives from its weights in
    `finalize_state`, as `Normalization` does, is derived again. If that changes it, every
    `tf.function` is traced again, and a concrete function that uses the model raises `ValueError`.

    Vocabularies, IDF weights, the boundaries of `Discretization`, and statistics given to
    `Normalization` as arguments are not weights. They are compared, and not copied.

    The same holds for `BroadcastGlobalVariablesCallback` and `KerasState`. Once `hvdlib.keras` is
    imported, it also holds for `hvdlib.tensorflow.broadcast_variables`.

    Raises:
        MismatchError: The variables' number or shapes differ between ranks, or one of the values
            that are only compared does.

    Example::

        optimizer.build(model.trainable_weights)
        hvd.broadcast_variables(model.weights + optimizer.variables, root_rank=0)
    """
    # tf-keras lists its lookup tables among the weights.
    variables = [variable for variable in variables if not hasattr(variable, "get_tensors")]
    if others := [variable for variable in variables if not is_variable(variable)]:
        raise ValueError(f"expected variables, not {others[0]!r}")
    overwrite(backend_of(keras), variables, root_rank, process_set)
    after_broadcast(backend_of(keras), variables, process_set)


def broadcast_model(
    model: Any,
    optimizers: list[Any],
    local: LocalVariables,
    root_rank: int,
    process_set: ProcessSet,
) -> list[Any]:
    """Makes all that the ranks share equal, and returns those variables."""
    backend = backend_of(keras_of(model))
    refuse_other_tables(backend, {0: model}, process_set)
    shared = variables_of(model, optimizers, local.identities())
    changed = overwrite(backend, shared, root_rank, process_set)
    refresh(backend, layers_of(model), shared)
    for each in (local, *(distribution.local for distribution in distributions(optimizers))):
        each.overwritten |= {identity(variable): variable_name(variable) for variable in changed}
    return shared


def overwrite(
    backend: Backend, variables: list[Any], root_rank: int, process_set: ProcessSet
) -> list[Any]:
    """Returns the variables that have changed on some rank."""
    _refuse_mismatch(variables, process_set)
    is_root = global_process_set.rank() == root_rank
    changed = np.zeros(len(variables), np.uint8)
    for index, variable in enumerate(variables):
        value = backend.read(variable)
        is_plain = value.dtype.kind not in "OSU" and None not in list(variable.shape)
        send: Any = broadcast if is_plain else broadcast_object
        received = send(value, root_rank, NAME, process_set)
        if not is_root:
            changed[index] = not np.array_equal(value, received)
            backend.write(variable, received)
    changed = allreduce(changed, name=NAME, op=Max, process_set=process_set)
    return list(itertools.compress(variables, changed))


def _refuse_mismatch(variables: list[Any], process_set: ProcessSet) -> None:
    # Names are left out of the comparison: they depend on what else a rank has built.
    shapes = [[-1 if n is None else n for n in variable.shape] for variable in variables]
    own = np.array([hash(tuple(map(tuple, shapes))) >> 1], np.int64)
    highest, lowest = allreduce(np.append(own, -own), name=NAME, op=Max, process_set=process_set)
    if highest == -lowest:
        return
    given = allgather_object((shapes, list(map(variable_name, variables))), NAME, process_set)
    first = next(
        index
        for index in range(max(len(shapes) for shapes, _ in given))
        if any(shapes[index : index + 1] != given[0][0][index : index + 1] for shapes, _ in given)
    )
    entries = {
        rank: f"{names[first]} {shapes[first]}" if first < len(shapes) else "nothing"
        for rank, (shapes, names) in zip(usable(process_set).ranks, given, strict=True)
    }
    raise MismatchError(
        f"ranks disagree about variable {first} of those to broadcast; build the model and its "
        "optimizers alike on every rank, or make the variable local" + who_gave_what(entries),
        usable(process_set).ranks,
    )


def variables_of(model: Any, optimizers: list[Any], local: set[int] | None) -> list[Any]:
    """Weights and optimizer state. Unless `local` is None, it and the optimizers' own local
    variables are left out, with their slots."""
    left_out: set[int] = set()
    if local is not None:
        left_out = local.union(*(each.local.identities() for each in distributions(optimizers)))
    # tf-keras lists its lookup tables among the weights.
    weights = list(filter(is_variable, model.weights))
    state = [v for optimizer in optimizers for v in shared_state(optimizer, weights, left_out)]
    unique = {identity(variable): variable for variable in (*weights, *state)}
    return [variable for key, variable in unique.items() if key not in left_out]
