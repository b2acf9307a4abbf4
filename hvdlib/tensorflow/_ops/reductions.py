"""Reduces a group of dense tensors and `IndexedSlices`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from hvdlib._core.compression import Compressor
from hvdlib._core.dispatch import Average, Sum, as_group
from hvdlib._core.process_set import ProcessSet
from hvdlib._native import Kind
from hvdlib.tensorflow import _arguments
from hvdlib.tensorflow._ops import dispatch, schema
from hvdlib.tensorflow._ops.schema import Query


def allreduce(
    tensors: Iterable[Any],
    how: tuple[Any, Any, Any, Any],
    compression: Compressor,
    name: str | None,
    ignore_name_scope: bool,
    process_set: ProcessSet,
    for_gradients: bool = False,
) -> list[Any]:
    """`how` is (average, op, prescale, postscale).

    With `for_gradients` a rank that has no peers keeps its values, and the factors, which then
    cancel, do not apply to `IndexedSlices`.
    """
    with _arguments.Checking(process_set, name) as ranks:
        average, op, prescale, postscale = how
        op = _arguments.reduce_op(op, average)
        attributes = _arguments.reduction(Kind.ALLREDUCE, op, prescale, postscale, ranks)
        results = list(as_group(tensors))
        sparse = {i: _tensors_in(t) for i, t in enumerate(results) if _is_sparse(t)}
        scales = not for_gradients and (prescale != 1 or postscale != 1)
        if sparse and (scales or op not in (Average, Sum)):
            raise NotImplementedError(
                "IndexedSlices take only op=Average or op=Sum, and no scale factors; "
                "convert them to dense tensors first"
            )
        if op == Average:
            # As in a dense average, a rank's own duplicates add up in the dtype.
            sparse = {i: _coalesced(t) if t.dtype.is_integer else t for i, t in sparse.items()}
        packed = {
            i: compression.compress(_arguments.dense(sparse[i].values if i in sparse else t))
            for i, t in enumerate(results)
        }
    shared = {"ranks": ranks, "skip_alone": for_gradients}
    if dense := [i for i in packed if i not in sparse]:
        inputs = [packed[i][0] for i in dense]
        outputs = dispatch.collective(
            schema.ALLREDUCE, inputs, name, ignore_name_scope, **shared, **attributes
        )
        for i, output in zip(dense, outputs, strict=True):
            results[i] = compression.decompress(output, packed[i][1])
    if sparse:
        inputs = [part for i, t in sparse.items() for part in (packed[i][0], t.indices)]
        name = name and f"{name}.sparse"
        outputs = dispatch.collective(schema.ALLGATHER, inputs, name, ignore_name_scope, **shared)
        size = dispatch.query(Query.PEERS, ranks) if op == Average else None
        for i, values, indices in zip(sparse, outputs[:-1:2], outputs[1::2], strict=True):
            values = compression.decompress(values, packed[i][1])
            gathered = tf.IndexedSlices(values, indices, sparse[i].dense_shape)
            results[i] = gathered if size is None else divided(gathered, size)
    return results


def reducescatter(
    tensors: Iterable[Any],
    how: tuple[Any, Any, Any],
    compression: Compressor,
    name: str | None,
    ignore_name_scope: bool,
    process_set: ProcessSet,
) -> list[tf.Tensor]:
    """`how` is (op, prescale, postscale)."""
    with _arguments.Checking(process_set, name) as ranks:
        op = _arguments.reduce_op(how[0])
        attributes = _arguments.reduction(Kind.REDUCESCATTER, op, how[1], how[2], ranks)
        packed = [compression.compress(_arguments.dense(tensor)) for tensor in as_group(tensors)]
    if not packed:
        return []
    inputs = [tensor for tensor, _ in packed]
    outputs = dispatch.collective(
        schema.REDUCESCATTER, inputs, name, ignore_name_scope, ranks=ranks, **attributes
    )
    return [compression.decompress(out, ctx) for out, (_, ctx) in zip(outputs, packed, strict=True)]


def divided(value: Any, count: tf.Tensor) -> Any:
    """Keeps the dtype, so integers are truncated as in a dense average."""
    if _is_sparse(value):
        if value.dtype.is_integer:
            return _divided_sums(value, count)
        return tf.IndexedSlices(divided(value.values, count), value.indices, value.dense_shape)
    divisor = tf.cast(count, value.dtype)
    return tf.truncatediv(value, divisor) if value.dtype.is_integer else value / divisor


def _is_sparse(value: Any) -> bool:
    return isinstance(value, tf.IndexedSlices)


def _tensors_in(slices: tf.IndexedSlices) -> tf.IndexedSlices:
    """The program may have made them of arrays or lists."""
    values, indices = _arguments.dense(slices.values), _arguments.dense(slices.indices)
    return tf.IndexedSlices(values, indices, slices.dense_shape)


def _coalesced(slices: tf.IndexedSlices) -> tf.IndexedSlices:
    indices, rows = tf.unique(slices.indices)
    sums = tf.math.unsorted_segment_sum(slices.values, rows, tf.size(indices))
    return tf.IndexedSlices(sums, indices, slices.dense_shape)


def _divided_sums(slices: tf.IndexedSlices, count: tf.Tensor) -> tf.IndexedSlices:
    """Truncates once for each row. Quotients and remainders add up apart, and cannot overflow."""
    wide = tf.uint64 if slices.dtype == tf.uint64 else tf.int64
    values, divisor = tf.cast(slices.values, wide), tf.cast(count, wide)
    indices, rows = tf.unique(slices.indices)
    quotients, remainders = (
        tf.math.unsorted_segment_sum(part, rows, tf.size(indices))
        for part in (values // divisor, values % divisor)
    )
    result = quotients + remainders // divisor
    if wide == tf.int64:  # from rounding down to rounding toward zero
        result += tf.cast((result < 0) & (remainders % divisor > 0), wide)
    return tf.IndexedSlices(tf.cast(result, slices.dtype), indices, slices.dense_shape)
