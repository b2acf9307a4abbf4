"""Refuses to match by position what the ranks have put in different orders.

That concerns the nodes of a graph that have one key but for its count, or that call functions with
the same key, and the variables of one collective that have one shape and dtype. Two
`tf.cond`s count as such nodes if both run. Other branches and loops are not compared, since a rank
may be the only one to run them.

Nodes are told apart by the program's lines, its loop variables (strings, integers and a dict's
values), the layer or scope, the argument or variable that is sent, and where the result goes.
Variables are told apart by their names, and then by the order in which they were made. Names that
differ only in a number are compared by which is the lower, so `dense_1, dense_2` matches
`dense_4, dense_5`. A v1 graph has no end of a trace, so there each node but the first is checked.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from hvdlib.tensorflow import _patches
from hvdlib.tensorflow._checks import comparison, op_traits
from hvdlib.tensorflow._checks.op_traits import Numbered
from hvdlib.tensorflow._ops import call_sites, dispatch, op_keys, schema
from hvdlib.tensorflow._ops.op_keys import Key

# A rank may have a branch that it never takes, and that its peers lack. So these count apart.
_CONDITIONAL = " in branches and loops"


class _Node:
    """Made while the program is still at the line that has made `operation`."""

    def __init__(self, operation: tf.Operation) -> None:
        self.operation = operation
        self.site = call_sites.of_next_node()
        self.call = op_traits.of_call()
        self.scope = op_traits.numbered(op_keys.requested_scope())

    @functools.cached_property
    def sends_zeros(self) -> bool:
        return op_traits.sends_zeros(self.operation)

    @functools.cached_property
    def flow(self) -> str | None:
        return op_traits.flow(self.operation)

    @functools.cached_property
    def source(self) -> Numbered | None:
        return op_traits.sources(self.operation)


@dataclass
class _Traced:
    keys: set[Key] = field(default_factory=set)
    unchecked: defaultdict[Key, list[_Node]] = field(default_factory=lambda: defaultdict(list))


def _traced(graph: tf.Graph) -> _Traced:
    return op_keys.attached(graph, "_hvdlib_order", _Traced)


def _note_collective(operation: tf.Operation, key: Key) -> list[tf.Tensor]:
    outputs = list(operation.outputs)
    if comparison.PREFIX in key[0] or not comparison.is_on():
        return outputs
    nodes = _note(_Node(operation), key)
    if not op_keys.in_v1_graph() or len(nodes) == 1:
        return outputs
    # A v1 graph is never complete, and runs only what is fetched. So each node has its own check.
    name = f"{key[0]} #{len(nodes)}"
    return comparison.verify(_order_of(key, nodes), name, key[1], outputs)


def _note_call(operation: tf.Operation) -> None:
    callees = [callee for callee in op_keys.callees(operation) if callee is not None]
    if any(op_keys.EVERY_KEY in op_keys.keys_in(callee) for callee in callees):
        # Ranks may have made different numbers of calls before this join().
        _traced(operation.graph).unchecked.clear()
    elif keys := {key for callee in callees for key in _traced(callee).keys}:
        node = _Node(operation)
        if operation.type != "StatefulPartitionedCall":
            keys = {(name.removesuffix(_CONDITIONAL) + _CONDITIONAL, r) for name, r in keys}
        if op_keys.in_v1_graph():
            _note_v1_call(node, keys)
        else:
            for key in keys:
                _note(node, key)


def _note_v1_call(node: _Node, keys: set[Key]) -> None:
    """There a callee's nodes are matched by their names after inlining, with the caller's scope."""
    for ranks in sorted({ranks for _, ranks in keys}):
        key = op_keys.scoped("calls", False), ranks
        if len(nodes := _note(node, key)) > 1:
            name = f"{key[0]} #{len(nodes)}"
            outcome = comparison.add_nodes(_order_of(key, nodes), name, ranks, [], node.site)
            _patches.run_after(node.operation, [outcome.op])


def _note(node: _Node, key: Key) -> list[_Node]:
    traced = _traced(node.operation.graph)
    traced.keys.add(key)
    traced.unchecked[key].append(node)
    return traced.unchecked[key]


def check_traced() -> None:
    """Adds the checks of what the current function has traced so far."""
    if tf.executing_eagerly() or op_keys.in_v1_graph():
        return
    traced = _traced(tf.compat.v1.get_default_graph())
    # Calls of one function share all its keys, and need only one check.
    groups = {(tuple(nodes), key[1]): key for key, nodes in sorted(traced.unchecked.items())}
    traced.unchecked.clear()
    for (nodes, ranks), key in groups.items():
        if len(nodes) == 1:
            continue
        check = functools.partial(comparison.add_nodes, _order_of(key, nodes), key[0], ranks)
        after, site = [node.operation for node in nodes], nodes[-1].site
        if not key[0].endswith(_CONDITIONAL):
            check(after, site)
        elif all(runs := [_runs(node.operation, key) for node in nodes]):
            _check_if_two_run(functools.partial(check, [], site), after, runs)


def _runs(operation: tf.Operation, key: Key) -> list[tf.Tensor]:
    """The conditions under which a branch runs the collective; none if that is not known."""
    if operation.type != "If":
        return []
    plain = key[0].removesuffix(_CONDITIONAL), key[1]
    branches = [set() if b is None else _traced(b).keys for b in op_keys.callees(operation)]
    if any(key in keys for keys in branches):
        return []
    condition = tf.cast(operation.inputs[0], tf.bool)
    return [c for c, keys in zip((condition, ~condition), branches, strict=True) if plain in keys]


def _check_if_two_run(
    check: Callable[[], tf.Tensor], after: list[tf.Operation], runs: list[list[tf.Tensor]]
) -> None:
    """A rank that takes none of the branches may be the only one to run the function."""
    count = tf.add_n([tf.cast(tf.reduce_all(c), tf.int32) for each in runs for c in each])
    with tf.control_dependencies(after):
        tf.cond(count > 1, lambda: tf.size(check()), lambda: 0)


def _order_of(key: Key, nodes: Sequence[_Node]) -> comparison.Order:
    # Those that one line leads to are also compared by themselves, in case another line is this
    # rank's own. Nodes with different roots cannot be mixed up.
    parts = defaultdict(list)
    for node in nodes:
        is_rooted = node.operation.type == schema.BROADCAST
        root = node.operation.get_attr("root_rank") if is_rooted else None
        for depth in range(len(node.call.stack) + 1):
            parts[root, node.call.stack[:depth]].append(node)
    distinct = {tuple(members): part for part, members in parts.items() if len(members) > 1}
    traits = {
        f"{part} {kind}": values
        for members, part in distinct.items()
        for kind, values in _traits(members).items()
    }
    return comparison.summarise(
        traits,
        _shown(nodes),
        f"the collectives {key[0]!r} traced",
        "if ranks trace them in different orders, give each a name of its own",
    )


def _traits(nodes: Sequence[_Node]) -> dict[str, list[str]]:
    loops = sorted(set.intersection(*(set(node.call.loops) for node in nodes)))
    traits = {name: [node.call.loops[name] for node in nodes] for name in loops}
    # Text that differs for each node names it better than the order in which objects were made.
    is_named = any(_all_differ(texts) and texts[0][0] in "'\"" for texts in traits.values())
    traits["line"] = [" ".join(node.call.stack) for node in nodes]
    if not is_named:
        traits["scope"] = op_traits.ranked([node.scope for node in nodes])
        sources = [node.source for node in nodes if node.source is not None]
        if len(sources) == len(nodes) and _all_differ(sources):
            traits["source"] = op_traits.ranked(sources)
    # Zeros stand in for a peer's part, and then what one rank calls its own is another's result.
    if any(node.sends_zeros for node in nodes):
        return traits
    if all(node.call.targets for node in nodes):
        traits["target"] = [node.call.targets for node in nodes]
    if not op_keys.in_v1_graph():
        flows = [node.flow for node in nodes if node.flow is not None]
        if len(flows) == len(nodes):
            traits["flow"] = flows
    return traits


def _all_differ(values: Sequence[object]) -> bool:
    return len(set(values)) == len(values)


def _shown(nodes: Sequence[_Node]) -> list[str]:
    """The values of the trait that best tells these nodes apart for a reader."""
    traits = _traits(nodes)
    traits["line"] = [node.site.rpartition("/")[2] for node in nodes]
    traits.pop("flow", None)
    return max(traits.values(), key=lambda values: (len(set(values)), not values[0].isdigit()))


class _Variable(NamedTuple):
    kind: str  # its dtype and shape
    name: Numbered


def verify_variables(
    variables: Iterable[Any], name: str, ranks: Sequence[int], results: list[Any]
) -> list[Any]:
    """Gives back `results`, which a collective has matched by the positions of `variables`."""
    inner = map(_patches.unwrapped, variables)
    described = tuple(_described(v) for v in inner if isinstance(v, tf.Variable))
    order = _order_of_variables(described)
    if order is None or dispatch.is_saving() or not comparison.is_on():
        return results
    return comparison.verify(order, f"the variables of {name}", ranks, results)


def _described(variable: tf.Variable) -> _Variable:
    known: _Variable | None = vars(variable).get("_hvdlib_described")
    if known is None:
        kind = f"{variable.dtype.base_dtype.name}{variable.shape}"
        known = vars(variable)["_hvdlib_described"] = _Variable(
            kind, op_traits.of_variable(variable)
        )
    return known


@functools.lru_cache(64)
def _order_of_variables(variables: tuple[_Variable, ...]) -> comparison.Order | None:
    """None if the engine can tell them all apart."""
    kinds = defaultdict(list)
    for variable in variables:
        kinds[variable.kind].append(variable.name)
    traits = {kind: op_traits.ranked(names) for kind, names in kinds.items() if len(names) > 1}
    if not traits:
        return None
    together = [value for values in traits.values() for value in values]
    return comparison.summarise(
        {"all": together, **traits},
        together,
        "the variables of equal shapes",
        "all ranks must list them in one order; those without names of their own are known by "
        "the order in which they were made",
    )


@functools.cache
def install() -> None:
    dispatch.observe_collectives(_note_collective)
    _patches.observe_function_ops(_note_call)
    _patches.observe_v1_ops(_note_call)
    _patches.observe_ends_of_traces(check_traced)
