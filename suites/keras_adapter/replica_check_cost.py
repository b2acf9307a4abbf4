"""Measures the share of a Keras training step that the replica check takes.

    hvdrun -np 2 python suites/keras_adapter/replica_check_cost.py

Within one `fit`, it times everything that the check does after each step. The rank that arrives
last waits for nobody, so each call counts with its shortest time on any rank. The figure is the sum
of a cycle's calls over as many steps, with medians for both, so that other load adds to neither.
"""

import argparse
import time

import numpy as np

import hvdlib.keras as hvd
from hvdlib._core.replica_check import CYCLE_STEPS
from hvdlib.keras._optimizer import fit_check, replica_check
from hvdlib.keras._version import keras

# Layers, units, samples in a rank's batch, and rows of an embedding in front.
MODELS = {
    "2 x Dense(8), batch 8": (2, 8, 8, 0),
    "24 x Dense(32), batch 8": (24, 32, 8, 0),
    "8 x Dense(512), batch 16": (8, 512, 16, 0),
    "Embedding(500000, 16), batch 256": (2, 16, 256, 500_000),
}
calls = []


def timed(owner, name):
    plain = getattr(owner, name)

    def call(*arguments):
        start = time.perf_counter()
        plain(*arguments)
        calls.append((start, time.perf_counter() - start))

    setattr(owner, name, call)


def measure(depth, units, batch, rows, cycles):
    steps, generator = CYCLE_STEPS * (cycles + 1) + 1, np.random.default_rng(hvd.rank())
    layers = [keras.layers.Dense(units, "tanh") for _ in range(depth)]
    x = y = generator.normal(size=(steps * batch, units)).astype("float32")
    if rows:
        layers, x = (
            [keras.layers.Embedding(rows, units), *layers],
            generator.integers(rows, size=len(y)),
        )
    model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.01)), "mse")
    calls.clear()
    broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    model.fit(x, y, batch, verbose=0, callbacks=[broadcast])

    per_step = len(calls) // steps
    step = np.median(np.diff([start for start, _ in calls[::per_step]]))
    taken = np.min(hvd.allgather_object([seconds for _, seconds in calls]), axis=0)
    by_cycle = taken[CYCLE_STEPS * per_step : -per_step].reshape(cycles, -1)
    return step, np.median(by_cycle, axis=0).sum() / (CYCLE_STEPS * step)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cycles", type=int, default=5, help=f"of {CYCLE_STEPS} steps")
    cycles = parser.parse_args().cycles
    hvd.init()
    if keras.backend.backend() == "torch":
        timed(replica_check.OptimizerMonitor, "note_pass")
    else:
        timed(hvd._backends.tensorflow_graphs._Notes, "act")
    timed(fit_check.Fit, "_count")
    for name, model in MODELS.items():
        step, share = measure(*model, cycles)
        if hvd.rank() == 0:
            print(f"{name:36}{step * 1e3:7.2f} ms a step, {share:.2%} in the check", flush=True)


if __name__ == "__main__":
    main()
