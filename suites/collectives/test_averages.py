"""The numerical promises, on every route that a reduction can take."""

import ml_dtypes
import numpy as np
import pytest

from collectives.oracle import COMPLEX, EVERY_PATH, FLOATS, INTEGERS, assert_equal, reduced, share

pytestmark = [pytest.mark.ranks(2, 3, 4), EVERY_PATH]


@pytest.fixture
def hvd(start, pull_threshold):
    return start(pull_threshold=pull_threshold)


def check_every_route(hvd, own, expected, **how):
    """Short and long, in place and not, fused with a neighbour, and scattered."""
    for copies in (1, 40_000 // own.nbytes):
        tensor, wanted = np.tile(own, copies), np.tile(expected, copies)
        case = (str(own.dtype), copies)
        assert_equal(hvd.allreduce(tensor, **how), wanted, case)
        assert_equal(hvd.grouped_allreduce([own, tensor], **how)[1], wanted, case)
        assert_equal(hvd.reducescatter(tensor, **how), share(wanted, hvd.rank(), hvd.size()), case)
        assert_equal(hvd.allreduce_(tensor, **how), wanted, case)


def test_large_values_average_to_themselves(hvd):
    cases = [("float16", [60000]), ("int32", [2 * 10**9]), ("int64", [2**53 + 1, -(2**53) - 1])]
    cases += [(dtype, [np.iinfo(dtype).min, np.iinfo(dtype).max]) for dtype in INTEGERS]
    for dtype in FLOATS:
        largest = ml_dtypes.finfo(dtype).max
        cases.append((dtype, [largest, -largest, 1]))
    for dtype in COMPLEX:
        largest = np.finfo(dtype).max
        cases.append((dtype, [complex(largest, -largest), 1j]))
    for dtype, values in cases:
        own = np.array(values, dtype)
        check_every_route(hvd, own, own)


def test_an_average_survives_partial_sums_that_overflow(hvd):
    for dtype in ("bfloat16", "float32", "float64"):
        unit = 2.0 ** (ml_dtypes.finfo(dtype).maxexp - 2)
        # Each column overflows if its two equal values are added first.
        table = np.array([[3, -3, 3], [3, 3, -3], [-3, 3, 3], [-3, -3, 0]])[: hvd.size()]
        expected = np.array(table.sum(axis=0) / hvd.size() * unit, dtype)
        check_every_route(hvd, np.array(table[hvd.rank()] * unit, dtype), expected)


def test_a_scaled_average_does_not_overflow_on_the_way(hvd):
    for dtype in FLOATS:
        own = np.array([2.0 ** (ml_dtypes.finfo(dtype).maxexp - 1), 1], dtype)
        half = np.array(own.astype(float) / 2, dtype)
        check_every_route(hvd, own, half, postscale_factor=0.5)
        check_every_route(hvd, own, own, prescale_factor=4, postscale_factor=0.25)
    for dtype in ("int32", "int64"):
        own = np.array([np.iinfo(dtype).max], dtype)
        check_every_route(hvd, own, own // 2, postscale_factor=0.5)


def test_one_overflow_in_a_long_tensor_leaves_the_rest_right(hvd):
    count = 700_001
    ramp = np.arange(count, dtype="float32")
    for position in (0, 2**18 - 1, 2**18, count - 1):
        own = ramp + 2 * hvd.rank()
        expected = ramp + (hvd.size() - 1)
        own[position] = expected[position] = 3e38
        hvd.grouped_allreduce_([own[:1001], own[1001:]])
        assert_equal(own, expected, position)


def test_integer_averages_truncate_toward_zero(hvd):
    sums = np.arange(-13, 14)
    for dtype in INTEGERS:
        values = abs(sums) if dtype.startswith("u") else sums
        own = values * (hvd.rank() == 1)
        expected = np.trunc(values / hvd.size())
        check_every_route(hvd, own.astype(dtype), expected.astype(dtype))


def test_integer_averages_are_exact_near_the_limits(hvd):
    for dtype in INTEGERS:
        limits = np.iinfo(dtype)
        inputs = [
            np.array(
                [limits.max - rank, limits.min + rank, (limits.min, limits.max)[rank % 2]], dtype
            )
            for rank in range(hvd.size())
        ]
        check_every_route(hvd, inputs[hvd.rank()], reduced(inputs, hvd.Average))


@pytest.mark.ranks(3, 4)
def test_half_precision_accumulates_in_float32(hvd):
    # Adding 1 to `big` in half precision gives `big` again.
    for dtype, big in [("float16", 2048), ("bfloat16", 256)]:
        table = np.array([[big, 1, 1], [1, big, 1], [1, 1, big], [0, 0, 0]], dtype)
        check_every_route(hvd, table[hvd.rank()], np.full(3, big + 2, dtype), op=hvd.Sum)
    for op, values in [(hvd.Sum, [60000, 60000, -60000, 0]), (hvd.Product, [60000, 4, 0.25, 1])]:
        own = np.array([values[hvd.rank()]], "float16")
        check_every_route(hvd, own, np.array([60000], "float16"), op=op)


def test_a_sum_that_does_not_fit_is_infinite(hvd):
    for dtype in FLOATS:
        largest = ml_dtypes.finfo(dtype).max
        expected = np.array([np.inf, -np.inf, hvd.size()], dtype)
        check_every_route(hvd, np.array([largest, -largest, 1], dtype), expected, op=hvd.Sum)
