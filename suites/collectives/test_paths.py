"""Results do not depend on the data path, which the size of a tensor and the settings choose."""

import hashlib
import itertools

import numpy as np
import pytest

from collectives.oracle import (
    DTYPES,
    EVERY_PATH,
    FLOATS,
    assert_equal,
    assert_same_bits,
    everyones,
    exchanged,
    ops_for,
    reduced,
    share,
)
from hvdlib import _native

pytestmark = pytest.mark.ranks(1, 2, 3, 4)

KIB, MIB = 1 << 10, 1 << 20
# Long tensors repeat a short block. Its length is prime, so a misplaced piece still shows.
PERIOD = 1021


def repeated(block, count):
    return np.tile(block, count // len(block) + 1)[:count]


def buffer_bytes(budget, size):
    """One member's part of a buffer, in whole pages."""
    return budget // size // 4096 * 4096


def around(boundaries, itemsize):
    return sorted({edge // itemsize + step for edge in boundaries for step in (-1, 0, 1)})


@EVERY_PATH
def test_allreduce_on_both_sides_of_each_boundary(start, pull_threshold):
    hvd = start(pull_threshold=pull_threshold)
    size = hvd.size()
    steps = [size * buffer_bytes(chunk, size) for chunk in (256 * KIB, 512 * KIB, MIB)]
    boundaries = [64, 64 * size, buffer_bytes(32 * KIB, size), *steps, MIB, 2 * steps[-1], 4 * MIB]
    for dtype, op in [("float32", hvd.Average), ("uint8", hvd.Sum)]:
        blocks = everyones(dtype, (PERIOD,), size)
        total = reduced(blocks, op)
        for count in around(boundaries, total.itemsize):
            own, expected = repeated(blocks[hvd.rank()], count), repeated(total, count)
            function = hvd.allreduce if dtype == "uint8" else hvd.allreduce_
            assert_equal(function(own, op=op), expected, (dtype, count))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("backend", ["shm"])
def test_allreduce_on_both_sides_of_the_pull_threshold(start):
    hvd = start(pull_threshold="100k")
    for count in around([100 * KIB], 8):
        inputs = everyones("float64", (count,), hvd.size())
        assert_equal(hvd.allreduce(inputs[hvd.rank()]), reduced(inputs, hvd.Average), count)


@pytest.mark.ranks(2)
def test_a_tensor_beyond_every_default_threshold(hvd):
    count = 16 * MIB + 3
    blocks = everyones("float32", (PERIOD,), hvd.size())
    result = hvd.allreduce_(repeated(blocks[hvd.rank()], count))
    assert np.array_equal(result, repeated(reduced(blocks, hvd.Average), count))


@EVERY_PATH
@pytest.mark.ranks(2, 3, 4)
def test_every_dtype_and_op_beyond_the_small_path(start, pull_threshold):
    hvd = start(pull_threshold=pull_threshold)
    for dtype in DTYPES:
        blocks = everyones(dtype, (131,), hvd.size())
        count = 40 * KIB // blocks[0].itemsize + 1
        scales = [(1, 1)] if dtype == "bool" else [(1, 1), (1, 0.5), (0.5, 2)]
        for (label, op), (pre, post) in itertools.product(ops_for(dtype).items(), scales):
            own = repeated(blocks[hvd.rank()], count)
            hvd.allreduce_(own, op=op, prescale_factor=pre, postscale_factor=post)
            expected = repeated(reduced(blocks, op, pre, post), count)
            assert_equal(own, expected, (dtype, label, pre, post))


def test_the_other_collectives_on_both_sides_of_each_boundary(hvd):
    rank, size = hvd.rank(), hvd.size()
    blocks = everyones("uint8", (PERIOD,), size)
    total = reduced(blocks, hvd.Sum)
    for count in around([buffer_bytes(512 * KIB, size), buffer_bytes(MIB, size), MIB, 2 * MIB], 1):
        inputs = [repeated(block, count) for block in blocks]
        assert_same_bits(hvd.broadcast(inputs[rank], count % size), inputs[count % size], count)
        # One rank's part is at the boundary, and the others' end in earlier steps.
        parts = [array[: count >> 3 * ((r + count) % size)] for r, array in enumerate(inputs)]
        assert_same_bits(hvd.allgather(parts[rank]), np.concatenate(parts), count)

    for count in around(
        [buffer_bytes(512 * KIB, size), buffer_bytes(MIB, size), 2 * buffer_bytes(MIB, size)], 1
    ):
        inputs = [repeated(block, count * size + 1) for block in blocks]
        expected = share(repeated(total, count * size + 1), rank, size)
        assert_equal(hvd.reducescatter(inputs[rank], op=hvd.Sum), expected, count)
        splits = [[count >> 3 * ((a + b) % size) for b in range(size)] for a in range(size)]
        rows, _ = hvd.alltoall(inputs[rank], splits[rank])
        assert_same_bits(rows, exchanged(inputs, splits, rank), count)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("threshold", [0, 1000, "64MiB"])
def test_fused_tensors_keep_their_own_results(start, threshold):
    hvd = start(fusion_threshold=threshold)
    counts = [1, 0, 7, 125, 3, 250, 70_001, 2, 300_007, 33, MIB - 1, 5, MIB, 9]
    cases = []
    for seed, (count, dtype) in enumerate(itertools.product(counts, ["float32", "int8"])):
        blocks = everyones(dtype, (PERIOD,), hvd.size(), seed)
        cases.append((blocks, count, [hvd.Average, hvd.Sum, hvd.Max][seed % 3], seed % 3))

    owns = [repeated(blocks[hvd.rank()], count) for blocks, count, _, _ in cases]
    handles = [
        (hvd.allreduce_async(own, op=op), hvd.broadcast_async(own, root))
        for own, (_, _, op, root) in zip(owns, cases, strict=True)
    ]
    for (total, copy), (blocks, count, op, root) in zip(handles, cases, strict=True):
        assert_equal(hvd.synchronize(total), repeated(reduced(blocks, op), count), count)
        assert_equal(hvd.synchronize(copy), repeated(blocks[root], count), count)

    # A group is matched in one round, so it is fused whatever the timing.
    hvd.grouped_allreduce_(owns)
    for own, (blocks, count, _, _) in zip(owns, cases, strict=True):
        assert_equal(own, repeated(reduced(blocks, hvd.Average), count), count)


@EVERY_PATH
@pytest.mark.ranks(2, 3, 4)
def test_all_ranks_get_identical_bits_from_sums_that_round(start, pull_threshold, world):
    hvd = start(pull_threshold=pull_threshold)
    digests = {}
    for dtype, count in itertools.product([*FLOATS, "complex64"], (5, 1000, 270_001)):
        rng = np.random.default_rng(count)
        blocks = (rng.normal(size=(hvd.size(), PERIOD)) * rng.lognormal(size=PERIOD)).astype(dtype)
        epsilon = {"float16": 2**-10, "bfloat16": 2**-7, "float64": 2**-50}.get(dtype, 2**-21)
        bound = repeated(epsilon * abs(blocks.astype(complex)).sum(axis=0) + 2**-24, count)
        for op in (hvd.Sum, hvd.Average):
            result = hvd.allreduce(repeated(blocks[hvd.rank()], count), op=op)
            digests[dtype, count, op] = hashlib.sha1(result.tobytes()).hexdigest()
            exact = repeated(reduced(list(blocks.astype(complex)), op), count)
            assert (abs(result.astype(complex) - exact) <= bound).all(), (dtype, count, op)
    assert world.gather(digests) == [digests] * hvd.size()


@EVERY_PATH
@pytest.mark.ranks(3)
def test_all_ranks_get_identical_bits_from_signed_zeros_and_nans(start, pull_threshold, world):
    hvd = start(pull_threshold=pull_threshold)
    patterns = np.array([0, 1 << 31, 0x7FC00001 + hvd.rank(), 0xFFC00100 + hvd.rank()], "uint32")
    block = np.random.default_rng(hvd.rank()).choice(patterns, PERIOD).view("float32")
    digests = {
        (count, label): hashlib.sha1(hvd.allreduce(repeated(block, count), op=op)).hexdigest()
        for count in (PERIOD, 50_001)
        for label, op in ops_for("float32").items()
    }
    assert world.gather(digests) == [digests] * hvd.size()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("level", _native.simd_levels())
def test_each_simd_level(start, level):
    hvd = start(simd=level)
    # Whole vectors of every width, and tails of many lengths.
    counts = (1, 7, 16, 31, 64, 65, 191, 259)
    for dtype in DTYPES:
        blocks = everyones(dtype, (max(counts),), hvd.size())
        scales = [(1, 1)] if dtype == "bool" else [(1, 1), (0.5, 2)]
        for (label, op), (pre, post) in itertools.product(ops_for(dtype).items(), scales):
            owns = [blocks[hvd.rank()][:count] for count in counts]
            results = hvd.grouped_allreduce(owns, op=op, prescale_factor=pre, postscale_factor=post)
            expected = reduced(blocks, op, pre, post)
            for result, count in zip(results, counts, strict=True):
                assert_equal(result, expected[:count], (dtype, label, pre, post, count))
