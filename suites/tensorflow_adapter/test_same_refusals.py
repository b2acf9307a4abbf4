"""The general path, the fast path and TensorFlow refuse the same arguments in the same words."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import errors

import hvdlib
import hvdlib.tensorflow
from tensorflow_adapter.modes import run

pytestmark = [pytest.mark.ranks(3), pytest.mark.usefixtures("hvd")]

ROWS = np.ones((4, 2), "float32")
SCALAR = np.ones((), "float32")
OPS = "op must be Average, Sum, Adasum, Min, Max or Product, not "
SPLITS = "splits must hold 3 counts, none negative, that add up to at most the 4 rows of the tensor"
# The error for NumPy, and for TensorFlow. That finds some only when the op runs.
IN_THE_OP = ValueError, errors.InvalidArgumentError
VALUE, TYPE = (ValueError, ValueError), (TypeError, TypeError)

CASES = {
    "op too large": (ROWS, lambda m, x: m.allreduce(x, op=6), VALUE, OPS + "6"),
    "op a bool": (ROWS, lambda m, x: m.allreduce(x, op=True), VALUE, OPS + "True"),
    "op a string": (ROWS, lambda m, x: m.reducescatter(x, op="Sum"), VALUE, OPS + "'Sum'"),
    "Adasum on three ranks": (
        ROWS,
        lambda m, x: m.allreduce(x, op=m.Adasum),
        (NotImplementedError, NotImplementedError),
        "Adasum needs the global process set and a number of ranks that is a power of two, "
        "not ranks [0, 1, 2]",
    ),
    "Adasum in a reducescatter": (
        ROWS,
        lambda m, x: m.reducescatter(x, op=m.Adasum),
        (ValueError, errors.AbortedError),
        "reducescatter takes Average, Sum, Min, Max or Product, not Adasum",
    ),
    "average of bools": (ROWS > 0, lambda m, x: m.allreduce(x), IN_THE_OP, "no average"),
    "factor a string": (
        ROWS,
        lambda m, x: m.allreduce(x, postscale_factor="2"),
        TYPE,
        "postscale_factor must be a number, not '2'",
    ),
    "factor infinite": (
        ROWS,
        lambda m, x: m.allreduce(x, prescale_factor=np.inf),
        IN_THE_OP,
        "finite",
    ),
    "name a number": (
        ROWS,
        lambda m, x: m.allgather(x, name=3),
        TYPE,
        "name must be a string or None, not <class 'int'>",
    ),
    "name too long": (
        ROWS,
        lambda m, x: m.allgather(x, name="n" * 65537),
        IN_THE_OP,
        "the name exceeds 65536 bytes",
    ),
    "root outside the set": (
        ROWS,
        lambda m, x: m.broadcast(x, 3),
        IN_THE_OP,
        "root_rank must be one of the ranks [0, 1, 2], not 3",
    ),
    "uneven rows": (
        ROWS,
        lambda m, x: m.alltoall(x),
        IN_THE_OP,
        "alltoall cannot divide 4 rows evenly among 3 ranks; pass splits",
    ),
    "too few splits": (ROWS, lambda m, x: m.alltoall(x, [1, 1]), IN_THE_OP, f"{SPLITS}: [1, 1]"),
    "negative split": (
        ROWS,
        lambda m, x: m.alltoall(x, [2, -1, 1]),
        IN_THE_OP,
        f"{SPLITS}: [2, -1, 1]",
    ),
    "splits beyond the rows": (
        ROWS,
        lambda m, x: m.alltoall(x, [2, 2, 1]),
        IN_THE_OP,
        f"{SPLITS}: [2, 2, 1]",
    ),
    "0-d alltoall": (
        SCALAR,
        lambda m, x: m.alltoall(x),
        IN_THE_OP,
        "alltoall splits the first dimension, which a 0-d tensor lacks",
    ),
    "0-d reducescatter": (
        SCALAR,
        lambda m, x: m.reducescatter(x),
        IN_THE_OP,
        "reducescatter splits the first dimension, which a 0-d tensor lacks",
    ),
}


class GeneralPath:
    """hvdlib's functions without the fast path in front of them."""

    def __getattr__(self, name):
        return getattr(found := getattr(hvdlib, name), "__wrapped__", found)


@pytest.mark.parametrize("case", CASES)
def test_every_path_refuses(case):
    array, call, (error, tensorflow_error), text = CASES[case]
    with pytest.raises(error) as general:
        call(GeneralPath(), array)
    message = str(general.value)
    assert text in message

    with pytest.raises(error) as fast:
        call(hvdlib, array)
    assert str(fast.value) == message

    for mode in ("eager", "function", "v1"):
        with pytest.raises(tensorflow_error) as raised:
            run(mode, lambda x: call(hvdlib.tensorflow, x), array)
        assert message in str(raised.value), mode
    assert hvdlib.allreduce(SCALAR, op=hvdlib.Sum) == 3


def test_a_factor_cannot_be_a_tensor_of_the_graph():
    with pytest.raises(TypeError, match="prescale_factor must be a number"):
        run("function", lambda x: hvdlib.tensorflow.allreduce(x, prescale_factor=tf.abs(x)), SCALAR)


def test_splits_whose_sum_would_overflow():
    for splits in ([2**63 - 1, 2**63 - 1, 2], [2**70, 0, 0]):
        with pytest.raises(ValueError, match="at most the 4 rows") as raised:
            hvdlib.alltoall(ROWS, splits)
        assert str(raised.value) == f"{SPLITS}: {splits}"
