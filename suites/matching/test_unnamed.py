"""Unnamed operations pair up by their order, and never silently slip."""

import random

import numpy as np
import pytest

pytestmark = pytest.mark.ranks(2, 3)

# Each of these fails at a different depth of the library.
REJECTED = {
    "splits": lambda hvd: hvd.alltoall(np.ones(hvd.size() + 1)),
    "root": lambda hvd: hvd.broadcast(np.ones(2), 99),
    "read-only": lambda hvd: hvd.allreduce_(np.broadcast_to(1.0, 2)),
    "dtype": lambda hvd: hvd.allreduce(np.array(["a"])),
    "op": lambda hvd: hvd.allreduce_async(np.ones(2), op=17),
    "name": lambda hvd: hvd.allreduce(np.ones(2), name=5),
    "group": lambda hvd: hvd.grouped_allreduce(np.ones(2), compression=hvd.Compression.fp16),
    "process set": lambda hvd: hvd.allreduce(np.ones(2), process_set=None),
}


def in_step(hvd, value, process_set=None):
    """Whether all ranks gave this value to one operation."""
    members = process_set or hvd.global_process_set
    result = hvd.allreduce(np.array([value, -value]), op=hvd.Max, process_set=members)
    return result.tolist() == [value, -value]


def test_an_extra_call_rejected_on_one_rank_changes_nothing(hvd):
    for turn, call in enumerate([*REJECTED.values()] * 2):
        for _ in range(1 + turn % 3 if hvd.rank() == turn % hvd.size() else 0):
            with pytest.raises((ValueError, TypeError)):
                call(hvd)
        assert in_step(hvd, turn)


def test_a_call_rejected_on_all_ranks_changes_nothing(hvd):
    for turn, call in enumerate(REJECTED.values()):
        with pytest.raises((ValueError, TypeError)):
            call(hvd)
        if hvd.rank() == 0:
            assert hvd.allreduce(np.array(turn)) == turn
        else:
            assert hvd.synchronize(hvd.allreduce_async(np.array(turn))) == turn


@pytest.mark.ranks(3)
@pytest.mark.parametrize("reason", REJECTED)
def test_the_call_after_a_rejected_one_does_not_take_its_place(hvd, reason):
    weight, bias = np.ones(2), np.zeros(2)
    hvd.allreduce(weight)  # The signature is cached from here on.
    if hvd.rank() == 1:
        with pytest.raises((ValueError, TypeError)):
            REJECTED[reason](hvd)
        handle = hvd.allreduce_async(bias)
    else:
        handle = hvd.allreduce_async(weight)
    with pytest.raises(hvd.MismatchError, match=r"rank 1: .*after a rejected call at .*unnamed"):
        hvd.synchronize(handle)


@pytest.mark.ranks(2)
def test_unrelated_rejections_on_two_ranks_do_not_cancel_out(hvd):
    def weight(values):
        return hvd.allreduce_async(np.array(values))

    if hvd.rank() == 0:
        with pytest.raises(ValueError, match="dtype"):
            weight(["bad"])
        handle = hvd.allreduce_async(np.zeros(1))
    else:
        with pytest.raises(ValueError, match="root"):
            REJECTED["root"](hvd)
        handle = weight([1.0])
    with pytest.raises(hvd.MismatchError, match="out of step"):
        hvd.synchronize(handle)


def test_a_call_rejected_in_a_loop_does_not_shift_the_later_turns(hvd):
    outcomes = []
    for step in range(3 if hvd.rank() == 0 else 2):
        batch = np.array(["bad"] if (hvd.rank(), step) == (0, 1) else [step])
        try:
            outcomes.append(hvd.allreduce(batch, op=hvd.Max).tolist())
        except (ValueError, hvd.MismatchError) as error:
            outcomes.append(type(error))
    assert outcomes == [[0], *[ValueError] * (hvd.rank() == 0), hvd.MismatchError]


def test_ranks_that_stay_out_of_step_keep_getting_errors(hvd):
    calls = [
        lambda: hvd.allreduce(np.array(["bad"] if hvd.rank() == 0 else [0])),
        lambda: hvd.allreduce(np.array([1])),
        lambda: hvd.allreduce(np.array([2])),
        lambda: hvd.allreduce(np.array([3])),
    ]
    hvd.allreduce(np.array([0]))
    if hvd.rank() == 0:
        with pytest.raises(ValueError, match="dtype"):
            calls.pop(0)()
    for call in calls[:3]:
        with pytest.raises(hvd.MismatchError, match="out of step"):
            call()
    assert hvd.allreduce(np.array(7), name="named") == 7
    assert in_step(hvd, 4)


def test_no_operation_in_a_burst_overtakes_the_news_of_a_rejection(hvd):
    """The first of the burst is cached and the second is not, so they travel differently."""
    hvd.allreduce(np.ones(1))
    for length in range(2, 40):
        cached, new = np.ones(1), np.ones(length)
        if hvd.rank() == 0:
            with pytest.raises(ValueError, match="dtype"):
                hvd.allreduce_async(np.array(["bad"]))
            handles = [hvd.allreduce_async(cached), hvd.allreduce_async(new)]
        else:
            handles = [hvd.allreduce_async(cached), hvd.allreduce_async(new)]
        for handle in handles:
            with pytest.raises(hvd.MismatchError, match="out of step"):
                hvd.synchronize(handle)
        assert in_step(hvd, length)


def test_a_rejected_named_call_does_not_disturb_unnamed_ones(hvd):
    if hvd.rank() == 0:
        with pytest.raises(ValueError, match="dtype"):
            hvd.allreduce(np.array(["a"]), name="extra")
        assert hvd.allreduce(np.array(5)) == 5
    else:
        assert hvd.synchronize(hvd.allreduce_async(np.array(5))) == 5


@pytest.mark.ranks(3)
def test_operations_on_a_subset_do_not_count_elsewhere(hvd):
    low, high = hvd.add_process_set([0, 1]), hvd.add_process_set([1, 2])
    for turn in range(4):
        for members, times in [(low, turn), (high, 2)]:
            for value in range(times):
                if members.included():
                    assert in_step(hvd, 10 * turn + value, members)
                else:
                    with pytest.raises(ValueError, match="not in the process set"):
                        in_step(hvd, -1, members)
        assert in_step(hvd, turn)


@pytest.mark.parametrize("cache_capacity", [0, 2, 4096])
def test_ranks_interleave_named_and_unnamed_operations_differently(start, cache_capacity):
    """There are more unnamed operations in flight than one round can speak of."""
    hvd = start(cache_capacity=cache_capacity)
    rng = random.Random(hvd.rank())
    for _ in range(2):
        plan = [(None, number) for number in range(700)]
        for number in range(1000, 1200):
            plan.insert(rng.randrange(len(plan)), (f"name{number}", number))
        handles = [
            (number, hvd.allreduce_async(np.full(1 + number % 3, number), name=name, op=hvd.Sum))
            for name, number in plan
        ]
        rng.shuffle(handles)
        for number, handle in handles:
            assert hvd.synchronize(handle).tolist() == [number * hvd.size()] * (1 + number % 3)


def test_one_rank_runs_far_ahead(hvd, world):
    wrong = {0, 255, 256, 257, 1999}
    hvd.allreduce(np.array([0]))
    hvd.allreduce(np.array([0, 0]))
    if hvd.rank() != 0:
        world.barrier()
    handles = [
        hvd.allreduce_async(np.full(1 + (number in wrong and hvd.rank() == 1), number))
        for number in range(2000)
    ]
    if hvd.rank() == 0:
        world.barrier()
    for number, handle in enumerate(handles):
        if number in wrong:
            with pytest.raises(hvd.MismatchError, match="shape"):
                hvd.synchronize(handle)
        else:
            assert hvd.synchronize(handle).tolist() == [number]


def test_an_empty_name_is_no_name(hvd):
    handles = [hvd.allreduce_async(np.array(n), name=["", None][hvd.rank() % 2]) for n in range(3)]
    assert [hvd.synchronize(handle) for handle in handles] == [0, 1, 2]


def test_a_skipped_operation_is_caught_when_the_signatures_differ(hvd):
    weight, bias = np.ones((3, 3)), np.ones(3)
    for _ in range(3):
        assert hvd.allreduce(weight).shape == (3, 3)
        assert hvd.allreduce(bias).shape == (3,)
    with pytest.raises(hvd.MismatchError, match=r"rank 0: allreduce of float64\[3\]"):
        hvd.allreduce(bias if hvd.rank() == 0 else weight)


def test_strict_checks_tell_a_weight_from_a_bias_of_the_same_shape(start):
    hvd = start(check="strict")

    def weight():
        return hvd.allreduce(np.ones(3))

    def bias():
        return hvd.allreduce(np.zeros(3))

    for _ in range(2):  # Before and after the signatures are cached.
        with pytest.raises(hvd.MismatchError, match="call site") as caught:
            (bias if hvd.rank() == 0 else weight)()
        for function in (weight, bias):
            assert f"{__file__}:{function.__code__.co_firstlineno + 1}" in str(caught.value)
        assert (weight().tolist(), bias().tolist()) == ([1] * 3, [0] * 3)


def test_strict_checks_let_named_operations_come_from_anywhere(start):
    hvd = start(check="strict")
    if hvd.rank() == 0:
        assert hvd.broadcast_object("settings", name="config") == "settings"
        hvd.join()
    else:
        assert hvd.broadcast_object(None, name="config") == "settings"
        hvd.join()
