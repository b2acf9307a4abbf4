"""Which nodes of the ranks' graphs match. All values differ, so a mix-up gives a wrong sum."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import hvdlib.tensorflow
from jobs.inside_rank import await_submission
from tensorflow_adapter.modes import assert_all_equal, each_graph, run, v1

pytestmark = [pytest.mark.ranks(2), pytest.mark.usefixtures("hvd")]


def total(tensor, **options):
    return hvdlib.tensorflow.allreduce(tensor, op=hvdlib.Sum, **options)


def traced(function):
    return tf.function(function, autograph=False)


@pytest.fixture
def x(world):
    """Its sum over the ranks is 3."""
    return np.int32(world.rank + 1)


def session_with(threads):
    """A pool of its own; with -1, the calling thread runs the graph."""
    config = v1.ConfigProto(inter_op_parallelism_threads=threads)
    if threads > 0:
        config.session_inter_op_thread_pool.add(num_threads=threads)
    return v1.Session(config=config)


@pytest.mark.parametrize("threads", [1, -1])
@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("backend", ["shm", "mpi"])
def test_opposite_orders_in_a_v1_graph_on_one_thread(world, x, threads, order):
    """Rank 1 insists on an order, and one of the two is the opposite of rank 0's."""
    with tf.Graph().as_default(), session_with(threads) as session:
        sums = {}
        for name in order if world.rank == 1 else "ab":
            with tf.control_dependencies(list(sums.values()) if world.rank == 1 else []):
                sums[name] = total(x * ord(name), name=name)
        assert session.run(sums) == {"a": 3 * ord("a"), "b": 3 * ord("b")}


@each_graph
def test_many_named_nodes_made_in_opposite_orders(world, x, mode):
    numbers = range(100)[:: 1 if world.rank else -1]
    sums = run(mode, lambda x: {n: total(x * n, name=f"n{n}") for n in numbers}, x)
    assert sums == {n: 3 * n for n in numbers}


@pytest.mark.parametrize("name", [None, "same", "any text: é/ #2"])
@each_graph
def test_nodes_with_one_name_match_in_the_order_of_their_making(world, x, mode, name):
    """Rank 1's first node cannot run before its second has."""

    def function(x):
        late = tf.identity(x)
        first, second = total(late, name=name), total(x * 10, name=name)
        if world.rank == 1:
            late.op._add_control_input(second.op)
        return first, second

    assert run(mode, function, x) == (3, 30)


@each_graph
def test_layers_with_default_names_when_one_rank_has_made_more(world, x, mode):
    class Summing(tf.keras.layers.Layer):
        def call(self, inputs):
            return total(inputs)

    layers = [Summing() for _ in range(2 + world.rank)][-2:]
    assert len(set(world.gather(layers[0].name))) == 2
    assert run(mode, lambda x: (layers[0](x), layers[1](x * 10)), x) == (3, 30)


def test_a_function_that_only_one_rank_traces_again(world):
    @traced
    def step(rows):
        with tf.GradientTape() as tape:
            tape.watch(rows)
            loss = total(tf.reduce_sum(rows)) + total(10 * tf.reduce_sum(rows))
        return loss, tape.gradient(loss, rows)[0]

    for count in (1, 2, 3):
        assert_all_equal(
            step(tf.ones(count if world.rank else 1)), (*np.float32([11 + 11 * count, 22]),)
        )
    assert world.gather(step.experimental_get_tracing_count()) == [1, 3]


def test_a_function_that_only_one_rank_traces_and_never_runs(world, x):
    if world.rank == 0:
        traced(total).get_concrete_function(x)
    assert run("function", total, x) == run("eager", total, x) == 3


def test_a_named_node_matches_an_eager_call(world, x):
    assert run(["eager", "function"][world.rank], lambda x: total(x, name="loss"), x) == 3


@each_graph
def test_name_scopes_tell_nodes_apart_unless_they_are_ignored(world, x, mode):
    def function(x):
        sums = {}
        for scope, factor in [("left", 1), ("right", 10)][:: 1 if world.rank else -1]:
            with tf.name_scope(scope):
                sums[scope] = total(x * factor, name="sum")
        with tf.name_scope(["mine", "yours"][world.rank]):
            return sums, total(x * 100, name="sum", ignore_name_scope=True)

    assert run(mode, function, x) == ({"left": 3, "right": 30}, 300)


@pytest.mark.parametrize("scope", ["name_scope", "v1.name_scope", "v1.variable_scope"])
@each_graph
def test_scopes_that_the_program_numbers_in_opposite_orders(world, x, mode, scope):
    enter = getattr(v1 if scope.startswith("v1.") else tf, scope.removeprefix("v1."))

    def function(x):
        results = {}
        for n in range(3)[:: 1 if world.rank else -1]:
            with enter(f"tower_{n}"), tf.name_scope("inner"):
                value = tf.cast(x, tf.float32)
                summed = total(value * 10**n)
            results[n] = summed, tf.gradients(summed, value, [value * (n + 1)])[0]
        return results

    assert run(mode, function, x) == {0: (3, 3), 1: (30, 60), 2: (300, 900)}


@pytest.mark.parametrize("autograph", [False, True])
def test_layers_that_open_a_scope_of_their_default_name(world, x, autograph):
    class Scoped(tf.keras.layers.Layer):
        def call(self, inputs):
            with tf.name_scope(self.name):
                return total(inputs)

    layers = [Scoped() for _ in range(2 + world.rank)][-2:]

    def function(x):
        sums = {}
        for n in (0, 1) if world.rank else (1, 0):
            with tf.name_scope(f"tower_{n}"):
                sums[n] = layers[n](x * 10**n)
        return sums

    assert tf.function(function, autograph=autograph)(tf.constant(x)) == {0: 3, 1: 30}


@each_graph
def test_one_function_called_several_times_within_another(x, mode):
    def function(x):
        inner = traced(lambda x: total(x, name="sum"))
        outer = traced(lambda x: [inner(x), inner(x * 2)])
        return [total(x * 7, name="sum"), *outer(x), *outer(x * 10), inner(x * 100)]

    assert run(mode, function, x) == [21, 3, 6, 30, 60, 300]


def test_functions_called_in_opposite_orders_within_another(world, x):
    def function(x):
        calls = {n: traced(lambda x, n=n: total(x * n, name=f"n{n}")) for n in (1, 10)}
        return {n: calls[n](x) for n in sorted(calls, reverse=world.rank == 1)}

    assert run("function", function, x) == {1: 3, 10: 30}


@pytest.fixture(params=["function", "v1", "v1 control flow"])
def looping_mode(request):
    if request.param == "v1 control flow":
        v1.disable_control_flow_v2()
    yield request.param.split()[0]
    v1.enable_control_flow_v2()


def test_iterations_that_may_run_side_by_side(x, looping_mode):
    def function(x):
        def row(factor):
            return tf.map_fn(total, factor * x * tf.range(8), parallel_iterations=8)

        return tf.map_fn(row, tf.range(6), parallel_iterations=6), row(100)

    table, last = run(looping_mode, function, x)
    assert_all_equal([table, last], [np.int32(3 * np.outer(range(6), range(8))), table[1] * 100])


def test_a_branch_that_is_not_taken_sends_nothing(x, looping_mode):
    def function(x):
        taken = tf.cond(x > 0, lambda: total(x), lambda: total(x * 10))
        return taken, tf.switch_case(taken - 2, [lambda: total(x), lambda: total(x * 100)])

    assert run(looping_mode, function, x) == (3, 300)


def test_a_long_loop_on_the_calling_thread(hvd, x):
    """There each collective resumes the graph from within the one before."""
    with tf.Graph().as_default(), session_with(-1) as session:
        hvd.shutdown()
        hvd.init([int(x) - 1])
        loop = tf.while_loop(lambda i: i < 20_000, lambda i: (total(i) + 1,), (0,))
        assert list(session.run(loop)) == [20_000]


def test_a_node_runs_though_its_result_is_unused_or_looks_known(world):
    @traced
    def function():
        first, _, third = (total(1, name=name) for name in "abc")
        return first + third

    if world.rank == 0:
        assert [function(), function()] == [4, 6]
    else:
        assert [total(step, name=name) for step in (1, 2) for name in "abc"] == [2, 2, 2, 3, 3, 3]


def test_threads_run_functions_in_opposite_orders(world, x):
    steps = {n: traced(lambda n=n: total(x * n, name=f"n{n}")) for n in (1, 10)}
    first, second = sorted(steps, reverse=world.rank == 1)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(steps[first])
        await_submission()
        world.barrier()
        assert (steps[second](), waiting.result()) == (3 * second, 3 * first)
