"""join lets ranks with less work leave the others to finish."""

import itertools

import numpy as np
import pytest

from collectives.oracle import DTYPES, EVERY_PATH, assert_equal, numbers, ops_for, reduced

pytestmark = pytest.mark.ranks(3)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", [None, "gradient"])
@pytest.mark.parametrize("cache_capacity", [0, 4096])
def test_ranks_with_3_4_5_and_6_batches_finish(start, name, cache_capacity):
    hvd = start(cache_capacity=cache_capacity)
    for epoch in range(4):
        batches = np.roll([3, 4, 5, 6], epoch)
        for batch in range(batches[hvd.rank()]):
            active = np.flatnonzero(batches > batch)
            mean = hvd.allreduce(np.array([10.0 ** hvd.rank()]), name=name)
            assert mean.tolist() == [sum(10**active) / 4], (epoch, batch)
        assert hvd.join() == batches.argmax()
        assert hvd.allreduce(np.array(epoch)) == epoch


@pytest.mark.ranks(1, 2, 4)
def test_ranks_that_join_at_once_agree_on_who_was_last(hvd, world):
    answers = [hvd.join() for _ in range(20)]
    assert set(answers) <= set(range(hvd.size()))
    assert world.gather(answers) == [answers] * hvd.size()


@EVERY_PATH
def test_a_joined_rank_adds_the_identity(start, pull_threshold):
    hvd = start(pull_threshold=pull_threshold)
    for dtype, active in zip(DTYPES, itertools.cycle([[1, 2], [0, 2], [0, 1], [1]])):
        if hvd.rank() in active:
            inputs = [numbers(dtype, (67,), rank) for rank in active]
            for (label, op), copies in itertools.product(ops_for(dtype).items(), (1, 300)):
                own = np.tile(inputs[active.index(hvd.rank())], copies)
                expected = np.tile(reduced(inputs, op, size=3), copies)
                assert_equal(hvd.allreduce(own, op=op), expected, (dtype, label, copies))
        assert hvd.join() in active


@EVERY_PATH
def test_long_fused_and_scaled_reductions_go_on_without_a_rank(start, pull_threshold):
    hvd = start(pull_threshold=pull_threshold)
    if hvd.rank() != 0:
        ramps = [np.arange(count, dtype="float32") for count in (5, 0, 400_001, 7, 1_100_000)]
        owns = [ramp * hvd.rank() for ramp in ramps]
        hvd.grouped_allreduce_(owns, prescale_factor=0.5, postscale_factor=4)
        for own, ramp in zip(owns, ramps, strict=True):
            assert_equal(own, 2 * ramp)
    assert hvd.join() != 0


def test_a_joined_rank_adds_no_rows(hvd):
    if hvd.rank() != 1:
        for rows in (0, 2, 200_000):
            inputs = [numbers("int32", (rows + rank, 2), rank) for rank in (0, 2)]
            own = inputs[hvd.rank() // 2]
            for result in (hvd.allgather(own), *hvd.grouped_allgather([own, own])):
                assert_equal(result, np.concatenate(inputs), rows)
        assert hvd.allgather_object(hvd.rank()) == [0, None, 2]
    assert hvd.join() != 1


def test_a_joined_rank_does_not_block_a_broadcast_or_a_barrier(hvd):
    if hvd.rank() != 0:
        for count, root in itertools.product((1, 1, 600_001), (1, 2)):
            result = hvd.broadcast_(numbers("int32", count, hvd.rank()), root)
            assert_equal(result, numbers("int32", count, root), (count, root))
        assert hvd.broadcast_object(hvd.rank(), 2) == 2
        hvd.barrier()
    assert hvd.join() != 0


@pytest.mark.parametrize("cached", [False, True])
def test_what_needs_a_joined_rank_is_an_error(hvd, cached):
    own = np.ones(3)
    calls = [
        lambda: hvd.broadcast(own, 1),
        lambda: hvd.alltoall(own),
        lambda: hvd.reducescatter(own),
    ]
    for call in calls if cached else []:
        call()
    if hvd.rank() != 1:
        for call in calls:
            with pytest.raises(hvd.MismatchError, match=r"rank 1, which called join") as caught:
                call()
            assert caught.value.ranks == [1]
        with pytest.raises(hvd.MismatchError, match=r"rank 1: join"):
            hvd.add_process_set([0, 2])
        assert hvd.allreduce(own, op=hvd.Sum).tolist() == [2] * 3
    hvd.join()
    assert hvd.reducescatter(own, op=hvd.Sum).tolist() == [3]


def test_active_ranks_are_still_compared(hvd):
    if hvd.rank() != 0:
        with pytest.raises(hvd.MismatchError, match=r"rank 1: .*\n  rank 2: "):
            hvd.allreduce(np.ones(hvd.rank()))
    hvd.join()
    assert hvd.allreduce(np.array(hvd.rank()), op=hvd.Sum) == 3


def test_what_a_rank_submitted_before_joining_still_counts(hvd):
    own = np.array([10 ** hvd.rank()])
    for _ in range(3):
        handles = [hvd.allreduce_async(own, name=name, op=hvd.Sum) for name in ("early", None)]
        if hvd.rank() != 0:
            assert hvd.allreduce(own, op=hvd.Sum).tolist() == [110]
        hvd.join()
        assert [hvd.synchronize(handle).tolist() for handle in handles] == [[111], [111]]


def test_operations_that_only_one_rank_submits_end_when_all_have_joined(hvd):
    for _ in range(2):
        handles = [
            hvd.allreduce_async(np.array([n + 1]), name=f"{hvd.rank()}.{n}", op=hvd.Product)
            for n in range(3)
        ]
        hvd.join()
        assert [hvd.synchronize(handle).tolist() for handle in handles] == [[1], [2], [3]]


def test_hundreds_of_unnamed_operations_pass_a_joined_rank(hvd):
    for _ in range(2):
        handles = [hvd.allreduce_async(np.array(n), op=hvd.Sum) for n in range(300 * hvd.rank())]
        hvd.join()
        expected = [n * (2 if n < 300 else 1) for n in range(300 * hvd.rank())]
        assert [hvd.synchronize(handle) for handle in handles] == expected
        assert hvd.allgather_object(hvd.rank()) == [0, 1, 2]


def test_a_set_of_active_ranks_is_not_affected(hvd):
    pair = hvd.add_process_set([1, 2])
    if pair.included():
        assert hvd.reducescatter(np.full(2, 2 * hvd.rank()), process_set=pair).tolist() == [3]
    assert hvd.join() in range(3)
