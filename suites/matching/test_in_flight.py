"""What an operation in flight holds: its memory, its name and its handle."""

import gc
import random
import sys
import weakref

import numpy as np
import pytest

pytestmark = pytest.mark.ranks(2)

SHARED = "share memory, and that operation is in flight"

# Each takes the library and an array of four elements.
READERS = {
    "allreduce": lambda hvd, x: hvd.allreduce(x),
    "async": lambda hvd, x: hvd.allreduce_async(x),
    "compressed": lambda hvd, x: hvd.allreduce(x, compression=hvd.Compression.fp16),
    "group": lambda hvd, x: hvd.grouped_allreduce([np.ones(1), x]),
    "allgather": lambda hvd, x: hvd.allgather(x),
    "broadcast": lambda hvd, x: hvd.broadcast(x, 0),
    "alltoall": lambda hvd, x: hvd.alltoall(x),
    "reducescatter": lambda hvd, x: hvd.reducescatter(x),
}
WRITERS = {
    "allreduce_": lambda hvd, x: hvd.allreduce_(x),
    "async_": lambda hvd, x: hvd.allreduce_async_(x),
    "group_": lambda hvd, x: hvd.grouped_allreduce_([np.ones(1), x]),
    "broadcast_": lambda hvd, x: hvd.broadcast_(x, 0),
}


@pytest.mark.parametrize("held", [np.s_[:8], np.s_[:8:2], np.s_[7::-1]], ids=str)
def test_memory_that_is_being_written_is_refused(hvd, held):
    x = np.ones(16)
    line = sys._getframe().f_lineno + 1
    handle = hvd.allreduce_async_(x[held], name="writer", op=hvd.Sum)
    for call in (READERS | WRITERS).values():
        for view in (x[:4], x[6:10], x[6::3]):
            with pytest.raises(ValueError, match=f"'writer'.*:{line}.* writes {SHARED}"):
                call(hvd, view)
    hvd.synchronize(handle)
    expected = np.ones(16)
    expected[held] = 2
    assert hvd.allreduce(x, name="after").tolist() == expected.tolist()


def test_memory_that_is_being_read_may_be_read_but_not_written(hvd):
    x = np.ones(4)
    handles = [hvd.allreduce_async(x, name=f"reader{n}", op=hvd.Sum) for n in range(3)]
    for handle in handles:
        for call in WRITERS.values():
            with pytest.raises(ValueError, match=f"reads {SHARED}"):
                call(hvd, x)
        assert hvd.synchronize(handle).tolist() == [2] * 4
    assert hvd.allreduce_(x, name="after", op=hvd.Sum).tolist() == [2] * 4


def test_memory_is_held_across_process_sets(hvd):
    alone = [hvd.add_process_set([rank]) for rank in range(2)][hvd.rank()]
    x = np.ones(4)
    handle = hvd.allreduce_async_(x, op=hvd.Sum)
    with pytest.raises(ValueError, match=SHARED):
        hvd.allreduce(x, process_set=alone)
    assert hvd.synchronize(handle).tolist() == [2] * 4


def random_view(rng, base):
    """Any strides, among them negative ones and those that make the view overlap itself."""
    while True:
        shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
        strides = [4 * rng.randint(-9, 9) for _ in shape]
        try:
            return np.ndarray(shape, np.float32, base, 4 * rng.randrange(base.size), strides)
        except ValueError:
            continue


def test_views_are_refused_exactly_when_they_share_an_element(hvd):
    rng, outcomes = random.Random(1), set()
    for _ in range(600):
        base = np.arange(40, dtype=np.float32)
        views = [random_view(rng, base) for _ in range(2)]
        elements = [view.astype(int).ravel().tolist() for view in views]
        expected, handles = base.copy(), []
        for index, (view, own) in enumerate(zip(views, elements, strict=True)):
            problem = "overlaps itself" if len(set(own)) < len(own) else None
            if problem is None and handles and set(own) & set(elements[0]):
                problem = SHARED
            outcomes.add(problem)
            if problem is None:
                handles.append(hvd.allreduce_async_(view, name=str(index), op=hvd.Sum))
                expected[own] *= 2
            else:
                with pytest.raises(ValueError, match=problem):
                    hvd.allreduce_async_(view, name=str(index), op=hvd.Sum)
        for handle in handles:
            hvd.synchronize(handle)
        assert base.tolist() == expected.tolist()
    assert len(outcomes) == 3


def test_a_group_refuses_strided_views_that_overlap_and_takes_columns(hvd):
    matrix = np.ones((3, 4))
    with pytest.raises(ValueError, match="tensors 0 and 1 of the group share memory"):
        hvd.grouped_allreduce_([matrix[:, 1], matrix[2]], name="bad")
    hvd.grouped_allreduce_(list(matrix.T), op=hvd.Sum)
    assert (matrix == 2).all()


def test_one_of_thousands_in_flight_is_found(hvd):
    rows = np.ones((3000, 2))
    handles = [hvd.allreduce_async_(row, op=hvd.Sum) for row in rows]
    for index in (0, 1500, 2999):
        with pytest.raises(ValueError, match=SHARED):
            hvd.allreduce(rows[index, 1:], name="late")
    for handle in handles:
        hvd.synchronize(handle)
    assert (rows == 2).all()


@pytest.mark.parametrize("count", [3, 300_000])
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("name", [None, "metric"])
def test_a_later_blocking_call_frees_name_and_memory(hvd, count, step, name):
    x = np.ones(count * step)[::step]
    laters = [hvd.barrier, lambda: hvd.allreduce(np.ones(1)), lambda: hvd.allgather(1, "other")]
    for later in laters * 4:
        hvd.allreduce_async_(x, name=name, op=hvd.Sum)
        later()
    assert (hvd.allreduce(x) == 2**12).all()


def test_a_peers_join_does_not_keep_a_name_in_flight(hvd):
    for turn in range(40):
        for _ in range(3 if hvd.rank() == turn % 2 else 1):
            hvd.allreduce_async_(np.ones(1), name="metric")
            hvd.allgather(np.ones(1))
        hvd.join()
    assert hvd.allreduce(np.ones(1), name="metric", op=hvd.Sum) == 2


def test_a_handle_still_gives_its_result_after_its_name_was_used_again(hvd):
    handles = []
    for value in range(5):
        handles.append(hvd.allreduce_async(np.array(value), name="metric", op=hvd.Sum))
        hvd.barrier()
    assert [hvd.synchronize(handle) for handle in handles] == [0, 2, 4, 6, 8]


def test_a_name_is_refused_however_long_ago_its_operation_completed(hvd, world):
    handle = hvd.allreduce_async(np.ones(1), name="loss")
    # Once rank 1 has the result, rank 0's part is done too, but rank 0 has not seen that.
    if hvd.rank() == 1:
        hvd.synchronize(handle)
    world.barrier()
    if hvd.rank() == 0:
        with pytest.raises(ValueError, match="already in flight"):
            hvd.allreduce_async(np.ones(1), name="loss")
        assert hvd.synchronize(handle).tolist() == [1]


def test_a_blocking_call_frees_nothing_that_a_peer_has_not_submitted(hvd):
    x = np.ones(1)
    if hvd.rank() == 0:
        handle = hvd.allreduce_async_(x, name="loss", op=hvd.Sum)
    hvd.barrier()
    if hvd.rank() == 0:
        with pytest.raises(ValueError, match="already in flight"):
            hvd.allreduce_async(np.ones(1), name="loss")
        with pytest.raises(ValueError, match=SHARED):
            hvd.allreduce_async(x, name="other")
    hvd.barrier()
    if hvd.rank() == 1:
        handle = hvd.allreduce_async_(x, name="loss", op=hvd.Sum)
    assert hvd.synchronize(handle).tolist() == [2]


def test_the_failure_of_an_uncollected_operation_is_raised_when_its_name_is_used_again(hvd):
    hvd.allreduce_async_(np.ones(1 + hvd.rank()), name="metric")
    hvd.barrier()
    with pytest.raises(hvd.MismatchError, match="shape"):
        hvd.allreduce_async_(np.ones(1), name="metric")
    with pytest.warns(UserWarning, match="never synchronized.*shape"):
        hvd.shutdown()


@pytest.mark.parametrize(("count", "turns"), [(1, 20_000), (1 << 17, 100)])
def test_abandoned_handles_do_not_pile_up(hvd, count, turns):
    kept = hvd.allreduce_async(np.array(4), op=hvd.Sum)
    number = str(hvd.allreduce_async(np.array(5), op=hvd.Sum))
    tensors = []
    for turn in range(turns):
        tensor = np.ones(count)
        tensors.append(weakref.ref(tensor))
        hvd.allreduce_async_(tensor)
        if turn % (turns // 100) == 0:
            hvd.barrier()
    gc.collect()
    assert all(tensor() is None for tensor in tensors[: turns // 2])
    assert hvd.synchronize(kept) == 8
    with pytest.raises(ValueError, match="no longer referred to it"):
        hvd.synchronize(int(number))


def test_a_recent_handle_may_be_kept_as_a_plain_number(hvd):
    numbers = np.array([hvd.allreduce_async(np.array(n), op=hvd.Sum) for n in range(100)])
    hvd.synchronize(hvd.allreduce_async(np.ones(5_000_000)))
    assert [hvd.synchronize(int(number)) for number in numbers] == list(range(0, 200, 2))
