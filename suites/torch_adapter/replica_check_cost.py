"""Measures the share of a torch training step that the replica check takes.

    hvdrun -np 2 python suites/torch_adapter/replica_check_cost.py

It times everything that the check does in each step. The rank that arrives last waits for nobody,
so each call counts with its shortest time on any rank. The figure is the sum of a cycle's calls
over as many steps, with medians for both.
"""

import time

import numpy as np
import torch
from torch import nn

import hvdlib.torch as hvd
from hvdlib._core.replica_check import CYCLE_STEPS
from hvdlib.torch._optimizer import replica_check

CYCLES = 5
calls = []


def dense(depth, width, rows):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(*layers), torch.randn(rows, width)


def embedding(rows):
    model = nn.Sequential(nn.Embedding(rows, 16, sparse=True), dense(2, 16, 0)[0])
    return model, torch.randint(rows, [256])


MODELS = {
    "2 x Linear(8, 8), batch 8": lambda: dense(2, 8, 8),
    "24 x Linear(32, 32), batch 8": lambda: dense(24, 32, 8),
    "8 x Linear(1024, 1024), batch 64": lambda: dense(8, 1024, 64),
    "Sparse Embedding(500000, 16), batch 256": lambda: embedding(500_000),
}


def timed(owner, name):
    plain = getattr(owner, name)

    def call(*arguments):
        start = time.perf_counter()
        result = plain(*arguments)
        calls.append(time.perf_counter() - start)
        return result

    setattr(owner, name, call)


def measure(model, batch):
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01))
    hvd.broadcast_parameters(model.state_dict(), 0)
    times = []
    for step in range(CYCLE_STEPS * (CYCLES + 1)):
        if step == CYCLE_STEPS:
            calls.clear()
        times.append(time.perf_counter())
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    step = np.median(np.diff(times))
    by_cycle = np.min(hvd.allgather_object(calls), axis=0).reshape(CYCLES, -1)
    return step, np.median(by_cycle, axis=0).sum() / (CYCLE_STEPS * step)


def main():
    hvd.init()
    torch.set_num_threads(1)
    timed(replica_check, "verify")
    timed(replica_check.Verifier, "describe_step")
    for name, make in MODELS.items():
        step, share = measure(*make())
        if hvd.rank() == 0:
            print(f"{name:42}{step * 1e3:7.2f} ms a step, {share:.2%} in the check", flush=True)


if __name__ == "__main__":
    main()
