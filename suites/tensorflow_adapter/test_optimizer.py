"""DistributedOptimizer around a v1 optimizer, against momentum descent written in NumPy."""

import numpy as np
import pytest
import tensorflow as tf

import hvdlib
from tensorflow_adapter import training
from tensorflow_adapter.modes import assert_all_close, v1
from tensorflow_adapter.training import START, batch, joined, reference_gradients

pytestmark = pytest.mark.ranks(2)
RATE, STEPS = 0.125, 4


@pytest.fixture(params=["eager", "function", "v1", "v1 references", "v1 behaviour"])
def mode(request):
    """The last has reference variables and the old control flow, as TensorFlow 1 had."""
    if request.param == "v1 behaviour":
        v1.disable_control_flow_v2()
    yield request.param
    v1.enable_control_flow_v2()


def train(mode, wrap, rank, momentum=0.0):
    """The variables after STEPS batches. `wrap(optimizer, model)` distributes the optimizer."""

    def parts(model):
        inner = v1.train.MomentumOptimizer(RATE, momentum)
        return wrap(inner, model), tf.Variable(0, trainable=False)

    if mode.startswith("v1"):
        with tf.Graph().as_default(), v1.Session() as session:
            model = [v1.Variable(value, use_resource=mode == "v1") for value in START]
            optimizer, steps = parts(model)
            fed = tuple(v1.placeholder(part.dtype, part.shape) for part in batch(0))
            update = optimizer.minimize(training.loss(model, *fed), steps)
            session.run(v1.global_variables_initializer())
            for step in range(STEPS):
                session.run(update, {fed: batch(rank, step)})
            assert session.run(steps) == STEPS
            return session.run(model)

    model = training.variables()
    optimizer, steps = parts(model)

    def update(*data):
        optimizer.minimize(lambda: training.loss(model, *data), steps, model)

    update = tf.function(update, autograph=False) if mode == "function" else update
    for step in range(STEPS):
        update(*map(tf.constant, batch(rank, step)))
    assert steps.numpy() == STEPS
    return [variable.numpy() for variable in model]


def descended(batches, factor=1, momentum=0.0, values=START):
    velocities = [0] * len(values)
    for data in batches:
        gradients = reference_gradients(values, *data)
        velocities = [momentum * v + factor * g for v, g in zip(velocities, gradients, strict=True)]
        values = [value - RATE * v for value, v in zip(values, velocities, strict=True)]
    return values


def distributed(hvd, **options):
    return lambda optimizer, _: hvd.DistributedOptimizer(optimizer, **options)


def assert_identical_on_ranks(world, values):
    assert len(set(world.gather(tuple(value.tobytes() for value in values)))) == 1


@pytest.mark.parametrize(
    ("options", "factor", "momentum"),
    [({}, 1, 0.0), ({"op": hvdlib.Sum, "sparse_as_dense": True, "groups": 2}, 2, 0.5)],
    ids=["sparse average", "dense sum"],
)
def test_training_equals_that_on_the_joined_batch(hvd, world, mode, options, factor, momentum):
    values = train(mode, distributed(hvd, **options), world.rank, momentum)
    batches = [joined([0, 1], [step]) for step in range(STEPS)]
    assert_all_close(values, descended(batches, factor, momentum), 1e-12)
    assert_identical_on_ranks(world, values)


@pytest.mark.parametrize(("average", "factor"), [(False, 2), (True, 1)])
def test_accumulation(hvd, world, mode, average, factor):
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": average}
    values = train(mode, distributed(hvd, sparse_as_dense=True, **options), world.rank, 0.5)
    batches = [joined([0, 1], steps) for steps in ([0, 1], [2, 3])]
    assert_all_close(values, descended(batches, factor, 0.5), 1e-12)
    assert_identical_on_ranks(world, values)


@pytest.mark.parametrize("passes", [1, 2])
def test_adasum_combines_the_updates(hvd, world, mode, passes):
    def adasum(a, b):
        dot = np.vdot(a, b)
        return (1 - dot / (2 * np.vdot(a, a))) * a + (1 - dot / (2 * np.vdot(b, b))) * b

    expected = START
    for steps in np.reshape(range(STEPS), (-1, passes)):
        ends = [descended([batch(rank, s) for s in steps], values=expected) for rank in (0, 1)]
        expected = [v + adasum(a - v, b - v) for v, a, b in zip(expected, *ends, strict=True)]
    wrap = distributed(hvd, op=hvd.Adasum, backward_passes_per_step=passes)
    values = train(mode, wrap, world.rank)
    assert_all_close(values, expected, 1e-10)
    assert_identical_on_ranks(world, values)


def test_a_local_variable(hvd, world, mode):
    def wrap(optimizer, model):
        optimizer = hvd.DistributedOptimizer(optimizer)
        optimizer.register_local_var(model[2])
        return optimizer

    replicas = [START, START]
    for step in range(STEPS):
        own = [reference_gradients(replicas[rank], *batch(rank, step)) for rank in (0, 1)]
        shared = [(a + b) / 2 for a, b in zip(own[0][:2], own[1][:2], strict=True)]
        replicas = [
            [v - RATE * g for v, g in zip(replicas[r], [*shared, own[r][2] / 2], strict=True)]
            for r in (0, 1)
        ]
    assert_all_close(train(mode, wrap, world.rank), replicas[world.rank], 1e-12)


def test_two_optimizers_with_different_windows_in_one_v1_step(hvd, world):
    with tf.Graph().as_default(), v1.Session() as session:
        variables, updates = [tf.Variable(0.0), tf.Variable(0.0)], []
        for variable, passes in zip(variables, (2, 3), strict=True):
            inner = v1.train.GradientDescentOptimizer(1.0)
            optimizer = hvd.DistributedOptimizer(inner, backward_passes_per_step=passes)
            loss = variable * -(2.0 * world.rank * 10**passes)
            updates.append(optimizer.minimize(loss, var_list=variables))
        session.run(v1.global_variables_initializer())
        history = []
        for _ in range(6):
            session.run(updates)
            history.append(session.run(variables))
    assert history == [[200 * (n // 2), 3000 * (n // 3)] for n in range(1, 7)]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("wrapped", ["writer", "reader", "writer and reader"])
def test_a_checkpoint_is_that_of_the_wrapped_optimizer(hvd, tmp_path, wrapped):
    def state_after(steps, role):
        variable, optimizer = tf.Variable(1.0), v1.train.AdamOptimizer(0.125)
        optimizer = hvd.DistributedOptimizer(optimizer) if role in wrapped else optimizer
        checkpoint = tf.train.Checkpoint(variable=variable, optimizer=optimizer)
        if role == "reader":
            checkpoint.read(str(tmp_path / "writer"))
        for _ in range(steps):
            optimizer.minimize(lambda: variable**2, var_list=[variable])
        checkpoint.write(str(tmp_path / role))
        slots = [optimizer.get_slot(variable, name) for name in optimizer.get_slot_names()]
        return [float(v) for v in (variable, *slots, *optimizer.variables())]

    state_after(3, "writer")
    assert state_after(1, "reader") == state_after(4, "plain")


def test_a_keras_optimizer_is_passed_on_with_its_op(hvd, world):
    variable = tf.keras.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(1.0), op=hvd.Sum)
    optimizer.apply_gradients([(tf.constant(world.rank + 1.0), variable)])
    assert variable.numpy() == -3


@pytest.mark.ranks(1)
def test_bad_arguments(hvd):
    plain = v1.train.GradientDescentOptimizer(0.1)
    cases = {
        "must be a Keras optimizer or": {"optimizer": "sgd"},
        "distributed already": {"optimizer": hvd.DistributedOptimizer(plain)},
        "must be a positive integer": {"backward_passes_per_step": 0},
        "needs op=Average": {"op": hvd.Sum, "gradient_predivide_factor": 2.0},
        "Average or op=Sum": {"optimizer": tf.keras.optimizers.SGD(), "op": hvd.Adasum},
    }
    for message, options in cases.items():
        with pytest.raises(ValueError, match=message):
            hvd.DistributedOptimizer(**{"optimizer": plain, **options})
    with pytest.raises(ValueError, match="sparse_as_dense=True"):
        train("v1", distributed(hvd, backward_passes_per_step=2), 0)
