"""reduce, gather and scatter."""

import numpy as np
import pytest

from collectives.oracle import assert_equal, numbers, reduced, share

pytestmark = pytest.mark.ranks(3)
# In a round's payload, in one step, and in several.
ROWS = (0, 4, 5_000, 200_001)


@pytest.mark.parametrize("pull_threshold", [0, 1])
def test_only_the_root_gets_a_reduction_or_the_rows(start, pull_threshold):
    hvd = start(pull_threshold=pull_threshold)
    for root, rows in enumerate(ROWS):
        root %= 3
        alike = [numbers("float32", (rows, 3), rank) for rank in range(3)]
        uneven = [numbers("int16", (rows * rank, 2), rank) for rank in range(3)]
        results = [
            hvd.reduce(alike[hvd.rank()], root),
            hvd.reduce(alike[hvd.rank()], root, op=hvd.Sum, postscale_factor=0.5),
            hvd.synchronize(hvd.reduce_async(alike[hvd.rank()], root, op=hvd.Max)),
            hvd.gather(uneven[hvd.rank()], root),
            hvd.synchronize(hvd.gather_async(uneven[hvd.rank()][:, ::-1], root, name="rows")),
        ]
        if hvd.rank() != root:
            assert results == [None] * 5
            continue
        wanted = [
            reduced(alike, hvd.Average),
            reduced(alike, hvd.Sum, postscale=0.5),
            reduced(alike, hvd.Max),
            np.concatenate(uneven),
            np.concatenate(uneven)[:, ::-1],
        ]
        for actual, expected in zip(results, wanted, strict=True):
            assert_equal(actual, expected)


def test_scatter_divides_the_roots_rows(hvd):
    for root, rows in enumerate(ROWS):
        whole, is_root = numbers("float64", (rows, 2), 0), hvd.rank() == root % 3
        own = whole if is_root else np.empty((hvd.rank(), 2))
        assert_equal(hvd.scatter(own, root % 3), share(whole, hvd.rank(), 3))
        splits = [rows // 4, 0, rows // 2]
        part = hvd.synchronize(hvd.scatter_async(own, root % 3, splits=splits if is_root else None))
        assert_equal(part, np.split(whole, np.cumsum(splits))[hvd.rank()])


def test_results_go_to_out(hvd):
    rank, own = hvd.rank(), np.full(4, hvd.rank() + 1.0)
    rows = np.zeros(24)[::2]
    assert hvd.gather(own, 1, out=rows) is (rows if rank == 1 else None)
    assert rows.tolist() == np.repeat([1, 2, 3], 4).dot(rank == 1).tolist()
    part = np.zeros(4)
    assert hvd.scatter(rows, 1, out=part) is part
    assert_equal(part, own)
    assert hvd.reduce(own, 2, op=hvd.Sum, out=own) is (own if rank == 2 else None)
    assert own.tolist() == [6 if rank == 2 else rank + 1] * 4


def test_the_root_is_a_rank_of_the_job(hvd):
    ends = hvd.add_process_set([0, 2])
    if ends.included():
        gathered = hvd.gather(hvd.rank(), 2, process_set=ends)
        assert gathered is None if hvd.rank() == 0 else gathered.tolist() == [0, 2]
        with pytest.raises(ValueError, match=r"one of the ranks \[0, 2\], not 1"):
            hvd.reduce(1.0, 1, process_set=ends)


def test_errors(hvd):
    for call in (hvd.reduce, hvd.gather, hvd.scatter):
        with pytest.raises(hvd.MismatchError, match=f"(?s)root rank.*{call.__name__} of"):
            call(np.ones(3), hvd.rank() % 2)
        with pytest.raises(hvd.MismatchError, match="shape"):
            call(np.ones((3, 1 + hvd.rank())), 0)
        for root in (None, 3, "0"):
            with pytest.raises(ValueError, match="root_rank must be one of"):
                call(np.ones(3), root)
    with pytest.raises(ValueError, match="not Adasum"):
        hvd.reduce(np.ones(3), 0, op=hvd.Adasum)
    with pytest.raises(ValueError, match=r"(?s)dtype object is not supported"):
        hvd.scatter(None, 0)
