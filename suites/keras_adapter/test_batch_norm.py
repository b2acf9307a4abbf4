"""SyncBatchNormalization against the formulas in NumPy, and against BatchNormalization."""

import numpy as np
import pytest

from keras_adapter.training import VARIANT, assert_close, assert_identical_on_ranks, numpy

pytestmark = pytest.mark.ranks(2)
only = pytest.mark.variants

GAMMA, BETA, MOMENTUM, EPSILON = np.array([0.5, 1, 2]), np.array([1, 0, -1]), 0.75, 1e-3


def expected(x, incoming, mask):
    """Outputs, gradients of the inputs, gamma and beta, and moving statistics. Channels last."""
    x, axes = x.astype(np.float64), tuple(range(x.ndim - 1))
    weight = np.ones(x.shape) if mask is None else np.broadcast_to(mask[..., None], x.shape)
    weight = weight / weight.sum(axes)
    mean = (weight * x).sum(axes)
    variance = (weight * (x - mean) ** 2).sum(axes)
    deviation = np.sqrt(variance + EPSILON)
    normal = (x - mean) / deviation
    of_gamma, of_beta = (incoming * normal).sum(axes), incoming.sum(axes)
    of_x = GAMMA / deviation * (incoming - weight * (of_beta + normal * of_gamma))
    moving = [(1 - MOMENTUM) * mean, MOMENTUM + (1 - MOMENTUM) * variance]
    return normal * GAMMA + BETA, of_x, [of_gamma, of_beta], moving


def with_torch(make, x, incoming, mask):
    import torch

    layer, x = make(), torch.tensor(x, requires_grad=True)
    y = layer(x, training=True, mask=None if mask is None else torch.tensor(mask))
    sources = [x, layer.gamma.value, layer.beta.value]
    gradients = torch.autograd.grad(y, sources, torch.tensor(incoming).to(y.dtype))
    return [numpy(t) for t in (y, *gradients, layer.moving_mean, layer.moving_variance)]


def with_tensorflow(make, x, incoming, mask, traced):
    import tensorflow as tf

    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True, mask=None if mask is None else tf.constant(mask))
        return y, *tape.gradient(y, [x, layer.gamma, layer.beta], tf.cast(incoming, y.dtype))

    layer, unknown = make(), tf.TensorSpec([None, *x.shape[1:]], x.dtype)
    results = (tf.function(run, [unknown], autograph=False) if traced else run)(tf.constant(x))
    return [numpy(t) for t in (*results, layer.moving_mean, layer.moving_variance)]


def in_v1_graph(make, x, incoming, mask):
    import tensorflow as tf

    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        layer, fed = make(), tf.compat.v1.placeholder(x.dtype, [None, *x.shape[1:]])
        session.run(tf.compat.v1.global_variables_initializer())
        earlier = len(graph.get_operations())
        y = layer(fed, training=True, mask=None if mask is None else tf.constant(mask))
        updates = [op for op in graph.get_operations()[earlier:] if op.type.startswith("Assign")]
        weights = [w.value if VARIANT == "tensorflow" else w for w in layer.weights]
        gradients = tf.gradients(y, [fed, *weights[:2]], tf.cast(incoming, y.dtype))
        results, _ = session.run([[y, *gradients], updates], {fed: x})
        return results + session.run(weights[2:])


MODES = {
    "torch": with_torch,
    "eager": lambda *arguments: with_tensorflow(*arguments, traced=False),
    "traced": lambda *arguments: with_tensorflow(*arguments, traced=True),
    "v1": in_v1_graph,
}
CASES = {
    "2 and 14": {},
    "an empty rank": {"split": 0},
    "masks": {"mask": True},
    "a rank all masked": {"mask": True, "hidden": 2},
    "mean 1e4": {"mean": 1e4, "tolerance": 1e-2},
    "mixed precision": {"policy": "mixed_float16", "dtype": "float16", "tolerance": 1e-2},
    "channels first": {"axis": 1},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("mode", ["torch"] if VARIANT == "torch" else ["eager", "traced", "v1"])
def test_equals_batch_normalization_of_the_joined_batch(hvd, keras, world, mode, case):
    options, generator = CASES[case], np.random.default_rng(0)
    split, axis = options.get("split", 2), options.get("axis", -1)
    own = [slice(0, split), slice(split, 16)][world.rank]
    x = generator.normal(options.get("mean", 1), [1, 2, 3], (16, 5, 3))
    x[:split] += 2
    x = x.astype(options.get("dtype", "float32"))
    incoming = generator.normal(size=x.shape).astype(x.dtype)
    mask = generator.random((16, 5)) < 0.6 if "mask" in options else None
    if "hidden" in options:
        mask[:split] = False

    def make():
        layer = hvd.SyncBatchNormalization(
            axis=axis,
            momentum=MOMENTUM,
            dtype=options.get("policy"),
            gamma_initializer=lambda shape, dtype: GAMMA.astype("float32"),
            beta_initializer=lambda shape, dtype: BETA.astype("float32"),
        )
        layer.build((None, 3, 5) if axis == 1 else (None, 5, 3))
        return layer

    given = (np.moveaxis(array[own], -1, axis).copy() for array in (x, incoming))
    y, of_x, *of_weights, mean, variance = MODES[mode](
        make, *given, None if mask is None else mask[own]
    )
    outputs, of_inputs, of_parameters, moving = expected(x, incoming.astype(np.float64), mask)
    tolerance = options.get("tolerance", 2e-5)
    assert y.dtype == x.dtype
    assert_close(
        [np.moveaxis(t, axis, -1) for t in (y, of_x)], [outputs[own], of_inputs[own]], tolerance
    )
    summed = [sum(parts) for parts in zip(*world.gather(of_weights), strict=True)]
    assert_close(summed, of_parameters, tolerance)
    assert_close([mean, variance], moving)
    assert_identical_on_ranks(world, [mean, variance])


@only("tensorflow", "tf_keras")
def test_float64_with_a_huge_mean(hvd, world):
    x = np.random.default_rng(0).normal(1e9, 1, (16, 3))
    layer = hvd.SyncBatchNormalization(momentum=0.0, dtype="float64")
    layer([x[:2], x[2:]][world.rank], training=True)
    assert_close([numpy(layer.moving_variance)], [x.var(0)], 1e-6)


def test_fit_with_two_layers_of_default_names(trainer, hvd, keras):
    def middle(norm):
        return norm(), keras.layers.Activation("tanh"), norm(center=False, scale=False)

    data, sgd = trainer.data(), keras.optimizers.SGD
    layers = middle(hvd.SyncBatchNormalization)
    assert all(layer.name.startswith("sync_batch_normalization") for layer in layers[::2])
    model = trainer.train(trainer.model(*layers), hvd.DistributedOptimizer(sgd(0.1)), data)
    plain = trainer.model(*middle(keras.layers.BatchNormalization))
    trainer.check(model, trainer.reference(plain, sgd(0.1), data))


@pytest.mark.parametrize("names", [(None, None), ("norm", "norm"), ("left", "right")], ids=str)
@pytest.mark.parametrize("mode", ["torch"] if VARIANT == "torch" else ["eager", "traced"])
def test_different_layers_are_not_matched(trainer, hvd, world, request, mode, names):
    heads = [hvd.SyncBatchNormalization(name=name, momentum=0.0) for name in names]
    x, error = trainer.tensor([[100 * world.rank]]), hvd.MismatchError
    for head in heads:
        head.build((None, 1))

    def run(number):
        return heads[number](x, training=True)

    if mode == "traced":
        tf = request.getfixturevalue("tf")
        run, error = tf.function(run, autograph=False), tf.errors.InvalidArgumentError
    # In a graph these have different keys, and are never matched.
    if (mode, names[0]) != ("traced", "left"):
        with pytest.raises(error, match=f"here it is .{{1,2}}{heads[world.rank].name}"):
            run(world.rank)
    run(1)
    assert numpy(heads[1].moving_mean) == [50]


def test_gradients_of_different_layers_are_not_matched(trainer, hvd, world):
    heads = [hvd.SyncBatchNormalization() for _ in range(2)]
    weight = trainer.variable([1])

    def model(x, training):
        return [head(weight * trainer.tensor(x), training=True) for head in heads][world.rank]

    with pytest.raises(hvd.MismatchError, match="in the same order, forward and backward"):
        trainer.gradients(model, [[1.0], [2.0]], 1.0, [weight])


def test_a_rank_may_have_built_more_layers(trainer, hvd, world, monkeypatch):
    monkeypatch.setattr(hvd._layer_ids, "_hash_of_built", hvd._layer_ids._hash_of_built)
    monkeypatch.setattr(hvd._layer_ids, "_built", hvd._layer_ids._built.copy())
    layers = [
        hvd.SyncBatchNormalization(name=f"bn_{n}", momentum=0.0) for n in range(1 + world.rank)
    ]
    layers[-1](trainer.tensor([[100 * world.rank]]), training=True)
    assert numpy(layers[-1].moving_mean) == [50]


def test_inference_and_frozen_layers_never_communicate(trainer, hvd, keras):
    layer, x = hvd.SyncBatchNormalization(), trainer.data()[0][0, 0]
    model, plain = trainer.model(layer), trainer.model(keras.layers.BatchNormalization())
    hvd.shutdown()
    assert_close([model.predict_on_batch(x)], [numpy(plain(x))])
    layer.trainable = False
    assert_close([numpy(model(x, training=True))], [numpy(plain(x))])


@only("tf_keras")
def test_training_given_as_a_tensor(hvd, tf, world):
    layer, x = hvd.SyncBatchNormalization(epsilon=0), tf.constant([[2.0 * world.rank]])
    call = tf.function(lambda training: layer(x, training=training))
    if world.rank == 1:
        assert call(tf.constant(False)) == 2
    assert call(tf.constant(True)) == 2 * world.rank - 1


def test_conversion_and_cloning(trainer, hvd, keras):
    class Special(keras.layers.BatchNormalization):
        pass

    data, sgd, norm = trainer.data(steps=2), keras.optimizers.SGD, keras.layers.BatchNormalization
    model = trainer.model(keras.Sequential([norm()]))
    assert hvd.SyncBatchNormalization.convert_sync_batchnorm(model) is model
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    reference = trainer.reference(trainer.model(norm()), sgd(0.1), data)
    for converted in (model, clone):
        trainer.check(trainer.loop(converted, hvd.DistributedOptimizer(sgd(0.1)), data), reference)
    with pytest.warns(UserWarning, match="is a Special, and is not converted"):
        hvd.SyncBatchNormalization.convert_sync_batchnorm(Special())


@pytest.mark.parametrize("fused", [True, None])
def test_fused_is_refused(hvd, fused):
    with pytest.raises(ValueError, match="takes fused=False only"):
        hvd.SyncBatchNormalization(fused)
