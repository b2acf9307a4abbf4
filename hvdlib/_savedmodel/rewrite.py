"""Replaces the collectives of a MetaGraphDef in place."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import op_def_pb2

from hvdlib._savedmodel import graphs
from hvdlib._savedmodel.graphs import MAIN_GRAPH, Edge, Proto
from hvdlib._savedmodel.single_process import REPLACEMENTS, Attributes

_SUM = 1
# Each of these outputs is one tensor, after all the others of its op.
_LAST_PORTS = {"received_splits", "received", "rows"}


def replace_collectives(meta_graph: Proto) -> None:
    functions = graphs.functions(meta_graph)
    for body, nodes in graphs.bodies(meta_graph).items():
        targets = [node for node in nodes if node.op in REPLACEMENTS]
        if not targets:
            continue
        targets += _divisions_by_worker_count(nodes)
        names = {node.name for node in nodes}
        for node in targets:
            _replace(node, nodes, names, in_function=body != MAIN_GRAPH)
        if body != MAIN_GRAPH:
            _rename_ports(functions[body], {node.name: node for node in targets})
    _renew_op_list(meta_graph)


def _replace(node: Proto, nodes: Proto, names: set[str], in_function: bool) -> None:
    """Traces the node's replacement in a scratch graph, and copies that into `nodes`.

    `names` are those taken there. The node itself becomes a copy of the results, so that whatever
    names it stays valid.
    """
    controls = [text for text in node.input if text.startswith("^")]
    with tf.Graph().as_default() as scratch:
        inputs = [tf.compat.v1.placeholder(dtype) for dtype in _input_dtypes(node)]
        # In a v1 loop, a constant is in the loop's frame only if it follows a node that is.
        anchors = [] if in_function else [tf.identity(tensor) for tensor in inputs[:1]]
        with tf.control_dependencies(anchors):
            results = _outputs(node.op, inputs, _attributes(node))
    # By the name in the scratch graph.
    edges = {t.name: text for t, text in zip(inputs, graphs.data_inputs(node), strict=True)}
    for operation in scratch.get_operations()[len(inputs) :]:
        candidates = (f"{node.name}/{operation.type}_{number}" for number in itertools.count())
        name = next(name for name in candidates if name not in names)
        names.add(name)
        sources = [edges[tensor.name] for tensor in operation.inputs]
        sources += [f"^{edges[earlier.outputs[0].name]}" for earlier in operation.control_inputs]
        copy = nodes.add()
        copy.CopyFrom(operation.node_def)
        copy.name, copy.device, copy.input[:] = name, node.device, sources + controls
        [output], [port] = operation.outputs, operation.op_def.output_arg
        edges[output.name] = f"{name}:{port.name}:0" if in_function else name
    node.input[:] = [edges[tensor.name] for tensor in results] + controls
    _make_identity(node, [tensor.dtype.as_datatype_enum for tensor in results])


def _input_dtypes(node: Proto) -> list[int]:
    types = node.attr["T"]
    if node.op.endswith("Alltoall"):
        return [types.type, tf.int32.as_datatype_enum]
    # Without a T, the inputs are the handles of variables.
    common = types.type or tf.resource.as_datatype_enum
    return list(types.list.type) or [common] * len(graphs.data_inputs(node))


def _attributes(node: Proto) -> dict[str, Any]:
    """Those that are numbers, booleans or text."""
    numbers = {
        name: getattr(value, kind)
        for name, value in node.attr.items()
        if (kind := value.WhichOneof("value")) in ("b", "f", "i")
    }
    return numbers | {name: v.s.decode(errors="replace") for name, v in node.attr.items() if v.s}


def _outputs(op: str, inputs: Sequence[tf.Tensor], attributes: Attributes) -> list[tf.Tensor]:
    if op == "RealDiv":  # by the worker count
        return [inputs[0]]
    results = REPLACEMENTS[op](inputs, attributes)
    if "Allreduce" in op or "Broadcast" in op:
        return results
    # Later nodes may have shapes that fit only the job's size, as after an allgather. If the loader
    # could see that, it would reject the whole model for a function that nobody may ever call.
    return [tf.compat.v1.placeholder_with_default(tensor, None) for tensor in results]


def _make_identity(node: Proto, dtypes: list[int]) -> None:
    for key in [key for key in node.attr if key not in ("_class", "_output_shapes")]:
        del node.attr[key]
    node.ClearField("experimental_type")
    if not dtypes:
        node.op = "NoOp"
    elif len(dtypes) == 1:
        node.op, node.attr["T"].type = "Identity", dtypes[0]
    else:
        node.op = "IdentityN"
        node.attr["T"].list.type.extend(dtypes)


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


def _rename_ports(function: Proto, replaced: dict[str, Proto]) -> None:
    """In a function, an edge gives the name of the output, and that differs from op to op."""

    def renamed(text: str) -> str:
        edge = Edge.parse(text)
        if edge.control or edge.node not in replaced:
            return text
        last = len(graphs.data_inputs(replaced[edge.node])) - 1
        return f"{edge.node}:output:{last if edge.port in _LAST_PORTS else edge.number}"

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
