"""The compressors for TensorFlow's tensors."""

from __future__ import annotations

import tensorflow as tf

from hvdlib._core.compression import CastCompressor, NoCompression


class _Cast(CastCompressor):
    cast = staticmethod(tf.cast)

    @staticmethod
    def is_wide_float(tensor: tf.Tensor) -> bool:
        return bool(tensor.dtype.is_floating and tensor.dtype.size > 2)


class FP16Compressor(_Cast):
    dtype = tf.float16


class BF16Compressor(_Cast):
    dtype = tf.bfloat16


class Compression:
    none = NoCompression
    fp16 = FP16Compressor
    bf16 = BF16Compressor
