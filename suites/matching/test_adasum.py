"""Adasum against its recursive definition."""

import itertools

import numpy as np
import pytest

from collectives.oracle import EVERY_PATH, assert_equal

pytestmark = pytest.mark.ranks(1, 2, 4)

TOLERANCES = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-22, "float64": 1e-11}


def adasum(vectors):
    if len(vectors) == 1:
        return vectors[0].astype(float)
    half = len(vectors) // 2
    a, b = adasum(vectors[:half]), adasum(vectors[half:])
    return sum((1 - (a * b).sum() / (2 * (v * v).sum())) * v for v in (a, b) if v.any()) + 0 * a


def gradients(dtype, shape, size, seed=0):
    """Neither parallel nor orthogonal, and of different lengths."""
    rng = np.random.default_rng(seed)
    common = rng.normal(size=shape)
    return [np.array((common + rng.normal(size=shape)) * (r + 1), dtype) for r in range(size)]


def assert_close(actual, expected, dtype, case=""):
    assert (actual.dtype, actual.shape) == (dtype, expected.shape), case
    bound = TOLERANCES[dtype] * abs(expected).max(initial=0)
    assert (abs(actual.astype(float) - expected) <= bound).all(), case


@EVERY_PATH
def test_it_matches_the_definition_with_equal_bits_on_all_ranks(start, pull_threshold, world):
    hvd = start(pull_threshold=pull_threshold)
    shapes = [(), (0,), (3,), (255,), (257,), (41, 25)]
    for dtype, shape in [*itertools.product(TOLERANCES, shapes), ("float64", (140_001,))]:
        inputs = gradients(dtype, shape, hvd.size())
        result = hvd.allreduce(inputs[hvd.rank()], op=hvd.Adasum)
        assert_close(result, adasum(inputs), dtype, (dtype, shape))
        assert_equal(hvd.allreduce_(inputs[hvd.rank()], op=hvd.Adasum), result, (dtype, shape))
        assert len(set(world.gather(result.tobytes()))) == 1, (dtype, shape)


def test_orthogonal_inputs_add_and_equal_inputs_average(hvd):
    axes = np.diag(np.arange(1.0, hvd.size() + 1))
    assert_equal(hvd.allreduce(axes[hvd.rank()], op=hvd.Adasum), axes.sum(axis=0))
    for same in (np.arange(5.0), np.full(1000, 60000, "float16"), np.full(9, 2**127, "float32")):
        assert_equal(hvd.allreduce(same, op=hvd.Adasum), same)


def test_inputs_that_are_zero_or_cancel(hvd):
    for signs in itertools.product((0, 1, -1), repeat=hvd.size()):
        vectors = gradients("float64", (6,), 2)
        inputs = [sign * vectors[rank // 2] for rank, sign in enumerate(signs)]
        result = hvd.allreduce(inputs[hvd.rank()], op=hvd.Adasum)
        np.testing.assert_allclose(result, adasum(inputs), atol=1e-12, err_msg=str(signs))


@pytest.mark.ranks(4)
def test_a_pair_that_nearly_cancels_still_has_a_direction(hvd):
    """The pair's result is tiny, but the next level removes a share of the other pair along it."""
    for residue in (1e-3, 1e-6, 1e-9):
        inputs = list(np.array([[1, 0, 0], [-1, residue, 0], [0, 1, 1], [0, 1, 1]]))
        result = hvd.allreduce(inputs[hvd.rank()], op=hvd.Adasum)
        np.testing.assert_allclose(result, adasum(inputs), atol=1e-6, err_msg=str(residue))


def test_each_tensor_of_a_group_is_combined_by_itself(hvd):
    group = [gradients("float32", (n + 2,), hvd.size(), n) for n in range(6)]
    owns = [inputs[hvd.rank()] for inputs in group]
    handles = [hvd.allreduce_async(own, op=hvd.Adasum) for own in owns]
    results = [*hvd.grouped_allreduce(owns, op=hvd.Adasum), *map(hvd.synchronize, handles)]
    for result, inputs in zip(results, group * 2, strict=True):
        assert_close(result, adasum(inputs), "float32")


def test_scale_factors_apply_before_and_after(hvd):
    inputs = gradients("float64", (9,), hvd.size())
    how = {"op": hvd.Adasum, "prescale_factor": -0.3, "postscale_factor": 7}
    expected = 7 * adasum([-0.3 * array for array in inputs])
    assert_close(hvd.allreduce(inputs[hvd.rank()], **how), expected, "float64")


@pytest.mark.ranks(4)
def test_a_joined_rank_counts_as_zeros(hvd):
    for joined in ([0], [2, 3], [0, 1, 3]):
        inputs = [v * (r not in joined) for r, v in enumerate(gradients("float64", (300,), 4))]
        if hvd.rank() not in joined:
            result = hvd.allreduce(inputs[hvd.rank()], op=hvd.Adasum)
            assert_close(result, adasum(inputs), "float64", joined)
        hvd.join()


@pytest.mark.ranks(2)
def test_it_needs_real_floats(hvd):
    for dtype in ("int32", "bool", "complex64"):
        with pytest.raises(ValueError, match="Adasum needs real floating"):
            hvd.allreduce(np.ones(2, dtype), op=hvd.Adasum)


@pytest.mark.ranks(3)
def test_it_needs_the_global_set_and_a_power_of_two(hvd):
    for members in (hvd.global_process_set, hvd.add_process_set([0, 1])):
        if members.included():
            with pytest.raises(NotImplementedError, match="power of two"):
                hvd.allreduce(np.ones(2), op=hvd.Adasum, process_set=members)
    assert hvd.allreduce(np.array(1), op=hvd.Sum) == 3
