"""The gradients of the ops.

They are Horovod's, which are not in every case the derivative of the ranks' summed losses. Each
sends all the floating tensors of its group, since ranks may differ in which of them they use.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from hvdlib._core.dispatch import Average, Sum
from hvdlib._savedmodel.single_process import scaled
from hvdlib.tensorflow._ops import dispatch, op_keys, schema
from hvdlib.tensorflow._ops.schema import Query

_Rule = Callable[[Any, list[int], list[tf.Tensor]], Sequence[tf.Tensor]]


def _send_back(op: Any, op_type: str, inputs: list[tf.Tensor], **attributes: Any) -> list[Any]:
    key = op.get_attr("key")
    key = key.decode(errors="surrogatepass") if isinstance(key, bytes) else key
    name = f"{key}.grad" if key else None
    unscoped, ranks = op_keys.may_ignore_name_scope(), op.get_attr("ranks")
    return dispatch.collective(op_type, inputs, name, unscoped, ranks=ranks, **attributes)


def _averaged(op: Any, incoming: list[tf.Tensor], skip_alone: bool = False) -> list[tf.Tensor]:
    how = {"reduce_op": Average, "prescale": "1.0", "postscale": "1.0", "skip_alone": skip_alone}
    return _send_back(op, schema.ALLREDUCE, incoming, **how)


def _of_allreduce(op: Any, chosen: list[int], incoming: list[tf.Tensor]) -> list[tf.Tensor]:
    how = {name: op.get_attr(name) for name in ("reduce_op", "prescale", "postscale", "skip_alone")}
    return _send_back(op, schema.ALLREDUCE, incoming, **how)


def _of_allgather(op: Any, chosen: list[int], incoming: list[tf.Tensor]) -> list[tf.Tensor]:
    rows = tf.reshape(op.outputs[-1], [len(op.inputs), -1])
    index = dispatch.query(Query.INDEX, op.get_attr("ranks"))
    starts, counts = tf.reduce_sum(rows[:, :index], axis=1), rows[:, index]
    averages = _averaged(op, incoming, op.get_attr("skip_alone"))
    return [
        tf.reshape(average[starts[i] : starts[i] + counts[i]], tf.shape(op.inputs[i]))
        for i, average in zip(chosen, averages, strict=True)
    ]


def _of_broadcast(op: Any, chosen: list[int], incoming: list[tf.Tensor]) -> list[tf.Tensor]:
    # Masked, not replaced by zeros, so that every rank runs the allreduce and its derivative.
    is_root = tf.equal(dispatch.query(Query.RANK), op.get_attr("root_rank"))
    return [tf.where(is_root, mean, tf.zeros([], mean.dtype)) for mean in _averaged(op, incoming)]


def _of_alltoall(op: Any, chosen: list[int], incoming: list[tf.Tensor]) -> list[tf.Tensor]:
    returned, _ = _send_back(op, schema.ALLTOALL, [incoming[0], op.outputs[1]], even=False)
    shape = tf.shape(op.inputs[0])
    unsent = tf.zeros(tf.concat([shape[:1] - tf.shape(returned)[:1], shape[1:]], 0), returned.dtype)
    return [tf.concat([returned, unsent], 0)]


def _of_reducescatter(op: Any, chosen: list[int], incoming: list[tf.Tensor]) -> list[tf.Tensor]:
    *gathered, _ = _send_back(op, schema.ALLGATHER, incoming, skip_alone=False)
    factor = float(op.get_attr("prescale")) * float(op.get_attr("postscale"))
    gradients = [scaled(gradient, factor) for gradient in gathered]
    if op.get_attr("reduce_op") != Sum:
        return gradients
    size = dispatch.query(Query.SIZE, op.get_attr("ranks"))
    return [gradient * tf.cast(size, gradient.dtype) for gradient in gradients]


@functools.cache
def _register(op_type: str, rule: _Rule) -> None:
    def gradient(op: Any, *incoming: Any) -> list[tf.Tensor | None]:
        chosen = [i for i, t in enumerate(op.inputs) if t.dtype.is_floating or t.dtype.is_complex]
        dense = [
            tf.zeros_like(op.outputs[i])
            if incoming[i] is None
            else tf.convert_to_tensor(incoming[i])
            for i in chosen
        ]
        gradients: list[tf.Tensor | None] = [None] * len(op.inputs)
        with dispatch.differentiating():
            results = rule(op, chosen, dense) if chosen else ()
        for i, result in zip(chosen, results, strict=True):
            result.set_shape(op.inputs[i].shape)
            gradients[i] = result
        return gradients

    tf.RegisterGradient(op_type)(gradient)


def install() -> None:
    _register(schema.ALLREDUCE, _of_allreduce)
    _register(schema.ALLGATHER, _of_allgather)
    _register(schema.BROADCAST, _of_broadcast)
    _register(schema.ALLTOALL, _of_alltoall)
    _register(schema.REDUCESCATTER, _of_reducescatter)
