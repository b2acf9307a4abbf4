"""`fit` in a v1 graph, which only tf-keras has."""

import contextlib

import numpy as np
import pytest

from keras_adapter.training import (
    assert_close,
    assert_identical_on_ranks,
    before_first_update,
    randomise,
)

pytestmark = [pytest.mark.ranks(2), pytest.mark.variants("tf_keras")]


@pytest.fixture
def graph_mode(tf):
    @contextlib.contextmanager
    def enter():
        with tf.Graph().as_default(), tf.compat.v1.Session():
            yield

    return enter


@pytest.mark.parametrize("window", [1, 2])
def test_fit(trainer, hvd, keras, world, graph_mode, window):
    data, sgd = trainer.data(), keras.optimizers.legacy.SGD
    # A window is not one batch to a layer that normalises.
    norms = [hvd.SyncBatchNormalization, keras.layers.BatchNormalization]
    own, plain = ([norm] * (window == 1) for norm in norms)
    with graph_mode():
        optimizer = hvd.DistributedOptimizer(
            sgd(0.1, 0.5), backward_passes_per_step=window, average_aggregated_gradients=True
        )
        callbacks = [
            hvd.callbacks.BroadcastGlobalVariablesCallback(1),
            hvd.callbacks.MetricAverageCallback(),
        ]
        model = trainer.model(*(norm() for norm in own), seed=world.rank)
        weights = trainer.train(model, optimizer, data, callbacks).get_weights()
    assert_identical_on_ranks(world, [*weights, model.history.history["loss"]])
    reference = trainer.model(*(norm() for norm in plain), seed=1)
    assert_close(weights, trainer.reference(reference, sgd(0.1, 0.5), data, window).get_weights())


def test_local_variables_and_their_slots_are_untouched(trainer, hvd, keras, world, graph_mode):
    with graph_mode():
        local = keras.layers.Dense(3, use_bias=False)
        model, optimizer = trainer.model(local), keras.optimizers.legacy.Adam()
        hvd.DistributedOptimizer(optimizer).register_local_var(local.kernel)
        trainer.train(model, optimizer, trainer.data(steps=1))
        randomise(model, world.rank)
        slots = [optimizer.get_slot(w, name) for name in ("m", "v") for w in model.weights]
        variables, is_local = model.weights + slots, [w is local.kernel for w in model.weights] * 3
        keras.backend.batch_set_value([(s, np.full(s.shape, 1 + world.rank)) for s in slots])

        own = keras.backend.batch_get_value(variables)
        observer = before_first_update(keras, lambda: keras.backend.batch_get_value(variables))
        broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
        trainer.fit(model, trainer.data(steps=1), callbacks=[broadcast, observer])
    choices = zip(own, world.gather(own)[0], is_local, strict=True)
    assert_close(observer.seen, [mine if stays else root for mine, root, stays in choices], 0)


def test_warmup_with_momentum(trainer, hvd, keras, graph_mode):
    def train():
        optimizer = hvd.DistributedOptimizer(keras.optimizers.legacy.SGD(0.5, 0.9))
        warmup = hvd.callbacks.LearningRateWarmupCallback(0.1, 1)
        return trainer.train(trainer.model(), optimizer, trainer.data(), [warmup]).get_weights()

    with graph_mode():
        weights = train()
    assert_close(weights, train())


def test_collectives_give_values(trainer, hvd, world, graph_mode):
    with graph_mode():
        model = trainer.model(seed=world.rank)
        hvd.broadcast_global_variables(1)
        weights = model.get_weights()
        assert hvd.allreduce(float(world.rank)) == 0.5
    assert_close(weights, trainer.model(seed=1).get_weights(), 0)


def test_a_graph_built_before_wrapping_is_refused(trainer, hvd, keras, graph_mode):
    with graph_mode():
        model = trainer.train(trainer.model(), keras.optimizers.legacy.SGD(), trainer.data())
        hvd.DistributedOptimizer(model.optimizer)
        with pytest.raises(ValueError, match="built before its optimizer was wrapped"):
            trainer.fit(model, trainer.data())
