"""Decides which nodes of the ranks' graphs belong together.

A graph runs its nodes in any order, so they pair by a *key*: the name scope, the name, and a count
of the earlier nodes of this graph with the same two and the same process set. Nothing in it depends
on what else the process has traced, so a function that is traced again gets the same keys. For that
reason scopes lose the numbers that make names such as "dense_3" unique. Those that the program
gives to a name scope, as in "tower_1", stay.

Two functions, or two calls of one, can then hold the same key. Where both are in one function, the
later waits for the earlier. In a v1 graph that would run nodes that nobody has fetched, so there a
node within a function pairs by the name that it has after inlining.

Counts and waits follow the order of tracing, which `_order` compares between the ranks.
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import tensorflow as tf

from hvdlib.tensorflow import _patches, _xla
from hvdlib.tensorflow._ops import call_sites

T = TypeVar("T")
Key = tuple[str, tuple[int, ...]]  # with the ranks of its process set

# Stands for join(), which keeps its place among all the others.
EVERY_KEY: Key = ("", ())

SERIAL_NUMBERS = re.compile(r"(_\d+)+(?=/|$)")
_FUNCTION_ATTRIBUTES = {
    "StatefulPartitionedCall": ("f",),
    "If": ("then_branch", "else_branch"),
    "Case": ("branches",),
    "While": ("cond", "body"),
    "PartitionedCall": ("f",),
    "StatelessIf": ("then_branch", "else_branch"),
    "StatelessCase": ("branches",),
    "StatelessWhile": ("cond", "body"),
}


@dataclass
class _Keys:
    uses: Counter[Key] = field(default_factory=Counter)
    # The latest node that has each key, itself or in a function that it calls.
    holders: dict[Key, tf.Operation] = field(default_factory=dict)
    # The stateful nodes that do nothing but communicate, and so need not run in program order.
    released: set[tf.Operation] = field(default_factory=set)
    # For each numbered scope that the program has opened, what it stands for in a key.
    scopes: dict[str, str] = field(default_factory=dict)
    # For each scope that TensorFlow has made unique, the name that was asked for.
    requested: dict[str, str] = field(default_factory=dict)


def attached(graph: tf.Graph, name: str, make: Callable[[], T]) -> T:
    """Kept on the graph, because the nodes in it would keep a weak dictionary's key alive."""
    if not hasattr(graph, name):
        setattr(graph, name, make())
    found: T = getattr(graph, name)
    return found


def _keys_of(graph: tf.Graph) -> _Keys:
    return attached(graph, "_hvdlib_keys", _Keys)


def in_v1_graph() -> bool:
    return not tf.compat.v1.executing_eagerly_outside_functions()


def scoped(name: str, ignore_name_scope: bool) -> str:
    """The next node's key, but for the count."""
    graph = tf.compat.v1.get_default_graph()
    scope = "" if ignore_name_scope else graph.get_name_scope()
    return f"{_stable(graph, scope)}/{name}" if scope else name


def requested_scope() -> str:
    """The current scope with the numbers in the names of layers, and without TensorFlow's own."""
    graph = tf.compat.v1.get_default_graph()
    scope: str = graph.get_name_scope()
    return _keys_of(graph).requested.get(scope, scope)


def held_by(graph: tf.Graph) -> Iterable[Key]:
    """The keys of a function's nodes, and of those in the functions that it calls."""
    return _keys_of(graph).holders


def new_key(key: str, ignore_name_scope: bool, ranks: tuple[int, ...]) -> str:
    """The `key` attribute of the next node, from the result of `scoped`."""
    graph = tf.compat.v1.get_default_graph()
    if graph.building_function and in_v1_graph() and not ignore_name_scope:
        return ""
    uses = _keys_of(graph).uses
    uses[key, ranks] += 1
    return key if uses[key, ranks] == 1 else f"{key} #{uses[key, ranks]}"


def _stable(graph: tf.Graph, scope: str) -> str:
    """The scope without the numbers that TensorFlow and Keras have added."""
    if (written := _keys_of(graph).scopes.get(scope)) is not None:
        return written
    outer, slash, last = scope.rpartition("/")
    return (_stable(graph, outer) if outer else "") + slash + SERIAL_NUMBERS.sub("", last)


def _observe_scopes() -> None:
    plain = tf.Graph.name_scope

    @contextmanager
    def noted(graph: tf.Graph, name: str, is_written: bool) -> Iterator[str]:
        keys, outer = _keys_of(graph), graph.get_name_scope()
        with plain(graph, name) as scope:
            entered = scope.removesuffix("/")
            if is_written:
                keys.scopes[entered] = f"{_stable(graph, outer)}/{name}" if outer else name
            requested = f"{keys.requested.get(outer, outer)}/{name}" if outer else name
            if requested != entered:
                keys.requested[entered] = requested
            yield scope

    @functools.wraps(plain)
    def name_scope(graph: tf.Graph, name: Any) -> Any:
        # With a slash at its end, it enters an earlier scope again.
        if not name or not isinstance(name, str) or name.endswith("/"):
            return plain(graph, name)
        is_written = bool(SERIAL_NUMBERS.search(name)) and call_sites.program_names_scope(name)
        return noted(graph, name, is_written)

    tf.Graph.name_scope = name_scope


def may_ignore_name_scope() -> bool:
    """For the library's own nodes: whether the name alone is sure to tell them apart."""
    return not in_v1_graph()


def release(operation: tf.Operation) -> None:
    """Ranks may have made their nodes in different orders, so these must not be chained."""
    _keys_of(operation.graph).released.add(operation)
    _patches.run_in_any_order(operation)


def hold(operation: tf.Operation, keys: Iterable[Key]) -> None:
    """Makes the node wait for the earlier ones that have any of its keys."""
    if not operation.graph.building_function or in_v1_graph():
        return
    holders = _keys_of(operation.graph).holders
    held = dict.fromkeys(keys, operation)
    rivals = holders if EVERY_KEY in held else [EVERY_KEY, *held]
    _patches.run_after(operation, dict.fromkeys(holders[k] for k in rivals if k in holders))
    holders.update(held)


def _stand_for_callees(operation: tf.Operation) -> None:
    """Treats a call, branch or loop as it would the nodes within."""
    called = callees(operation)
    known = [_keys_of(callee) for callee in called if callee is not None]
    if not any(keys.released or keys.holders for keys in known):
        return
    _xla.refuse_within(operation.graph)
    if all(map(_only_communicates, called)):
        release(operation)
    if held := [key for keys in known for key in keys.holders]:
        hold(operation, held)


def callees(operation: tf.Operation) -> list[tf.Graph | None]:
    functions = []
    for attribute in _FUNCTION_ATTRIBUTES.get(operation.type, ()):
        value = operation.get_attr(attribute)
        functions += value if isinstance(value, list) else [value]
    return [_patches.function_graph(operation.graph, function.name) for function in functions]


def _only_communicates(graph: tf.Graph | None) -> bool:
    return graph is not None and all(
        node in _keys_of(graph).released or (node.op_def and not node.op_def.is_stateful)
        for node in graph.get_operations()
    )


@functools.cache
def install() -> None:
    _observe_scopes()
    _patches.observe_function_ops(_stand_for_callees)
