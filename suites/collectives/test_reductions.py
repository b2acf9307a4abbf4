"""allreduce and reducescatter against exact arithmetic."""

import itertools

import numpy as np
import pytest

from collectives.oracle import (
    DTYPES,
    FLOATS,
    SHAPES,
    assert_equal,
    assert_same_bits,
    everyones,
    numbers,
    ops_for,
    reduced,
    share,
)

pytestmark = pytest.mark.ranks(1, 2, 3, 4)

SCALES = [(0.5, 1.0), (1.0, 0.25), (-2.0, 2.0), (0.0, -1.0)]


def test_allreduce_of_every_dtype_op_and_shape(hvd):
    for dtype, shape in itertools.product(DTYPES, SHAPES):
        inputs = everyones(dtype, shape, hvd.size())
        own = inputs[hvd.rank()].copy()
        for label, op in ops_for(dtype).items():
            assert_equal(hvd.allreduce(own, op=op), reduced(inputs, op), (dtype, shape, label))
        assert_same_bits(own, inputs[hvd.rank()], "the input")


def test_reducescatter_of_every_dtype_and_op(hvd):
    for dtype in DTYPES:
        inputs = everyones(dtype, (11, 7), hvd.size())
        for label, op in ops_for(dtype).items():
            expected = share(reduced(inputs, op), hvd.rank(), hvd.size())
            assert_equal(hvd.reducescatter(inputs[hvd.rank()], op=op), expected, (dtype, label))


def test_reducescatter_gives_spare_rows_to_the_first_ranks(hvd):
    for rows, rest in itertools.product(range(10), [(), (3,), (0,), (2, 5)]):
        inputs = everyones("int16", (rows, *rest), hvd.size())
        result = hvd.reducescatter(inputs[hvd.rank()], op=hvd.Sum)
        assert len(result) == rows // hvd.size() + (hvd.rank() < rows % hvd.size())
        assert_equal(result, share(reduced(inputs, hvd.Sum), hvd.rank(), hvd.size()), (rows, rest))


def test_scale_factors(hvd):
    for dtype, (pre, post) in itertools.product(DTYPES[1:], SCALES):
        inputs = everyones(dtype, (19,), hvd.size())
        for label, op in ops_for(dtype).items():
            how = {"op": op, "prescale_factor": pre, "postscale_factor": post}
            expected, case = reduced(inputs, op, pre, post), (dtype, label, pre, post)
            part = share(expected, hvd.rank(), hvd.size())
            assert_equal(hvd.allreduce(inputs[hvd.rank()], **how), expected, case)
            assert_equal(hvd.reducescatter(inputs[hvd.rank()], **how), part, case)


def test_factors_that_binary_cannot_hold(hvd):
    how = {"op": hvd.Sum, "prescale_factor": 0.3, "postscale_factor": 1 / 7}
    inputs = [abs(array) for array in everyones("float32", (50,), hvd.size())]
    expected = reduced(inputs, hvd.Sum, 0.3, 1 / 7)
    np.testing.assert_allclose(hvd.allreduce(inputs[hvd.rank()], **how), expected, rtol=1e-6)
    for dtype in ("int8", "int32", "uint64"):
        result = hvd.allreduce(np.array([10], dtype), op=hvd.Max, prescale_factor=0.3)
        assert_equal(result, np.array([3], dtype), dtype)


def test_nan_and_infinity_on_any_rank_reach_every_rank(hvd):
    size = hvd.size()
    specials = [np.nan, np.inf, -np.inf, 1.0]
    # A column for each way of giving the special values to the ranks.
    table = np.array(list(itertools.product(specials, repeat=size))).T
    for dtype in FLOATS:
        inputs = list(table.astype(dtype))
        for label, op in ops_for(dtype).items():
            with np.errstate(invalid="ignore"):
                expected = reduced(inputs, op)
            assert_equal(hvd.allreduce(inputs[hvd.rank()], op=op), expected, (dtype, label))


def test_subnormals_are_not_flushed(hvd):
    for dtype, bits in zip(FLOATS, ["u2", "u2", "u4", "u8"], strict=True):
        own = np.full(40, hvd.rank() + 1, bits).view(dtype)
        expected = np.full(40, sum(range(hvd.size() + 1)), bits).view(dtype)
        assert_same_bits(hvd.allreduce(own, op=hvd.Sum), expected, dtype)


def test_the_default_op_is_average(hvd):
    inputs = everyones("float32", (9,), hvd.size())
    own, expected = inputs[hvd.rank()], reduced(inputs, hvd.Average)
    assert_equal(hvd.allreduce(own), expected)
    assert_equal(hvd.grouped_allreduce([own])[0], expected)
    assert_equal(hvd.reducescatter(own), share(expected, hvd.rank(), hvd.size()))


@pytest.mark.ranks(2)
def test_average_is_a_deprecated_way_to_choose_the_op(hvd):
    inputs = everyones("float32", (9,), hvd.size())
    for function in (hvd.allreduce, hvd.allreduce_):
        for average, op in [(True, hvd.Average), (False, hvd.Sum)]:
            with pytest.warns(DeprecationWarning, match="average") as caught:
                result = function(inputs[hvd.rank()].copy(), average=average)
            assert_equal(result, reduced(inputs, op))
            assert caught[0].filename == __file__


@pytest.mark.ranks(2)
def test_bf16_compression_keeps_the_range_and_leaves_other_dtypes_as_they_are(hvd):
    how = {"op": hvd.Sum, "compression": hvd.Compression.bf16}
    for dtype in ("float32", "float64"):
        # The first is too large for float16, and the second has too many digits for bfloat16.
        own = np.array([2.0**100, 1 + 2**-10], dtype)
        assert_equal(hvd.allreduce(own, **how), np.array([2.0**101, 2], dtype), dtype)
    for own in (np.array([1 + 2**-10], "float16"), np.array([257], "int32")):
        assert_equal(hvd.allreduce(own, **how), 2 * own, own.dtype.name)


@pytest.mark.ranks(1, 3)
def test_fp16_compression_rounds_floats_and_restores_their_dtype(hvd):
    how = {"op": hvd.Sum, "compression": hvd.Compression.fp16}
    for dtype in ("float16", "float32", "float64", "int32"):
        inputs = everyones(dtype, (7, 2), hvd.size())
        expected = reduced(inputs, hvd.Sum)
        own = inputs[hvd.rank()]
        if dtype != "int32":
            own = own * (1 + 2**-20)  # too little for float16 to hold
        part = share(expected, hvd.rank(), hvd.size())
        assert_equal(hvd.allreduce(own, **how), expected, dtype)
        assert_equal(hvd.grouped_allreduce([own, own], **how)[1], expected, dtype)
        assert_equal(hvd.reducescatter(own, **how), part, dtype)
        assert_equal(hvd.grouped_reducescatter([own, own], **how)[1], part, dtype)


@pytest.mark.ranks(2)
def test_any_object_with_the_two_methods_is_a_compressor(hvd):
    class Flatten:
        def compress(self, tensor):
            return tensor.ravel(), tensor.shape

        def decompress(self, tensor, shape):
            return tensor.reshape(shape)

    shape = [(2, 3), (3, 2)][hvd.rank()]
    result = hvd.allreduce(numbers("int8", shape, hvd.rank()), op=hvd.Max, compression=Flatten())
    assert_equal(result, reduced(everyones("int8", shape, 2), hvd.Max))
