"""SyncBatchNormalization must give what BatchNormalization gives on the joined batch."""

import numpy as np
import tensorflow as tf

from regressions.reproduction import WrongOutcomeError, reproduction

EPSILON = 1e-3
# float32 holds inputs near 1e4 to within 5e-4, so no mean can be closer than that.
TOLERANCE = 0.01


def compare(hvd, rank, counts, means):
    random = np.random.default_rng(0)
    batches = [
        random.normal(m, size=(n, 4)).astype("f") for n, m in zip(counts, means, strict=True)
    ]
    joined, mine = np.concatenate(batches).astype("float64"), batches[rank.number]
    expected = (mine - joined.mean(0)) / np.sqrt(joined.var(0) + EPSILON)
    actual = hvd.SyncBatchNormalization(epsilon=EPSILON)(tf.constant(mine), training=True).numpy()
    error = np.abs(actual - expected).max(initial=0)
    if not error < TOLERANCE:
        raise WrongOutcomeError(f"off by {error:.2f}")


OFF = r"rank 0: off by \d"
NAN = "rank 1: off by nan"
LOST = r"ranks? 0(, 1)?: off by (\d|nan)"


@reproduction(2, "unweighted moments", OFF, wrong={"horovod": OFF})
def batches_of_2_and_14(hvd, rank):
    """Cause: every rank's moments count the same. Right: every sample counts the same."""
    compare(hvd, rank, counts=[2, 14], means=[3, 0])


@reproduction(2, "unweighted moments", NAN, wrong={"horovod": NAN})
def empty_rank(hvd, rank):
    """Cause: the mean of no samples is NaN, and it spreads. Right: that rank adds nothing."""
    compare(hvd, rank, counts=[0, 8], means=[0, 0])


@reproduction(2, "mean of squares", LOST, wrong={"horovod": LOST})
def inputs_with_mean_1e4(hvd, rank):
    """Cause: the variance is E[x**2] - E[x]**2, which cancels in float32. Right: it is near 1."""
    compare(hvd, rank, counts=[8, 8], means=[1e4, 1e4])
