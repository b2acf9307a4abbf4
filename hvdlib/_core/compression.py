"""Casts that shrink a tensor for its journey."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from hvdlib._core.cupy_arrays import is_cupy


class Compressor(Protocol):
    def compress(self, tensor: Any, /) -> tuple[Any, Any]: ...

    def decompress(self, tensor: Any, context: Any, /) -> Any: ...


class BaseCompressor:
    """Programs derive their own from this, which they know as `compression.Compressor`."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """The tensor to send, and what `decompress` needs to know."""
        raise NotImplementedError("a subclass of Compressor must define compress(tensor)")

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        raise NotImplementedError("a subclass of Compressor must define decompress(tensor, ctx)")


class NoCompression(BaseCompressor):
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class Float16Compression(BaseCompressor):
    """Sends float32 and float64 as float16, and leaves other dtypes alone."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        array = tensor if is_cupy(tensor) else np.asanyarray(tensor)
        if array.dtype.kind != "f":
            return array, None
        return array.astype(np.float16, copy=False), array.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor if ctx is None else tensor.astype(ctx, copy=False)


class Compression:
    none = NoCompression
    fp16 = Float16Compression
