"""Casts that shrink a tensor for its journey."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from hvdlib._core.compression import BaseCompressor, NoCompression


class _Cast(BaseCompressor):
    """Sends floating tensors as `dtype`, and leaves the others alone."""

    dtype: ClassVar[torch.dtype]

    @classmethod
    def compress(cls, tensor: Tensor) -> tuple[Tensor, torch.dtype | None]:
        # Between the two 16-bit formats a cast would lose range or digits, and save nothing.
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.element_size() > 2:
            return tensor.to(cls.dtype), tensor.dtype
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, ctx: torch.dtype | None) -> Tensor:
        return tensor if ctx is None else tensor.to(ctx)


class FP16Compressor(_Cast):
    dtype = torch.float16


class BF16Compressor(_Cast):
    dtype = torch.bfloat16


class Compression:
    none = NoCompression
    fp16 = FP16Compressor
    bf16 = BF16Compressor
