"""Compressors, which shrink a tensor before it is sent. The adapters derive theirs from these."""

from __future__ import annotations

from typing import Any, ClassVar, Protocol

import numpy as np

from hvdlib._core.arrays import is_cupy


class Compressor(Protocol):
    def compress(self, tensor: Any, /) -> tuple[Any, Any]: ...

    def decompress(self, tensor: Any, context: Any, /) -> Any: ...


class BaseCompressor:
    """The base class for your own compressors, exported as `compression.Compressor`."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Returns the tensor to send, and a context that `decompress` will be given."""
        raise NotImplementedError("a subclass of Compressor must define compress(tensor)")

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        """Restores a reduced tensor, given the context that `compress` returned."""
        raise NotImplementedError("a subclass of Compressor must define decompress(tensor, ctx)")


class NoCompression(BaseCompressor):
    """Sends tensors as they are."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class CastCompressor(BaseCompressor):
    """Sends 32- and 64-bit floats in 16 bits, and other dtypes as they are.

    Between the two 16-bit formats a cast would lose range or digits, and save nothing. A subclass
    for each array library supplies `is_wide_float` and `cast`.
    """

    dtype: ClassVar[Any]

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, Any]:
        if cls.is_wide_float(tensor):
            return cls.cast(tensor, cls.dtype), tensor.dtype
        return tensor, None

    @classmethod
    def decompress(cls, tensor: Any, ctx: Any) -> Any:
        return tensor if ctx is None else cls.cast(tensor, ctx)

    @staticmethod
    def is_wide_float(tensor: Any) -> bool:
        raise NotImplementedError

    @staticmethod
    def cast(tensor: Any, dtype: Any) -> Any:
        raise NotImplementedError


class _ArrayCast(CastCompressor):
    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, Any]:
        return super().compress(tensor if is_cupy(tensor) else np.asanyarray(tensor))

    @staticmethod
    def is_wide_float(tensor: Any) -> bool:
        return bool(tensor.dtype.kind == "f" and tensor.dtype.itemsize > 2)

    @staticmethod
    def cast(tensor: Any, dtype: Any) -> Any:
        return tensor.astype(dtype)


class Float16Compression(_ArrayCast):
    """Sends 32- and 64-bit floats as float16, and other dtypes as they are."""

    dtype = np.float16


class BFloat16Compression(_ArrayCast):
    """Sends 32- and 64-bit floats as bfloat16, and other dtypes as they are. Needs `ml_dtypes`."""

    dtype = "bfloat16"  # NumPy knows this name once ml_dtypes has been imported.

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, Any]:
        try:
            import ml_dtypes  # noqa: F401
        except ModuleNotFoundError:
            raise ModuleNotFoundError(
                "Compression.bf16 on arrays needs ml_dtypes: pip install ml_dtypes",
                name="ml_dtypes",
            ) from None
        return super().compress(tensor)


class Compression:
    """The built-in values for a `compression` argument.

    `Compression.none` sends arrays as they are. `Compression.fp16` and `Compression.bf16` send 32-
    and 64-bit floats in 16 bits, and cast the result back. `bf16` needs the package `ml_dtypes`.

    Any object can serve as a compressor if it has two methods. `compress(tensor)` returns
    `(compressed, context)`, and `decompress(compressed, context)` returns the restored tensor.
    """

    none = NoCompression
    fp16 = Float16Compression
    bf16 = BFloat16Compression
