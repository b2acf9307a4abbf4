"""Keeps a function from running with a `size()` or `rank()` that was true when it was traced."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hvdlib._core import hooks
from hvdlib.tensorflow import _patches
from hvdlib.tensorflow._ops import eager, op_keys


def _read_by(graph: tf.Graph) -> dict[Callable[[], Any], Any]:
    return op_keys.attached(graph, "_hvdlib_numbers", dict)


def _note_number(query: Callable[[], Any], answer: Any) -> None:
    if tf.inside_function():
        _read_by(tf.compat.v1.get_default_graph())[query] = answer


def _note_call(operation: tf.Operation) -> None:
    for callee in op_keys.callees(operation):
        if callee is not None:
            _read_by(operation.graph).update(_read_by(callee))


def _change(graph: tf.Graph) -> str | None:
    for query, answer in _read_by(graph).items():
        if eager.in_job() and (now := query()) != answer:
            return f"{query.__name__}() was {answer}, and now it is {now}"
    return None


def _run(graph: tf.Graph, call: Callable[[], Any]) -> Any:
    if (change := _change(graph)) is not None:
        raise tf.errors.FailedPreconditionError(
            None,
            None,
            f"the concrete function {graph.name} was traced when {change}; get it again from its "
            "tf.function, or use size_op() and its like, which are read when the graph runs",
        )
    return call()


@functools.cache
def install() -> None:
    hooks.query_listeners.append(_note_number)
    _patches.observe_function_ops(_note_call)
    _patches.retrace_if(lambda graph: _change(graph) is not None)
    _patches.wrap_eager_calls(_run)
