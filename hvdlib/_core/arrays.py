"""What the collectives need from an array library, and the answer for NumPy and CuPy."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hvdlib import _native
from hvdlib._native import Session

T = TypeVar("T")
Array = NDArray[Any]


class Layout(NamedTuple):
    """Where a tensor's elements lie. `strides` count bytes."""

    address: int
    item_bytes: int
    shape: Sequence[int]
    strides: Sequence[int]
    owner: object  # keeps the addresses from being reused


class ArrayLibrary(Protocol[T]):
    """A *native* tensor is what the native module reads: an ndarray, a DLPack capsule or, on a
    GPU, a tuple of the capsule, the current stream's handle, the tensor, and `empty` as it is on
    that stream."""

    def prepare(
        self, tensor: Any, in_place: bool, blocking: bool, session: Session
    ) -> tuple[T, object, Layout | None]:
        """A C-contiguous tensor with the same values, its native form and, if it is a copy, the
        original's layout. The session checks that layout first, since it only gets the copy.

        Raises for what is no tensor, or cannot be written although `in_place`.
        """

    def on_host(self, prepared: T) -> tuple[Any, object]:
        """A copy of a GPU tensor in host memory, which `write_back` takes, and its native form."""

    def check_output(self, out: Any, tensor: Any) -> None:
        """Raises unless the library lets a result of `tensor` be written to `out`. Its dtype,
        shape and device are the native module's to check."""

    def layout(self, tensor: Any) -> Layout | None:
        """None for what is not one of this library's dense tensors."""

    def write_back(self, tensor: T, prepared: T) -> None:
        """Called after an in-place operation has written to `prepared`."""

    def complete(self, result: object) -> None:
        """Waits for a GPU result that the current stream makes, so that any stream may read it."""

    def empty(self, like: T, shape: Sequence[int]) -> tuple[T, object]:
        """A new tensor of `like`'s dtype, and its native form."""

    def adopt(self, native: Any) -> T:
        """A gathered result. On a GPU it is the library's own already."""

    def from_counts(self, counts: list[int]) -> T:
        """As int32, or as int64 if they do not fit."""


class NumpyArrays:
    def prepare(
        self, tensor: Any, in_place: bool, blocking: bool, session: Session
    ) -> tuple[Array, object, Layout | None]:
        if type(tensor) is np.ndarray and tensor.flags.carray and tensor.dtype.isnative:
            return tensor, tensor, None
        if is_cupy(tensor):
            layout = None if tensor.flags.c_contiguous else self.layout(tensor)
            if layout is not None:
                session.check_memory(layout, in_place)
            return *_cupy_prepare(tensor), layout
        if in_place and not isinstance(tensor, np.ndarray):
            raise ValueError(f"only a NumPy array can be written in place, not {type(tensor)}")
        if in_place and not tensor.flags.writeable:
            raise ValueError("the array is read-only, so it cannot be written in place")
        if isinstance(tensor, np.ma.MaskedArray):
            raise ValueError("a masked array would lose its mask; pass array.filled(...)")
        array = np.asarray(tensor)
        if array.flags.c_contiguous and array.dtype.isnative:
            return array, array, None
        layout = self.layout(array)
        session.check_memory(layout, in_place)
        dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        prepared = np.asarray(array, dtype, order="C")
        return prepared, prepared, layout

    def on_host(self, prepared: Any) -> tuple[Array, object]:
        with prepared.device:
            array = prepared.get()
        return array, array

    def check_output(self, out: Any, tensor: Any) -> None:
        if isinstance(out, np.ndarray):
            if not out.flags.writeable:
                raise ValueError("out is read-only")
            if type(out) is not np.ndarray and isinstance(out, np.ma.MaskedArray):
                raise ValueError("out is a masked array, whose mask would hide the result")
        elif not is_cupy(out):
            raise ValueError(f"out must be a NumPy or CuPy array, not {type(out)}")

    def layout(self, tensor: Any) -> Layout | None:
        if isinstance(tensor, np.ndarray):
            address = tensor.ctypes.data
        elif is_cupy(tensor):
            address = tensor.data.ptr
        else:
            return None
        return Layout(address, tensor.dtype.itemsize, tensor.shape, tensor.strides, tensor)

    def write_back(self, tensor: Array, prepared: Array) -> None:
        if prepared is tensor:
            return
        if isinstance(tensor, np.ndarray):
            np.copyto(tensor, prepared)
        else:
            _cupy_write_back(tensor, prepared)

    def complete(self, result: object) -> None:
        if is_cupy(result):
            _cupy_complete(result)

    def empty(self, like: Array, shape: Sequence[int]) -> tuple[Array, object]:
        if not isinstance(like, np.ndarray):
            return _cupy_empty(like, shape)
        array = np.empty(shape, like.dtype)
        return array, array

    def adopt(self, native: Array) -> Array:
        return native

    def from_counts(self, counts: list[int]) -> Array:
        return np.array(counts, np.int32 if max(counts) < 2**31 else np.int64)


def empty(shape: SupportsIndex | Iterable[SupportsIndex], dtype: DTypeLike = float) -> Array:
    """Returns an uninitialised array in shared memory, like `numpy.empty`.

    If the input and output of an allreduce are such arrays on every rank, or contiguous parts of
    them, the ranks of a host reduce them without a copy. The call is local and needs no `init`, and
    the array outlives `shutdown`.

    A forked child shares the array with its parent, so each sees the other's writes. While it does,
    allreduces take the ordinary path. Either process may free its array without harm to the other.
    The memory is released once all that share it have freed it or ended.

    Raises:
        ValueError: A dimension is negative, or the dtype holds Python objects.
        MemoryError: There is not enough shared memory.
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


# CuPy is never imported here: whoever passes its arrays has done so.
def is_cupy(value: object) -> bool:
    # Another thread may be halfway through importing it.
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _cupy_prepare(array: Any) -> tuple[Any, object]:
    with array.device:
        prepared = array if array.flags.c_contiguous else array.copy(order="C")
        return prepared, _cupy_native_form(prepared)


def _cupy_write_back(array: Any, prepared: Any) -> None:
    with array.device:
        cupy = sys.modules["cupy"]
        cupy.copyto(array, prepared if is_cupy(prepared) else cupy.asarray(prepared))
    _cupy_complete(array)  # also because `prepared` may go back to another stream's pool


def _cupy_complete(array: Any) -> None:
    with array.device:
        sys.modules["cupy"].cuda.get_current_stream().synchronize()


def _cupy_empty(like: Any, shape: Sequence[int]) -> tuple[Any, object]:
    with like.device:
        array = sys.modules["cupy"].empty(shape, like.dtype)
        return array, _cupy_native_form(array)


def _cupy_empty_on(stream: Any, like: Any, shape: Sequence[int]) -> tuple[Any, object]:
    """Leaving a `with` block of a stream would undo the program's own `use()`."""
    with like.device:
        previous = sys.modules["cupy"].cuda.get_current_stream()
        stream.use()
        try:
            return _cupy_empty(like, shape)
        finally:
            previous.use()


def _cupy_native_form(array: Any) -> object:
    stream = sys.modules["cupy"].cuda.get_current_stream()
    # -1 asks for no ordering, which the engine does itself.
    return array.__dlpack__(stream=-1), stream.ptr, array, partial(_cupy_empty_on, stream)
