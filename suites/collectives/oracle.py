"""Inputs for every rank, and what the collectives must make of them."""

import functools
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from hvdlib import Average, Max, Min, Product, Sum

INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
FLOATS = ["float16", np.dtype(ml_dtypes.bfloat16).name, "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
DTYPES = ["bool", *INTEGERS, *FLOATS, *COMPLEX]
OPS = {"Average": Average, "Sum": Sum, "Min": Min, "Max": Max, "Product": Product}
SHAPES = [(), (0,), (1,), (3,), (131,), (5, 3), (0, 3), (3, 0), (2, 1, 3, 2)]

# For tests that call start(pull_threshold=pull_threshold).
EVERY_PATH = pytest.mark.parametrize(
    ("backend", "pull_threshold"),
    [("shm", 0), ("shm", 1), ("mpi", 0), ("tcp", 0), ("two-level", 0)],
    ids=["shm", "cma", "mpi", "tcp", "two-level"],
)

_FOLDS = {
    Average: operator.add,
    Sum: operator.add,
    Min: np.minimum,
    Max: np.maximum,
    Product: operator.mul,
}


def ops_for(dtype):
    """The reductions that have a meaning for `dtype`, by name."""
    meaningless = {"b": [Average], "c": [Min, Max]}.get(np.dtype(dtype).kind, [])
    return {label: op for label, op in OPS.items() if op not in meaningless}


def numbers(dtype, shape, rank, seed=0):
    """Integers span their whole range. Floats are short enough for float32 to add or multiply
    four of them exactly, so the order of a reduction cannot excuse any difference."""
    rng = np.random.default_rng([rank, seed])
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        values = rng.integers(2, size=shape)
    elif dtype.kind in "iu":
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    else:
        values = rng.integers(-24, 25, shape) / 8
        if dtype.kind == "c":
            values = values + 1j * rng.integers(-24, 25, shape) / 8
    return np.array(values, dtype)


def everyones(dtype, shape, size, seed=0):
    return [numbers(dtype, shape, rank, seed) for rank in range(size)]


def bit_patterns(dtype, shape, rank, seed=0):
    """Anything that the dtype can hold, signalling NaNs included."""
    if dtype == "bool":
        return numbers(dtype, shape, rank, seed)
    length = int(np.prod(shape)) * np.dtype(dtype).itemsize
    data = bytearray(np.random.default_rng([rank, seed]).bytes(length))
    return np.frombuffer(data, dtype).reshape(shape)


def reduced(inputs, op, prescale=1.0, postscale=1.0, size=None):
    """`size` is the divisor of an average, where not every rank has an input."""
    dtype, shape = inputs[0].dtype, inputs[0].shape
    rows = [array.reshape(-1) for array in inputs]
    divisor = (size or len(rows)) if op == Average else 1
    if dtype.kind == "b":
        result = np.any(rows, axis=0) if op in (Sum, Max) else np.all(rows, axis=0)
    elif dtype.kind in "iu":
        result = _reduced_integers(rows, op, Fraction(prescale), Fraction(postscale) / divisor)
    else:
        wide = np.complex128 if dtype.kind == "c" else np.float64
        total = functools.reduce(_FOLDS[op], [row.astype(wide) * prescale for row in rows])
        # NumPy would divide complex numbers by multiplying with a rounded reciprocal.
        result = (total.view(np.float64) / divisor * postscale).view(wide)
    return result.astype(dtype).reshape(shape)


def _reduced_integers(rows, op, prescale, postscale):
    """Sums and products wrap. Scaling truncates toward zero, and saturates."""
    limits = np.iinfo(rows[0].dtype)

    def scaled(values, factor):
        if factor == 1:
            return values
        exact = values * factor.numerator
        truncated = np.sign(exact) * (abs(exact) // factor.denominator)
        return np.minimum(np.maximum(truncated, limits.min), limits.max)

    total = functools.reduce(_FOLDS[op], [scaled(row.astype(object), prescale) for row in rows])
    if op != Average:
        total = (total - limits.min) % 2**limits.bits + limits.min
    return np.minimum(np.maximum(scaled(total, postscale), limits.min), limits.max)


def share(array, index, size):
    """The rows that reducescatter gives to member `index`."""
    return np.array_split(array, size)[index]


def exchanged(inputs, splits, index):
    """The rows that alltoall gives to member `index`, given every member's splits."""
    return np.concatenate(
        [
            array[sum(counts[:index]) : sum(counts[: index + 1])]
            for array, counts in zip(inputs, splits, strict=True)
        ]
    )


def assert_equal(actual, expected, case=""):
    """In dtype, shape and value. NaN equals NaN, and zeros equal each other."""
    __tracebackhide__ = True
    _assert_same_type(actual, expected, case)
    if actual.tobytes() == expected.tobytes():
        return
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    wrong = np.flatnonzero((actual != expected) & ((actual == actual) | (expected == expected)))
    assert not wrong.size, (
        f"{case}: {wrong.size} of {actual.size} elements are wrong; "
        f"those at {wrong[:4]} are {actual[wrong[:4]]}, not {expected[wrong[:4]]}"
    )


def assert_same_bits(actual, expected, case=""):
    __tracebackhide__ = True
    _assert_same_type(actual, expected, case)
    assert actual.tobytes() == expected.tobytes(), f"{case}: {actual!r} is not {expected!r}"


def _assert_same_type(actual, expected, case):
    __tracebackhide__ = True
    assert isinstance(actual, np.ndarray), f"{case}: {actual!r} is no array"
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"{case}: got {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
    )
