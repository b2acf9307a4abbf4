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
    dtype = torch.float16


class BF16Compressor(_Cast):
    dtype = torch.bfloat16


class Compression:
    none = NoCompression
    fp16 = FP16Compressor
    bf16 = BF16Compressor
