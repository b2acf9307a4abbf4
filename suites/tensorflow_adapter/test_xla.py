"""XLA has no kernels for the ops. It is refused where it must take them, and otherwise works."""

import pytest
import tensorflow as tf

from tensorflow_adapter import training
from tensorflow_adapter.modes import assert_all_close
from tensorflow_adapter.training import START, batch, joined, reference_gradients

pytestmark = pytest.mark.ranks(2)


def compiled(function):
    return tf.function(function, autograph=False, jit_compile=True)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("where", ["itself", "query", "branch", "callee", "traced callee"])
def test_a_compiled_function_that_communicates_is_refused_with_advice(hvd, where):
    callee = tf.function(hvd.allreduce, autograph=False)
    function = {
        "itself": hvd.allreduce,
        "query": lambda _: hvd.size_op(),
        "branch": lambda x: tf.cond(x > 0, lambda: hvd.allreduce(x), lambda: x),
        "callee": callee,
        "traced callee": callee.get_concrete_function(tf.TensorSpec([])),
    }[where]
    with pytest.raises(NotImplementedError, match=r"jit_compile=False.* communicate outside"):
        compiled(lambda x: function(x))(tf.constant(1.0))


def test_the_advice_works(hvd, world):
    model = training.variables()
    forward = compiled(lambda *data: training.loss(model, *data))

    @tf.function(autograph=False)
    def step(*data):
        with tf.GradientTape() as tape:
            loss = forward(*data)
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model)
        return list(map(tf.convert_to_tensor, gradients))

    assert_all_close(step(*batch(world.rank)), reference_gradients(START, *joined([0, 1])))
