"""The compressors for torch's tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from hvdlib._core.compression import CastCompressor, NoCompression


class _Cast(CastCompressor):
    @staticmethod
    def is_wide_float(tensor: Tensor) -> bool:
        is_float = isinstance(tensor, Tensor) and tensor.is_floating_point()
        return is_float and tensor.element_size() > 2

    @staticmethod
    def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.to(dtype)


class FP16Compressor(_Cast):
    """Sends 32- and 64-bit floats as float16, and other dtypes as they are."""

    dtype = torch.float16


class BF16Compressor(_Cast):
    """Sends 32- and 64-bit floats as bfloat16, and other dtypes as they are."""

    dtype = torch.bfloat16


class Compression:
    """The built-in values for a `compression` argument.

    `Compression.none` sends tensors as they are. `Compression.fp16` and `Compression.bf16` send 32-
    and 64-bit floats in 16 bits, and cast the result back.

    Any object can serve as a compressor if it has two methods. `compress(tensor)` returns
    `(compressed, context)`, and `decompress(compressed, context)` returns the restored tensor.
    """

    none = NoCompression
    fp16 = FP16Compressor
    bf16 = BF16Compressor
