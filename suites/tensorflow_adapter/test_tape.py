"""DistributedGradientTape and its partial forms."""

import numpy as np
import pytest
import tensorflow as tf

import hvdlib
from tensorflow_adapter import training
from tensorflow_adapter.modes import assert_all_close, assert_all_equal, eager_and_graphs, run
from tensorflow_adapter.training import START, batch, joined, reference_gradients

pytestmark = pytest.mark.ranks(2)


def recorded(model, data):
    with tf.GradientTape(persistent=True) as tape:
        loss = training.loss(model, *data)
    return tape, loss


def run_on_a_batch(mode, function, rank):
    """`function` takes the model, a tape and the loss that it has recorded."""
    eager_model = training.variables()

    def step(*data):
        model = training.variables() if mode == "v1" else eager_model
        return function(model, *recorded(model, data))

    return run(mode, step, *batch(rank))


def mean_gradients(ranks=(0, 1)):
    return reference_gradients(START, *joined(ranks))


@eager_and_graphs
@pytest.mark.parametrize(
    ("options", "factor"),
    [
        ({}, 1),
        ({"op": hvdlib.Sum}, 2),
        ({"sparse_as_dense": True}, 1),
        ({"gradient_predivide_factor": 3.0, "groups": 2}, 1),
    ],
    ids=["average", "sum", "dense", "predivided"],
)
def test_gradients_are_those_of_the_joined_batch(hvd, world, mode, options, factor):
    kinds = []

    def function(model, tape, loss):
        gradients = hvd.DistributedGradientTape(tape, **options).gradient(loss, model)
        kinds.extend(isinstance(gradient, tf.IndexedSlices) for gradient in gradients)
        return gradients

    actual = run_on_a_batch(mode, function, world.rank)
    assert_all_close(actual, [factor * gradient for gradient in mean_gradients()], 1e-12)
    assert kinds == [False, "sparse_as_dense" not in options, False]


@eager_and_graphs
def test_predividing_keeps_a_sum_from_overflowing(hvd, mode):
    def function(x):
        with hvd.DistributedGradientTape(tf.GradientTape(), gradient_predivide_factor=2) as tape:
            tape.watch(x)
            y = x * 1.5e308
        return tape.gradient(y, x)

    assert run(mode, function, 1.0) == 1.5e308


@eager_and_graphs
def test_the_structure_of_the_sources_and_missing_gradients(hvd, world, mode):
    def function(x):
        unused = x + 1
        with hvd.DistributedGradientTape(tf.GradientTape(persistent=True)) as tape:
            tape.watch([x, unused])
            y = x * x
        return [
            tape.gradient(y, {"used": x, "unused": (unused,)}, use_generic_names=True),
            tape.gradient(y, x, tf.constant(10.0, tf.float64)),
            tape.gradient(y, [unused], unconnected_gradients="zero"),
            tape.gradient(y, [unused], None, tf.UnconnectedGradients.ZERO),
            tape.gradient(y, []),
        ]

    expected = [{"used": 3.0, "unused": (None,)}, 30.0, [0.0], [0.0], []]
    assert_all_equal(run(mode, function, world.rank + 1.0), expected)


@eager_and_graphs
def test_a_gradient_that_only_one_rank_has_is_an_error(hvd, world, mode):
    def function(*sources):
        with tf.GradientTape() as tape:
            tape.watch(sources)
            y = sources[world.rank] * 2
        return hvd.DistributedGradientTape(tape).gradient(y, sources)

    with pytest.raises(tf.errors.FailedPreconditionError, match="disagree"):
        run(mode, function, np.float32(1), np.float32(1))


@pytest.mark.parametrize(
    ("groups", "sizes"), [(None, [3]), (2, [1, 2]), (7, [1, 1, 1]), ([[0, 2]], [2, 1])]
)
def test_groups_travel_together(hvd, world, groups, sizes):
    model = training.variables()

    @tf.function(autograph=False)
    def function():
        tape, loss = recorded(model, batch(world.rank))
        given = [[model[i] for i in groups[0]]] if isinstance(groups, list) else groups
        tape = hvd.DistributedGradientTape(tape, sparse_as_dense=True, groups=given)
        return tape.gradient(loss, model)

    traced = function.get_concrete_function()
    nodes = [op for op in traced.graph.get_operations() if op.type == "HvdlibAllreduce"]
    assert [len(node.inputs) for node in nodes] == sizes
    assert_all_close(traced(), mean_gradients(), 1e-12)


@eager_and_graphs
def test_compression_rounds_the_gradients(hvd, world, mode):
    def function(model, tape, loss):
        tape = hvd.DistributedGradientTape(tape, compression=hvd.Compression.fp16)
        return tape.gradient(loss, model)

    actual = run_on_a_batch(mode, function, world.rank)
    assert_all_close(actual, mean_gradients(), 3e-3)
    assert_all_equal(actual[0], actual[0].astype("float16").astype("float64"))


@eager_and_graphs
@pytest.mark.parametrize(("scale", "divisor"), [(True, 2), (False, 1)])
def test_local_sources(hvd, world, mode, scale, divisor):
    def function(model, tape, loss):
        tape = hvd.DistributedGradientTape(tape, scale_local_gradients=scale)
        for source in model[1:]:
            tape.register_local_source(source)
        local, shared = tape.get_local_and_global_gradients(loss, model)
        assert [id(source) for source, _ in shared + local] == list(map(id, model))
        return tape.gradient(loss, model), [g for _, g in shared], [g for _, g in local]

    shared, own = mean_gradients()[:1], [g / divisor for g in mean_gradients([world.rank])[1:]]
    assert_all_close(run_on_a_batch(mode, function, world.rank), (shared + own, shared, own), 1e-12)


@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize("listed", [False, True])
def test_local_layers(hvd, world, mode, listed):
    shared, local = (tf.keras.layers.Dense(1, use_bias=False) for _ in range(2))
    for layer in (shared, local):
        layer.build((1, 1))

    def function(x):
        with tf.GradientTape() as tape:
            y = shared(x) + local(x)
        tape = hvd.PartialDistributedGradientTape(tape, local_layers=[local] if listed else local)
        return tape.gradient(y, shared.trainable_weights + local.trainable_weights)

    x = np.float32([[world.rank + 1]])
    assert_all_equal(run(mode, function, x), [np.float32([[1.5]]), x / 2])


@eager_and_graphs
@pytest.mark.ranks(3)
def test_a_rank_outside_the_set_keeps_its_gradients(hvd, world, mode, outer_ranks):
    def function(model, tape, loss):
        options = {"compression": hvd.Compression.fp16, "gradient_predivide_factor": 3.0}
        return hvd.DistributedGradientTape(tape, process_set=outer_ranks, **options).gradient(
            loss, model
        )

    ranks, tolerance = ([1], 1e-12) if world.rank == 1 else ([0, 2], 3e-3)
    assert_all_close(run_on_a_batch(mode, function, world.rank), mean_gradients(ranks), tolerance)


def test_the_rest_of_a_tape_is_the_wrapped_ones(hvd, world):
    variable = tf.Variable([world.rank + 1.0])
    with hvd.DistributedGradientTape(tf.GradientTape(persistent=True)) as tape:
        forgotten = variable * 2
        tape.reset()
        with tape.stop_recording():
            unseen = variable * 3
        square = variable * variable
    assert isinstance(tape, tf.GradientTape)
    assert [id(watched) for watched in tape.watched_variables()] == [id(variable)]
    assert tape.gradient(forgotten, variable) is tape.gradient(unseen, variable) is None
    jacobian = tape.jacobian(square, variable, experimental_use_pfor=False)
    assert_all_equal(jacobian, np.float32([[2 * world.rank + 2]]))


@pytest.mark.ranks(1)
def test_bad_arguments(hvd):
    tape, variable = tf.GradientTape(), tf.Variable(1.0)
    cases = {
        "needs op=Average": {"op": hvd.Sum, "gradient_predivide_factor": 2.0},
        "must be a positive number": {"gradient_predivide_factor": 0},
        "groups must be": {"groups": -1},
        "list of lists": {"groups": [variable]},
        "more than once": {"groups": [[variable], [variable]]},
        "must be a ProcessSet": {"process_set": 0},
        "compression must": {"compression": "fp16"},
        "local_layers must be": {"local_layers": [variable]},
        "must be a tf.GradientTape": {"gradtape": None},
        "distributed already": {"gradtape": hvd.DistributedGradientTape(tape)},
    }
    for message, options in cases.items():
        with pytest.raises(ValueError, match=message):
            hvd.PartialDistributedGradientTape(**{"gradtape": tape, **options})
    with pytest.warns(DeprecationWarning, match="num_groups"):
        hvd.DistributedGradientTape(tape, num_groups=2)
