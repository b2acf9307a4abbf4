"""What is matched by position must not be mixed up when the ranks' orders differ."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import hvdlib.tensorflow
from hvdlib.tensorflow._checks import comparison
from tensorflow_adapter.modes import assert_all_equal, each_graph, eager_and_graphs, run, v1

pytestmark = [pytest.mark.ranks(2), pytest.mark.usefixtures("hvd")]
FACTORS = {"a": 1, "b": 10}
SUMS = {"a": 3, "b": 30}


def total(tensor, **options):
    return hvdlib.tensorflow.allreduce(tensor, op=hvdlib.Sum, **options)


def traced(function):
    return tf.function(function, autograph=False)


def refused(cause):
    return pytest.raises(tf.errors.FailedPreconditionError, match=cause)


class Summing(tf.keras.layers.Layer):
    def call(self, inputs):
        return total(inputs)


# Each takes the keys in this rank's order and a tensor for each, and gives a sum for each.


def over_keys(keys, given):
    sums = {}
    for key in keys:
        sums[key] = total(given["a"] * FACTORS[key])
    return sums


def over_items_with_one_name(keys, given):
    items = {key: given["a"] * FACTORS[key] for key in keys}
    return {key: total(value, name="metric") for _, (key, value) in enumerate(items.items())}


def over_numbers(keys, given):
    sums = [total(given["a"] * factor) for factor in map(FACTORS.get, keys)]
    return dict(zip(keys, sums, strict=True))


def over_values(keys, given):
    constants = {key: tf.constant(FACTORS[key] * (hvdlib.rank() + 1)) for key in keys}
    return dict(zip(keys, [total(value) for value in constants.values()], strict=True))


def written_twice(keys, given):
    if keys == "ab":
        a = total(hvdlib.rank() + 1)
        b = total(10 * hvdlib.rank() + 10)
    else:
        b = total(10 * hvdlib.rank() + 10)
        a = total(hvdlib.rank() + 1)
    return {"a": a, "b": b}


def mapped(keys, given):
    return dict(zip(keys, map(total, map(given.get, keys)), strict=True))


def over_functions(keys, given):
    def first():
        return total(given["a"])

    def second():
        return total(given["a"] * 10)

    calls = map({"a": first, "b": second}.get, keys)
    return dict(zip(keys, [call() for call in calls], strict=True))


def numbered_layers(keys, given, names=("block_1", "block_2")):
    layers = {key: Summing(name=name) for key, name in zip("ab", names, strict=True)}
    sums = map(lambda key: layers[key](given["a"] * FACTORS[key]), keys)  # noqa: C417
    return dict(zip(keys, sums, strict=True))


def default_layers(keys, given):
    for _ in range(hvdlib.rank()):
        Summing()
    return numbered_layers(keys, given, (None, None))


def beside_a_line_of_the_ranks_own(keys, given):
    if hvdlib.rank() == 0:  # noqa: SIM108
        own = total(given["a"])
    else:
        own = total(given["a"] + 0)
    return {key: value + own - 3 for key, value in over_functions(keys, given).items()}


def by_position(keys, given):
    values = [given["a"] * FACTORS[key] for key in keys]
    return dict(zip(keys, [total(values[i]) for i in range(2)], strict=True))


def calls_in_scopes(keys, given):
    function = traced(total)

    def call(key):
        with tf.name_scope(key):
            return function(given["a"] * FACTORS[key])

    first, second = map(call, keys)
    return dict(zip(keys, (first, second), strict=True))


def calls_in_a_loop(keys, given):
    function = traced(lambda x: total(x, name="sum"))
    return {key: function(given[key]) for key in keys}


def branches_in_a_loop(keys, given):
    return {k: tf.cond(given[k] > 0, lambda k=k: total(given[k]), lambda: 0) for k in keys}


def within_a_callee(keys, given):
    return traced(lambda: over_keys(keys, given))()


IN_ANY_GRAPH = [
    *(over_keys, over_items_with_one_name, over_numbers, over_values, mapped, over_functions),
    written_twice,
    *(numbered_layers, default_layers, beside_a_line_of_the_ranks_own, within_a_callee),
]
IN_FUNCTIONS = [by_position, calls_in_scopes, calls_in_a_loop, branches_in_a_loop]


@pytest.mark.parametrize(
    ("mode", "program"),
    [("function", program) for program in IN_ANY_GRAPH + IN_FUNCTIONS]
    + [("v1", program) for program in IN_ANY_GRAPH + IN_FUNCTIONS[1:]],
)
def test_collectives_traced_in_different_orders(world, mode, program):
    def sums(keys):
        own = np.int32(world.rank + 1)
        return run(mode, lambda a, b: program(keys, {"a": a, "b": b}), own, own * np.int32(10))

    assert sums("ab") == sums("ba") == SUMS
    if (mode, program) == ("v1", calls_in_scopes):  # there the scope is part of the key
        assert sums(["ab", "ba"][world.rank]) == SUMS
        return
    with refused("traced in the order .* give each a name of its own"):
        sums(["ab", "ba"][world.rank])
    assert sums("ab") == SUMS


def test_a_trait_that_one_rank_has_does_not_hide_a_common_one(world):
    """About one in 64 of them has the common trait's entry in any one table."""
    for number in range(500):
        own = {f"own {number}": ["x", "y"]} if world.rank == 0 else {}
        common = {f"common {number}": ["ab", "ba"][world.rank]}
        order = comparison.summarise(common | own, [], "two", "")
        with refused("this rank has two"):
            comparison.verify(order, "two", [], [])


def test_the_error_shows_each_ranks_order_under_autograph(world):
    @tf.function
    def function(x):
        summed = 0
        for key, factor in sorted(FACTORS.items(), reverse=world.rank == 1):
            summed += ord(key) * total(x * float(factor), name="term")
        return summed

    with refused(r"(?s)rank 0: .* order 'a', 'b' .*test_order.py.*rank 1: .* order 'b', 'a'"):
        function(tf.constant(1.0))


@pytest.mark.ranks(3)
def test_two_ranks_that_differ_are_found_whatever_a_third_does(world):
    def function(x):
        return [total(x) for _ in ["ab", "cd", "ba"][world.rank]]

    with refused("traced in the order"):
        run("function", function, 1)


@pytest.mark.parametrize("check", ["lenient", "strict"])
def test_the_setting_of_the_check(hvd, start, world, check):
    hvd.shutdown()
    start(check=check)
    keys = ["ab", "ba" if check == "lenient" else "cd"][world.rank]
    assert run("function", lambda x: [total(x) for _ in keys], 1) == [2, 2]


@each_graph
def test_what_ranks_may_do_differently(hvd, world, mode):
    rank, ranks = world.rank, range(world.size)
    layers = [Summing() for _ in range(2 + rank)][-2:]
    unordered = {key: Summing() for key in ["ab", "ba"][rank]}

    def branches(x, y):
        if rank == 0:
            return total(x), total(y)
        return total(y * 2), total(x * 2 + y)

    def exchange(x, y):
        if rank == 0:
            mine, theirs = total(x), total(tf.zeros_like(x))
        else:
            theirs, mine = total(tf.zeros_like(x)), total(x)
        return mine, theirs

    def masked(x, y):
        if rank == 0:
            mine = total(x)
            theirs = total(x * 0)
        else:
            theirs = total(x * 0)
            mine = total(x)
        return mine, theirs

    def rotated(x, y):
        sums = [total(part) for part in tf.unstack(tf.stack([x, y]))]
        return sums[rank], sums[1 - rank]

    programs = [
        (branches, (41, 34)),
        (exchange, (rank + 1, 2 - rank)),
        (masked, (rank + 1, 2 - rank)),
        (rotated, [(3, 30), (30, 3)][rank]),
        (lambda x, y: [total(x * int(r == rank)) for r in ranks], [1, 2]),
        (lambda x, y: [total(x * n) for n in range(rank, rank + 2)], [2, 5]),
        (lambda x, y: [hvd.broadcast(x if r == rank else y, r) for r in ranks], [1, 2]),
        (lambda x, y: (layers[0](x), layers[1](y), layers[0](-x)), (3, 30, -3)),
        (lambda x, y: [unordered[key](x * FACTORS[key]) for key in "ab"], [3, 30]),
    ]
    for program, expected in programs:
        assert run(mode, program, np.int32(rank + 1), np.int32(10 * rank + 10)) == expected


@pytest.mark.parametrize("nested", [False, True])
def test_a_rank_that_traces_fewer_nodes_and_joins(hvd, world, nested):
    def function(x):
        sums = [total(x) for _ in range(1 + 2 * world.rank)]
        (traced(hvd.join) if nested else hvd.join)()
        return sums

    assert run("function", function, 1) == [[2], [2, 1, 1]][world.rank]


def test_a_branch_that_one_rank_has_and_never_takes(world):
    def function(x):
        if world.rank == 0:
            x = tf.cond(x < 0, lambda: total(x), lambda: x)
        return total(x)

    assert run("function", function, 1) == 2


def test_one_rank_alone_runs_a_function_without_taking_its_branches(world):
    @traced
    def function(x, training):
        for _ in range(2):
            x = tf.cond(training, lambda x=x: total(x), lambda x=x: x)
        return x

    for training in [False] * world.rank + [True]:
        assert function(tf.constant(1), tf.constant(training)) == (4 if training else 1)


def variables_of(kind, rank):
    """By key. Rank 1 has made more than its peer, and named ones in the opposite order."""
    if kind == "named":
        return {key: tf.Variable([0.0], name=key) for key in ["ab", "ba"][rank]}
    if kind == "unnamed":
        return dict(zip("ab", [tf.Variable([0.0]) for _ in range(2 + rank)][-2:], strict=True))
    layers = [tf.keras.layers.Dense(1) for _ in range(2 + rank)][-2:]
    for layer in layers:
        layer.build((1, 1))
    return {key: layer.bias for key, layer in zip("ab", layers, strict=True)}


@pytest.mark.parametrize(
    ("mode", "kind"),
    [(mode, kind) for mode in ("eager", "function", "v1") for kind in ("named", "unnamed")]
    + [("eager", "keras"), ("function", "keras")],
)
def test_gradients_of_variables_listed_in_different_orders(hvd, world, mode, kind):
    def gradients(keys):
        made = variables_of(kind, world.rank)

        def function(x):
            model = variables_of(kind, world.rank) if mode == "v1" else made
            with tf.GradientTape() as tape:
                loss = x * (model["a"] + 10 * model["b"])
            listed = hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(
                loss, [model[key] for key in keys]
            )
            return dict(zip(keys, listed, strict=True))

        return run(mode, function, np.float32(world.rank + 1))

    assert gradients("ab") == gradients("ba") == SUMS
    with refused("variables of equal shapes in the order .* must list them in one order"):
        gradients(["ab", "ba"][world.rank])


def test_an_eager_tape_matches_a_traced_one_and_a_dict_names_its_variables(hvd, world):
    listed = variables_of("unnamed", world.rank)
    keyed = {key: tf.Variable([0.0]) for key in ["ab", "ba"][world.rank]}

    def function(x):
        with hvd.DistributedGradientTape(tf.GradientTape(persistent=True), op=hvd.Sum) as tape:
            loss = x * sum(model["a"] + 10 * model["b"] for model in (listed, keyed))
        return tape.gradient(loss, keyed if is_keyed else list(listed.values()))

    for is_keyed in (False, True):
        result = run(["eager", "function"][world.rank], function, np.float32(world.rank + 1))
        assert result == (SUMS if is_keyed else [3, 30])


@eager_and_graphs
def test_a_broadcast_of_variables_in_different_orders_changes_none(hvd, world, mode):
    def make():
        return [tf.Variable(10.0 * world.rank + n) for n in range(2)]

    def broadcast(variables):
        return hvd.broadcast_(variables[:: 1 if world.rank else -1], 0)

    made = make()
    with refused("variables of equal shapes in the order"):
        run(mode, lambda: broadcast(make() if mode == "v1" else made))
    assert [variable.numpy() for variable in made] == [10 * world.rank, 10 * world.rank + 1]


def test_a_v1_optimizer_with_variables_in_different_orders(hvd, world):
    with tf.Graph().as_default(), v1.Session() as session:
        model = [v1.get_variable(key, initializer=0.0) for key in ["ab", "ba"][world.rank]]
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))
        update = optimizer.minimize(sum(model))
        session.run(v1.global_variables_initializer())
        with refused("variables of equal shapes in the order a, b"):
            session.run(update)
        assert_all_equal(session.run(model), list(np.zeros(2, "float32")))


def in_turns(kind, jobs, order):
    """Starts a thread for each job, in one order on all ranks, and lets them run in `order`."""
    turns, outcomes = {key: threading.Event() for key in (*jobs, "end")}, {}

    def work(key):
        turns[key].wait()
        try:
            outcomes[key] = int(jobs[key]())
        except Exception as error:
            outcomes[key] = error
        turns[[*order, "end"][order.index(key) + 1]].set()

    turns[order[0]].set()
    with ThreadPoolExecutor(2) as pool:
        for key in jobs:
            if kind == "pool":
                pool.submit(work, key)
            elif kind == "main" and key == "b":
                work(key)
            else:
                threading.Thread(target=work, args=[key]).start()
        turns["end"].wait()
    return outcomes


@pytest.mark.parametrize(
    ("kind", "functions"), [("threads", 2), ("threads", 1), ("main", 2), ("main", 1), ("pool", 2)]
)
@pytest.mark.parametrize("orders", [("ab", "ab"), ("ba", "ba"), ("ab", "ba")], ids="-".join)
def test_threads_that_run_functions_with_one_key(world, kind, functions, orders):
    x = tf.constant(world.rank + 1)

    @traced
    def first(x):
        return total(x)

    @traced
    def second(x):
        return total(x)

    jobs = {"a": lambda: first(x), "b": lambda: [first, second][functions - 1](x * 10)}
    outcomes = in_turns(kind, jobs, orders[world.rank])
    if orders[0] == orders[1]:
        assert outcomes == SUMS
    else:
        error = outcomes[orders[world.rank][1]]
        assert isinstance(error, tf.errors.FailedPreconditionError)
        assert "order in which threads run functions" in error.message
