"""Turns a call's arguments into an op's inputs and attributes.

The rules are the native module's. Those that need neither the tensors' shapes nor the process set's
ranks apply here, so that a bad call fails while it is traced. The others apply when the op runs.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import tensorflow as tf

from hvdlib import _native
from hvdlib._core.dispatch import Adasum, is_list, malformed_splits, note_rejection, op_for_average
from hvdlib._core.process_set import ProcessSet
from hvdlib._core.runtime import active_runtime
from hvdlib.tensorflow import _patches
from hvdlib.tensorflow._ops import dispatch, schema

_DTYPES = frozenset(map(tf.as_dtype, schema.DTYPES))


@dataclass(slots=True)
class Checking:
    """Encloses the checks of one call, and gives its `ranks` attribute.

    If an eager call is refused, the engine keeps the next one from being taken for it.
    """

    process_set: ProcessSet
    name: str | None

    def __enter__(self) -> list[int]:
        try:
            _native.check_name(self.name)
            return dispatch.ranks_of(self.process_set)
        except Exception:
            self._reject()
            raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is not None:
            self._reject()

    def _reject(self) -> None:
        if tf.executing_eagerly():
            note_rejection(self.process_set, self.name)


def dense(value: Any) -> tf.Tensor:
    if type(value) is _patches.EagerTensor and value.dtype in _DTYPES and _patches.is_eager():
        return value
    if isinstance(value, tf.SparseTensor | tf.RaggedTensor):
        raise TypeError(f"collectives take dense tensors or IndexedSlices, not {type(value)}")
    tensor = tf.convert_to_tensor(value)
    if tensor.dtype.base_dtype not in _DTYPES:
        raise TypeError(f"collectives take numbers and booleans, not {tensor.dtype.name}")
    return tensor


def integer(value: Any, parameter: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ValueError(f"{parameter} must be a Python integer, not {value!r}") from None


def reduce_op(op: Any, average: Any = None) -> int:
    return _native.checked_op(op) if average is None else op_for_average(average, op)


def reduction(
    kind: _native.Kind, op: int, prescale: Any, postscale: Any, ranks: Sequence[int]
) -> dict[str, Any]:
    """The attributes of a reducing op."""
    if op == Adasum:
        _check_adasum(kind, ranks)
    return {
        "reduce_op": op,
        "prescale": repr(_native.checked_factor(prescale, "prescale_factor")),
        "postscale": repr(_native.checked_factor(postscale, "postscale_factor")),
    }


def _check_adasum(kind: _native.Kind, ranks: Sequence[int]) -> None:
    size = 1 if (runtime := active_runtime()) is None else runtime.job.size
    if _patches.is_saving():  # for a single process
        size, ranks = 1, ()
    try:
        _native.check_adasum(kind, not ranks, ranks or range(size))
    except ValueError as error:  # Horovod's type for it
        raise tf.errors.AbortedError(None, None, str(error)) from None


def splits(value: Any) -> tf.Tensor:
    if not (is_list(value) or hasattr(value, "shape")):
        raise malformed_splits(value)
    # A count that does not fit must not wrap round to one that does, as it would with a dtype_hint.
    tensor = tf.convert_to_tensor(value)
    if not tensor.dtype.is_integer:
        raise TypeError(f"splits must be integers, not {tensor.dtype.name}")
    return tensor if tensor.dtype == tf.int32 else tf.saturate_cast(tensor, tf.int32)
