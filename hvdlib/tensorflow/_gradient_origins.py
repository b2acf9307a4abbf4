"""Tells whether a gradient has been through a distributed tape.

The tape's own results are recognised, and in a graph so is whatever is computed from them alone.
Eager tensors and a function's arguments have no history. For those it is only known that a tape has
reduced some gradient of the same variable, which has not been applied yet.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from hvdlib._core.reduce_options import GradientOrigin
from hvdlib.tensorflow._patches import unwrapped


class _EagerMode:
    """Stands in for a graph in eager mode."""


_EAGER = _EagerMode()
_MARK = "_hvdlib_reduced"
_SAME_ON_ALL_RANKS = ("Const", "ReadVariableOp", "VariableV2")

# By a variable's identity: the graphs in which a tape has reduced its gradient, yet to be applied.
_unapplied: dict[int, weakref.WeakSet[Any]] = {}


def identity(variable: Any) -> int:
    """Equal for a Keras variable and the `tf.Variable` within it."""
    return id(unwrapped(variable))


def note_reduced(gradients: Iterable[Any], variables: Iterable[Any]) -> None:
    graph = _outermost_graph()
    for gradient, variable in zip(gradients, variables, strict=True):
        if gradient is None:
            continue
        for part in tf.nest.flatten(gradient, expand_composites=True):
            if part is not None:
                setattr(part, _MARK, True)
        key = identity(variable)
        if key not in _unapplied:
            weakref.finalize(unwrapped(variable), _unapplied.pop, key, None)
        _unapplied.setdefault(key, weakref.WeakSet()).add(graph)


def take_origins(gradients: Iterable[Any], variables: Iterable[Any]) -> list[GradientOrigin]:
    """For an optimizer that is about to apply these."""
    graph, history = _outermost_graph(), _History()
    origins = []
    for gradient, variable in zip(gradients, variables, strict=True):
        graphs = _unapplied.get(identity(variable))
        values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
        if hasattr(values, _MARK) or (graphs and history.only_reduced(values)):
            origins.append(GradientOrigin.REDUCED)
        else:
            origins.append(GradientOrigin.PROBABLY_REDUCED if graphs else GradientOrigin.UNREDUCED)
        # A note from anywhere else must last: a trace happens once, and stands for many steps.
        if graphs and gradient is not None:
            graphs.discard(graph)
    return origins


def _outermost_graph() -> Any:
    if tf.executing_eagerly():
        return _EAGER
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function and graph.outer_graph.building_function:
        graph = graph.outer_graph
    return graph


class _History:
    """Walks a graph backwards, visiting each node once however many gradients are asked about."""

    def __init__(self) -> None:
        # Whether a node has a reduced gradient behind it; None if it has anything rank-dependent.
        self._known: dict[tf.Operation, bool | None] = {}

    def only_reduced(self, tensor: Any) -> bool:
        if not tf.is_symbolic_tensor(tensor):
            return False
        known, stack, entered = self._known, [tensor.op], set()
        while stack:
            node = stack[-1]
            sources = [t.op for t in node.inputs if not hasattr(t, _MARK)]
            if node in known:
                stack.pop()
            elif node.type in _SAME_ON_ALL_RANKS:
                known[node] = False
            elif not node.inputs or node.op_def is None or node.op_def.is_stateful:
                known[node] = None
            elif node not in entered:
                entered.add(node)
                stack += sources
            else:
                answers = [known.get(source) for source in sources]  # None within a v1 loop
                has_reduced = len(sources) < len(node.inputs) or any(answers)
                known[node] = None if None in answers else has_reduced
        return bool(known[tensor.op])
