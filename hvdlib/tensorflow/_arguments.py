"""Checks what a call can be refused for before its op runs."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import tensorflow as tf

from hvdlib import _runtime
from hvdlib._calls import Adasum, Average, Product, is_list, note_rejection, op_for_average
from hvdlib._process_set import ProcessSet
from hvdlib.tensorflow import _internals, _ops, _schema

_DTYPES = frozenset(map(tf.as_dtype, _schema.DTYPES))


@dataclass(slots=True)
class Checking:
    """Encloses the checks of one call, and gives its `ranks` attribute.

    If an eager call is refused, the engine keeps the next one from being taken for it.
    """

    process_set: ProcessSet
    name: str | None

    def __enter__(self) -> list[int]:
        try:
            if self.name is not None and not isinstance(self.name, str):
                raise TypeError(f"name must be a string or None, not {type(self.name)}")
            return _ops.ranks_of(self.process_set)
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
    if average is not None:
        return op_for_average(average, op)
    if op is None:
        return Average
    if (
        type(op) is bool
        or not isinstance(op, numbers.Integral)
        or not Average <= int(op) <= Product
    ):
        raise ValueError(f"op must be Average, Sum, Adasum, Min, Max or Product, not {op!r}")
    return int(op)


def reduction(op: int, prescale: Any, postscale: Any, ranks: Sequence[int]) -> dict[str, Any]:
    """The attributes of a reducing op."""
    if op == Adasum and not _internals.is_saving():
        size = 1 if _runtime.active is None else len(_runtime.active.job.hosts)
        if ranks or size & (size - 1):
            raise NotImplementedError(
                "Adasum needs the global process set and a number of ranks that is a power of "
                f"two, not ranks {list(ranks or range(size))}"
            )
    return {
        "reduce_op": op,
        "prescale": _factor(prescale, "prescale_factor"),
        "postscale": _factor(postscale, "postscale_factor"),
    }


def _factor(value: Any, parameter: str) -> str:
    if tf.is_symbolic_tensor(value) or not hasattr(value, "__float__"):
        raise TypeError(f"{parameter} must be a number, not {value!r}")
    return repr(float(value))


def splits(value: Any) -> tf.Tensor:
    if not (is_list(value) or hasattr(value, "shape")):
        raise ValueError(f"splits must be a flat list of integers, not {value!r}")
    # A count that does not fit must not wrap round to one that does, as it would with a dtype_hint.
    tensor = tf.convert_to_tensor(value)
    if not tensor.dtype.is_integer:
        raise TypeError(f"splits must be integers, not {tensor.dtype.name}")
    return tensor if tensor.dtype == tf.int32 else tf.saturate_cast(tensor, tf.int32)
