"""What the ops compute in a job of one process, in TensorFlow's own ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hvdlib.tensorflow._ops import schema


def run(op_type: str, inputs: Sequence[tf.Tensor], attributes: dict[str, Any]) -> list[tf.Tensor]:
    if op_type == schema.QUERY:
        return [tf.constant(schema.ANSWERS_ALONE[attributes["what"]], tf.int32)]
    if op_type == schema.JOIN:
        return [tf.constant(0, tf.int32)]
    if op_type == schema.ALLTOALL:
        tensor, splits = inputs
        output = tf.identity(tensor) if attributes["even"] else tensor[: tf.reduce_sum(splits)]
        return [output, tf.shape(output, tf.int32)[:1]]
    if op_type == schema.ALLGATHER:
        outputs = [_as_rows(tensor) for tensor in inputs]
        return [*outputs, tf.stack([tf.shape(output, tf.int64)[0] for output in outputs])]
    outputs = [tf.identity(tensor) for tensor in inputs]
    if op_type != schema.BROADCAST and not attributes.get("skip_alone"):
        for factor in attributes["prescale"], attributes["postscale"]:
            outputs = [scaled(output, float(factor)) for output in outputs]
    return outputs


def scaled(tensor: tf.Tensor, factor: float) -> tf.Tensor:
    if factor == 1:
        return tensor
    dtype = tensor.dtype
    wide = tf.float64 if dtype.is_integer else tf.float32 if dtype.size < 4 else dtype
    return tf.cast(tf.cast(tensor, wide) * tf.constant(factor, wide), dtype)


def _as_rows(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.shape.rank:
        return tf.identity(tensor)
    if tensor.shape.rank == 0:
        return tensor[None]
    shape = tf.concat([tf.shape(tensor, tf.int64), [1]], 0)
    return tf.reshape(tensor, shape[: tf.maximum(tf.rank(tensor), 1)])
