"""A small model, its data, and the reference: its gradients on the joined batch, in NumPy.

The prediction is `features @ weights + table[ids] + bias`, and the loss its mean squared error.
"""

import numpy as np
import tensorflow as tf

START = [np.float64([0.5, -1, 2]), np.float64([1, 0, -1, 0.25, 3]), np.float64(0.1)]


def batch(rank, step=0):
    rng = np.random.default_rng([rank, step])
    return rng.normal(size=(4, 3)), rng.integers(5, size=4), rng.normal(size=4)


def joined(ranks, steps=(0,)):
    batches = [batch(rank, step) for rank in ranks for step in steps]
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def variables():
    return [tf.Variable(value) for value in START]


def loss(model, features, ids, targets):
    weights, table, bias = model
    predictions = tf.linalg.matvec(features, weights) + tf.gather(table, ids) + bias
    return tf.reduce_mean((predictions - targets) ** 2)


def reference_gradients(values, features, ids, targets):
    weights, table, bias = values
    slopes = 2 * (features @ weights + table[ids] + bias - targets) / len(targets)
    return [slopes @ features, np.bincount(ids, slopes, len(table)), slopes.sum()]
