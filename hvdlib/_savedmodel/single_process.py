"""What each collective op computes in a job of one process.

hvdlib's ops are described again here, because importing `hvdlib.tensorflow` would load them. A test
compares the two.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import tensorflow as tf

from hvdlib._savedmodel.builder import Builder, Tensor
from hvdlib._savedmodel.graphs import data_inputs


def _unchanged(build: Builder) -> list[Tensor]:
    types = build.node.attr["T"]
    listed = types.list.type or [types.type] * len(data_inputs(build.node))
    return build.inputs(*map(tf.as_dtype, listed))


def _reduced_by_horovod(build: Builder) -> list[Tensor]:
    attributes = build.node.attr
    factors = [attributes[k].f for k in ("prescale_factor", "postscale_factor") if k in attributes]
    return [_scale(build, tensor, factors) for tensor in _unchanged(build)]


def _reduced(build: Builder) -> list[Tensor]:
    attributes = build.node.attr
    if "skip_alone" in attributes and attributes["skip_alone"].b:
        return _unchanged(build)
    factors = [float(attributes[key].s) for key in ("prescale", "postscale")]
    return [_scale(build, tensor, factors) for tensor in _unchanged(build)]


def _scale(build: Builder, tensor: Tensor, factors: list[float]) -> Tensor:
    """Integers are scaled in float64 and truncated after each factor, as by the collective."""
    dtype = tensor.dtype
    wide = tf.float64 if dtype.is_integer else tf.float32 if dtype.size < 4 else dtype
    for factor in factors:
        if factor != 1:
            operands = build.cast(tensor, wide), build.constant(factor, wide, beside=tensor)
            tensor = build.cast(build.add("Mul", wide, *operands, T=wide), dtype)
    return tensor


def _gathered(build: Builder) -> list[Tensor]:
    """The tensors, with a scalar as one row, and then the number of rows in each."""
    outputs, counts = [], []
    for tensor in _unchanged(build):
        zero, one = (build.constant([value], tf.int64, beside=tensor) for value in (0, 1))
        shape = build.add("Shape", tf.int64, tensor, T=tensor.dtype, out_type=tf.int64)
        counts.append(build.rows(build.concat(shape, one), zero, one))
        shape = build.concat(counts[-1], build.rows(shape, one))
        outputs.append(
            build.add("Reshape", tensor.dtype, tensor, shape, T=tensor.dtype, Tshape=tf.int64)
        )
    return [*outputs, build.concat(*counts)]


def _sent(build: Builder) -> tuple[Tensor, Tensor]:
    """The rows that an alltoall sends, where no splits mean all of them, and its splits."""
    tensor, splits = build.inputs(tf.as_dtype(build.node.attr["T"].type), tf.int32)
    zero = build.constant([0], tf.int32, beside=tensor)
    total = build.add("Sum", tf.int32, splits, zero, T=tf.int32, keep_dims=True)
    no_splits = build.add("Equal", tf.bool, _length(build, splits), zero, T=tf.int32)
    count = build.add("Select", tf.int32, no_splits, _length(build, tensor), total, T=tf.int32)
    return build.rows(tensor, zero, count), splits


def _length(build: Builder, tensor: Tensor) -> Tensor:
    zero, one = (build.constant([value], tf.int32, beside=tensor) for value in (0, 1))
    return build.rows(build.add("Shape", tf.int32, tensor, T=tensor.dtype), zero, one)


def _exchanged_by_horovod(build: Builder) -> list[Tensor]:
    """Later nodes were saved on the premise that as many splits come back as were given."""
    return list(_sent(build))


def _exchanged(build: Builder) -> list[Tensor]:
    rows, _ = _sent(build)
    return [rows, _length(build, rows)]


def _answer(build: Builder) -> list[Tensor]:
    is_position = build.node.attr["what"].s in (b"rank", b"local_rank", b"index")
    return _number(0 if is_position else 1, build)


def _number(value: int, build: Builder) -> list[Tensor]:
    return [build.constant(value, tf.int32)]


def _nothing(build: Builder) -> list[Tensor]:
    return []


_zero, _one = functools.partial(_number, 0), functools.partial(_number, 1)

FORMS: dict[str, Callable[[Builder], list[Tensor]]] = {
    "HvdlibAllreduce": _reduced,
    "HvdlibReducescatter": _reduced,
    "HvdlibAllgather": _gathered,
    "HvdlibBroadcast": _unchanged,
    "HvdlibAlltoall": _exchanged,
    "HvdlibJoin": _zero,
    "HvdlibQuery": _answer,
    "HorovodAllreduce": _reduced_by_horovod,
    "HorovodGroupedAllreduce": _reduced_by_horovod,
    "HorovodReducescatter": _reduced_by_horovod,
    "HorovodGroupedReducescatter": _reduced_by_horovod,
    "HorovodAllgather": _unchanged,
    "HorovodGroupedAllgather": _unchanged,
    "HorovodBroadcast": _unchanged,
    "HorovodBroadcastInplace": _unchanged,
    "HorovodBroadcastInplaceResource": _nothing,
    "HorovodAlltoall": _exchanged_by_horovod,
    "HorovodJoin": _zero,
    "HorovodRank": _zero,
    "HorovodLocalRank": _zero,
    "HorovodSize": _one,
    "HorovodLocalSize": _one,
    "HorovodProcessSetIncluded": _one,
}

# Each is one tensor, after all the others of its op.
LAST_PORTS = {"received_splits", "received", "rows"}


def alone(build: Builder) -> list[Tensor]:
    op = build.node.op
    results = FORMS[op](build)
    if "Allreduce" in op or "Broadcast" in op:
        return results
    # Later nodes may have shapes that fit only the job's size, as after an allgather. If the loader
    # could see that, it would reject the whole model for a function that nobody may ever call.
    return [build.opaque(tensor) for tensor in results]


def writes_variables(op: str) -> bool:
    return "Inplace" in op or op not in FORMS
