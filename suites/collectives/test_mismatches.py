"""Ranks that disagree all get an error that says who gave what, and the job goes on."""

import numpy as np
import pytest

import hvdlib
from hvdlib import Max, Sum

pytestmark = pytest.mark.ranks(2, 4)


def call(function, *shapes, dtype="float32", **options):
    """Returns the input, which a failed operation must not touch, and the call to make."""

    def prepare(name):
        arrays = [np.full(shape, hvdlib.rank() + 1, dtype) for shape in shapes]
        first = arrays if function.startswith("grouped") else arrays[0]
        return arrays, lambda: getattr(hvdlib, function)(first, name=name, **options)

    return prepare


PLAIN = call("allreduce_", 4)
# What differs; then the call of most ranks and of the last, each with words that describe it.
CASES = [
    ("kind", PLAIN, "allreduce", call("allgather", 4), "allgather"),
    ("kind", PLAIN, "allreduce", call("reducescatter", 4), "reducescatter"),
    ("kind", call("alltoall", 4), "alltoall", call("broadcast_", 4, root_rank=0), "broadcast"),
    ("shape", PLAIN, "[4]", call("allreduce_", 5), "[5]"),
    ("shape", PLAIN, "[4]", call("allreduce_", (2, 2)), "[2, 2]"),
    ("shape", PLAIN, "[4]", call("allreduce_", 400_000), "[400000]"),
    ("shape", call("allreduce_", ()), "[]", call("allreduce_", 1), "[1]"),
    ("shape", call("allreduce_", (0, 2)), "[0, 2]", call("allreduce_", (0, 3)), "[0, 3]"),
    ("shape", call("allgather", (1, 2)), "2]", call("allgather", (1, 3)), "3]"),
    ("shape", call("alltoall", (4, 2)), "2]", call("alltoall", (4, 2, 1)), "2, 1]"),
    ("shape", call("reducescatter", 4), "[4]", call("reducescatter", 8), "[8]"),
    ("shape", call("broadcast_", 4, root_rank=0), "[4]", call("broadcast_", 3, root_rank=0), "[3]"),
    ("shape", call("grouped_allreduce_", 1, 2), "[2]", call("grouped_allreduce_", 1, 3), "[3]"),
    (
        "shape",
        call("grouped_allreduce_", *[1] * 50, 7, 1),
        "50: float32[7]",
        call("grouped_allreduce_", *[1] * 50, 8, 1),
        "50: float32[8]",
    ),
    ("number", call("grouped_allgather", 1), "float32", call("grouped_allgather", 1, 1), "+"),
    ("dtype", PLAIN, "float32", call("allreduce_", 4, dtype="int32"), "int32"),
    ("dtype", PLAIN, "float32", call("allreduce_", 4, dtype="float64"), "float64"),
    (
        "dtype",
        call("allgather", 4, dtype="int8"),
        " int8",
        call("allgather", 0, dtype="uint8"),
        "uint8",
    ),
    ("op", PLAIN, "Average", call("allreduce_", 4, op=Sum), "Sum"),
    ("op", call("reducescatter", 4), "Average", call("reducescatter", 4, op=Max), "Max"),
    ("scale", PLAIN, "Average", call("allreduce_", 4, prescale_factor=0.5), "prescale 0.5"),
    (
        "scale",
        PLAIN,
        "Average",
        call("allreduce_", 4, postscale_factor=1 + 2**-52),
        "postscale 1.0000000000000002",
    ),
    (
        "root",
        call("broadcast_", 4, root_rank=0),
        "root 0",
        call("broadcast_", 4, root_rank=1),
        "root 1",
    ),
]


def run(prepare, name):
    return prepare(name)[1]()


@pytest.mark.parametrize("name", [None, "weight"])
@pytest.mark.parametrize("cache_capacity", [0, 4096])
def test_every_field_is_compared(start, name, cache_capacity):
    hvd = start(cache_capacity=cache_capacity)
    last = hvd.size() - 1
    for field, usual, usual_words, odd, odd_words in CASES:
        # Where there is a cache, these put first neither, then one, then both signatures in it.
        for earlier in ([], [usual], [odd, usual]):
            for prepare in earlier:
                run(prepare, name)
            arrays, function = (odd if hvd.rank() == last else usual)(name)
            with pytest.raises(hvd.MismatchError) as caught:
                function()

            headline, most, one = str(caught.value).splitlines()
            assert field in headline.partition("disagree")[2]
            assert name is None or name in headline
            assert most.startswith("  rank 0:" if last == 1 else "  ranks 0-2:")
            assert one.startswith(f"  rank {last}:")
            assert usual_words in most
            assert odd_words in one
            assert f"{__file__}:" in one
            assert caught.value.ranks == list(range(hvd.size()))
            assert all((array == hvd.rank() + 1).all() for array in arrays)
        assert run(PLAIN, name).tolist() == [(hvd.size() + 1) / 2] * 4


def test_every_distinct_answer_is_listed(hvd):
    with pytest.raises(hvd.MismatchError) as caught:
        hvd.allreduce(np.ones(hvd.rank() + 1))
    for rank in range(hvd.size()):
        assert f"rank {rank}: allreduce of float64[{rank + 1}]" in str(caught.value)


def test_a_barrier_does_not_pair_with_another_collective(hvd):
    function = hvd.barrier if hvd.rank() == 0 else lambda: hvd.grouped_allreduce([])
    with pytest.raises(hvd.MismatchError, match="rank 0: barrier"):
        function()
    hvd.barrier()


def test_a_mismatch_is_raised_by_synchronize_and_spares_its_neighbours(hvd):
    handles = [
        hvd.allreduce_async(np.full(2 + (turn == 3 and hvd.rank() == 1), turn)) for turn in range(7)
    ]
    failed = handles.pop(3)
    while not hvd.poll(failed):
        pass
    with pytest.raises(hvd.MismatchError, match="shape"):
        hvd.synchronize(failed)
    assert [hvd.synchronize(handle)[0] for handle in handles] == [0, 1, 2, 4, 5, 6]


@pytest.mark.ranks(4)
def test_a_mismatch_in_a_subset_names_ranks_of_the_job(hvd):
    odd = hvd.add_process_set([1, 3])
    if odd.included():
        with pytest.raises(hvd.MismatchError, match=r"rank 1: .*\[1\].*\n  rank 3: ") as caught:
            hvd.allreduce(np.ones(hvd.rank()), process_set=odd)
        assert caught.value.ranks == [1, 3]
    assert hvd.allreduce(np.array(hvd.rank()), op=hvd.Sum) == 6
