"""Replaces the collectives of a MetaGraphDef in place."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow.core.framework import op_def_pb2

from hvdlib._savedmodel import graphs
from hvdlib._savedmodel.builder import Builder, Tensor
from hvdlib._savedmodel.graphs import MAIN_GRAPH, Edge, Proto
from hvdlib._savedmodel.single_process import FORMS, LAST_PORTS, alone

_SUM = 1


def replace_collectives(meta_graph: Proto) -> None:
    functions = graphs.functions(meta_graph)
    for body, nodes in graphs.bodies(meta_graph).items():
        targets = [node for node in nodes if node.op in FORMS]
        if not targets:
            continue
        steps: list[tuple[Proto, Callable[[Builder], list[Tensor]]]]
        steps = [(node, alone) for node in targets]
        steps += [(node, _dividend) for node in _divisions_by_worker_count(nodes)]
        names = {node.name for node in nodes}
        for node, form in steps:
            build = Builder(node, nodes, names, in_function=body != MAIN_GRAPH)
            build.finish(form(build))
        if body != MAIN_GRAPH:
            _rename_ports(functions[body], {node.name: node for node, _ in steps})
    _renew_op_list(meta_graph)


def _divisions_by_worker_count(nodes: Proto) -> Iterator[Proto]:
    """Horovod's SyncBatchNormalization saves `sum([mean, variance + mean**2]) / constant`.

    With only the sum removed, the layer would train on a fraction of the true moments.
    """
    by_name = {node.name: node for node in nodes}

    def operands(node: Proto, *ops: str) -> list[Proto]:
        """The node's inputs if they are of these kinds, where "" is any kind."""
        found = [by_name.get(Edge.parse(text).node) for text in graphs.data_inputs(node)]
        known = [operand for operand in found if operand is not None]
        if not len(found) == len(known) == len(ops):
            return []
        return known if all(op in ("", n.op) for op, n in zip(ops, known, strict=True)) else []

    for node in nodes:
        if node.op != "RealDiv" or not (pair := operands(node, "HorovodAllreduce", "Const")):
            continue
        stack = operands(pair[0], "Pack") if pair[0].attr["reduce_op"].i == _SUM else []
        moments = stack and operands(stack[0], "", "AddV2")
        terms = moments and operands(moments[1], "", "Square")
        if terms and operands(terms[1], "") == moments[:1]:
            yield node


def _dividend(build: Builder) -> list[Tensor]:
    dtype = tf.as_dtype(build.node.attr["T"].type)
    return build.inputs(dtype, dtype)[:1]


def _rename_ports(function: Proto, replaced: dict[str, Proto]) -> None:
    """In a function, an edge gives the name of the output, and that differs from op to op."""

    def renamed(text: str) -> str:
        edge = Edge.parse(text)
        if edge.control or edge.node not in replaced:
            return text
        last = len(graphs.data_inputs(replaced[edge.node])) - 1
        return f"{edge.node}:output:{last if edge.port in LAST_PORTS else edge.number}"

    for node in function.node_def:
        node.input[:] = [renamed(text) for text in node.input]
    for key, text in list(function.ret.items()):
        function.ret[key] = renamed(text)


def _renew_op_list(meta_graph: Proto) -> None:
    """Keeps the old definitions: loaders compare them with their own to drop newer attributes."""
    listed = meta_graph.meta_info_def.stripped_op_list
    if not listed.op:
        return
    known = {op.name: op for op in listed.op}
    used = {node.op for nodes in graphs.bodies(meta_graph).values() for node in nodes}
    used -= graphs.functions(meta_graph).keys()
    for name in used - known.keys():
        with contextlib.suppress(tf.errors.NotFoundError):
            known[name] = tf.Graph().op_def_for_type(name)
    listed.CopyFrom(op_def_pb2.OpList(op=[known[name] for name in sorted(used & known.keys())]))
