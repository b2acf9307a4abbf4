"""The ops have no XLA kernels, which TensorFlow would report late and without a remedy."""

import tensorflow as tf

from hvdlib.tensorflow import _patches


def refuse_within(graph: tf.Graph) -> None:
    if _patches.is_compiled(graph):
        raise NotImplementedError(
            "XLA cannot compile hvdlib's operations. Use jit_compile=False here, or compile the "
            "forward and backward passes as a function of their own and communicate outside it"
        )
