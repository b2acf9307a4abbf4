"""Broadcasting variables and objects."""

import numpy as np
import pytest
import tensorflow as tf

from collectives.oracle import numbers
from tensorflow_adapter.modes import assert_all_equal, v1

pytestmark = pytest.mark.ranks(3)


def values_of(rank):
    kinds = [
        ("float32", (2, 3)),
        ("int64", ()),
        ("bool", (9,)),
        ("bfloat16", (2,)),
        ("int16", (0,)),
    ]
    return [numbers(dtype, shape, rank) for dtype, shape in kinds]


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("function", ["broadcast_variables", "broadcast_"])
def test_variables(hvd, world, traced, function):
    variables = [*map(tf.Variable, values_of(world.rank)), tf.keras.Variable(float(world.rank))]

    def call():
        result = getattr(hvd, function)(iter(variables), 1)
        assert isinstance(result, tf.Operation) == (traced and function == "broadcast_variables")
        result = None if isinstance(result, tf.Operation) else result
        return result, [tf.identity(variable) for variable in variables]

    result, read_afterwards = (tf.function(call, autograph=False) if traced else call)()
    expected = [*values_of(1), np.float32(1)]
    assert_all_equal([variable.numpy() for variable in variables], expected)
    assert_all_equal(read_afterwards, expected)
    assert_all_equal(result, expected if function == "broadcast_" else None)


@pytest.mark.parametrize("how", ["list", "in place", "values", "global", "hook"])
def test_variables_of_both_kinds_in_a_v1_graph(hvd, world, how):
    with tf.Graph().as_default():
        values = enumerate(values_of(world.rank))
        variables = [v1.Variable(value, use_resource=i % 2 == 0) for i, value in values]
        op = {
            "list": lambda: hvd.broadcast_variables(variables, 2),
            "in place": lambda: hvd.broadcast_variables(variables, 2, inplace=True),
            "values": lambda: hvd.broadcast_(variables, 2),
            "global": lambda: hvd.broadcast_global_variables(2),
            "hook": tf.no_op,
        }[how]()
        hooks = [hvd.BroadcastGlobalVariablesHook(2)] if how == "hook" else []
        with v1.train.MonitoredSession(hooks=hooks) as session:
            assert_all_equal(session.run(op), values_of(2) if how == "values" else None)
            assert_all_equal(session.run(variables), values_of(2))


def test_within_a_process_set(hvd, world, outer_ranks):
    if world.rank != 1:
        variable = tf.Variable(world.rank)
        hvd.broadcast_variables([variable], 2, outer_ranks)
        assert variable.numpy() == hvd.broadcast_object(world.rank, 2, process_set=outer_ranks) == 2
        assert hvd.allgather_object(world.rank, process_set=outer_ranks) == [0, 2]


def test_objects_eagerly_and_in_a_v1_graph(hvd, world):
    objects = [None, {"step": 7}, "text"]
    assert hvd.broadcast_object(objects[world.rank], 1) == objects[1]
    assert hvd.allgather_object(objects[world.rank]) == objects
    with tf.Graph().as_default(), v1.Session() as session:
        from_last = hvd.broadcast_object_fn(2, session)
        assert [from_last(objects[world.rank]), from_last(world.rank)] == ["text", 2]
        assert hvd.allgather_object(objects[world.rank], session, "named") == objects


@pytest.mark.ranks(1)
def test_bad_arguments(hvd):
    assert hvd.broadcast_variables([], 0) is None
    with pytest.raises(RuntimeError, match="use broadcast_variables"):
        hvd.broadcast_global_variables(0)
    with pytest.raises(ValueError, match="only variables"):
        hvd.broadcast_([tf.constant(1)], 0)
    with pytest.raises(ValueError, match="list of tensors"):
        hvd.broadcast_(tf.Variable([1, 2]), 0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="root_rank"):
        hvd.broadcast_object(1, 3)
