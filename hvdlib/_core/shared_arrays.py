"""Arrays that the ranks of one host reduce without copying them."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from hvdlib import _native
from hvdlib._core.arrays import Array


def empty(shape: SupportsIndex | Iterable[SupportsIndex], dtype: DTypeLike = float) -> Array:
    """Like `numpy.empty`, but in shared memory. It is a local call, and needs no `init`.

    When every rank passes such an array, or a contiguous part of one, an in-place allreduce can
    read the peers' data where it lies. The array outlives `shutdown`. A forked child gets no copy:
    it sees the parent's later writes, and the parent sees the child's. Either may free its
    array without harm to the other's.
    """
    given: Any = shape if np.iterable(shape) else [shape]
    lengths = tuple(map(operator.index, given))
    element = np.dtype(dtype)
    if element.hasobject:
        raise ValueError(f"shared memory cannot hold Python objects, as dtype {element} does")
    if any(length < 0 for length in lengths):
        raise ValueError(f"shape {lengths} has a negative dimension")
    count = math.prod(lengths) * element.itemsize
    try:
        memory = _native.shared_bytes(min(count, 2**63))
    except MemoryError:
        raise MemoryError(f"cannot allocate {count} bytes of shared memory") from None
    return np.ndarray(lengths, element, memory)
