"""Gives each collective node the key by which it is matched with the other ranks' nodes.

A graph runs its nodes in any order, so they are matched by a *key*: the name scope, the name, and a
count of the earlier nodes of this graph with the same two and the same process set. Nothing in it
depends on what else the process has traced, so a function that is traced again gets the same keys.
For that reason scopes lose the numbers that make names such as "dense_3" unique. Those that the
program gives to a name scope, as in "tower_1", stay.

Two functions, or two calls of one, can then have the same key. Where both are in one function, the
later waits for the earlier. In a v1 graph that would run nodes that nobody has fetched, so there a
node within a function is matched by the name that it has after inlining.

Counts and waits follow the order of tracing, which `_checks.op_order` compares between the ranks.
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeVar

import tensorflow as tf

from hvdlib.tensorflow import _patches
from hvdlib.tensorflow._ops import call_sites

T = TypeVar("T")
Key = tuple[str, tuple[int, ...]]  # with the ranks of its process set

# Stands for join(), which stays in order with all the others.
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
    last_node: dict[Key, tf.Operation] = field(default_factory=dict)
    # The stateful nodes that do nothing but communicate, and so need not run in program order.
    unordered: set[tf.Operation] = field(default_factory=set)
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


def keys_in(graph: tf.Graph) -> Iterable[Key]:
    """The keys of a function's nodes, and of those in the functions that it calls."""
    return _keys_of(graph).last_node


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


def _enter_scope(plain: Any, graph: tf.Graph, name: Any, caller: FrameType) -> Any:
    # With a slash at its end, it enters an earlier scope again.
    if not name or not isinstance(name, str) or name.endswith("/"):
        return plain(graph, name)
    is_programs = bool(SERIAL_NUMBERS.search(name)) and call_sites.program_names_scope(name, caller)
    return _recorded_scope(plain, graph, name, is_programs)


@contextmanager
def _recorded_scope(plain: Any, graph: tf.Graph, name: str, is_programs: bool) -> Iterator[str]:
    keys, outer = _keys_of(graph), graph.get_name_scope()
    with plain(graph, name) as scope:
        entered = scope.removesuffix("/")
        if is_programs:
            keys.scopes[entered] = f"{_stable(graph, outer)}/{name}" if outer else name
        requested = f"{keys.requested.get(outer, outer)}/{name}" if outer else name
        if requested != entered:
            keys.requested[entered] = requested
        yield scope


def may_ignore_name_scope() -> bool:
    """For the library's own nodes: whether the name alone is sure to tell them apart."""
    return not in_v1_graph()


def refuse_xla(graph: tf.Graph) -> None:
    """The ops have no XLA kernels, which TensorFlow would report late and without a remedy."""
    if _patches.is_compiled(graph):
        raise NotImplementedError(
            "XLA cannot compile hvdlib's operations. Use jit_compile=False here, or compile the "
            "forward and backward passes as a function of their own and communicate outside it"
        )


def run_in_any_order(operation: tf.Operation) -> None:
    """Ranks may have made their nodes in different orders, so these must not be chained."""
    _keys_of(operation.graph).unordered.add(operation)
    _patches.run_in_any_order(operation)


def wait_for_same_keys(operation: tf.Operation, keys: Iterable[Key]) -> None:
    """Makes the node wait for the earlier ones that have any of its keys."""
    if not operation.graph.building_function or in_v1_graph():
        return
    last_node = _keys_of(operation.graph).last_node
    own = dict.fromkeys(keys, operation)
    awaited = last_node if EVERY_KEY in own else [EVERY_KEY, *own]
    _patches.run_after(operation, dict.fromkeys(last_node[k] for k in awaited if k in last_node))
    last_node.update(own)


def _inherit_from_callees(operation: tf.Operation) -> None:
    """Treats a call, branch or loop as it would the nodes within."""
    called = callees(operation)
    known = [_keys_of(callee) for callee in called if callee is not None]
    if not any(keys.unordered or keys.last_node for keys in known):
        return
    refuse_xla(operation.graph)
    if all(map(_only_communicates, called)):
        run_in_any_order(operation)
    if inner := [key for keys in known for key in keys.last_node]:
        wait_for_same_keys(operation, inner)


def callees(operation: tf.Operation) -> list[tf.Graph | None]:
    functions = []
    for attribute in _FUNCTION_ATTRIBUTES.get(operation.type, ()):
        value = operation.get_attr(attribute)
        functions += value if isinstance(value, list) else [value]
    return [_patches.function_graph(operation.graph, function.name) for function in functions]


def _only_communicates(graph: tf.Graph | None) -> bool:
    return graph is not None and all(
        node in _keys_of(graph).unordered or (node.op_def and not node.op_def.is_stateful)
        for node in graph.get_operations()
    )


@functools.cache
def install() -> None:
    _patches.wrap_name_scopes(_enter_scope)
    _patches.observe_function_ops(_inherit_from_callees)
