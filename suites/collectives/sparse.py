"""Sparse integers for the adapters' tests, and their dense average in Python's own integers."""

import numpy as np


def integer_slices(dtype, size):
    """Each rank's `(indices, rows)`, and the average.

    Indices repeat within and across ranks. Two rows hold the dtype's limits on every rank.
    """
    limits, inputs, total = np.iinfo(dtype), [], np.zeros((9, 4), object)
    for rank in range(size):
        rng = np.random.default_rng(rank)
        indices = np.append(rng.integers(5, size=6 * rank), [7, 6])
        rows = rng.integers(max(limits.min, -9), 10, (len(indices), 4), dtype)
        rows[-2:] = np.array([[limits.max] * 4, [limits.min] * 3 + [limits.min + rank]], dtype)
        dense = np.zeros(total.shape, dtype)
        np.add.at(dense, indices, rows)
        total += dense.astype(object)
        inputs.append((indices, rows))
    return inputs, np.where(total < 0, -(-total // size), total // size).astype(dtype)
