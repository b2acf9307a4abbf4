"""Builds the standard nodes that stand in for one collective."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import tensorflow as tf

from hvdlib._savedmodel.graphs import Proto, data_inputs

_PORTS = {"Cast": "y", "Equal": "z", "Mul": "z"}


class Tensor(NamedTuple):
    reference: str
    dtype: tf.DType


def _attribute(value: object) -> Proto:
    attribute = tf.compat.v1.AttrValue()
    if isinstance(value, tf.DType):
        attribute.type = value.as_datatype_enum
    elif isinstance(value, bool):
        attribute.b = value
    elif isinstance(value, int):
        attribute.i = value
    elif isinstance(value, tf.TensorShape):
        attribute.shape.CopyFrom(value.as_proto())
    elif isinstance(value, list):
        attribute.list.type.extend(dtype.as_datatype_enum for dtype in value)
    else:
        attribute.tensor.CopyFrom(value)
    return attribute


class Builder:
    """Appends to `nodes`, the body that holds `node`. `names` are those taken in it."""

    def __init__(self, node: Proto, nodes: Proto, names: set[str], in_function: bool) -> None:
        self.node = node
        self._nodes, self._names, self._in_function = nodes, names, in_function
        self._controls = [text for text in node.input if text.startswith("^")]

    def add(self, op: str, dtype: tf.DType, /, *inputs: Tensor, **attributes: object) -> Tensor:
        """A node with one output, of type `dtype`."""
        candidates = (f"{self.node.name}/{op}_{number}" for number in itertools.count())
        name = next(name for name in candidates if name not in self._names)
        self._names.add(name)
        self._nodes.add(
            name=name,
            op=op,
            device=self.node.device,
            input=[tensor.reference for tensor in inputs] + self._controls,
            attr={key: _attribute(value) for key, value in attributes.items()},
        )
        return Tensor(f"{name}:{_PORTS.get(op, 'output')}:0" if self._in_function else name, dtype)

    def constant(self, value: object, dtype: tf.DType, beside: Tensor | None = None) -> Tensor:
        """In a v1 loop, only an edge from `beside` puts the constant in that tensor's frame."""
        edges = []
        if beside is not None and not self._in_function:
            anchor = self.add("Identity", beside.dtype, beside, T=beside.dtype)
            edges.append(Tensor(f"^{anchor.reference}", beside.dtype))
        proto = tf.make_tensor_proto(value, dtype)
        return self.add("Const", dtype, *edges, value=proto, dtype=dtype)

    def cast(self, tensor: Tensor, dtype: tf.DType) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        return self.add("Cast", dtype, tensor, SrcT=tensor.dtype, DstT=dtype)

    def rows(self, tensor: Tensor, start: Tensor, stop: Tensor | None = None) -> Tensor:
        """`tensor[start:stop]`, where the bounds are vectors of one element."""
        bounds = start, stop or start, self.constant([1], start.dtype, beside=tensor)
        attributes = {"T": tensor.dtype, "Index": start.dtype, "end_mask": int(stop is None)}
        return self.add("StridedSlice", tensor.dtype, tensor, *bounds, **attributes)

    def concat(self, first: Tensor, *others: Tensor) -> Tensor:
        if not others:
            return first
        inputs = first, *others, self.constant(0, tf.int32, beside=first)
        return self.add("ConcatV2", first.dtype, *inputs, T=first.dtype, N=1 + len(others))

    def opaque(self, tensor: Tensor) -> Tensor:
        """The same tensor, of which shape inference knows neither the shape nor the value."""
        attributes = {"dtype": tensor.dtype, "shape": tf.TensorShape(None)}
        return self.add("PlaceholderWithDefault", tensor.dtype, tensor, **attributes)

    def inputs(self, *dtypes: tf.DType) -> list[Tensor]:
        references = data_inputs(self.node)
        return [Tensor(*pair) for pair in zip(references, dtypes, strict=True)]

    def finish(self, results: list[Tensor]) -> None:
        """Turns the node itself into a copy of `results`, so whatever names it stays valid."""
        node = self.node
        for key in [key for key in node.attr if key not in ("_class", "_output_shapes")]:
            del node.attr[key]
        node.ClearField("experimental_type")
        node.input[:] = [tensor.reference for tensor in results] + self._controls
        if not results:
            node.op = "NoOp"
        elif len(results) == 1:
            node.op = "Identity"
            node.attr["T"].CopyFrom(_attribute(results[0].dtype))
        else:
            node.op = "IdentityN"
            node.attr["T"].CopyFrom(_attribute([tensor.dtype for tensor in results]))
