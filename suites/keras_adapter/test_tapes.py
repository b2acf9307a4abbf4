"""Gradients that are reduced before they reach `apply_gradients` are not reduced again.

The op is `Sum`, under which a second reduction would double them.
"""

import importlib

import pytest

from keras_adapter.training import numpy

pytestmark = [pytest.mark.ranks(2), pytest.mark.variants("tensorflow", "tf_keras")]


@pytest.fixture
def hvd_tf(hvd):
    return importlib.import_module("hvdlib.tensorflow")


@pytest.mark.parametrize(
    ("traced", "clipped", "window"),
    [(False, False, 1), (False, True, 1), (True, False, 2), (True, True, 1)],
)
def test_a_distributed_tape(trainer, hvd_tf, keras, tf, traced, clipped, window):
    def step(model, optimizer, x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y)) / (2 * window)
        tape = hvd_tf.DistributedGradientTape(tape, op=hvd_tf.Sum)
        gradients = tape.gradient(loss, model.trainable_weights)
        if clipped:
            gradients, _ = tf.clip_by_global_norm(gradients, 0.1)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))

    data, sgd = trainer.data(), keras.optimizers.SGD
    optimizer = hvd_tf.DistributedOptimizer(
        sgd(0.5), op=hvd_tf.Sum, backward_passes_per_step=window
    )
    model = trainer.loop(trainer.model(), optimizer, data, tf.function(step) if traced else step)
    plain = sgd(0.5, global_clipnorm=0.1 if clipped else None)
    trainer.check(model, trainer.reference(trainer.model(), plain, data, window))


@pytest.mark.parametrize("traced", [False, True])
def test_plain_and_distributed_tapes_in_turn(trainer, hvd_tf, keras, tf, world, traced):
    weight = trainer.variable([0])
    optimizer = hvd_tf.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd_tf.Sum)

    def step(distributed):
        with tf.GradientTape() as tape:
            loss = weight * (1.0 + world.rank)
        if distributed:
            tape = hvd_tf.DistributedGradientTape(tape, op=hvd_tf.Sum)
        optimizer.apply_gradients(zip(tape.gradient(loss, [weight]), [weight], strict=True))

    step = tf.function(step) if traced else step
    for count, distributed in enumerate([True, False, True, False], 1):
        step(distributed)
        assert numpy(weight) == [-3 * count]


@pytest.mark.parametrize("traced", [False, True])
def test_a_gradient_that_is_only_partly_reduced(trainer, hvd_tf, keras, tf, world, traced):
    weight, own = trainer.variable([0]), tf.constant([1.0 + world.rank])
    optimizer = hvd_tf.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd_tf.Sum)

    def step(own):
        with tf.GradientTape() as tape:
            loss = weight * own
        [gradient] = hvd_tf.DistributedGradientTape(tape, op=hvd_tf.Sum).gradient(loss, [weight])
        optimizer.apply_gradients([(gradient + own, weight)])

    error = tf.errors.InvalidArgumentError if traced else hvd_tf.MismatchError
    with pytest.raises(error, match="which part of it has yet to be summed"):
        (tf.function(step) if traced else step)(own)
    assert numpy(weight) == [0]


@pytest.mark.variants("tf_keras")
@pytest.mark.parametrize("method", ["compute_gradients", "aggregate_gradients", "get_gradients"])
def test_an_optimizer_that_hands_out_gradients(trainer, hvd, keras, tf, world, method):
    shared, local = weights = [trainer.variable([0]), trainer.variable([0])]
    sgd = (keras.optimizers.legacy if method == "get_gradients" else keras.optimizers).SGD
    optimizer = hvd.DistributedOptimizer(sgd(1.0), op=hvd.Sum)
    optimizer.register_local_var(local)

    @tf.function(autograph=False)
    def step():
        with tf.GradientTape() as tape:
            loss = (shared + local) * (1.0 + world.rank)
        if method == "compute_gradients":
            pairs = optimizer.compute_gradients(loss, weights, tape)
        elif method == "get_gradients":
            pairs = list(zip(optimizer.get_gradients(loss, weights), weights, strict=True))
        else:
            own = zip(tape.gradient(loss, weights), weights, strict=True)
            pairs = optimizer.aggregate_gradients(own)
        optimizer.apply_gradients(pairs)
        return [gradient for gradient, _ in pairs]

    expected = [3, (1 + world.rank) / 2]
    assert list(map(numpy, step())) == expected
    assert [-numpy(weight) for weight in weights] == expected
