"""What each op of hvdlib and of Horovod computes in a single process, in TensorFlow's own ops.

A function that is traced for saving calls these in place of its collectives. In a graph that has
been serialised already, `rewrite` replaces each collective by the nodes that they make.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

Attributes = Mapping[str, Any]
Replacement = Callable[[Sequence[tf.Tensor], Attributes], list[tf.Tensor]]

# By the `what` attribute of HvdlibQuery.
QUERY_ANSWERS = {
    "size": 1,
    "rank": 0,
    "local_size": 1,
    "local_rank": 0,
    "included": 1,
    "index": 0,
    "peers": 1,
}


def scaled(tensor: tf.Tensor, *factors: float) -> tf.Tensor:
    """Integers are scaled in float64 and truncated after each factor, as by a collective."""
    dtype = tensor.dtype
    wide = tf.float64 if dtype.is_integer else tf.float32 if dtype.size < 4 else dtype
    for factor in factors:
        if factor != 1:
            tensor = tf.cast(tf.cast(tensor, wide) * tf.constant(factor, wide), dtype)
    return tensor


def _copy(inputs: Sequence[tf.Tensor], attributes: Attributes) -> list[tf.Tensor]:
    return [tf.identity(tensor) for tensor in inputs]


def _reduce(inputs: Sequence[tf.Tensor], attributes: Attributes) -> list[tf.Tensor]:
    names = ("prescale", "postscale", "prescale_factor", "postscale_factor")  # hvdlib's, Horovod's
    factors = [] if attributes.get("skip_alone") else [float(attributes.get(n, 1)) for n in names]
    return [scaled(tensor, *factors) for tensor in _copy(inputs, attributes)]


def _allgather(inputs: Sequence[tf.Tensor], attributes: Attributes) -> list[tf.Tensor]:
    """The tensors, with a scalar as one row, and then the number of rows in each."""
    outputs = [_as_rows(tensor) for tensor in inputs]
    return [*outputs, tf.stack([tf.shape(output, tf.int64)[0] for output in outputs])]


def _as_rows(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.shape.rank:
        return tf.identity(tensor)
    if tensor.shape.rank == 0:
        return tensor[None]
    shape = tf.concat([tf.shape(tensor, tf.int64), [1]], 0)
    return tf.reshape(tensor, shape[: tf.maximum(tf.rank(tensor), 1)])


def _alltoall(inputs: Sequence[tf.Tensor], attributes: Attributes) -> list[tf.Tensor]:
    tensor, splits = inputs
    output = tf.identity(tensor) if attributes["even"] else tensor[: tf.reduce_sum(splits)]
    return [output, tf.shape(output, tf.int32)[:1]]


def _horovod_alltoall(inputs: Sequence[tf.Tensor], attributes: Attributes) -> list[tf.Tensor]:
    """No splits mean all rows. Later nodes expect as many splits to come back as were given."""
    tensor, splits = inputs
    count = tf.where(tf.size(splits) > 0, tf.reduce_sum(splits), tf.shape(tensor, tf.int32)[0])
    return [tensor[:count], tf.identity(splits)]


def _query(inputs: Sequence[tf.Tensor], attributes: Attributes) -> list[tf.Tensor]:
    return [tf.constant(QUERY_ANSWERS[attributes["what"]], tf.int32)]


def _constant(value: int) -> Replacement:
    return lambda inputs, attributes: [tf.constant(value, tf.int32)]


REPLACEMENTS: dict[str, Replacement] = {
    "HvdlibAllreduce": _reduce,
    "HvdlibReducescatter": _reduce,
    "HvdlibAllgather": _allgather,
    "HvdlibBroadcast": _copy,
    "HvdlibAlltoall": _alltoall,
    "HvdlibJoin": _constant(0),
    "HvdlibQuery": _query,
    "HorovodAllreduce": _reduce,
    "HorovodGroupedAllreduce": _reduce,
    "HorovodReducescatter": _reduce,
    "HorovodGroupedReducescatter": _reduce,
    "HorovodAllgather": _copy,
    "HorovodGroupedAllgather": _copy,
    "HorovodBroadcast": _copy,
    "HorovodBroadcastInplace": _copy,
    "HorovodBroadcastInplaceResource": lambda inputs, attributes: [],
    "HorovodAlltoall": _horovod_alltoall,
    "HorovodJoin": _constant(0),
    "HorovodRank": _constant(0),
    "HorovodLocalRank": _constant(0),
    "HorovodSize": _constant(1),
    "HorovodLocalSize": _constant(1),
    "HorovodProcessSetIncluded": _constant(1),
}


def writes_variables(op: str) -> bool:
    return "Inplace" in op or op not in REPLACEMENTS
