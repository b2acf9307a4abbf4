"""The blocking, in-place, asynchronous and grouped forms, and their handles."""

import gc
import sys

import numpy as np
import pytest

from collectives.oracle import (
    DTYPES,
    SHAPES,
    assert_equal,
    assert_same_bits,
    everyones,
    exchanged,
    ops_for,
    reduced,
    share,
)

pytestmark = pytest.mark.ranks(1, 2, 3, 4)

HOW = {"prescale_factor": 2.0, "postscale_factor": 0.25}


def finished(hvd, form, *args, **options):
    outcome = getattr(hvd, form)(*args, **options)
    if "async" not in form:
        return outcome
    assert type(outcome) is int
    return hvd.synchronize(outcome)


def assert_written_as_promised(form, result, own, before):
    if form.endswith("_"):
        assert result is own, form
    else:
        assert not np.shares_memory(result, own), form
        assert result.flags.carray, form
        assert_same_bits(own, before, form)


def mixed_group(size, shapes):
    """For each tensor of a group, every rank's value of it."""
    return [
        everyones(dtype, shapes[index % len(shapes)], size, index)
        for index, dtype in enumerate(DTYPES[1:] * 2)
    ]


def test_forms_of_allreduce(hvd):
    for form in ("allreduce", "allreduce_", "allreduce_async", "allreduce_async_"):
        for dtype in DTYPES[1:]:
            inputs = everyones(dtype, (7, 3), hvd.size())
            for label, op in ops_for(dtype).items():
                own = inputs[hvd.rank()].copy()
                result = finished(hvd, form, own, op=op, **HOW)
                assert_equal(result, reduced(inputs, op, 2, 0.25), (form, dtype, label))
                assert_written_as_promised(form, result, own, inputs[hvd.rank()])


def test_forms_of_grouped_allreduce(hvd):
    group = mixed_group(hvd.size(), SHAPES)
    for suffix in ("", "_", "_async", "_async_"):
        form = f"grouped_allreduce{suffix}"
        for op in (hvd.Average, hvd.Sum, hvd.Product):
            owns = [inputs[hvd.rank()].copy() for inputs in group]
            results = finished(hvd, form, owns, op=op, **HOW)
            assert type(results) is (tuple if suffix else list)
            for result, own, inputs in zip(results, owns, group, strict=True):
                assert_equal(result, reduced(inputs, op, 2, 0.25), (form, op))
                assert_written_as_promised(form, result, own, inputs[hvd.rank()])


def test_forms_of_broadcast(hvd):
    for form in ("broadcast", "broadcast_", "broadcast_async", "broadcast_async_"):
        for root in range(hvd.size()):
            inputs = everyones("float16", (7, 3), hvd.size(), root)
            own = inputs[hvd.rank()].copy()
            result = finished(hvd, form, own, root)
            assert_same_bits(result, inputs[root], (form, root))
            assert_written_as_promised(form, result, own, inputs[hvd.rank()])


def test_forms_of_allgather(hvd):
    group = [
        [array[: (rank + index) % 4] for rank, array in enumerate(inputs)]
        for index, inputs in enumerate(mixed_group(hvd.size(), [(3,), (3, 2), (3, 0)]))
    ]
    owns = [inputs[hvd.rank()].copy() for inputs in group]
    for form in ("allgather", "allgather_async"):
        singly = [finished(hvd, form, own) for own in owns]
        together = finished(hvd, f"grouped_{form}", owns)
        assert type(together) is tuple
        for result, own, inputs in zip([*singly, *together], owns * 2, group * 2, strict=True):
            assert_same_bits(result, np.concatenate(inputs), form)
            assert_written_as_promised(form, result, own, inputs[hvd.rank()])


def test_forms_of_reducescatter(hvd):
    group = mixed_group(hvd.size(), SHAPES[1:])
    owns = [inputs[hvd.rank()].copy() for inputs in group]
    for form, container in [("reducescatter", list), ("reducescatter_async", tuple)]:
        singly = [finished(hvd, form, own, op=hvd.Sum, **HOW) for own in owns]
        together = finished(hvd, f"grouped_{form}", owns, op=hvd.Sum, **HOW)
        assert type(together) is container
        for result, own, inputs in zip([*singly, *together], owns * 2, group * 2, strict=True):
            expected = share(reduced(inputs, hvd.Sum, 2, 0.25), hvd.rank(), hvd.size())
            assert_equal(result, expected, form)
            assert_written_as_promised(form, result, own, inputs[hvd.rank()])


def test_asynchronous_alltoall_always_gives_the_received_splits(hvd):
    size = hvd.size()
    inputs = everyones("int64", (2 * size, 3), size)
    for splits, count in [(None, 2), ([1] * size, 1)]:
        rows, received = finished(hvd, "alltoall_async", inputs[hvd.rank()], splits)
        assert_same_bits(rows, exchanged(inputs, [[count] * size] * size, hvd.rank()))
        assert_same_bits(received, np.full(size, count, "int32"))


@pytest.mark.ranks(1, 3)
def test_a_group_may_be_empty_huge_or_a_generator(hvd):
    for function in (hvd.grouped_allreduce, hvd.grouped_allgather, hvd.grouped_reducescatter):
        assert len(function([])) == 0
    results = hvd.grouped_allreduce((np.array([n, hvd.rank()]) for n in range(3000)), op=hvd.Max)
    assert np.array(results).tolist() == [[n, hvd.size() - 1] for n in range(3000)]


@pytest.mark.ranks(3)
def test_ranks_may_use_different_forms_of_one_operation(hvd):
    inputs = everyones("float32", (20_000,), hvd.size())
    form = ["allreduce", "allreduce_", "allreduce_async"][hvd.rank()]
    result = finished(hvd, form, inputs[hvd.rank()].copy())
    assert_equal(result, reduced(inputs, hvd.Average))


@pytest.mark.ranks(2)
def test_poll_is_false_until_the_last_rank_submits(hvd, world):
    own = np.full((4, 4), hvd.rank() + 1.0)[:, ::2]
    if hvd.rank() == 0:
        handle = hvd.allreduce_async_(own, op=hvd.Sum)
        assert not any(hvd.poll(handle) for _ in range(100))
    world.barrier()
    if hvd.rank() == 1:
        handle = hvd.allreduce_async_(own, op=hvd.Sum)
    while not hvd.poll(handle):
        pass
    assert hvd.poll(handle) is True
    assert (own == 3).all()
    assert hvd.synchronize(handle) is own


@pytest.mark.ranks(2)
def test_an_operation_goes_on_while_its_rank_is_outside_the_library(hvd, world):
    own = np.full(1_000_000, hvd.rank() + 1, "float32")
    handle = hvd.allreduce_async(own, op=hvd.Sum)
    if hvd.rank() == 0:
        world.barrier()
    assert (hvd.synchronize(handle) == 3).all()
    if hvd.rank() == 1:
        world.barrier()


@pytest.mark.ranks(2)
def test_a_handle_keeps_its_input_alive(hvd, world):
    if hvd.rank() == 1:
        world.barrier()
    handle = hvd.allreduce_async(np.full(300_000, hvd.rank() + 1.0), op=hvd.Sum)
    gc.collect(0)
    litter = [np.full(300_000, np.nan) for _ in range(3)]
    if hvd.rank() == 0:
        world.barrier()
    assert (hvd.synchronize(handle) == 3).all()
    assert np.isnan(litter).all()


@pytest.mark.ranks(2)
def test_a_handle_is_spent_by_synchronize(hvd):
    handle = hvd.allreduce_async(np.ones(1))
    assert hvd.synchronize(handle).tolist() == [1]
    for unknown in (handle, handle + 1000, -1):
        assert hvd.synchronize(unknown) is None
        with pytest.raises(ValueError, match="unknown"):
            hvd.poll(unknown)


@pytest.mark.ranks(2)
def test_results_outlive_later_operations_and_shutdown(hvd):
    results = [hvd.allgather(np.full(3, turn)) for turn in range(5)]
    results += [hvd.alltoall(np.full(6, turn)) for turn in range(5)]
    hvd.shutdown()
    assert [result.tolist() for result in results] == [[turn] * 6 for turn in range(5)] * 2


def test_the_fast_path_takes_only_what_the_general_path_would(hvd):
    array = np.arange(6.0) + hvd.rank()
    with pytest.raises(ValueError, match="only a NumPy array"):
        hvd.allreduce_(array[::2].__dlpack__(), name="capsule")
    expected = np.arange(6.0) * hvd.size() + sum(range(hvd.size()))
    for dtype in ("<f8", ">f8"):
        assert hvd.allreduce(array.astype(dtype), op=hvd.Sum).tolist() == expected.tolist()
    assert hvd.allreduce_(array[::-2], op=hvd.Sum, name="").tolist() == expected[::-2].tolist()
    with pytest.raises(TypeError, match="op"):
        hvd.allgather(array, op=hvd.Sum)
    for root in (-1, hvd.size(), 2**32, 2**64):
        with pytest.raises(ValueError, match="root_rank must be"):
            hvd.broadcast_(array, root, name="root")
    if hvd.size() > 1:
        with pytest.raises(ValueError, match="evenly"):
            hvd.alltoall(np.zeros(hvd.size() + 1), name="uneven")


@pytest.mark.ranks(2)
def test_asynchronous_calls_take_the_fast_path(hvd):
    own, outs, functions = np.array([1.0, 3.0]) + hvd.rank(), np.empty((2, 2)), []
    sys.setprofile(lambda frame, *_: functions.append(frame.f_code.co_qualname))
    handles = [
        hvd.allreduce_async(own, None, "a", hvd.Sum, 2, 0.25, out=outs[0]),
        hvd.allreduce_async(own, op=hvd.Max),
        hvd.allreduce_async_(own.copy(), name="b", op=hvd.Min),
        hvd.reducescatter_async(own, None, hvd.Sum),
        hvd.allgather_async(own[:1], out=outs[1]),
        hvd.allgather_async(own[hvd.rank() :]),
        hvd.broadcast_async(own, 1),
        hvd.broadcast_async_(own.copy(), root_rank=0),
    ]
    results = [hvd.synchronize(handle).tolist() for handle in reversed(handles)][::-1]
    sys.setprofile(None)
    scattered = [3 + 4 * hvd.rank()]
    assert results == [[1.5, 3.5], [2, 4], [1, 3], scattered, [1, 2], [1, 3, 4], [2, 4], [1, 3]]
    assert outs.tolist() == [[1.5, 3.5], [1, 2]]
    assert "Caller.call" not in functions


@pytest.mark.ranks(2)
def test_the_fast_path_reads_arguments_by_position_and_by_keyword(hvd):
    own, out, everyone = np.array([1.0, 3.0]) + hvd.rank(), np.empty(2), hvd.global_process_set
    none, functions = hvd.Compression.none, []
    sys.setprofile(lambda frame, *_: functions.append(frame.f_code.co_qualname))
    results = [
        hvd.allreduce(own, None, "a", none, hvd.Sum, 2, 0.25, everyone, out=out).tolist(),
        hvd.allreduce(postscale_factor=2, tensor=own, op=hvd.Max, out=None).tolist(),
        hvd.allreduce_(own.copy(), None, None, hvd.Min, 4).tolist(),
        hvd.reducescatter(own, "b", none, hvd.Sum, everyone, 2, 3).tolist(),
        hvd.allgather(own[:1], "c", everyone, out=out).tolist(),
        hvd.alltoall(own, None, "d", out=out).tolist(),
        hvd.broadcast(own, root_rank=1, process_set=everyone).tolist(),
        hvd.broadcast_(own.copy(), 0, "e", everyone).tolist(),
    ]
    sys.setprofile(None)
    scattered, swapped = [([18], [1, 2]), ([42], [3, 4])][hvd.rank()]
    assert results == [[1.5, 3.5], [4, 8], [4, 12], scattered, [1, 2], swapped, [2, 4], [1, 3]]
    assert "Caller.call" not in functions
    for call, message in [
        (lambda: hvd.allreduce(own, tensor=own), "multiple values"),
        (lambda: hvd.allgather(own, "a", name="b"), "multiple values"),
        (lambda: hvd.allgather(name="a"), "missing"),
        (lambda: hvd.broadcast(own), "missing"),
        (lambda: hvd.broadcast(own, 0, out=out), "unexpected"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()


@pytest.mark.ranks(2)
def test_a_call_inherits_nothing_from_an_earlier_one(hvd):
    """The fast path uses its operations again, after some number of calls."""
    own = np.full((2, 3), hvd.rank() + 1.0)
    for count in range(20):
        with pytest.raises(hvd.MismatchError):
            hvd.allreduce(own, name=f"bad {count}", prescale_factor=2 + hvd.rank())
        hvd.allgather(own, out=(out := np.empty((4, 3))))
        out[:] = 0
        for _ in range(count):
            assert hvd.allreduce(own[0, 0, ...]).tolist() == 1.5
            assert hvd.allgather(own).tolist() == [[1] * 3] * 2 + [[2] * 3] * 2
        assert not out.any()


def test_a_large_result_is_reused_only_once_it_is_freed(hvd):
    def gather(value, length=1 << 18):
        return hvd.allgather(np.full(length, value, "f8"))

    view, first = gather(1)[5:], gather(2)
    del first
    results = [gather(3), gather(4), gather(5, 1 << 20)]
    assert [np.unique(result).tolist() for result in (view, *results)] == [[1], [3], [4], [5]]
