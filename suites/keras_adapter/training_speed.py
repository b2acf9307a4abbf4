"""Times a Keras training step with hvdlib and with MultiWorkerMirroredStrategy, on one host.

    ci/loopback hvdrun -np 2 python suites/keras_adapter/training_speed.py mlp

The step is the model's own `train_step` in a `tf.function`. Efficiency is the step time without
communication, all ranks running, over the step time with it. The contenders take turns, so that a
noisy machine slows them alike. A turn's time is that of its slowest rank, and the figures are
medians over the turns.
"""

import argparse
import json
import os
import socket
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

import hvdlib
import hvdlib.keras as hvd

keras = tf.keras
ALONE, MIRRORED = "no communication", "MultiWorkerMirroredStrategy"


def mlp():
    """The layers, and the shape of a rank's batch."""
    return [keras.layers.Dense(1024, "relu") for _ in range(8)], (64, 1024)


def convolutional():
    layers = [keras.layers.Conv2D(32, 3, padding="same", activation="relu") for _ in range(12)]
    return [*layers, keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(10)], (16, 8, 8, 3)


def mirrored_strategy():
    """Its gRPC servers do not promise to listen only at the address that they are given."""
    if len(Path("/proc/net/route").read_text().splitlines()) > 1:
        sys.exit("run this under ci/loopback, or TensorFlow may open ports to the network")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        workers = hvd.allgather_object(f"127.0.0.1:{probe.getsockname()[1]}")
    task = {"type": "worker", "index": hvd.rank()}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy()


def implementation(build, name, mirrored):
    """Returns its model, and a function that takes one step."""
    strategy = mirrored if name == MIRRORED else tf.distribute.get_strategy()
    with strategy.scope():
        layers, shape = build()
        model = keras.Sequential([keras.Input(shape[1:]), *layers])
        same = np.random.default_rng(0)
        model.set_weights([same.normal(0, 0.04, weight.shape) for weight in model.weights])
        optimizer = keras.optimizers.SGD(0.01)
        model.compile(hvd.DistributedOptimizer(optimizer) if name == "hvdlib" else optimizer, "mse")
        optimizer.build(model.trainable_weights)
    own = np.random.default_rng(1 + hvd.rank())
    shapes = shape, (shape[0], model.output_shape[-1])
    batch = tuple(tf.constant(own.normal(size=each), tf.float32) for each in shapes)

    @tf.function
    def step(batch):
        strategy.run(model.train_step, (batch,))

    return model, lambda: step(batch)


def turn(step, steps):
    step()  # the last implementation has emptied the caches
    hvdlib.barrier()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    return max(hvd.allgather_object((time.perf_counter() - start) / steps))


def check_same_training(models, steppers):
    """The two contenders that communicate must be doing the same work."""
    start = models[ALONE].get_weights()[-1]
    for step in steppers.values():
        turn(step, 2)
    ours, theirs = (models[name].get_weights()[-1] - start for name in ("hvdlib", MIRRORED))
    np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max(), rtol=0)


def measure(build, mirrored, seconds, steps):
    models, steppers = {}, {}
    for name in (ALONE, "hvdlib", MIRRORED):
        models[name], steppers[name] = implementation(build, name, mirrored)
    check_same_training(models, steppers)
    times, end = {name: [] for name in steppers}, time.monotonic() + seconds
    while len(times[ALONE]) < 3 or hvd.broadcast_object(time.monotonic() < end):
        for name, step in steppers.items():
            times[name].append(turn(step, steps))
    return times


def report(model, times):
    print(f"{model}: {hvd.size()} ranks, one thread each, {len(times[ALONE])} turns")
    for name, own in times.items():
        ratios = [alone / taken for alone, taken in zip(times[ALONE], own, strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4)
        efficiency = f"  efficiency {median:.0%} (quartiles {low:.0%} to {high:.0%})"
        print(f"  {name:28}{statistics.median(own) * 1e3:7.1f} ms" + efficiency * (name != ALONE))


def main():
    models = {"mlp": mlp, "convolutional": convolutional}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", choices=models, help="default: both")
    parser.add_argument("--seconds", type=float, default=20, help="for each model")
    parser.add_argument("--steps", type=int, default=3, help="in a turn")
    options = parser.parse_args()

    hvd.init()
    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    mirrored = mirrored_strategy()
    for name in [options.model] if options.model else models:
        times = measure(models[name], mirrored, options.seconds, options.steps)
        if hvd.rank() == 0:
            report(name, times)
    hvdlib.barrier()


if __name__ == "__main__":
    main()
