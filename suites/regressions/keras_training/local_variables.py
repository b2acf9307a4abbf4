"""One step of `output = x * shared * local`. Every value is exact in float32."""

import numpy as np
import tensorflow as tf

from regressions.reproduction import expect, reproduction

RATE, MOMENTUM = 1 / 64, 1 / 2
X = [1.0, 2.0]  # by rank


def gradients(number, shared, local):
    """Of the loss, which is the output's square."""
    twice = 2 * X[number] ** 2 * shared * local
    return {"shared": twice * local, "local": twice * shared}


def one_step(hvd, rank, shared, local, local_velocity=None):
    """Returns the two weights and their velocities."""
    layers = [tf.keras.layers.Dense(1, use_bias=False) for _ in range(2)]
    model = tf.keras.Sequential([tf.keras.Input([1]), *layers])
    model.set_weights([np.full((1, 1), shared), np.full((1, 1), local)])
    optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(RATE, MOMENTUM))
    optimizer.register_local_var(layers[1].kernel)
    model.compile(optimizer, "mse")
    if local_velocity is not None:
        optimizer.build(model.trainable_variables)
        optimizer.momentums[1].assign([[local_velocity]])
    broadcast = hvd.BroadcastGlobalVariablesCallback(0, local_variables=[layers[1].kernel])
    model.fit(np.full((1, 1), X[rank.number]), np.zeros((1, 1)), callbacks=[broadcast], verbose=0)
    return [[v.numpy().item() for v in group] for group in (model.weights, optimizer.momentums)]


LATE = r"rank 0: got \[.*\] instead of .*\nrank 1: got"


@reproduction(2, "late broadcast", LATE, wrong={"horovod": LATE})
def broadcast_before_the_first_update(hvd, rank):
    """Cause: the callback waits for the end of the first batch, when the optimizer is built.

    Right: the first gradients are all taken at the root's shared weight and the rank's own local.
    """
    local = [1.0, 2.0]
    weights, _ = one_step(hvd, rank, shared=1.0 + rank.number, local=local[rank.number])
    each = [gradients(number, 1.0, local[number]) for number in range(2)]
    shared = 1.0 - RATE * (each[0]["shared"] + each[1]["shared"]) / 2
    expect(weights, [shared, local[rank.number] - RATE * each[rank.number]["local"] / 2])


OVERWRITTEN = r"rank 1: got \S+ instead of \S+$"


@reproduction(2, "slots are shared", OVERWRITTEN, wrong={"horovod": OVERWRITTEN})
def optimizer_state_of_a_local_variable(hvd, rank):
    """Cause: the callback spares a local variable, but broadcasts every variable of the optimizer.

    Right: a rank that resumes with a velocity of its own keeps it.
    """
    local, velocity = 1.0 + rank.number, 4.0 + rank.number
    _, velocities = one_step(hvd, rank, 1.0, local, velocity)
    expect(
        velocities[1], MOMENTUM * velocity - RATE * gradients(rank.number, 1.0, local)["local"] / 2
    )
