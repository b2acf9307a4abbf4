"""The state that layers keep outside their weights: caches of them, and lookup tables."""

from __future__ import annotations

import gc
import hashlib
import sys
import weakref
from typing import Any

import numpy as np

from _hvdbase.ranks import who_gave_what
from hvdlib._core.objects import exchange
from hvdlib._core.process_set import ProcessSet
from hvdlib._errors import MismatchError
from hvdlib.keras._backends.protocol import Backend
from hvdlib.keras._patches import idf_weights, layers_of
from hvdlib.keras._variables import backend_variable, identity, is_variable, local_layers
from hvdlib.keras._version import is_tf_keras, keras_of

# By the identities of a list of variables.
_owners: dict[tuple[int, ...], list[weakref.ref[Any]]] = {}


def after_broadcast(backend: Backend, variables: list[Any], process_set: ProcessSet) -> None:
    """For a broadcast that was given variables, and no model."""
    if owners := owners_of(variables):
        refresh(backend, owners, variables)
        positions = {identity(variable): index for index, variable in enumerate(variables)}
        models = {
            (
                min(positions.get(identity(w), len(positions)) for w in owner.weights),
                _kinds(owner),
            ): owner
            for owner in owners
            if isinstance(owner, keras_of(owner).Model)
        }
        refuse_other_tables(backend, models, process_set)


def owners_of(variables: list[Any]) -> list[Any]:
    """The layers and models that have any of the variables."""
    key = tuple(map(identity, variables))
    if key and key not in _owners:
        # A variable does not know its layer, and Keras keeps no list of layers.
        libraries = filter(None, map(sys.modules.get, ("keras", "tf_keras")))
        classes, wanted = tuple(library.layers.Layer for library in libraries), set(key)
        _owners[key] = [
            weakref.ref(found)
            for found in gc.get_objects()
            if issubclass(type(found), classes) and not wanted.isdisjoint(_weights_of(found))
        ]
        weakref.finalize(backend_variable(variables[0]), _owners.pop, key, None)
    return [layer for reference in _owners.get(key, ()) if (layer := reference()) is not None]


def _weights_of(layer: Any) -> list[int]:
    try:
        return list(map(identity, layer.weights))
    except (AttributeError, ValueError):  # Its constructor has failed, or it is not built.
        return []


def _kinds(model: Any) -> tuple[str, ...]:
    return tuple(type(layer).__name__ for layer in layers_of(model))


def refresh(backend: Backend, layers: list[Any], written: list[Any]) -> None:
    """Makes the layers, and the functions that were traced from them, use the written values."""
    if backend.in_v1_graph():
        return  # There a cache is a node that reads the weights.
    keys = set(map(identity, written))
    caching = [x for x in layers if _has_cache(x) and not keys.isdisjoint(_weights_of(x))]
    if changed := list(filter(_finalize, caching)):
        backend.retrace_everything(
            list(map(backend_variable, written)),
            f"the weights of the layer {changed[0].name!r} were set",
        )


def _has_cache(layer: Any) -> bool:
    inherited = getattr(keras_of(layer).layers.Layer, "finalize_state", None)
    overrides = getattr(type(layer), "finalize_state", None) is not inherited
    return overrides and not hasattr(layer, "get_vocabulary")


def _finalize(layer: Any) -> bool:
    """Returns whether that changed anything."""
    before = dict(vars(layer))
    layer.finalize_state()
    return not all(_is_same(before.get(name), value) for name, value in vars(layer).items())


def _is_same(first: Any, second: Any) -> bool:
    try:
        return first is second or np.array_equal(_array(first), _array(second))
    except (TypeError, ValueError):
        return False


def _array(value: Any) -> Any:
    return np.asarray(value.detach().double().cpu() if hasattr(value, "detach") else value)


def refuse_other_tables(backend: Backend, models: dict[Any, Any], process_set: ProcessSet) -> None:
    """Compares the models whose key all ranks have: one may have built another for serving."""
    own = {key: _tables(backend, models[key]) for key in sorted(models)}
    # Names depend on what else a rank has built.
    digests = {key: [digest for _, digest in tables] for key, tables in own.items() if tables}
    given = exchange(digests, "lookup tables", process_set)
    for key in digests:
        if not all(key in each for each in given.values()):
            continue
        for index, (name, _) in enumerate(own[key]):
            tables = {rank: "".join(each[key][index : index + 1]) for rank, each in given.items()}
            if len(set(tables.values())) > 1:
                raise MismatchError(
                    f"ranks disagree about the lookup table or statistics of the layer {name!r}, "
                    "which are no weights and cannot be broadcast. Adapt it to the same data on "
                    "every rank, or give the layer to register_local_var" + who_gave_what(tables),
                    list(given),
                )


def _tables(backend: Backend, model: Any) -> list[tuple[str, str]]:
    """The name of each layer that has one, and a description."""
    local = {id(inner) for layer in local_layers() for inner in layers_of(layer)}
    found = []
    for layer in layers_of(model):
        if id(layer) not in local and (table := _table(backend, layer)) is not None:
            digest = hashlib.sha256(repr(table).encode()).hexdigest()[:12]
            found.append((layer.name, f"{len(table)} entries, with the checksum {digest}"))
    return found


def _table(backend: Backend, layer: Any) -> list[Any] | None:
    kinds = keras_of(layer).layers
    if isinstance(layer, kinds.Discretization):
        if is_tf_keras(layer) and any(map(is_variable, layer.weights)):
            return None  # They follow from the weights.
        return _numbers(layer.bin_boundaries)
    if isinstance(layer, kinds.Normalization) and layer.input_mean is not None:
        return _numbers(layer.input_mean) + _numbers(layer.input_variance)
    if isinstance(layer, kinds.StringLookup | kinds.IntegerLookup | kinds.TextVectorization):
        if backend.in_v1_graph():
            return None
        tokens = [str(token) for token in layer.get_vocabulary()]
        return tokens + _numbers(idf_weights(layer))
    return None


def _numbers(values: Any) -> list[float]:
    """In float32, in which a file may have held them."""
    return [] if values is None else list(_array(values).astype(np.float32).ravel().tolist())
