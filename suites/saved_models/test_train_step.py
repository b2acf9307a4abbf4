"""Rank 0 alone saves a module whose train step the ranks have traced, and they go on training."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import hvdlib.tensorflow as hvd
from saved_models.loading import foreign_ops

pytestmark = pytest.mark.ranks(2, timeout=300)


@pytest.fixture
def backend():
    return "shm"


RATE = 0.1
ROWS = tf.TensorSpec([None, 3])


class Regression(tf.Module):
    def __init__(self, concrete):
        self.weight = tf.Variable([1.0, 2.0, 3.0])
        self.predict = tf.function(lambda x: tf.linalg.matvec(x, self.weight), [ROWS])
        self.step = tf.function(self._step, [ROWS])
        if concrete:
            self.step = self.step.get_concrete_function()

    def _step(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(self.predict(x) ** 2)
        (gradient,) = hvd.DistributedGradientTape(tape).gradient(loss, [self.weight])
        self.weight.assign_sub(RATE * gradient)
        return hvd.allreduce(loss)


def stepped(weight, x):
    return weight - RATE * 2 * x.T @ (x @ weight) / len(x)


@pytest.mark.filterwarnings("error:.*single process")
@pytest.mark.parametrize("concrete", [False, True], ids=["tf.function", "ConcreteFunction"])
def test_a_traced_train_step(start, world, plain_process, concrete):
    start()
    joined = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
    mine = joined[world.rank :: 2]
    module = Regression(concrete)
    module.step(tf.constant(mine))
    first = stepped(np.array([1, 2, 3]), joined)
    if world.rank == 0:
        tf.saved_model.save(module, str(world.tmp_path), module.predict)
    world.barrier()
    module.step(tf.constant(mine))
    assert_allclose(module.weight, stepped(first, joined), rtol=1e-5)
    if world.rank == 0:
        assert foreign_ops(world.tmp_path) == []
        calls = ("predict", joined), ("step", mine), ("predict", joined)
        before, loss, after = plain_process.ask("call_in_turn", world.tmp_path, *calls)
        assert_allclose(before, joined @ first, rtol=1e-5)
        assert_allclose(loss, np.mean((mine @ first) ** 2), rtol=1e-5)
        assert_allclose(after, joined @ stepped(first, mine), rtol=1e-5)
