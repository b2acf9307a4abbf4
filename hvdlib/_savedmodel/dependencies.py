"""Finds the collectives on which a model's serving behaviour depends.

Each signature is run on abstract values. A value has *sources*, the collectives that can change it,
and may be a known constant. A node has *guards*, the collectives that decide whether it runs.
A collective matters if it is a source of an output, or of an *effect*: a node that writes a
variable or has other state. So one that merely runs before another node does not matter, nor does
one in a branch that a constant rules out, such as `if training`.

Values only ever gain sources or cease to be constant, so loops are repeated until nothing changes.
What is not understood counts as mattering.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from hvdlib._savedmodel import graphs
from hvdlib._savedmodel.graphs import MAIN_GRAPH, Collective, Edge, Proto
from hvdlib._savedmodel.single_process import writes_variables

_Sources = frozenset[Collective]
_CLEAN: _Sources = frozenset()
_COPIES = {"Enter", "Identity", "IdentityN", "PlaceholderWithDefault", "Squeeze", "StopGradient"}
_SECOND_PORTS = {"output_true", "value_index"}


class _Value(NamedTuple):
    sources: _Sources = _CLEAN
    constant: int | None = None


# None is an output that is never produced. The last entry also stands for all later outputs.
_Outputs = Sequence[_Value | None]


class _Result(NamedTuple):
    guards: _Sources
    outputs: _Outputs


def serving_dependencies(meta_graph: Proto) -> dict[Collective, list[str]]:
    """Each collective that matters, with descriptions of what depends on it."""
    found: dict[Collective, list[str]] = {}
    tags = set(meta_graph.meta_info_def.tags)
    if tags & {"train", "eval"} and "serve" not in tags:
        return found
    for description, feeds, fetches in _entry_points(meta_graph):
        for collective in _Run(meta_graph).sources_of(feeds, fetches):
            found.setdefault(collective, []).append(description)
    return dict(sorted(found.items()))


def _entry_points(meta_graph: Proto) -> Iterator[tuple[str, list[str], list[str]]]:
    loading = [meta_graph.saver_def.restore_op_name]
    for key, signature in sorted(meta_graph.signature_def.items()):
        fetches = list(_tensor_names(signature.outputs.values()))
        if key == "__saved_model_init_op":
            loading += fetches
        elif key != "__saved_model_train_op":
            yield f"signature {key!r}", list(_tensor_names(signature.inputs.values())), fetches
    for key in ("saved_model_main_op", "legacy_init_op", "table_initializer"):
        if key in meta_graph.collection_def:
            loading += meta_graph.collection_def[key].node_list.value
    yield "the model's initialisation", [], [name for name in loading if name]


def _tensor_names(infos: Iterable[Proto]) -> Iterator[str]:
    for info in infos:
        if info.HasField("coo_sparse"):
            yield from (name for _, name in info.coo_sparse.ListFields())
        elif info.HasField("composite_tensor"):
            yield from _tensor_names(info.composite_tensor.components)
        else:
            yield info.name


def _sources(values: Iterable[_Value | None]) -> _Sources:
    return _CLEAN.union(*(value.sources for value in values if value is not None))


def _either(*values: _Value) -> _Value:
    constants = {value.constant for value in values}
    return _Value(_sources(values), constants.pop() if len(constants) == 1 else None)


def _constant(tensor: Proto) -> int | None:
    if tensor.dtype in (tf.bool, tf.int32) and not tensor.tensor_shape.dim:
        return int(tf.make_ndarray(tensor))
    return None


def _upstream(nodes: dict[str, Proto], ends: Iterable[Edge], fed: dict[Edge, _Value]) -> list[str]:
    """The nodes that the edges need, each after its inputs except where a loop closes."""
    order, seen = [], set()
    stack = [(edge, False) for edge in ends]
    while stack:
        edge, expanded = stack.pop()
        if expanded:
            order.append(edge.node)
        elif edge not in fed and edge.node in nodes and edge.node not in seen:
            seen.add(edge.node)
            stack.append((edge, True))
            stack += [(Edge.parse(text), False) for text in nodes[edge.node].input]
    return order


class _Run:
    """One abstract run of the main graph."""

    def __init__(self, meta_graph: Proto) -> None:
        self._functions = graphs.functions(meta_graph)
        self._bodies = graphs.bodies(meta_graph)
        self._pure = {
            op.name
            for op in meta_graph.meta_info_def.stripped_op_list.op
            if not op.is_stateful and not any(argument.is_ref for argument in op.input_arg)
        }
        self._calls: dict[object, list[_Value]] = {}
        self._effects: set[Collective] = set()

    def sources_of(self, feeds: list[str], fetches: list[str]) -> _Sources:
        fed = {Edge.parse(name): _Value() for name in feeds}
        return _sources(self._body(MAIN_GRAPH, fed, fetches, _CLEAN)) | self._effects

    def _body(
        self, body: str, fed: dict[Edge, _Value], fetches: list[str], guards: _Sources
    ) -> list[_Value]:
        nodes = {node.name: node for node in self._bodies[body]}
        ends = [Edge.parse(text) for text in fetches]
        # A function runs its stateful nodes whether or not a result needs them.
        unasked = [] if body == MAIN_GRAPH else [Edge.parse(f"^{name}") for name in nodes]
        results: dict[str, _Result | None] = {}

        def follow(edge: Edge) -> tuple[_Sources, _Value] | None:
            if edge in fed or edge.node not in nodes:
                return _CLEAN, fed.get(edge, _Value())
            if (result := results.get(edge.node)) is None:
                return None
            if edge.control:
                return result.guards, _Value()
            position = self._position(nodes[edge.node], edge)
            value = result.outputs[min(position, len(result.outputs) - 1)]
            return None if value is None else (result.guards, value)

        order, before = _upstream(nodes, ends + unasked, fed), None
        while results != before:
            before = results.copy()
            for name in order:
                arrived = [follow(Edge.parse(text)) for text in nodes[name].input]
                results[name] = self._node(body, nodes[name], arrived, guards)
        return [(follow(edge) or (_CLEAN, _Value()))[1] for edge in ends]

    def _position(self, node: Proto, edge: Edge) -> int:
        if edge.port and node.op in self._functions:
            ports = [port.name for port in self._functions[node.op].signature.output_arg]
            return ports.index(edge.port)
        return 1 if edge.port in _SECOND_PORTS else edge.number

    def _node(
        self,
        body: str,
        node: Proto,
        arrived: list[tuple[_Sources, _Value] | None],
        guards: _Sources,
    ) -> _Result | None:
        """None if the node never runs."""
        kind = node.op.removeprefix("Ref")
        inputs = [item[1] for item in arrived[: len(graphs.data_inputs(node))] if item]
        if not (inputs if kind == "Merge" else all(arrived)):
            return None
        guards = guards.union(*(item[0] for item in arrived if item))
        outputs: _Outputs
        if kind == "Merge":
            outputs = [_either(*inputs), _Value(_sources(inputs))]
        elif kind == "Switch":
            data, predicate = inputs
            guards |= predicate.sources
            outputs = [data if predicate.constant in (None, side) else None for side in (0, 1)]
        else:
            outputs = self._compute(body, node, inputs, guards) or [_Value()]
        return _Result(guards, [v and _Value(v.sources | guards, v.constant) for v in outputs])

    def _compute(self, body: str, node: Proto, inputs: list[_Value], guards: _Sources) -> _Outputs:
        kind = node.op.removeprefix("Stateless").removeprefix("Stateful")
        if node.op in self._functions:
            return self._call(node.op, inputs, guards)
        if kind == "PartitionedCall":
            return self._call(node.attr["f"].func.name, inputs, guards)
        if kind == "If":
            names = [node.attr[key].func.name for key in ("else_branch", "then_branch")]
            return self._choose(names, inputs, guards)
        if kind == "Case":
            return self._choose([f.name for f in node.attr["branches"].list.func], inputs, guards)
        if kind == "While":
            return self._repeat(node, inputs, guards)
        if kind == "Const":
            return [_Value(constant=_constant(node.attr["value"].tensor))]
        if kind in _COPIES:
            return inputs
        if kind == "LogicalNot" and inputs[0].constant is not None:
            return [_Value(inputs[0].sources, not inputs[0].constant)]

        called = list(graphs.function_attributes(node))
        sources = _sources(inputs) | self._within(called)
        if graphs.is_collective_op(node.op):
            sources |= {Collective(body, node.name, node.op)}
            has_effect = writes_variables(node.op)
        else:
            has_effect = bool(called) or node.op not in self._pure
        if has_effect:
            self._effects |= sources | guards
        return [_Value(sources)]

    def _call(self, name: str, inputs: list[_Value], guards: _Sources) -> list[_Value]:
        signature, key = self._functions[name].signature, (name, *inputs, guards)
        if key not in self._calls:
            # What a recursive call gets.
            worst = _Value(_sources(inputs) | self._within([name]))
            self._calls[key] = [worst] * len(signature.output_arg)
            arguments = [Edge.parse(argument.name) for argument in signature.input_arg]
            fetches = [self._functions[name].ret[port.name] for port in signature.output_arg]
            fed = dict(zip(arguments, inputs, strict=True))
            self._calls[key] = self._body(name, fed, fetches, guards)
        return self._calls[key]

    def _choose(self, names: list[str], inputs: list[_Value], guards: _Sources) -> list[_Value]:
        choice, *arguments = inputs
        if choice.constant is not None:
            names = [names[choice.constant if 0 <= choice.constant < len(names) else -1]]
        branches = [self._call(name, arguments, guards | choice.sources) for name in names]
        joined = [_either(*values) for values in zip(*branches, strict=True)]
        return [_Value(value.sources | choice.sources, value.constant) for value in joined]

    def _repeat(self, node: Proto, values: list[_Value], guards: _Sources) -> list[_Value]:
        before = None
        while values != before:
            before = values
            (again,) = self._call(node.attr["cond"].func.name, values, guards)
            guards |= again.sources
            after = self._call(node.attr["body"].func.name, values, guards)
            joined = [_either(*pair) for pair in zip(values, after, strict=True)]
            values = [_Value(value.sources | guards, value.constant) for value in joined]
        return values

    def _within(self, names: list[str]) -> _Sources:
        """The collectives in these functions and in all that they use."""
        found, seen, waiting = set(), set(), list(names)
        while waiting:
            if (name := waiting.pop()) in seen or name not in self._functions:
                continue
            seen.add(name)
            for node in self._bodies[name]:
                waiting += [node.op, *graphs.function_attributes(node)]
                if graphs.is_collective_op(node.op) and node.op not in self._functions:
                    found.add(Collective(name, node.name, node.op))
        return frozenset(found)
