"""What layers keep outside their weights is the root's after a broadcast, or is refused."""

import importlib

import numpy as np
import pytest

from keras_adapter.training import FEATURES, VARIANT, assert_close, numpy

pytestmark = pytest.mark.ranks(2)
only = pytest.mark.variants
on_tensorflow = only("tensorflow", "tf_keras")


@pytest.fixture(autouse=True)
def outside_tensorflow(keras, monkeypatch):
    """Keras 3.7 takes the entry that hides TensorFlow from the torch variant for the module."""
    if VARIANT == "torch":
        monkeypatch.setattr("keras.src.utils.backend_utils.in_tf_graph", lambda: False)


def with_statistics(trainer, seed):
    layer = trainer.keras.layers.Normalization()
    model = trainer.model(layer)
    layer.adapt(np.random.default_rng(seed).normal(seed, 1 + seed, (8, 3)).astype("float32"))
    return model


def test_fit_uses_the_roots_statistics_in_functions_traced_before(trainer, hvd, keras, world):
    data, sgd = trainer.data(), keras.optimizers.SGD
    model, x = with_statistics(trainer, world.rank), data[0][0, 0]
    model.predict_on_batch(x)
    broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(1)
    trainer.train(model, hvd.DistributedOptimizer(sgd(0.1)), data, [broadcast])
    reference = trainer.reference(with_statistics(trainer, 1), sgd(0.1), data)
    trainer.check(model, reference)
    assert_close([model.predict_on_batch(x)], [numpy(reference(x))])


@pytest.mark.parametrize(
    "how", ["keras", "elastic", *(pytest.param(h, marks=on_tensorflow) for h in ("eager", "graph"))]
)
def test_other_broadcasts(trainer, hvd, world, request, how):
    model, x = with_statistics(trainer, world.rank), trainer.data()[0][0, 0]
    call = model if VARIANT == "torch" else request.getfixturevalue("tf").function(model)
    call(x)
    if how == "keras":
        hvd.broadcast_variables(model.weights, 0)
    elif how == "elastic":
        hvd.elastic.KerasState(model).sync()
    else:
        send = importlib.import_module("hvdlib.tensorflow").broadcast_variables
        wrap = request.getfixturevalue("tf").function if how == "graph" else lambda f: f
        wrap(lambda: send(model.variables, 0) is None)()
    assert_close([numpy(call(x))], [numpy(with_statistics(trainer, 0)(x))])


def test_a_layer_of_the_programs_own_and_an_elastic_restore(trainer, hvd, keras, world):
    class Scale(keras.layers.Layer):
        def build(self, shape):
            start = keras.initializers.Constant(1 + world.rank)
            self.root = self.add_weight(name="root", shape=(), initializer=start, trainable=False)
            self.factor = (1.0 + world.rank) ** 2

        def finalize_state(self):
            self.factor = float(numpy(self.root)) ** 2

        def call(self, inputs):
            return inputs * self.factor

    model, x = keras.Sequential([keras.Input([1]), Scale()]), np.ones((1, 1), "float32")
    state = hvd.elastic.KerasState(model)
    hvd.broadcast_variables(model.weights, 1)
    assert model.predict_on_batch(x) == 4
    state.restore()
    assert model.predict_on_batch(x) == (1 + world.rank) ** 2


@on_tensorflow
def test_a_concrete_function_with_old_statistics_is_refused(trainer, hvd, tf, world):
    model, x = with_statistics(trainer, world.rank), tf.zeros([1, FEATURES])
    concrete = tf.function(model).get_concrete_function(x)
    hvd.broadcast_variables(model.weights, 0)
    if world.rank == 1:
        with pytest.raises(ValueError, match=r"traced before .* layer 'normalization"):
            concrete(x)


TABLES = {
    "StringLookup": lambda n: {"vocabulary": ["a", "b"][:: 1 - 2 * n]},
    "IntegerLookup": lambda n: {"vocabulary": [7, 8 + n]},
    "TextVectorization": lambda n: {
        "vocabulary": ["a", "b"],
        "output_mode": "tf_idf",
        "idf_weights": [1.0, 1.0 + n],
    },
    "Discretization": lambda n: {"bin_boundaries": [0.0, 1.0 + n]},
    "Normalization": lambda n: {"mean": 1.0 * n, "variance": 1.0},
}


@pytest.mark.parametrize(
    "kind", [*(pytest.param(k, marks=on_tensorflow) for k in list(TABLES)[:3]), *list(TABLES)[3:]]
)
def test_tables_that_differ_are_refused(trainer, hvd, keras, world, kind):
    class Holder(keras.layers.Layer):
        def call(self, inputs):
            return inputs

    def holding(number):
        holder = Holder()
        holder.table = getattr(keras.layers, kind)(name="words", **TABLES[kind](number))
        # Not randomised, which in tf-keras would overwrite the IDF weights.
        return keras.Sequential([keras.Input([FEATURES]), holder, keras.layers.Dense(2)])

    def begin(model, **options):
        callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0, **options)
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD())
        trainer.train(model, optimizer, trainer.data(steps=1), [callback], run_eagerly=True)

    model = holding(world.rank)
    for send in (begin, lambda m: hvd.broadcast_variables(m.weights, 0)):
        send(holding(0))
        with pytest.raises(hvd.MismatchError, match=r"(?s)layer 'words'.*rank 0: \d.*rank 1: \d"):
            send(model)
    begin(model, local_variables=model.layers[0].table)


@on_tensorflow
def test_a_serving_model_on_one_rank_is_not_compared(trainer, hvd, keras, world):
    model = trainer.model()
    if world.rank == 0:
        serving = keras.Sequential([keras.layers.Discretization([0.0]), model])
        serving.build((None, FEATURES))
    hvd.broadcast_variables(model.weights, 0)


@only("tf_keras")
def test_boundaries_that_follow_from_weights_are_aligned(hvd, keras, world):
    layer = keras.layers.Discretization(num_bins=2)
    layer.adapt(np.arange(3.0 + 20 * world.rank))
    expected = world.gather(numpy(layer([5.0])))[1]
    hvd.broadcast_variables(layer.weights, 1)
    assert numpy(layer([5.0])) == expected == [0]
