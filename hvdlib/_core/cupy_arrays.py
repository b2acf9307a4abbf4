"""How CuPy arrays reach the engine. CuPy is never imported here: whoever passes its arrays has."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any


def is_cupy(value: object) -> bool:
    # Another thread may be halfway through importing it.
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def stage(array: Any) -> tuple[Any, object]:
    with array.device:
        staged = array if array.flags.c_contiguous else array.copy(order="C")
        return staged, _native_form(staged)


def write_back(array: Any, staged: Any) -> None:
    with array.device:
        sys.modules["cupy"].copyto(array, staged)
    complete(array)  # also because `staged` may go back to another stream's pool


def complete(array: Any) -> None:
    with array.device:
        sys.modules["cupy"].cuda.get_current_stream().synchronize()


def empty(like: Any, shape: Sequence[int]) -> tuple[Any, object]:
    with like.device:
        array = sys.modules["cupy"].empty(shape, like.dtype)
        return array, _native_form(array)


def _native_form(array: Any) -> object:
    stream = sys.modules["cupy"].cuda.get_current_stream()
    # -1 asks for no ordering, which the engine does itself.
    return array.__dlpack__(stream=-1), stream.ptr, array
