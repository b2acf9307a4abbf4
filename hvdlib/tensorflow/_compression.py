"""Casts that shrink a tensor for its journey."""

from __future__ import annotations

from typing import ClassVar

import tensorflow as tf

from hvdlib._core.compression import BaseCompressor, NoCompression


class _Cast(BaseCompressor):
    """Sends floating tensors as `dtype`, and leaves the others alone."""

    dtype: ClassVar[tf.DType]

    @classmethod
    def compress(cls, tensor: tf.Tensor) -> tuple[tf.Tensor, tf.DType | None]:
        # Between the two 16-bit formats a cast would lose range or digits, and save nothing.
        if tensor.dtype.is_floating and tensor.dtype.size > 2:
            return tf.cast(tensor, cls.dtype), tensor.dtype
        return tensor, None

    @staticmethod
    def decompress(tensor: tf.Tensor, ctx: tf.DType | None) -> tf.Tensor:
        return tensor if ctx is None else tf.cast(tensor, ctx)


class FP16Compressor(_Cast):
    dtype = tf.float16


class BF16Compressor(_Cast):
    dtype = tf.bfloat16


class Compression:
    none = NoCompression
    fp16 = FP16Compressor
    bf16 = BF16Compressor
