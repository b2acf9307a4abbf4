"""Eager calls on the fast path and off it."""

import sys

import numpy as np
import pytest
import tensorflow as tf

from collectives.oracle import assert_equal, everyones, reduced, share

pytestmark = pytest.mark.ranks(2)


def calls(hvd, inputs):
    """Each collective as a function of one tensor, and its result."""
    rank, total = hvd.rank(), reduced(inputs, hvd.Sum, 2, 0.25)
    how = {"op": hvd.Sum, "prescale_factor": 2, "postscale_factor": 0.25}
    return [
        (lambda x: hvd.allreduce(x, **how), total),
        (lambda x: hvd.reducescatter(x, name="part", **how), share(total, rank, 2)),
        (hvd.allgather, np.concatenate(inputs)),
        (hvd.alltoall, np.concatenate([share(array, rank, 2) for array in inputs])),
        (lambda x: hvd.broadcast(x, 1), inputs[1]),
    ]


def test_only_a_tape_or_a_variable_needs_the_core(hvd):
    def uses_core(function, tensor):
        names = []
        sys.setprofile(lambda frame, *_: names.append(frame.f_code.co_qualname))
        function(tensor)
        sys.setprofile(None)
        return "Caller.call" in names

    inputs = everyones("float32", (4, 3), 2)
    own = tf.constant(inputs[hvd.rank()])
    for function, _ in calls(hvd, inputs):
        assert not uses_core(function, own)
        assert uses_core(function, tf.Variable(own))
        with tf.GradientTape():
            assert uses_core(function, own)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int64"])
def test_ranks_may_take_different_paths(hvd, dtype):
    inputs = everyones(dtype, (4, 3), 2)
    own = [tf.constant, np.asarray][hvd.rank()](inputs[hvd.rank()])
    for function, expected in calls(hvd, inputs):
        assert_equal(function(own).numpy(), expected)


def test_large_results_keep_their_values(hvd):
    """TensorFlow takes their memory over, and later results must not get it again."""
    kept = []
    for seed in range(3):
        inputs = everyones("float32", (1 << 21,), 2, seed)
        own = tf.constant(inputs[hvd.rank()])
        for function, expected in calls(hvd, inputs):
            function(own)
            kept.append((function(own), expected))
        variable = tf.Variable(kept[-1][0])
        variable.assign_add(tf.ones_like(own))
        assert_equal(own.numpy(), inputs[hvd.rank()])
    for result, expected in kept:
        assert_equal(result.numpy(), expected)


def test_a_graph_captures_an_eager_tensor_and_communicates_on_each_run(hvd):
    own = tf.constant([float(hvd.rank())])
    function = tf.function(lambda: hvd.allreduce(own)).get_concrete_function()
    assert "HvdlibAllreduce" in {operation.type for operation in function.graph.get_operations()}
    assert function().numpy().tolist() == [0.5]
