"""Ranks whose weights or rates differ get a DivergenceError, and no others do."""

import importlib

import numpy as np
import pytest

import hvdlib
from hvdlib._core import replica_check
from keras_adapter.training import assert_identical_on_ranks, numpy, values

pytestmark = pytest.mark.ranks(2)
only = pytest.mark.variants
on_tensorflow = only("tensorflow", "tf_keras")
TRACED = [False, pytest.param(True, marks=on_tensorflow)]


@pytest.fixture
def hvd_tf(hvd):
    return importlib.import_module("hvdlib.tensorflow")


@pytest.fixture
def broadcast(hvd):
    return hvd.callbacks.BroadcastGlobalVariablesCallback


@pytest.fixture
def traced_if(request):
    return lambda traced, step: request.getfixturevalue("tf").function(step) if traced else step


class Descent:
    """Weights whose gradient is `1 + rank` everywhere, so that each update takes 1.5 off them."""

    def __init__(self, trainer, *starts, optimizer=None, **options):
        self.weights = [trainer.variable(start) for start in starts]
        self.gradients = [trainer.tensor(np.ones_like(s) + trainer.world.rank) for s in starts]
        optimizer = optimizer or trainer.keras.optimizers.SGD(1.0)
        self.optimizer = trainer.hvd.DistributedOptimizer(optimizer, **options)

    def step(self):
        self.optimizer.apply_gradients(zip(self.gradients, self.weights, strict=True))


def nudge(variable, amount, index=-1):
    value = numpy(variable)
    value.reshape(-1)[index] += amount
    variable.assign(value)


def after_batch(keras, number, action):
    class Once(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == number:
                action()

    return Once()


@pytest.mark.parametrize("traced", TRACED)
@pytest.mark.parametrize("passes", [1, 2])
def test_a_forgotten_broadcast_raises_by_the_second_update(
    trainer, hvd, world, traced_if, traced, passes
):
    descent = Descent(trainer, [0, 0], [1, 1 + world.rank / 4], backward_passes_per_step=passes)
    step = traced_if(traced, descent.step)
    for _ in range(passes):
        step()
    with pytest.raises(hvd.DivergenceError, match=r"(?s)rank 1 .*not broadcast") as caught:
        step()
    assert (caught.value.gap, list(caught.value.ranks)) == (0.25, [0, 1])


@pytest.mark.parametrize(
    "where",
    ["eager", *(pytest.param(w, marks=on_tensorflow) for w in ("outside", "inside", "branch"))],
)
def test_a_broadcast_after_the_first_step(trainer, hvd, world, request, traced_if, where):
    descent = Descent(trainer, [world.rank])

    def step(first):
        descent.step()
        if where in ("inside", "branch") and first:
            importlib.import_module("hvdlib.tensorflow").broadcast_variables(descent.weights, 1)

    step = traced_if(where != "eager", step)
    for number in range(3):
        step(request.getfixturevalue("tf").equal(number, 0) if where == "branch" else number == 0)
        if where in ("eager", "outside") and number == 0:
            hvd.broadcast_variables(descent.weights, 1)
    assert values(descent.weights) == [1 - 3 * 1.5]


@pytest.mark.parametrize("traced", TRACED)
@pytest.mark.parametrize(("weight", "index"), [(0, 0), (1, 37), (1, -1)])
def test_any_element_is_found_within_100_steps(
    trainer, hvd, world, monkeypatch, traced_if, traced, weight, index
):
    monkeypatch.setattr(replica_check, "PART_BYTES", 32)
    descent = Descent(trainer, np.zeros(3), np.zeros((10, 7)))
    step = traced_if(traced, descent.step)
    for _ in range(5):
        step()
    nudge(descent.weights[weight], world.rank, index)
    with pytest.raises(hvd.DivergenceError, match="arose between steps") as caught:
        [step() for _ in range(100)]
    assert caught.value.gap == 1
    assert caught.value.steps[0] <= 5 < caught.value.steps[1]


@on_tensorflow
def test_steps_in_loops_and_branches_count_when_they_run(trainer, hvd, tf, world):
    descent = Descent(trainer, [0])
    inner = tf.function(descent.step)

    @tf.function
    def steps(count):
        for _ in tf.range(count):
            inner()

    steps(tf.constant(9)), steps(tf.constant(1))
    if world.rank == 1:
        nudge(descent.weights[0], 1)
        for _ in range(100):
            steps(tf.constant(0))
    steps(tf.constant(85))
    with pytest.raises(hvd.DivergenceError, match="between steps 10 and 96"):
        steps(tf.constant(1))


@pytest.mark.parametrize(
    "kind", ["number", "schedule", pytest.param("legacy", marks=only("tf_keras"))]
)
def test_learning_rates(trainer, hvd, keras, world, kind):
    rate = 0.5 + world.rank / 4
    if kind == "schedule":
        rate = keras.optimizers.schedules.ExponentialDecay(rate, 1, 1.0)
    sgd = (keras.optimizers.legacy if kind == "legacy" else keras.optimizers).SGD
    descent = Descent(trainer, [0], optimizer=sgd(rate))
    descent.step()
    with pytest.raises(hvd.DivergenceError, match=r"(?s)the learning rate.*0: 0.5\n.*1: 0.75"):
        descent.step()


def test_rounding_is_overwritten_with_the_slots(trainer, keras, world):
    descent = Descent(trainer, [1, 2], optimizer=keras.optimizers.SGD(2.0**-10, 0.5))
    descent.step()
    for variable in (descent.weights[0], descent.optimizer.momentums[0]):
        nudge(variable, world.rank * 2.0**-22)
    descent.step()
    assert_identical_on_ranks(world, values([*descent.weights, *descent.optimizer.momentums]))


@pytest.mark.parametrize("setting", ["warn", "off"])
def test_the_setting(trainer, hvd, world, start, recwarn, setting):
    hvd.shutdown()
    start(replica_check=setting)
    descent = Descent(trainer, [world.rank])
    for _ in range(3):
        descent.step()
    assert sum("ranks disagree" in str(w.message) for w in recwarn) == (setting == "warn")


@pytest.mark.parametrize("traced", TRACED)
def test_join(trainer, hvd, world, request, traced_if, traced):
    """Rank 0 sits out a comparison, and both count alike afterwards."""
    descent = Descent(trainer, [0])
    step = traced_if(traced, descent.step)
    join = traced_if(traced, request.getfixturevalue("hvd_tf").join if traced else hvdlib.join)
    for _ in range([1, 4][world.rank]):
        step()
    hvd.broadcast_variables(descent.weights, int(join()))
    for _ in range(3):
        step()
    assert values(descent.weights) == [-1.5 - 3 * 1 - 3 * 1.5]
    nudge(descent.weights[0], world.rank)
    with pytest.raises(hvd.DivergenceError):
        [step() for _ in range(100)]


@pytest.mark.ranks(3)
def test_a_warning_that_a_joined_rank_has_missed(trainer, hvd, world, start, recwarn):
    hvd.shutdown()
    start(replica_check="warn")
    descent = Descent(trainer, [0])
    descent.step()
    nudge(descent.weights[0], world.rank)
    for _ in range(3 if world.rank else 0):
        descent.step()
    hvdlib.join()
    hvd.broadcast_variables(descent.weights, 1)
    for _ in range(4):
        descent.step()
    assert_identical_on_ranks(world, values(descent.weights))
    assert sum("ranks disagree" in str(w.message) for w in recwarn) == (world.rank > 0)


def test_a_fit_that_one_rank_stops_to_join(trainer, hvd, keras, world, broadcast):
    model, optimizer = trainer.model(), hvd.DistributedOptimizer(keras.optimizers.SGD(0.1))
    stop = after_batch(keras, 1, lambda: setattr(model, "stop_training", world.rank == 0))
    trainer.train(model, optimizer, trainer.data(), [broadcast(0), stop])
    assert hvdlib.join() == 1


def test_fits_that_do_not_begin_together(trainer, hvd, keras, world):
    data, cut = trainer.data(), 1 + world.rank
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1))
    model = trainer.train(trainer.model(), optimizer, [part[:cut] for part in data])
    trainer.fit(model, [part[cut:] for part in data])
    assert_identical_on_ranks(world, model.get_weights())


@only("tensorflow")
def test_a_restored_function_outlives_a_broadcast_that_changes_a_layer(
    hvd, keras, tf, world, broadcast
):
    backbone, folder = tf.Module(), str(world.tmp_path / str(world.rank))
    backbone.factor = tf.Variable(2.0, trainable=False)  # Keras 3.7 cannot train a restored one.
    rows = [tf.TensorSpec([None, 1])]
    backbone.serve = tf.function(lambda x: x * backbone.factor, input_signature=rows)
    tf.saved_model.save(backbone, folder)
    x, norm = np.array([[0], [2]], "float32") + world.rank, keras.layers.Normalization()
    norm.adapt(x)
    model = keras.Sequential([keras.Input([1]), norm, keras.layers.TFSMLayer(folder)])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)), "mse")
    model.fit(x, x, verbose=0, callbacks=[broadcast(0)])
    np.testing.assert_allclose(model(x), 2 * (x - 1), atol=1e-5)


def test_a_fit_that_ends_early_to_join(trainer, hvd, keras, world, broadcast):
    data = [part[: 2 + world.rank] for part in trainer.data()]
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1))
    model = trainer.train(trainer.model(), optimizer, data, [broadcast(0)])
    assert hvdlib.join() == 1
    trainer.fit(model, trainer.data(), callbacks=[broadcast(1)])
    assert_identical_on_ranks(world, model.get_weights())


@pytest.mark.parametrize("traced", TRACED)
def test_a_new_job_counts_afresh(trainer, hvd, world, traced_if, traced):
    """Rank 1 is as a worker that has just been added."""
    descent = Descent(trainer, [0])
    step = traced_if(traced, descent.step)
    hvd.shutdown()
    hvd.init([world.rank])
    for _ in range(5 * (1 - world.rank)):
        step()
    hvd.shutdown()
    hvd.init()
    step()
    with pytest.raises(hvd.DivergenceError):
        step()


def test_only_the_members_of_the_process_set_compare(trainer, hvd, world):
    sets = [hvd.add_process_set([rank]) for rank in range(2)]
    descent = Descent(trainer, [world.rank], process_set=sets[0])
    for _ in range(3 + world.rank):
        descent.step()
    assert values(descent.weights) == [[-3], [-7]][world.rank]


def test_fit_with_the_optimizer_of_keras_load_model(trainer, hvd, keras, world, broadcast):
    model, path = trainer.model(), str(world.tmp_path / f"{world.rank}.keras")
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
    model.optimizer.build(model.trainable_weights)
    model.save(path)
    with pytest.raises(hvd.DivergenceError, match=r"(?s)steps 0 and 1.*use hvd.load_model"):
        trainer.fit(keras.models.load_model(path), trainer.data(), callbacks=[broadcast(0)])


@pytest.mark.parametrize("executions", [1, pytest.param(2, marks=on_tensorflow)])
def test_the_end_of_fit_compares_everything(trainer, hvd, keras, world, broadcast, executions):
    model = trainer.model()
    late = after_batch(keras, 3, lambda: nudge(model.weights[0], world.rank))
    if executions > 1:  # Releases differ in how they number such batches.
        late = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: nudge(model.weights[0], world.rank)
        )
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1))
    with pytest.raises(hvd.DivergenceError, match=r"kernel.* and 4\."):
        trainer.train(
            model, optimizer, trainer.data(), [broadcast(0), late], steps_per_execution=executions
        )


@pytest.mark.usefixtures("mixed_float16")
def test_what_may_differ_or_changes_alike(trainer, hvd, keras, world, broadcast):
    """Statistics, both kinds of local variable, constraints, averaged weights and a warm-up."""
    unreduced, unsent = keras.layers.Dense(3), keras.layers.Dense(3)
    bounded = keras.layers.Dense(3, kernel_constraint=keras.constraints.MaxNorm(0.5))
    norm = keras.layers.BatchNormalization()
    model = trainer.model(norm, unreduced, unsent, bounded, seed=world.rank)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.01, use_ema=True))
    optimizer.register_local_var(unreduced)
    warmup = hvd.callbacks.LearningRateWarmupCallback(0.01, 1)
    x, y = trainer.data()
    trainer.train(model, optimizer, (x, y / 10), [broadcast(0, local_variables=unsent), warmup])
    for layer in (norm, unreduced, unsent):
        assert len(set(world.gather(layer.get_weights()[-1].tobytes()))) == 2
    assert_identical_on_ranks(world, bounded.get_weights())


@on_tensorflow
def test_a_distributed_tape_with_a_plain_optimizer(trainer, hvd_tf, keras, tf, world, broadcast):
    local = keras.layers.Dense(3)

    class Taped(keras.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self(data[0]) - data[1]))
            tape = hvd_tf.PartialDistributedGradientTape(tape, local_layers=local)
            weights = self.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return {"loss": 0.0}

    model = trainer.model(local, seed=world.rank, cls=Taped)
    trainer.train(model, keras.optimizers.SGD(0.1), trainer.data(), [broadcast(0)])
    assert len(set(world.gather(numpy(local.kernel).tobytes()))) == 2
    late = after_batch(keras, 2, lambda: nudge(model.weights[-1], world.rank))
    with pytest.raises(hvd_tf.DivergenceError, match=r"bias.*steps 1 and 4"):
        trainer.fit(model, trainer.data(), callbacks=[broadcast(0), late])


@on_tensorflow
def test_a_part_of_an_embedding_is_read_in_place(trainer, hvd, keras, tf, world):
    """TensorFlow copies a variable at each read, once it has had a sparse update."""
    table = tf.Variable(tf.zeros([1 << 15, 4]))
    table.scatter_add(tf.IndexedSlices(tf.ones([1, 4]), [3]))
    replica = hvd._backends.tensorflow.new_replica(
        [("table", table)], {}, hvd.global_process_set, lambda _: []
    )
    first, second = (replica._values(replica_check.Piece(0, 12, 16)) for _ in range(2))
    assert np.shares_memory(first, second)
    table.scatter_add(tf.IndexedSlices(tf.ones([1, 4]), [3]))
    assert (first.tolist(), table[3].numpy().tolist()) == ([1] * 4, [2] * 4)


@on_tensorflow
def test_a_concrete_function_with_a_loop_is_saved(trainer, tf, world):
    descent, module = Descent(trainer, [0]), tf.Module()
    module.weights, module.optimizer = descent.weights, descent.optimizer
    module.gradients = descent.gradients
    descent.optimizer.build(descent.weights)

    @tf.function
    def steps():
        for _ in tf.range(2):
            descent.step()
        return tf.identity(descent.weights[0])

    module.steps = steps.get_concrete_function()
    module.steps()
    if world.rank == 0:
        tf.saved_model.save(module, str(world.tmp_path), signatures={})
        assert tf.saved_model.load(str(world.tmp_path)).steps() == -3 - 2


@only("tf_keras")
@pytest.mark.parametrize("distributed", [False, True])
def test_fit_in_a_v1_graph(trainer, hvd, keras, tf, world, broadcast, distributed):
    with tf.Graph().as_default(), tf.compat.v1.Session():
        optimizer = keras.optimizers.legacy.SGD(0.1)
        if distributed:
            hvd.DistributedOptimizer(optimizer)
        callbacks = [] if distributed else [broadcast(0)]
        with pytest.raises(hvd.DivergenceError):
            trainer.train(trainer.model(seed=world.rank), optimizer, trainer.data(), callbacks)
