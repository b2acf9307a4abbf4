"""Runs one function of tensors in each of the ways that TensorFlow has."""

import numpy as np
import pytest
import tensorflow as tf

from collectives.oracle import assert_equal

v1 = tf.compat.v1

# "shapeless" is a tf.function that knows not even its arguments' ranks; "v1" knows only those.
each_mode = pytest.mark.parametrize("mode", ["eager", "function", "shapeless", "v1"])
eager_and_graphs = pytest.mark.parametrize("mode", ["eager", "function", "v1"])
each_graph = pytest.mark.parametrize("mode", ["function", "v1"])


def run(mode, function, *arrays):
    """What `function` returns, with arrays for tensors and `IndexedSlices` made dense."""
    arrays = list(map(np.asarray, arrays))

    def dense(*tensors):
        return _each_leaf(tf.convert_to_tensor, function(*tensors))

    if mode == "v1":
        with tf.Graph().as_default(), v1.Session() as session:
            fed = [v1.placeholder(array.dtype, [None] * array.ndim) for array in arrays]
            outputs = dense(*fed)
            session.run(v1.global_variables_initializer())
            fetches = [output for output in tf.nest.flatten(outputs) if output is not None]
            values = iter(session.run(fetches, dict(zip(fed, arrays, strict=True))))
            return _each_leaf(lambda _: np.asarray(next(values)), outputs)
    if mode != "eager":
        specs = [tf.TensorSpec(a.shape if mode == "function" else None, a.dtype) for a in arrays]
        dense = tf.function(dense, autograph=False).get_concrete_function(*specs)
    return _each_leaf(lambda tensor: np.asarray(tensor.numpy()), dense(*map(tf.constant, arrays)))


def _each_leaf(function, structure):
    return tf.nest.map_structure(lambda leaf: leaf if leaf is None else function(leaf), structure)


def assert_all_equal(actual, expected):
    """Of two nested structures, in dtype, shape and value."""
    __tracebackhide__ = True
    tf.nest.assert_same_structure(actual, expected, check_types=False)
    pairs = zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True)
    for position, (own, reference) in enumerate(pairs):
        if reference is None:
            assert own is None, f"result {position}"
        else:
            assert_equal(np.asarray(own), np.asarray(reference), f"result {position}")


def assert_all_close(actual, expected, tolerance=1e-6):
    __tracebackhide__ = True
    tf.nest.assert_same_structure(actual, expected, check_types=False)
    for own, reference in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        assert np.shape(own) == np.shape(reference)
        np.testing.assert_allclose(own, reference, tolerance, tolerance, equal_nan=False)
