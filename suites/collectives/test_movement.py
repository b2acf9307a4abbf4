"""The collectives that move bytes without changing them, and barrier."""

import itertools

import numpy as np
import pytest

from collectives.oracle import DTYPES, SHAPES, assert_same_bits, bit_patterns, exchanged

pytestmark = pytest.mark.ranks(1, 2, 3, 4)

ROW_SHAPES = [(), (3,), (0,), (2, 5)]


def test_broadcast_from_every_root(hvd):
    roots = itertools.cycle(range(hvd.size()))
    for (dtype, shape), root in zip(itertools.product(DTYPES, SHAPES), roots, strict=False):
        own = bit_patterns(dtype, shape, hvd.rank())
        case = (dtype, shape, root)
        assert_same_bits(hvd.broadcast(own, root), bit_patterns(dtype, shape, root), case)
        assert_same_bits(own, bit_patterns(dtype, shape, hvd.rank()), "the input")


def test_allgather_of_even_uneven_and_missing_rows(hvd):
    layouts = [(2, 2, 2, 2), (1, 4, 2, 7), (0, 3, 0, 1), (5, 0, 0, 0), (0, 0, 0, 0)]
    for dtype, rest, rows in itertools.product(DTYPES, ROW_SHAPES, layouts):
        inputs = [bit_patterns(dtype, (rows[rank], *rest), rank) for rank in range(hvd.size())]
        result = hvd.allgather(inputs[hvd.rank()])
        assert_same_bits(result, np.concatenate(inputs), (dtype, rest, rows))


@pytest.mark.parametrize("name", [None, "rows"])
@pytest.mark.parametrize("unit", [1, 3000])
def test_repeated_gathers_whose_sizes_change_on_some_ranks(hvd, name, unit):
    """A repeated call's sizes come from the cache, unless any one rank's have changed."""
    size, rng = hvd.size(), np.random.default_rng(0)
    counts = np.ones((size, size), int)
    for step in range(60):
        if step % 3 == 0:
            counts[rng.integers(size), rng.integers(size)] = rng.integers(3)
        splits = counts * unit
        inputs = [bit_patterns("int32", (row.sum(),), step + r) for r, row in enumerate(splits)]
        gathered = hvd.allgather(inputs[hvd.rank()], name=name and "gathered")
        assert_same_bits(gathered, np.concatenate(inputs), step)
        result, received = hvd.alltoall(inputs[hvd.rank()], splits[hvd.rank()], name=name)
        parts = [
            np.split(x, row.cumsum())[hvd.rank()] for x, row in zip(inputs, splits, strict=True)
        ]
        assert_same_bits(result, np.concatenate(parts), step)
        assert received.tolist() == splits[:, hvd.rank()].tolist()


def test_allgather_takes_a_scalar_as_one_row(hvd):
    result = hvd.allgather(np.array(hvd.rank(), "int16"))
    assert_same_bits(result, np.arange(hvd.size(), dtype="int16"))


def test_alltoall_without_splits_sends_equal_parts(hvd):
    size = hvd.size()
    for dtype, rest in itertools.product(DTYPES, ROW_SHAPES):
        # The parts of one sender are equal; those of different senders need not be.
        inputs = [bit_patterns(dtype, (size * (rank + 1), *rest), rank) for rank in range(size)]
        expected = exchanged(inputs, [[rank + 1] * size for rank in range(size)], hvd.rank())
        assert_same_bits(hvd.alltoall(inputs[hvd.rank()]), expected, (dtype, rest))


def test_alltoall_with_splits(hvd):
    size, rng = hvd.size(), np.random.default_rng(0)
    for dtype, rest, unsent in itertools.product(DTYPES, ROW_SHAPES, (0, 2)):
        splits = rng.integers(4, size=(size, size), dtype="int32")
        inputs = [bit_patterns(dtype, (sum(splits[r]) + unsent, *rest), r) for r in range(size)]
        rows, received = hvd.alltoall(inputs[hvd.rank()], splits[hvd.rank()])
        case = (dtype, rest, splits.tolist())
        assert_same_bits(rows, exchanged(inputs, splits, hvd.rank()), case)
        assert_same_bits(received, splits[:, hvd.rank()], case)


def test_splits_may_be_any_sequence_of_integers(hvd):
    size = hvd.size()
    counts = list(range(size))
    for splits in (counts, tuple(counts), range(size), np.array(counts, "uint8"), np.arange(size)):
        rows, received = hvd.alltoall(np.full(sum(counts), hvd.rank()), splits)
        assert rows.tolist() == np.repeat(range(size), hvd.rank()).tolist()
        assert_same_bits(received, np.full(size, hvd.rank(), "int32"), splits)


def test_alltoall_sends_received_rows_back(hvd):
    splits = [(hvd.rank() + 2 * peer) % 3 for peer in range(hvd.size())]
    own = bit_patterns("float32", (sum(splits), 2), hvd.rank())
    rows, received = hvd.alltoall(*hvd.alltoall(own, splits))
    assert_same_bits(rows, own)
    assert received.tolist() == splits


@pytest.mark.ranks(2)
def test_row_counts_beyond_32_bits(hvd):
    own = np.empty((2**33, 0), "uint8")
    assert hvd.allgather(own).shape == (2**34, 0)
    assert hvd.reducescatter(own).shape == (2**32, 0)
    rows, received = hvd.alltoall(own, [2**32, 2**32])
    assert (rows.shape, received.tolist()) == ((2**33, 0), [2**32, 2**32])


def test_no_rank_leaves_a_barrier_before_all_have_entered(hvd, world):
    for turn in range(20):
        (world.tmp_path / f"{turn}-{hvd.rank()}").touch()
        assert hvd.barrier() is None
        assert len(list(world.tmp_path.glob(f"{turn}-*"))) == hvd.size()
