"""Reduces a group of dense tensors and `IndexedSlices`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from hvdlib._calls import Adasum, Average, Sum, as_group
from hvdlib._compression import Compressor
from hvdlib._process_set import ProcessSet
from hvdlib.tensorflow import _arguments, _ops, _schema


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
        attributes = _arguments.reduction(op, prescale, postscale, ranks)
        results = list(as_group(tensors))
        sparse = {i: t for i, t in enumerate(results) if isinstance(t, tf.IndexedSlices)}
        scales = not for_gradients and (prescale != 1 or postscale != 1)
        if sparse and (scales or op not in (Average, Sum)):
            raise NotImplementedError(
                "IndexedSlices take only op=Average or op=Sum, and no scale factors; "
                "convert them to dense tensors first"
            )
        packed = {
            i: compression.compress(_arguments.dense(t.values if i in sparse else t))
            for i, t in enumerate(results)
        }
    shared = {"ranks": ranks, "skip_alone": for_gradients}
    if dense := [i for i in packed if i not in sparse]:
        inputs = [packed[i][0] for i in dense]
        outputs = _ops.collective(
            _schema.ALLREDUCE, inputs, name, ignore_name_scope, **shared, **attributes
        )
        for i, output in zip(dense, outputs, strict=True):
            results[i] = compression.decompress(output, packed[i][1])
    if sparse:
        inputs = [part for i, t in sparse.items() for part in (packed[i][0], t.indices)]
        name = name and f"{name}.sparse"
        outputs = _ops.collective(_schema.ALLGATHER, inputs, name, ignore_name_scope, **shared)
        size = _ops.query("peers", ranks) if op == Average else None
        for i, values, indices in zip(sparse, outputs[:-1:2], outputs[1::2], strict=True):
            values = compression.decompress(values, packed[i][1])
            values = values if size is None else divided(values, size)
            results[i] = tf.IndexedSlices(values, indices, sparse[i].dense_shape)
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
        if op == Adasum:
            raise tf.errors.AbortedError(
                None, None, "reducescatter takes Average, Sum, Min, Max or Product, not Adasum"
            )
        attributes = _arguments.reduction(op, how[1], how[2], ranks)
        packed = [compression.compress(_arguments.dense(tensor)) for tensor in as_group(tensors)]
    if not packed:
        return []
    inputs = [tensor for tensor, _ in packed]
    outputs = _ops.collective(
        _schema.REDUCESCATTER, inputs, name, ignore_name_scope, ranks=ranks, **attributes
    )
    return [compression.decompress(out, ctx) for out, (_, ctx) in zip(outputs, packed, strict=True)]


def divided(value: Any, count: tf.Tensor) -> Any:
    """Keeps the dtype, so integers are truncated as in a dense average."""
    if isinstance(value, tf.IndexedSlices):
        return tf.IndexedSlices(divided(value.values, count), value.indices, value.dense_shape)
    divisor = tf.cast(count, value.dtype)
    return tf.truncatediv(value, divisor) if value.dtype.is_integer else value / divisor
