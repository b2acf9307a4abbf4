"""A graph reads the job when it runs, so one that was traced in another job, or none, is right."""

import numpy as np
import pytest
import tensorflow as tf

from tensorflow_adapter import training
from tensorflow_adapter.modes import assert_all_close, each_graph, v1
from tensorflow_adapter.training import START, batch, joined, reference_gradients

pytestmark = pytest.mark.ranks(2)


@pytest.fixture
def frozen():
    """Traces `function(model)` once, and gives a callable that runs it."""
    sessions = []

    def freeze(mode, function):
        if mode == "function":
            model = training.variables()
            return tf.function(lambda: function(model), autograph=False).get_concrete_function()
        with tf.Graph().as_default():
            outputs = function(training.variables())
            sessions.append(session := v1.Session())
            session.run(v1.global_variables_initializer())
        return lambda: session.run(outputs)

    yield freeze
    for session in sessions:
        session.close()


@each_graph
@pytest.mark.parametrize("traced", ["before init", "at size 1"])
def test_every_size_is_read_when_the_graph_runs(hvd, world, frozen, mode, traced):
    def function(model):
        x = tf.fill([2], world.rank + 1.0)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            loss = training.loss(model, *batch(world.rank))
            moved = [hvd.allreduce(x), hvd.allgather(x), hvd.reducescatter(x, op=hvd.Sum)]
        through = [tape.gradient(y, x) for y in moved]
        tape = hvd.DistributedGradientTape(tape)
        tape.register_local_source(model[2])
        gradients = list(map(tf.convert_to_tensor, tape.gradient(loss, model)))
        return [hvd.size_op(), hvd.rank_op()], moved, through, gradients

    def expected(ranks):
        size, values = len(ranks), np.add(ranks, 1)
        moved = [[values.mean()] * 2, values.repeat(2), [values.sum()] * (2 // size)]
        shared = reference_gradients(START, *joined(ranks))[:2]
        own = reference_gradients(START, *batch(world.rank))[2] / size
        through = [np.ones(2), np.ones(2), np.full(2, size)]
        return [size, ranks.index(world.rank)], list(map(np.array, moved)), through, [*shared, own]

    hvd.shutdown()
    if traced == "at size 1":
        hvd.init([world.rank])
    step = frozen(mode, function)
    for ranks in ([world.rank], [0, 1], [world.rank]):
        hvd.shutdown()
        hvd.init(ranks)
        assert_all_close(step(), expected(ranks))


@each_graph
def test_a_graph_finds_its_process_set_by_the_ranks(hvd, world, frozen, mode):
    """After the second init, the set's id stands for another."""
    second = hvd.add_process_set([1])
    step = frozen(mode, lambda _: hvd.allgather([world.rank], process_set=second))
    hvd.shutdown()
    hvd.init(process_sets=[[0]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="not registered"):
        step()
    with pytest.raises(tf.errors.InvalidArgumentError, match="earlier init"):
        hvd.allgather([0], process_set=second)
    hvd.add_process_set([1])
    if world.rank == 1:
        assert list(step()) == [1]
    hvd.shutdown()


@pytest.mark.parametrize("where", ["directly", "in a callee", "in a branch"])
def test_a_function_that_has_read_a_number_is_traced_again_when_that_changes(hvd, world, where):
    traces = []

    def read():
        traces.append(None)
        return tf.constant([hvd.size(), hvd.global_process_set.rank()])

    inner = {
        "directly": read,
        "in a callee": tf.function(read, autograph=False),
        "in a branch": lambda: tf.cond(hvd.size_op() > 0, read, read),
    }[where]
    function = tf.function(lambda: inner(), autograph=False)
    for ranks, changed in [([0, 1], True), ([0, 1], False), ([world.rank], True), ([0, 1], True)]:
        traces.clear()
        hvd.shutdown()
        hvd.init(ranks)
        assert list(function()) == [len(ranks), ranks.index(world.rank)]
        assert bool(traces) == changed


def test_a_concrete_function_refuses_to_run_with_an_old_number(hvd, world, frozen):
    step = frozen("function", lambda _: hvd.allreduce(1.0, op=hvd.Sum) / hvd.size())
    assert step() == 1
    hvd.shutdown()
    hvd.init([world.rank])
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"size\(\) was 2, and now it is 1"):
        step()


def test_the_object_functions_refuse_to_be_traced(hvd, world):
    for function in (hvd.broadcast_object, hvd.allgather_object):
        with pytest.raises(RuntimeError, match="only when that is traced"):
            tf.function(function, autograph=False)(1)

    @tf.function(autograph=False)
    def once():
        with tf.init_scope():
            return hvd.broadcast_object(world.rank, 1)

    assert once() == 1
