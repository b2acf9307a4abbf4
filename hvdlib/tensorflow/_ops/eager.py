"""Runs the ops at once, through the core.

Their kernels would do, but TensorFlow keeps one for every name that it has seen, and a thread that
waits in one cannot run signal handlers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from hvdlib._core import dispatch, queries
from hvdlib._core.arrays import Array, NumpyArrays
from hvdlib._core.process_set import (
    NOT_INITIALISED,
    ProcessSet,
    binding_of,
    global_process_set,
    unusable,
)
from hvdlib._core.runtime import active_runtime, current_runtime
from hvdlib._errors import HorovodInternalError, MismatchError, PeerLostError
from hvdlib._native import Kind
from hvdlib.tensorflow import _patches
from hvdlib.tensorflow._ops import schema
from hvdlib.tensorflow._ops.schema import Query

# Horovod's answers from process_set_included_op.
_BEFORE_INIT, _UNKNOWN_SET = -1, -3
_ALIGNMENT = 64
_WORTH_ALIGNING = 1 << 16


class _Arrays(NumpyArrays):
    """TensorFlow takes over an aligned array, and copies any other."""

    def empty(self, like: Array, shape: Sequence[int]) -> tuple[Array, object]:
        if like.nbytes < _WORTH_ALIGNING:
            return super().empty(like, shape)
        memory = np.empty(int(np.prod(shape)) * like.itemsize + _ALIGNMENT, np.uint8)
        result = np.ndarray(shape, like.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
        return result, result


class _Caller(dispatch.Caller[Array]):
    def _adopt(self, kind: Kind, gathered: list[tuple[object, list[int]]]) -> list[Any]:
        rows = [count for _, counts in gathered for count in counts]
        dtype = np.int32 if kind == dispatch.ALLTOALL else np.int64
        return [*(array for array, _ in gathered), np.array(rows, dtype)]


_caller = _Caller(_Arrays())


def run(op_type: str, inputs: Sequence[tf.Tensor], attributes: dict[str, Any]) -> list[tf.Tensor]:
    with translating():
        if op_type == schema.QUERY:
            return [tf.constant(_answer(**attributes), tf.int32)]
        process_set = registered(attributes.get("ranks", ()))
        if attributes.get("skip_alone") and _peers(process_set) == 1:
            return _skip(op_type, inputs)
        results = _communicate(op_type, inputs, attributes, process_set)
    if op_type == schema.JOIN:
        return [tf.constant(results[0], tf.int32)]
    return [_patches.adopt(result) for result in results]


def run_on_arrays(op_type: str, arrays: list[Array], attributes: dict[str, Any]) -> Any:
    """For the library's own ops with `skip_alone`, which need no tensors."""
    with translating():
        process_set = registered(attributes["ranks"])
        if _peers(process_set) == 1:
            return arrays
        return _communicate(op_type, arrays, attributes, process_set)


@contextmanager
def translating() -> Iterator[None]:
    began_in_job = in_job()
    try:
        yield
    except (HorovodInternalError, ValueError) as error:
        raise translated(error, began_in_job) from error


def translated(error: Exception, began_in_job: bool) -> tf.errors.OpError:
    if isinstance(error, MismatchError) or not began_in_job:
        kind = tf.errors.FailedPreconditionError
    elif isinstance(error, ValueError):
        kind = tf.errors.InvalidArgumentError
    else:
        kind = tf.errors.UnknownError
    # As in the kernels, since hvdrun looks for this name.
    suffix = " (PeerLostError)" if isinstance(error, PeerLostError) else ""
    return kind(None, None, f"{error}{suffix}")


def registered(ranks: Sequence[int]) -> ProcessSet:
    if not ranks:
        return global_process_set
    # The global set comes last: a job that has shrunk may have another with the same ranks.
    for process_set in reversed(current_runtime().process_sets.values()):
        if process_set.ranks == ranks:
            return process_set
    dispatch.note_rejection(global_process_set, None)
    raise unusable(ProcessSet(ranks))


def in_job() -> bool:
    runtime = active_runtime()
    return runtime is not None and not runtime.job.session.inherited()


def _peers(process_set: ProcessSet) -> int:
    binding = binding_of(process_set)
    if binding is None:
        raise ValueError(NOT_INITIALISED)
    return 1 if binding.index is None else len(binding.ranks)


def _skip(op_type: str, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    # New tensors, which a tape can tell from the inputs.
    outputs = [tf.stop_gradient(tensor) for tensor in inputs]
    if op_type == schema.ALLGATHER:
        outputs.append(tf.constant([len(tensor) for tensor in inputs], tf.int64))
    return outputs


def _communicate(
    op_type: str, inputs: Sequence[tf.Tensor], attributes: dict[str, Any], process_set: ProcessSet
) -> Any:
    arrays = [np.asarray(tensor) for tensor in inputs]
    detail: Any = None
    if "reduce_op" in attributes:
        factors = float(attributes["prescale"]), float(attributes["postscale"])
        detail = None, attributes["reduce_op"], *factors
    elif op_type == schema.BROADCAST:
        detail = attributes["root_rank"]
    elif op_type == schema.ALLTOALL:
        splits = arrays.pop()
        detail = None if attributes["even"] else splits
    kind = schema.OPS[op_type].kind
    assert kind is not None
    return _caller.call(kind, tuple(arrays), detail, attributes.get("key"), process_set)


def _answer(what: Query, process_set_id: int, ranks: list[int]) -> int:
    if what == Query.INCLUDED and not in_job():
        return _BEFORE_INIT
    if what in (Query.RANK, Query.LOCAL_RANK, Query.LOCAL_SIZE):
        return int(getattr(queries, what)())
    sets = current_runtime().process_sets
    process_set = registered(ranks) if ranks else sets.get(process_set_id)
    if process_set is None or (binding := binding_of(process_set)) is None:
        if what == Query.INCLUDED:
            return _UNKNOWN_SET
        raise ValueError(f"no process set has the id {process_set_id}")
    return {
        Query.INCLUDED: int(binding.index is not None),
        Query.INDEX: binding.index or 0,
        Query.PEERS: _peers(process_set),
        Query.SIZE: len(binding.ranks),
    }[what]
