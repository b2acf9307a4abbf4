"""Every way of training ends with the weights of one process on the joined batch."""

import inspect

import numpy as np
import pytest

import hvdlib
from keras_adapter.training import (
    VARIANT,
    assert_close,
    assert_identical_on_ranks,
    numpy,
    randomise,
    state,
    values,
)

pytestmark = pytest.mark.ranks(2)
only = pytest.mark.variants


def halving(keras):
    class Halving(keras.optimizers.schedules.LearningRateSchedule):
        """It has no get_config, so an optimizer rebuilt from its config would fail."""

        def __call__(self, step):
            cast = keras.backend.cast if VARIANT == "tf_keras" else keras.ops.cast
            return 0.2 * 0.5 ** cast(step, "float32")

    return Halving()


def on_torch(*arguments):
    """For a variation that no hook can tell from the others: there it needs no trace."""
    return pytest.param(*arguments, marks=only("torch"))


OPTIMIZERS = {
    "adam": lambda keras: keras.optimizers.Adam(0.05),
    "clipnorm": lambda keras: keras.optimizers.SGD(0.5, momentum=0.5, clipnorm=0.1),
    "global_clipnorm": lambda keras: keras.optimizers.SGD(0.5, global_clipnorm=0.1),
    "schedule": lambda keras: keras.optimizers.SGD(halving(keras)),
    "legacy": lambda keras: keras.optimizers.legacy.Adam(0.05, clipnorm=0.1),
}
LEGACY = pytest.param("legacy", marks=only("tf_keras"))


@pytest.mark.parametrize(
    "kind", ["adam", "clipnorm", on_torch("global_clipnorm"), "schedule", LEGACY]
)
def test_fit(trainer, hvd, keras, kind):
    data, make = trainer.data(), OPTIMIZERS[kind]
    model = trainer.train(trainer.model(), hvd.DistributedOptimizer(make(keras)), data)
    trainer.check(model, trainer.reference(trainer.model(), make(keras), data))


@only("tensorflow", "tf_keras")
@pytest.mark.parametrize("options", [{"run_eagerly": True}, {"steps_per_execution": 2}], ids=str)
def test_fit_with_other_ways_to_execute(trainer, hvd, keras, options):
    data, sgd = trainer.data(), keras.optimizers.SGD
    model = trainer.train(trainer.model(), hvd.DistributedOptimizer(sgd(0.1)), data, **options)
    trainer.check(model, trainer.reference(trainer.model(), sgd(0.1), data))


@pytest.mark.parametrize(
    "scaled_by", ["hvdlib", "sample_weight", on_torch("loss_weights"), on_torch("loss")]
)
def test_unequal_batches(trainer, hvd, keras, world, scaled_by):
    """Of 2 and 6 samples. A program that scales by its share is not scaled again."""
    data, sgd = trainer.data(steps=1), keras.optimizers.SGD
    x, y = (np.split(part.reshape(8, -1), [2])[world.rank] for part in data)
    share, mse = 2 * len(x) / 8, keras.losses.MeanSquaredError()
    model = trainer.model(hvd.SyncBatchNormalization())
    model.compile(
        hvd.DistributedOptimizer(sgd(0.5)),
        (lambda *pair: share * mse(*pair)) if scaled_by == "loss" else mse,
        loss_weights=[share] if scaled_by == "loss_weights" else None,
    )
    weights = np.full(len(x), share) if scaled_by == "sample_weight" else None
    loss = model.train_on_batch(x, y, sample_weight=weights)
    plain = trainer.model(keras.layers.BatchNormalization())
    if scaled_by == "hvdlib":
        outputs = numpy(plain(data[0].reshape(8, -1), training=True))
        assert loss == pytest.approx(np.square(np.split(outputs, [2])[world.rank] - y).mean(), 1e-4)
        randomise(plain, 0)
    trainer.check(model, trainer.reference(plain, sgd(0.5), data))


@pytest.mark.parametrize("kind", ["current", LEGACY])
def test_an_optimizer_made_from_the_config(trainer, hvd, keras, world, kind):
    def update(optimizer):
        weight = trainer.variable([0])
        optimizer.apply_gradients([(trainer.tensor([1 + world.rank]), weight)])
        return numpy(weight)

    sgd = (keras.optimizers.legacy if kind == "legacy" else keras.optimizers).SGD
    original = hvd.DistributedOptimizer(sgd(1.0), op=hvd.Sum)
    assert update(sgd.from_config(original.get_config() | {"learning_rate": 2.0})) == [-6]
    assert update(keras.optimizers.deserialize(keras.optimizers.serialize(original))) == [-3]
    assert update(hvd.DistributedOptimizer(sgd.from_config(original.get_config()))) == [-1.5]
    assert update(sgd.from_config(sgd(1.0).get_config())) == [-1 - world.rank]
    original.register_local_var(trainer.variable([0]))
    with pytest.raises(ValueError, match="give them to register_local_var again"):
        update(sgd.from_config(original.get_config()))


def test_custom_train_step(trainer, hvd, keras):
    class Custom(keras.Model):
        def train_step(self, data):
            trainer.step(self, self.optimizer, *data)
            return {"loss": 0.0}

    data, adam = trainer.data(), keras.optimizers.Adam
    model = trainer.train(trainer.model(cls=Custom), hvd.DistributedOptimizer(adam(0.05)), data)
    trainer.check(model, trainer.reference(trainer.model(), adam(0.05), data))


@pytest.mark.parametrize(
    "traced", [False, pytest.param(True, marks=only("tensorflow", "tf_keras"))]
)
def test_custom_loop(trainer, hvd, keras, request, traced):
    data, adam = trainer.data(), keras.optimizers.Adam
    step = request.getfixturevalue("tf").function(trainer.step) if traced else None
    model = trainer.loop(trainer.model(), hvd.DistributedOptimizer(adam(0.05)), data, step)
    trainer.check(model, trainer.reference(trainer.model(), adam(0.05), data))


@only("tensorflow", "torch")
def test_apply_without_variables(trainer, hvd, keras, world):
    weight, optimizer = trainer.variable([0]), hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    with pytest.raises(ValueError, match="must already be built"):
        optimizer.apply([trainer.tensor([1])])
    optimizer.build([weight])
    optimizer.apply([trainer.tensor([1 + world.rank])])
    assert numpy(weight) == [-1.5]
    with pytest.raises(ValueError, match="got 2 gradients for 1 variables"):
        optimizer.apply([trainer.tensor([1])] * 2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"op": hvdlib.Sum}, 3.0001),
        ({"gradient_predivide_factor": 4.0}, 1.50005),
        ({"compression": "fp16"}, 1.5),
        ({"groups": 2, "num_groups": 1}, 1.50005),
    ],
    ids=str,
)
def test_options_of_the_reduction(trainer, hvd, keras, world, options, expected):
    options = {k: getattr(hvd.Compression, v) if v == "fp16" else v for k, v in options.items()}
    weight = trainer.variable([0])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), **options)
    optimizer.apply_gradients([(trainer.tensor([[1.0001], [2]][world.rank]), weight)])
    assert numpy(weight) == pytest.approx(-expected, abs=1e-6)


@pytest.mark.parametrize("kind", ["adam", on_torch("clipnorm"), "schedule", LEGACY])
def test_accumulation(trainer, hvd, keras, kind):
    data, make = trainer.data(steps=7), OPTIMIZERS[kind]
    optimizer = hvd.DistributedOptimizer(
        make(keras), backward_passes_per_step=3, average_aggregated_gradients=True
    )
    model = trainer.train(trainer.model(), optimizer, data)
    reference = trainer.reference(trainer.model(), make(keras), data, window=3)
    trainer.check(model, reference)
    assert_close(state(optimizer), state(reference.optimizer))


@pytest.mark.parametrize(
    "traced", [False, pytest.param(True, marks=only("tensorflow", "tf_keras"))]
)
def test_two_optimizers_with_different_windows(trainer, hvd, keras, world, request, traced):
    weights = {2: trainer.variable([0]), 3: trainer.variable([0])}
    optimizers = {
        window: hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), backward_passes_per_step=window)
        for window in weights
    }

    def step(gradient):
        for window, optimizer in optimizers.items():
            optimizer.apply_gradients([(gradient * window, weights[window])])

    step = request.getfixturevalue("tf").function(step) if traced else step
    for count in range(1, 8):
        step(trainer.tensor([count * (1 + world.rank)]))
        for window, weight in weights.items():
            applied = count - count % window
            assert numpy(weight) == [-1.5 * window * sum(range(applied + 1))]


@only("tensorflow", "torch")
def test_accumulation_by_keras(trainer, hvd, keras):
    data, sgd = trainer.data(), keras.optimizers.SGD
    optimizer = sgd(0.5, momentum=0.5, clipnorm=0.1, gradient_accumulation_steps=2)
    model = trainer.train(trainer.model(), hvd.DistributedOptimizer(optimizer), data)
    trainer.check(model, trainer.reference(trainer.model(), OPTIMIZERS["clipnorm"](keras), data, 2))


def loss_scale(optimizer):
    return float(numpy(optimizer.loss_scale if VARIANT == "tf_keras" else optimizer.dynamic_scale))


@pytest.mark.parametrize(
    ("order", "window"),
    [
        ("by compile", 1),
        ("by compile", 2),
        ("inside", 1),
        pytest.param("legacy", 2, marks=only("tf_keras")),
    ],
)
@pytest.mark.usefixtures("mixed_float16")
def test_an_overflow_on_one_rank_skips_the_update_on_all(trainer, hvd, keras, world, order, window):
    sgd = keras.optimizers.legacy.SGD if order == "legacy" else keras.optimizers.SGD
    x, y = trainer.data(steps=3 * window)
    y *= 0.1
    y[window, 1] = 1e4
    optimizer = sgd(0.3)
    if order == "inside":
        optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
    optimizer = hvd.DistributedOptimizer(
        optimizer, backward_passes_per_step=window, average_aggregated_gradients=True
    )
    model = trainer.train(trainer.model(), optimizer, (x, y))

    assert world.gather(loss_scale(model.optimizer)) == [2**14] * 2
    keras.mixed_precision.set_global_policy("float32")
    finite = [np.delete(part, range(window, 2 * window), axis=0) for part in (x, y)]
    trainer.check(model, trainer.reference(trainer.model(), sgd(0.3), finite, window), 2e-3)


@pytest.mark.filterwarnings("ignore:You forgot to call")
def test_an_overflow_in_a_local_gradient_skips_the_update_on_all(trainer, hvd, keras, world):
    shared, local = trainer.variable([1]), trainer.variable([1])
    inner = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    inner.register_local_var(local)
    optimizer = keras.mixed_precision.LossScaleOptimizer(inner, initial_scale=4.0)
    gradients = trainer.tensor([1]), trainer.tensor([np.inf if world.rank else 1])
    optimizer.apply_gradients(zip(gradients, (shared, local), strict=True))
    assert values([shared, local]) == [1, 1]
    assert loss_scale(optimizer) == 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"sparse_as_dense": True}, marks=only("tensorflow")),
        {"backward_passes_per_step": 2, "average_aggregated_gradients": True},
    ],
    ids=["sparse", "as dense", "accumulated"],
)
def test_embeddings(trainer, hvd, keras, options):
    def model():
        layers = [keras.Input((3,), dtype="int32"), keras.layers.Embedding(9, 2)]
        return randomise(keras.Sequential([*layers, keras.layers.GlobalAveragePooling1D()]), 0)

    x, y = trainer.data()
    data, sgd = (np.abs(x * 3).astype("int32") % 9, y), keras.optimizers.SGD
    trained = trainer.train(model(), hvd.DistributedOptimizer(sgd(0.5), **options), data)
    window = options.get("backward_passes_per_step", 1)
    trainer.check(trained, trainer.reference(model(), sgd(0.5), data, window))


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("window", [1, 2])
def test_a_gradient_that_no_rank_has_stays_missing(trainer, hvd, keras, world, window):
    used, unused = trainer.variable([1]), trainer.variable([1])
    optimizer = keras.optimizers.SGD(1.0, weight_decay=0.5)
    hvd.DistributedOptimizer(optimizer, backward_passes_per_step=window)
    for _ in range(window):
        optimizer.apply_gradients([(trainer.tensor([1 + world.rank]), used), (None, unused)])
    assert values([used, unused]) == [0.5 - 1.5 * window, 1]


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_gradients_that_only_some_ranks_have(trainer, hvd, keras, world):
    """The variables look alike, so matching what each rank has would go unnoticed."""
    weights = [trainer.variable([0]), trainer.variable([0])]
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    gradients = [trainer.tensor([2 + 2 * i]) if i == world.rank else None for i in range(2)]
    if VARIANT == "torch":
        optimizer.apply_gradients(zip(gradients, weights, strict=True))
        assert values(weights) == [-1, -2]
        return
    import tensorflow as tf

    with pytest.raises(tf.errors.FailedPreconditionError, match="None"):
        optimizer.apply_gradients(zip(gradients, weights, strict=True))
    assert values(weights) == [0, 0]


@only("tensorflow", "torch")
def test_state_from_before_wrapping_is_kept(trainer, hvd, keras):
    earlier, later = trainer.data(seed=1), trainer.data(seed=2)
    model, reference = (
        trainer.reference(trainer.model(), keras.optimizers.Adam(0.05), earlier) for _ in range(2)
    )
    cls = type(model.optimizer)
    optimizer = hvd.DistributedOptimizer(model.optimizer)
    assert type(optimizer) is cls
    assert optimizer.get_config() | {"name": ""} == reference.optimizer.get_config() | {"name": ""}
    trainer.loop(model, optimizer, later)
    trainer.check(model, trainer.reference(reference, reference.optimizer, later))


def test_wrapped_after_a_fit(trainer, hvd, keras):
    """The step of the first fit is traced without the reduction."""
    data, sgd = trainer.data(), keras.optimizers.SGD
    model = trainer.train(trainer.model(), sgd(0.1), data)
    hvd.DistributedOptimizer(model.optimizer)
    trainer.fit(randomise(model, 0), data)
    trainer.check(model, trainer.reference(trainer.model(), sgd(0.1), data))


@only("tensorflow", "tf_keras")
@pytest.mark.parametrize("kind", ["current", LEGACY])
def test_functions_traced_before_a_change_trace_again(trainer, hvd, keras, tf, world, kind):
    sgd = (keras.optimizers.legacy if kind == "legacy" else keras.optimizers).SGD
    weight, optimizer = trainer.variable([0]), sgd(1.0)
    inner = tf.function(lambda g: optimizer.apply_gradients([(g, weight)]) is None)
    step, own = tf.function(lambda g: inner(g)), tf.constant([1.0 + world.rank])
    concrete = step.get_concrete_function(own)
    reader = tf.function(lambda: optimizer.iterations + 0).get_concrete_function()

    hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2)
    with pytest.raises(ValueError, match="traced before its optimizer was made distributed"):
        concrete(own)
    step(own), step(own)
    assert (numpy(weight), reader()) == ([-3], 1)
    optimizer.register_local_var(weight)
    step(own), step(own)
    assert numpy(weight) == [-3 - (1 + world.rank)]


def test_wrapped_and_traced_at_size_one(trainer, hvd, keras, world):
    """SGD without momentum has no state, so resetting the weights undoes the first fit."""
    data = trainer.data()
    hvd.shutdown()
    hvd.init([world.rank])
    assert hvd.size() == 1
    model = trainer.model(hvd.SyncBatchNormalization())
    trainer.train(model, hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), data)
    traced = model.train_function
    hvd.shutdown()
    hvd.init()
    trainer.fit(randomise(model, 0), data)
    assert model.train_function is traced
    plain = trainer.model(keras.layers.BatchNormalization())
    trainer.check(model, trainer.reference(plain, keras.optimizers.SGD(0.1), data))


@only("tensorflow", "torch")
@pytest.mark.ranks(3)
def test_a_rank_outside_the_process_set_trains_alone(trainer, hvd, keras, world):
    pair, data = hvd.add_process_set([0, 2]), trainer.data()
    members = [1] if world.rank == 1 else [0, 2]
    model = trainer.model(hvd.SyncBatchNormalization(process_set=pair), seed=world.rank)
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(2, process_set=pair),
        hvd.callbacks.MetricAverageCallback(process_set=pair),
    ]
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), process_set=pair)
    trainer.train(model, optimizer, data, callbacks)
    hvd.remove_process_set(pair)

    plain = trainer.model(keras.layers.BatchNormalization(), seed=members[-1])
    trainer.reference(plain, keras.optimizers.SGD(0.1), [part[:, members] for part in data])
    assert_close(model.get_weights(), plain.get_weights())
    losses = world.gather(model.history.history["loss"])
    assert losses[0] == losses[2] != losses[1]


@only("tensorflow", "torch")
@pytest.mark.parametrize(("scale", "divisor"), [(True, 2), on_torch(False, 1)])
def test_partial_optimizer(trainer, hvd, keras, world, scale, divisor):
    local = keras.layers.Dense(3)
    optimizer = hvd.PartialDistributedOptimizer(
        keras.optimizers.SGD(1.0), local_layers=local, scale_local_gradients=scale
    )
    model, data = trainer.model(local), trainer.data(steps=1)
    before = model.get_weights()
    own = values(trainer.gradients(model, *(part[0, world.rank] for part in data)))
    steps = [sum(pair) / 2 for pair in zip(*world.gather(own), strict=True)]
    steps[2:4] = [gradient / divisor for gradient in own[2:4]]
    after = trainer.train(model, optimizer, data).get_weights()
    assert_close(after, [weight - step for weight, step in zip(before, steps, strict=True)])
    assert_identical_on_ranks(world, after[:2] + after[4:])


def test_global_clipnorm_with_local_variables_is_refused(trainer, hvd, keras):
    weights = [trainer.variable([0]), trainer.variable([0])]
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(global_clipnorm=1.0))
    optimizer.register_local_var(weights[0])
    with pytest.raises(ValueError, match="global_clipnorm cannot be used with local variables"):
        optimizer.apply_gradients([(trainer.tensor([1]), weight) for weight in weights])


@only("tensorflow", "torch")
def test_multi_optimizer(trainer, hvd, keras):
    if not hasattr(keras.optimizers, "MultiOptimizer"):
        pytest.skip("this Keras has no MultiOptimizer")

    def multi(wrap=lambda optimizer: optimizer):
        biases = {".*bias": wrap(keras.optimizers.Adam(0.05))}
        table = keras.optimizers.OptimizerMap(keras.optimizers.SGD(0.1), biases)
        return keras.optimizers.MultiOptimizer(table)

    data = trainer.data()
    model = trainer.model(seed=trainer.world.rank)
    broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    trainer.train(model, hvd.DistributedOptimizer(multi()), data, [broadcast])
    trainer.check(model, trainer.reference(trainer.model(), multi(), data))
    with pytest.raises(ValueError, match="holds one that is"):
        hvd.DistributedOptimizer(multi(hvd.DistributedOptimizer))
    scaled = keras.optimizers.LossScaleOptimizer(multi(hvd.DistributedOptimizer))
    with pytest.raises(ValueError, match="wrap the MultiOptimizer itself"):
        trainer.loop(model, scaled, data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op": hvdlib.Adasum}, "takes op=Average or op=Sum"),
        ({"backward_passes_per_step": 0}, "must be a positive integer, not 0"),
        ({"gradient_predivide_factor": 0}, "must be a positive number"),
        ({"gradient_predivide_factor": 2, "op": hvdlib.Sum}, "needs op=Average"),
        ({"compression": "fp16"}, "compress and decompress"),
        ({"process_set": [0]}, "must be a ProcessSet"),
        ({"groups": [["kernel"]]}, "list of lists of variables"),
        ({"optimizer": "adam"}, "an instance of a Keras optimizer, not 'adam'"),
        ({"local_layers": ["dense"]}, "a layer or a list of layers"),
    ],
    ids=str,
)
def test_bad_arguments(hvd, keras, options, message):
    optimizer = keras.optimizers.SGD()
    with pytest.raises(ValueError, match=message):
        hvd.PartialDistributedOptimizer(**{"optimizer": optimizer} | options)
    hvd.DistributedOptimizer(optimizer)
    with pytest.raises(ValueError, match="already distributed"):
        hvd.DistributedOptimizer(optimizer)


def test_positional_callers_of_both_horovod_packages(trainer, hvd, keras):
    common = (None, "", "", hvd.Compression.none, False, 1.0, hvd.Sum)
    weight = trainer.variable([0])
    for tail, expected in [((2, True), 0), ((0,), -2), ((2, None), -2), ((0, [[weight]]), -2)]:
        weight.assign(trainer.tensor([0]))
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), *common, *tail)
        optimizer.apply_gradients([(trainer.tensor([1]), weight)])
        assert numpy(weight) == [expected]
    assert list(inspect.signature(hvd.DistributedOptimizer).parameters)[8:] == [
        "backward_passes_per_step",
        "average_aggregated_gradients",
        "num_groups",
        "groups",
        "process_set",
        "scale_local_gradients",
    ]
