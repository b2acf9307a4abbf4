"""Two ranks of a TensorFlow job on a simulated machine with two GPUs."""

import tensorflow as tf

from regressions.reproduction import expect, expect_error, reproduction

ALREADY_EXISTS = r"rank 1: .*AlreadyExistsError: .*\(GPU:0\) is being mapped to multiple"


@reproduction(
    2, "the query opens every GPU", rf"rank 0: got \[0, 1\] instead of .*\n{ALREADY_EXISTS}"
)
def gpu_query_before_pinning(hvd, rank):
    """Cause: asking for a GPU initialises all of them, and binds GPU:0 to the first.

    Right: each rank touches only its own.
    """
    hvd.init()
    if hvd.local_device() is not None:
        hvd.pin_device()
    try:
        tf.constant(1.0)
    finally:
        touched = rank.touched()
    expect(touched, [rank.number])


@reproduction(2, "pins without looking", rf"rank 0: got 1.0 instead of an error\n{ALREADY_EXISTS}")
def is_gpu_available_before_pinning(hvd, rank):
    """Cause: the script itself asks TensorFlow, which still accepts the pin and fails later.

    Right: an error at the pin that names the call to blame and its replacement.
    """

    def start():
        if tf.test.is_gpu_available():
            hvd.pin_device()
        return tf.constant(1.0).numpy()

    hvd.init()
    expect_error(RuntimeError, r"too late.*is_gpu_available.*local_device\(\) is not None", start)


@reproduction(2, "indexes by local rank", "rank 1: raised IndexError")
def one_visible_gpu_for_each_task(hvd, rank):
    """Cause: the scheduler shows each task one GPU, and `local_rank()` indexes past it.

    Right: each rank takes the one that it was given.
    """
    rank.setenv("CUDA_VISIBLE_DEVICES", str(1 - rank.number))
    hvd.init()
    try:
        hvd.pin_device()
        tf.constant(1.0)
    finally:
        touched = rank.touched()
    expect(touched, [1 - rank.number])
