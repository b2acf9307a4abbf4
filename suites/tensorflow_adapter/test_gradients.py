"""The gradients of the collectives, against Horovod's rules written in NumPy."""

import numpy as np
import pytest
import tensorflow as tf

from collectives.oracle import OPS, everyones, exchanged, numbers, reduced, share
from tensorflow_adapter.modes import assert_all_close, eager_and_graphs, run

pytestmark = pytest.mark.ranks(3)

# "around" puts an eager tape around a tf.function, for which TensorFlow builds a backward function.
each_way = pytest.mark.parametrize("way", ["eager", "function", "shapeless", "v1", "around"])


def gradients(way, function, inputs, incoming):
    """`function` gives a list of tensors, and `incoming` are their gradients."""

    def differentiate(*tensors):
        sources, given = list(tensors[: len(inputs)]), list(tensors[len(inputs) :])
        if way == "v1":
            return tf.gradients(function(*sources), sources, given)
        forward = tf.function(function, autograph=False) if way == "around" else function
        with tf.GradientTape() as tape:
            tape.watch([source for source in sources if source.dtype.is_floating])
            outputs = forward(*sources)
        return tape.gradient(outputs, sources, given)

    return run("eager" if way == "around" else way, differentiate, *inputs, *incoming)


@each_way
def test_allreduce(hvd, world, way):
    xs = [numbers("float64", (2, 3), world.rank)] * len(OPS)
    incoming = everyones("float64", (2, 3), 3, seed=1)

    def function(*tensors):
        scales = {"prescale_factor": 0.5, "postscale_factor": 3.0}
        pairs = zip(tensors, OPS.items(), strict=True)
        return [hvd.allreduce(x, op=op, name=name, **scales) for x, (name, op) in pairs]

    assert_all_close(
        gradients(way, function, xs, [incoming[world.rank]] * len(OPS)),
        [reduced(incoming, op, 0.5, 3.0) for op in OPS.values()],
    )


@each_way
def test_a_group_of_which_each_rank_uses_another_member(hvd, world, way):
    def function(*tensors):
        outputs = hvd.grouped_allreduce([*tensors, tf.constant([1])], op=hvd.Sum)
        return [outputs[world.rank]]

    incoming = everyones("float32", (2,), 3)
    actual = gradients(way, function, [np.ones(2, "float32")] * 3, [incoming[world.rank]])
    assert_all_close(actual, incoming)


@each_way
def test_allgather(hvd, world, way):
    """Rank r gives r rows, and a scalar."""
    rank = world.rank
    rows, scalars = everyones("float64", (3, 2), 3, seed=1), everyones("float64", (3,), 3, seed=2)
    inputs = [np.ones((rank, 2)), np.float64(1)]
    assert_all_close(
        gradients(way, lambda *xs: hvd.grouped_allgather(xs), inputs, [rows[rank], scalars[rank]]),
        [np.split(np.mean(rows, 0), [0, 1])[rank], np.mean(scalars, 0)[rank]],
    )


@each_way
def test_broadcast(hvd, world, way):
    incoming = everyones("float64", (2, 3), 3, seed=1)
    actual = gradients(
        way, lambda x: [hvd.broadcast(x, 1)], [np.ones((2, 3))], [incoming[world.rank]]
    )
    assert_all_close(actual, [np.mean(incoming, 0) * (world.rank == 1)])


@each_way
def test_alltoall(hvd, world, way):
    splits = np.int32([[0, 0, 0], [2, 0, 1], [1, 3, 1]])  # of 6 rows, so some are not sent
    uneven = [numbers("float64", (splits[:, rank].sum(), 2), rank) for rank in range(3)]
    even = everyones("float64", (6, 2), 3, seed=1)

    def function(x, y):
        return [hvd.alltoall(x, splits[world.rank])[0], hvd.alltoall(y)]

    returned = exchanged(uneven, splits.T, world.rank)
    assert_all_close(
        gradients(way, function, [np.ones((6, 2))] * 2, [uneven[world.rank], even[world.rank]]),
        [
            np.pad(returned, [(0, 6 - len(returned)), (0, 0)]),
            exchanged(even, [[2] * 3] * 3, world.rank),
        ],
    )


@each_way
def test_reducescatter(hvd, world, way):
    whole = numbers("float64", (4, 2), 0)

    def function(x, y):
        scales = {"prescale_factor": 0.5, "postscale_factor": 5.0}
        return [hvd.reducescatter(x, op=hvd.Sum, **scales), *hvd.grouped_reducescatter([y])]

    actual = gradients(way, function, [np.ones((4, 2))] * 2, [share(whole, world.rank, 3)] * 2)
    assert_all_close(actual, [whole * 2.5 * 3, whole])


@each_way
def test_within_a_process_set(hvd, world, way, outer_ranks):
    within, index = {"process_set": outer_ranks}, world.rank // 2
    incoming = everyones("float64", (2,), 2)

    def function(a, b, c):
        scattered = hvd.reducescatter(c, op=hvd.Sum, **within)
        return [hvd.allgather(a, **within), hvd.broadcast(b, 2, **within), scattered]

    if world.rank != 1:
        mean = np.mean(incoming, 0)
        assert_all_close(
            gradients(way, function, list(map(np.ones, (1, 2, 4))), [incoming[index]] * 3),
            [mean[index : index + 1], mean * index, np.concatenate(incoming) * 2],
        )


@each_way
def test_through_indexed_slices_and_a_sparse_incoming_gradient(hvd, world, way):
    def function(values, table):
        slices = hvd.allreduce(tf.IndexedSlices(values, tf.constant([0]), tf.constant([1, 1])))
        return [slices.values, tf.gather(hvd.allreduce(table, op=hvd.Sum), [world.rank])]

    inputs = [np.ones((1, 1)), np.ones(4)]
    incoming = [np.float64([[3], [6], [9]]), np.float64([world.rank + 1])]
    assert_all_close(
        gradients(way, function, inputs, incoming),
        [np.float64([[world.rank + 1]]), np.float64([1, 2, 3, 0])],
    )


@eager_and_graphs
def test_second_derivatives(hvd, world, mode):
    """Every rank's loss is the cube of the sum s, so the gradient is 3 N s²."""

    def function(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                loss = hvd.allreduce(x, op=hvd.Sum) ** 3
            first = inner.gradient(loss, x)
        return first, outer.gradient(first, x)

    total = np.float64(6)
    assert_all_close(run(mode, function, world.rank + 1.0), (9 * total**2, 3 * 18 * total))


@pytest.mark.parametrize("way", ["function", "v1", "around"])
def test_through_loops_and_branches(hvd, world, way):
    def function(x):
        def body(i, x):
            return i + 1, tf.cond(i > 0, lambda: hvd.allreduce(x, op=hvd.Sum), lambda: x * 2)

        return [tf.while_loop(lambda i, _: i < 3, body, (0, x))[1]]

    actual = gradients(way, function, [np.float64(1)], [np.float64(world.rank + 1)])
    assert_all_close(actual, [np.float64(6 * 3 * 2)])
