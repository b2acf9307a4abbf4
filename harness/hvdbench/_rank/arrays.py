"""The array libraries. Cases write and check data through NumPy, wherever it lives."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Writer = Callable[[NDArray[Any]], None]
PAGE_BYTES = 4096  # Offsets count from a multiple of this, whatever the system's pages.


class Arrays:
    """Ordinary NumPy arrays, and the base of the other kinds."""

    is_mutable = True  # Whether a library can leave a result in one.
    alignment = 1  # Of the addresses at which one can start.

    def supports(self, dtype: str) -> bool:
        return True

    def empty(self, count: int, dtype: str) -> Any:
        return np.empty(count, dtype)

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def allocate(self, count: int, dtype: str, offset: int | None) -> Any:
        """With an offset, a view that starts so many bytes into a page."""
        if offset is None:
            return self.empty(count, dtype)
        item = np.dtype(dtype).itemsize
        whole = self.empty(count + PAGE_BYTES // item, dtype)
        skipped = (offset - self.address(whole)) % PAGE_BYTES // item
        return whole[skipped : skipped + count]

    def read(self, array: Any) -> NDArray[Any]:
        """A view if the array is in host memory, else a copy."""
        return np.asarray(array)

    def memory(self, array: Any) -> NDArray[Any]:
        """A writable view of an array in host memory that `allocate` has made."""
        return self.read(array)

    def write(self, array: Any, writer: Writer) -> None:
        writer(self.memory(array))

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

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def read(self, array: Any) -> NDArray[Any]:
        data: NDArray[Any] = array.view(self._torch.uint8).cpu().numpy()
        return data.view(str(array.dtype).removeprefix("torch."))

    def write(self, array: Any, writer: Writer) -> None:
        writer(data := self.read(array))
        if self._device != "cpu":
            array.view(self._torch.uint8).copy_(self._torch.from_numpy(data.view(np.uint8)))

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

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def read(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.get())

    def write(self, array: Any, writer: Writer) -> None:
        writer(data := np.empty(array.shape, array.dtype))
        array.set(data)

    def wait(self) -> None:
        self._cupy.cuda.get_current_stream().synchronize()


class TensorflowArrays(Arrays):
    """Eager tensors on a NumPy array's memory, through which they are written like the others."""

    is_mutable = False
    alignment = 64

    def __init__(self) -> None:
        import tensorflow

        self._tf = tensorflow

    def allocate(self, count: int, dtype: str, offset: int | None) -> Any:
        memory = super().allocate(count, dtype, self.alignment if offset is None else offset)
        # NumPy cannot export bfloat16.
        exported = memory.view(np.uint16) if dtype == "bfloat16" else memory
        tensor = self._tf.experimental.dlpack.from_dlpack(exported.__dlpack__())
        tensor = self._tf.bitcast(tensor, dtype) if dtype == "bfloat16" else tensor
        tensor.hvdbench_memory = memory
        return tensor

    def memory(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.hvdbench_memory)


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
