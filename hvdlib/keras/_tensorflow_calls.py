"""What Keras must hear of when a program calls `hvdlib.tensorflow`, which knows nothing of it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from hvdlib._core.dispatch import as_group
from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib.keras import _layer_state
from hvdlib.keras._backends.tensorflow_graphs import JOIN, Event
from hvdlib.keras._variables import declare_local, declare_shared_within
from hvdlib.tensorflow import _replicas
from hvdlib.tensorflow._ops import dispatch
from hvdlib.tensorflow._tape import DistributedGradientTape

_gradient, _broadcast, _join = DistributedGradientTape.gradient, _replicas.broadcast_, dispatch.join


@functools.wraps(_gradient)
def _gradient_and_declare(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
    for source in tape._local():
        declare_local(source)
    if (process_set := tape._reduction.process_set) is not global_process_set:
        declare_shared_within(process_set, tf.nest.flatten(sources))
    return _gradient(tape, target, sources, *args, **kwargs)


@functools.wraps(_broadcast)
def _broadcast_and_refresh(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    group = list(as_group(variables))
    values = _broadcast(group, root_rank, name, process_set)
    if tf.compat.v1.executing_eagerly_outside_functions() and _layer_state.owners_of(group):
        Event(lambda *_: _layer_state.after_broadcast(group, process_set)).happen()
    return values


def _join_and_count() -> tf.Tensor:
    last = _join()
    if not tf.executing_eagerly():  # The core counts the others.
        JOIN.happen()
    return last


def install() -> None:
    DistributedGradientTape.gradient = _gradient_and_declare  # type: ignore[method-assign, assignment]
    _replicas.broadcast_ = _broadcast_and_refresh
    dispatch.join = _join_and_count
    vars(importlib.import_module("hvdlib.tensorflow"))["broadcast_"] = _broadcast_and_refresh
