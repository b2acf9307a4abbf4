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
    """Sends float32 and float64 tensors as float16."""

    dtype = tf.float16


class BF16Compressor(_Cast):
    """Sends float32 and float64 tensors as bfloat16."""

    dtype = tf.bfloat16


class Compression:
    """The values of the `compression` argument.

    `none` sends tensors as they are. `fp16` and `bf16` send float32 and float64 tensors in 16
    bits, and cast the result back.

    For a compressor of your own, derive from `hvd.compression.Compressor`. Give it the static
    methods `compress(tensor)`, which returns `(tensor, context)`, and
    `decompress(tensor, context)`.
    """

    none = NoCompression
    fp16 = FP16Compressor
    bf16 = BF16Compressor
