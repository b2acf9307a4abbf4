"""Seeded hypothesis cases for each collective."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from collectives.oracle import (
    DTYPES,
    assert_equal,
    assert_same_bits,
    bit_patterns,
    everyones,
    exchanged,
    ops_for,
    reduced,
    share,
)

pytestmark = pytest.mark.ranks(1, 2, 3, 4)

seeded = settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
dtypes = st.sampled_from(DTYPES)
lengths = st.integers(0, 9) | st.integers(0, 1500)
row_shapes = st.lists(st.integers(0, 3), max_size=2).map(tuple)
factors = st.sampled_from([1.0, 0.5, -2.0, 0.125])
seeds = st.integers(0, 2**32)


def for_each_rank(strategy):
    return st.lists(strategy, min_size=4, max_size=4)


@st.composite
def reductions(draw):
    dtype = draw(dtypes)
    op = draw(st.sampled_from(list(ops_for(dtype).values())))
    scales = (1.0, 1.0) if dtype == "bool" else (draw(factors), draw(factors))
    shapes = draw(st.lists(st.tuples(lengths, row_shapes), min_size=1, max_size=3))
    return dtype, op, scales, [(rows, *rest) for rows, rest in shapes]


@seeded
@given(reduction=reductions(), seed=seeds)
def test_reductions(hvd, reduction, seed):
    dtype, op, (pre, post), shapes = reduction
    how = {"op": op, "prescale_factor": pre, "postscale_factor": post}
    group = [everyones(dtype, shape, hvd.size(), seed + n) for n, shape in enumerate(shapes)]
    owns = [inputs[hvd.rank()] for inputs in group]
    totals, parts = hvd.grouped_allreduce(owns, **how), hvd.grouped_reducescatter(owns, **how)
    for inputs, total, part in zip(group, totals, parts, strict=True):
        expected = reduced(inputs, op, pre, post)
        assert_equal(total, expected)
        assert_equal(part, share(expected, hvd.rank(), hvd.size()))


@seeded
@given(dtype=dtypes, rows=for_each_rank(lengths), rest=row_shapes, seed=seeds)
def test_allgather_and_broadcast(hvd, dtype, rows, rest, seed):
    inputs = [bit_patterns(dtype, (rows[r], *rest), r, seed) for r in range(hvd.size())]
    assert_same_bits(hvd.allgather(inputs[hvd.rank()]), np.concatenate(inputs))
    root = seed % hvd.size()
    own = bit_patterns(dtype, inputs[root].shape, hvd.rank(), seed)
    assert_same_bits(hvd.broadcast_(own, root), inputs[root])


@seeded
@given(dtype=dtypes, table=for_each_rank(for_each_rank(lengths)), rest=row_shapes, seed=seeds)
def test_alltoall(hvd, dtype, table, rest, seed):
    size = hvd.size()
    splits = [counts[:size] for counts in table[:size]]
    inputs = [bit_patterns(dtype, (sum(table[r]), *rest), r, seed) for r in range(size)]
    rows, received = hvd.alltoall(inputs[hvd.rank()], splits[hvd.rank()])
    assert_same_bits(rows, exchanged(inputs, splits, hvd.rank()))
    assert received.tolist() == [counts[hvd.rank()] for counts in splits]
