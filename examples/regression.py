"""Fits a linear model with NumPy alone. It goes on if a worker is killed:

hvdrun -np 4 --min-np 2 python examples/regression.py
"""

import numpy as np

import hvdlib as hvd

STEPS = 2000

hvd.init()
random = np.random.default_rng(0)
inputs, truth = random.normal(size=(4096, 64)), random.normal(size=64)
targets = inputs @ truth


@hvd.elastic.run
def train(state: hvd.elastic.ObjectState) -> None:
    own = slice(hvd.rank(), None, hvd.size())
    while state.step < STEPS:
        gradient = inputs[own].T @ (inputs[own] @ state.weights - targets[own])
        state.weights -= 0.01 * hvd.allreduce(gradient, op=hvd.Sum) / len(inputs)
        state.step += 1
        if state.step % 100 == 0:
            state.commit()


state = hvd.elastic.ObjectState(weights=np.zeros(64), step=0)
train(state)
error = np.abs(state.weights - truth).max()
if hvd.rank() == 0:
    print(f"{hvd.size()} ranks: the largest error in a weight is {error:.1e}")
if error > 1e-4:
    raise SystemExit("the fit did not converge")
