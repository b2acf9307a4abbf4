"""Each failure has the type that it has in Horovod, eagerly and in graphs."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import errors

import hvdlib.tensorflow as hvd
from jobs.inside_rank import await_submission, next_line
from tensorflow_adapter.modes import each_graph, eager_and_graphs, run

pytestmark = pytest.mark.ranks(2)
in_a_job = pytest.mark.usefixtures("hvd")
ROWS = np.ones((4, 2), "float32")


def assert_usable(mode):
    assert run(mode, lambda x: hvd.allreduce(x, op=hvd.Sum), 1) == 2


def slices(x):
    return tf.IndexedSlices(x, tf.range(4))


DISAGREEMENTS = {
    "shape": lambda x, rank: hvd.allreduce(x[rank:], name="n"),
    "dtype": lambda x, rank: hvd.allgather(tf.cast(x, ["int32", "float32"][rank]), name="n"),
    "collective": lambda x, rank: [hvd.allreduce, hvd.allgather][rank](x, name="n"),
    "op": lambda x, rank: hvd.allreduce(x, op=[hvd.Min, hvd.Max][rank], name="n"),
    "scale": lambda x, rank: hvd.reducescatter(x, prescale_factor=rank + 1, name="n"),
    "root": lambda x, rank: hvd.broadcast(x, rank, name="n"),
    "number": lambda x, rank: hvd.grouped_allreduce([x] * (rank + 1), name="n"),
}


@in_a_job
@eager_and_graphs
def test_ranks_disagree(world, mode):
    for topic, call in DISAGREEMENTS.items():
        with pytest.raises(errors.FailedPreconditionError, match=f"disagree on the .*{topic}"):
            run(mode, lambda x, call=call: call(x, world.rank), ROWS)
    assert_usable(mode)


@in_a_job
@pytest.mark.parametrize("mode", ["eager", "function", "autograph", "v1"])
def test_a_message_gives_the_programs_line(world, mode):
    def function(x):
        return hvd.allreduce(x)

    line = f"test_errors.py:{function.__code__.co_firstlineno + 1}"
    call = tf.function(function) if mode == "autograph" else lambda x: run(mode, function, x)
    with pytest.raises(errors.FailedPreconditionError) as raised:
        call(ROWS[world.rank :])
    assert re.search(rf"rank 1: .*float32\[3, 2\].* at \S*{line}", raised.value.message)


INVALID = {
    "root_rank must be one of": lambda x: hvd.broadcast(x, 2),
    "cannot divide 3 rows": lambda x: hvd.alltoall(x[1:]),
    "splits must hold 2 counts": lambda x: hvd.alltoall(x, [1, 1, 1]),
    "none negative": lambda x: hvd.alltoall(x, [-1, 1]),
    "at most the 4 rows": lambda x: hvd.alltoall(x, [3, 2]),
    "add up to at most": lambda x: hvd.alltoall(x, np.int64([2**32, 1])),
    "splits must": lambda x: hvd.alltoall(x, [[1, 1]]),
    "alltoall splits the first dimension": lambda x: hvd.alltoall(x[0, 0]),
    "reducescatter splits the first dimension": lambda x: hvd.reducescatter(x[0, 0]),
    "bool": lambda x: hvd.allreduce(x > 0),
    "finite": lambda x: hvd.allreduce(x, prescale_factor=float("inf")),
    "no process set has the id 5": lambda x: hvd.size_op(5),
    "is not registered": lambda x: hvd.allreduce(x, process_set=hvd.ProcessSet([0])),
}


@in_a_job
@eager_and_graphs
def test_invalid_arguments(mode):
    for message, call in INVALID.items():
        with pytest.raises(errors.InvalidArgumentError, match=message):
            run(mode, call, ROWS)
    assert_usable(mode)


REFUSED = [
    (ValueError, "not both", lambda x: hvd.allreduce(x, average=True, op=hvd.Sum)),
    (ValueError, "did you mean name='loss'", lambda x: hvd.allreduce(x, "loss")),
    (ValueError, "op must be", lambda x: hvd.allreduce(x, op=6)),
    (ValueError, "root_rank must be a Python integer", lambda x: hvd.broadcast(x, 0.5)),
    (ValueError, "list of tensors", lambda x: hvd.grouped_allreduce(x)),
    (ValueError, "must be a ProcessSet", lambda x: hvd.allgather(x, process_set=[0, 1])),
    (TypeError, "not string", lambda x: hvd.allgather(tf.constant(["a"]))),
    (TypeError, "SparseTensor", lambda x: hvd.allreduce(tf.sparse.from_dense(x))),
    (TypeError, "splits must be integers", lambda x: hvd.alltoall(x, [2.0, 2.0])),
    (TypeError, "name must be a string", lambda x: hvd.allgather(x, name=3)),
    (TypeError, "prescale_factor must be", lambda x: hvd.allreduce(x, prescale_factor="2")),
    (NotImplementedError, "IndexedSlices", lambda x: hvd.allreduce(slices(x), op=hvd.Max)),
    (NotImplementedError, "scale", lambda x: hvd.allreduce(slices(x), postscale_factor=2)),
    (errors.AbortedError, "not Adasum", lambda x: hvd.reducescatter(x, op=hvd.Adasum)),
]


@in_a_job
@eager_and_graphs
def test_calls_that_are_refused_at_once(mode):
    for kind, message, call in REFUSED:
        with pytest.raises(kind, match=message):
            run(mode, call, ROWS)
    assert_usable(mode)


@in_a_job
@pytest.mark.ranks(3)
@eager_and_graphs
def test_outside_the_set_and_adasum_on_other_sizes(world, mode, outer_ranks):
    if world.rank == 1:
        with pytest.raises(errors.InvalidArgumentError, match="rank 1 is not in the process set"):
            run(mode, lambda x: hvd.allgather(x, process_set=outer_ranks), ROWS)
    else:
        with pytest.raises(errors.InvalidArgumentError, match="root_rank"):
            run(mode, lambda x: hvd.broadcast(x, 1, process_set=outer_ranks), ROWS)
    for options in ({}, {"process_set": outer_ranks}):
        with pytest.raises(NotImplementedError, match="power of two"):
            run(mode, lambda x, how=options: hvd.allreduce(x, op=hvd.Adasum, **how), ROWS)


@in_a_job
def test_an_eager_call_that_one_rank_had_refused_is_not_matched_with_its_next(world):
    if world.rank == 0:
        with pytest.raises(TypeError):
            hvd.allreduce("text")
        line = next_line()
        call = lambda: hvd.allreduce(1.0)  # noqa: E731
    else:
        line = next_line()
        call = lambda: hvd.allreduce(2.0)  # noqa: E731
    with pytest.raises(errors.FailedPreconditionError, match=line):
        call()


@eager_and_graphs
@pytest.mark.ranks(1)
def test_before_init(mode):
    calls = [hvd.allreduce, hvd.allgather, hvd.alltoall, lambda _: hvd.join()]
    for call in [*calls, lambda _: hvd.size_op(), lambda _: hvd.rank_op()]:
        with pytest.raises(errors.FailedPreconditionError, match=r"call init\(\)"):
            run(mode, call, ROWS)
    assert run(mode, hvd.process_set_included_op) == -1
    with pytest.raises(errors.FailedPreconditionError, match=r"call init\(\)"):
        hvd.broadcast_object(1)


@in_a_job
@eager_and_graphs
def test_a_name_that_is_in_flight(world, mode):
    def call():
        return run(mode, lambda x: hvd.allreduce(x, name="busy"), 1.0)

    with ThreadPoolExecutor() as pool:
        if world.rank == 0:
            waiting = pool.submit(call)
            await_submission()
            with pytest.raises(errors.InvalidArgumentError, match="already in flight"):
                call()
        world.barrier()
        assert (waiting.result() if world.rank == 0 else call()) == 1


@in_a_job
@eager_and_graphs
@pytest.mark.parametrize("backend", ["shm", "mpi"])
def test_shutdown_ends_the_wait_on_its_own_rank_and_on_the_peer(world, mode):
    def wait(name):
        return run(mode, lambda x: hvd.allreduce(x, name=name), 1.0)

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(wait, ["mine", "yours"][world.rank])
        await_submission()
        world.barrier()
        if world.rank == 0:
            hvd.shutdown()
        with pytest.raises(errors.UnknownError, match=r"rank \(?0\)? shut down"):
            waiting.result()
    hvd.shutdown()
    hvd.init()
    assert_usable(mode)


@each_graph
def test_graphs_that_wait_for_each_other(start, world, mode):
    start(deadlock_time_seconds=0.3)
    with pytest.raises(errors.UnknownError, match=r"(?s)'mine'.*'yours'"):
        run(mode, lambda x: hvd.allreduce(x, name=["mine", "yours"][world.rank]), 1.0)


MISPLACED = [
    lambda x: hvd.allreduce(x, hvd.Sum),
    lambda x: hvd.allreduce(x, None, hvd.Sum),
    lambda x: hvd.grouped_allreduce([x], hvd.Average),
    lambda x: hvd.reducescatter(x, hvd.Sum),
    lambda x: hvd.grouped_reducescatter([x], hvd.Sum),
    lambda x: hvd.DistributedGradientTape(tf.GradientTape(), hvd.Sum),
    lambda x: hvd.PartialDistributedGradientTape(tf.GradientTape(), hvd.Compression.fp16),
    lambda x: hvd.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer(), hvd.Sum),
]


@in_a_job
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_an_op_in_the_place_of_another_parameter_is_refused(mode):
    for call in MISPLACED:
        with pytest.raises(ValueError, match=r"by keyword, as in op=hvd.Sum"):
            run(mode, call, ROWS)
    with pytest.raises(ValueError, match="list of tensors"):
        run(mode, lambda x: hvd.grouped_allreduce({0: x}), ROWS)
    with pytest.raises(ValueError, match="splits must be"):
        run(mode, lambda x: hvd.alltoall(x, {0: 2, 1: 2}), ROWS)
    assert_usable(mode)


@in_a_job
def test_a_skipped_eager_call_is_refused(world):
    def step():
        if world.rank == 0:
            hvd.allreduce(ROWS)
        hvd.allreduce(ROWS)

    with pytest.raises(errors.FailedPreconditionError, match="rank 1 skipped"):
        step()
    assert_usable("eager")
