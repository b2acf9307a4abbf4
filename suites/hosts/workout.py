"""Every collective in every size class, against NumPy, for jobs on several hosts."""

import itertools

import numpy as np

import hvdlib as hvd
from collectives.oracle import (
    DTYPES,
    assert_equal,
    everyones,
    exchanged,
    numbers,
    ops_for,
    reduced,
    share,
)

# One rail; several rails with a short last one; and three chunks.
LENGTHS = (0, 3, 9_001, 600_001)


def reductions(process_set):
    index, size = process_set.rank(), process_set.size()
    cases = [
        (dtype, length) for dtype in DTYPES for length in (3, 9_001) if length == 3 or "f" in dtype
    ]
    cases += [("float32", 0), ("float32", 600_001), ("float16", 600_001), ("int16", 40_001)]
    for dtype, length in cases:
        inputs = everyones(dtype, (length,), size)
        ops = ops_for(dtype).values() if length < 10_000 else [hvd.Sum]
        for op, scale in itertools.product(ops, [1] if dtype == "bool" else [1, 0.5]):
            how = {"op": op, "prescale_factor": scale, "process_set": process_set}
            expected, case = reduced(inputs, op, scale), (dtype, length, op, scale)
            assert_equal(hvd.allreduce_(inputs[index].copy(), **how), expected, case)
            if scale == 1:
                scattered = hvd.reducescatter(inputs[index], **how)
                assert_equal(scattered, share(expected, index, size), case)


def overflow_in_some_chunks(process_set):
    own = np.ones(600_001, "float32")
    huge = [0, 140_000, 300_000, 600_000]
    own[huge], own[300_001] = 3e38, np.nan if process_set.rank() == 0 else 1
    expected = np.ones_like(own)
    expected[huge], expected[300_001] = 3e38, np.nan
    own[1], expected[1] = process_set.rank(), (process_set.size() - 1) / 2
    np.testing.assert_allclose(hvd.allreduce_(own, process_set=process_set), expected, 1e-6)


def movement(process_set):
    index, size, where = process_set.rank(), process_set.size(), {"process_set": process_set}
    for length in LENGTHS:
        inputs = everyones("float32", (length,), size)
        for member, root in enumerate(process_set.ranks):
            assert_equal(hvd.broadcast(inputs[index], root, **where), inputs[member])
        uneven = [array[: length // (1 + member)] for member, array in enumerate(inputs)]
        assert_equal(hvd.allgather(uneven[index], **where), np.concatenate(uneven))
        splits = [[length // (size + (a + b) % 3) for b in range(size)] for a in range(size)]
        received = hvd.alltoall(inputs[index], splits[index], **where)[0]
        assert_equal(received, exchanged(inputs, splits, index))


def fused(process_set):
    index, size = process_set.rank(), process_set.size()
    lengths = [1, 0, 70_001, 5, 250_000, 17]
    order = np.random.default_rng(index).permutation(len(lengths)).tolist()
    handles = {
        n: hvd.allreduce_async(
            numbers("float64", lengths[n], index, n), name=str(n), process_set=process_set
        )
        for n in order
    }
    for n, handle in handles.items():
        expected = reduced(everyones("float64", lengths[n], size, n), hvd.Average)
        assert_equal(hvd.synchronize(handle), expected)


def rooted_and_messages(process_set):
    index, ranks = process_set.rank(), process_set.ranks
    for length in LENGTHS:
        inputs, options = everyones("float32", (length,), len(ranks)), {"process_set": process_set}
        total = hvd.reduce(inputs[index], ranks[1], op=hvd.Sum, **options)
        rows = hvd.gather(inputs[index], ranks[1], **options)
        if index == 1:
            assert_equal(total, reduced(inputs, hvd.Sum))
            assert_equal(rows, np.concatenate(inputs))
        part = hvd.scatter(inputs[index], ranks[1], **options)
        assert_equal(part, share(inputs[1], index, len(ranks)))
        sends = [hvd.send_async(inputs[index], rank, **options) for rank in ranks]
        for rank, expected in zip(ranks, inputs, strict=True):
            hvd.recv(received := np.empty_like(expected), rank, **options)
            assert_equal(received, expected)
        for handle in sends:
            hvd.synchronize(handle)


def joining():
    if hvd.rank() != 0:
        own = np.full(20_000, 2.0)
        assert_equal(hvd.allreduce(own, op=hvd.Sum), own * (hvd.size() - 1))
        assert_equal(hvd.allgather(own), np.tile(own, hvd.size() - 1))
        assert_equal(hvd.broadcast(own * hvd.rank(), 1), own)
    hvd.join()


def run_all():
    """Returns the bits of inexact sums, which must be the same on all ranks."""
    everyone = hvd.global_process_set
    last = hvd.size() - 1
    subsets = [hvd.add_process_set(ranks) for ranks in ([0, 1], [1, last], [0, 1, last])]
    reductions(everyone)
    for process_set in [everyone, *subsets]:
        if process_set.included():
            overflow_in_some_chunks(process_set)
            movement(process_set)
            fused(process_set)
            rooted_and_messages(process_set)
    joining()
    for process_set in subsets:
        hvd.remove_process_set(process_set)
    noise = np.random.default_rng(hvd.rank()).normal(size=40_000).astype("float32")
    return [hvd.allreduce(noise[:length]).tobytes() for length in (100, 40_000)]
