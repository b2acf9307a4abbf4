"""The array libraries. Cases write and check data through NumPy, wherever it lives."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Writer = Callable[[NDArray[Any]], None]


class Arrays:
    """Ordinary NumPy arrays, and the base of the other kinds."""

    def supports(self, dtype: str) -> bool:
        return True

    def empty(self, count: int, dtype: str) -> Any:
        return np.empty(count, dtype)

    def read(self, array: Any) -> NDArray[Any]:
        """A view if the array is in host memory, else a copy."""
        return np.asarray(array)

    def write(self, array: Any, writer: Writer) -> Any:
        """Returns the array, or its successor if it is immutable."""
        writer(self.read(array))
        return array

    def wait(self) -> None:
        """Return when the device has done the work that this thread has given it."""


class SharedArrays(Arrays):
    def empty(self, count: int, dtype: str) -> Any:
        import hvdlib

        return hvdlib.empty(count, dtype)


class TorchArrays(Arrays):
    """Tensors from torch's own allocator, which unlike NumPy's does not ask for huge pages."""

    def __init__(self, device: str) -> None:
        import torch

        self._torch: Any = torch
        self._torch.set_num_threads(1)
        self._device = device

    def supports(self, dtype: str) -> bool:
        return hasattr(self._torch, dtype)

    def empty(self, count: int, dtype: str) -> Any:
        return self._torch.empty(count, dtype=getattr(self._torch, dtype), device=self._device)

    def read(self, array: Any) -> NDArray[Any]:
        data: NDArray[Any] = array.view(self._torch.uint8).cpu().numpy()
        return data.view(str(array.dtype).removeprefix("torch."))

    def write(self, array: Any, writer: Writer) -> Any:
        writer(data := self.read(array))
        if self._device != "cpu":
            array.view(self._torch.uint8).copy_(self._torch.from_numpy(data.view(np.uint8)))
        return array

    def wait(self) -> None:
        if self._device != "cpu":
            self._torch.cuda.synchronize()


class CupyArrays(Arrays):
    def __init__(self) -> None:
        import cupy

        self._cupy = cupy

    def supports(self, dtype: str) -> bool:
        try:
            self.empty(1, dtype)
        except (TypeError, ValueError):  # Older releases lack bfloat16.
            return False
        return True

    def empty(self, count: int, dtype: str) -> Any:
        return self._cupy.empty(count, np.dtype(dtype))

    def read(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.get())

    def write(self, array: Any, writer: Writer) -> Any:
        writer(data := np.empty(array.shape, array.dtype))
        array.set(data)
        return array

    def wait(self) -> None:
        self._cupy.cuda.get_current_stream().synchronize()


class TensorflowArrays(Arrays):
    def __init__(self) -> None:
        import tensorflow

        self._tf = tensorflow

    def empty(self, count: int, dtype: str) -> Any:
        return self._tf.zeros(count, dtype)

    def write(self, array: Any, writer: Writer) -> Any:
        writer(data := np.empty(array.shape, array.dtype.as_numpy_dtype))
        return self._tf.constant(data)


def load_arrays(kind: str, device: str) -> Arrays:
    if kind == "torch":
        return TorchArrays(device)
    kinds = {
        "numpy": Arrays,
        "shared": SharedArrays,
        "cupy": CupyArrays,
        "tensorflow": TensorflowArrays,
    }
    return kinds[kind]()
