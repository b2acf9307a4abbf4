"""Collectives on Python objects. They run at once, even in a v1 graph, so `session` is unused."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hvdlib._core import objects
from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib.tensorflow._ops.eager import translating


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The object of `root_rank`. What the other ranks pass is ignored."""
    _refuse_tracing("broadcast_object")
    with translating():
        return objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    return lambda obj: broadcast_object(obj, root_rank, session, name, process_set)


def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Every member's object, in rank order."""
    _refuse_tracing("allgather_object")
    with translating():
        return objects.allgather_object(obj, name, process_set)


def _refuse_tracing(function: str) -> None:
    if tf.inside_function() and not tf.executing_eagerly():
        raise RuntimeError(
            f"{function}() runs in Python, so within a tf.function it would run only when that is "
            "traced; call it outside, or under tf.init_scope() if that is what you mean"
        )
