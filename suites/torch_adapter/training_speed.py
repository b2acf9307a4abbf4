"""Times a training step with hvdlib and with DistributedDataParallel on Gloo, on one host.

    hvdrun -np 2 python suites/torch_adapter/training_speed.py mlp

Efficiency is the step time without communication, all ranks running, over the step time with it.
The contenders take turns, so that a noisy machine slows them alike. A turn's time is that of its
slowest rank, and the figures are medians over the turns.
"""

import argparse
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import hvdlib.torch as hvd

ALONE = "no communication"


def mlp():
    layers = [layer for _ in range(8) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
    return nn.Sequential(*layers), torch.randn(64, 1024)


def transformer():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return nn.TransformerEncoder(layer, 6), torch.randn(4, 32, 256)


def stepper(build, contender):
    torch.manual_seed(0)
    model, inputs = build()
    inputs += hvd.rank()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    if contender == "hvdlib":
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    elif contender != ALONE:
        model = DistributedDataParallel(model)

    def step():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def turn(step, steps):
    step()  # the last contender has emptied the caches
    hvd.barrier()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    seconds = torch.tensor((time.perf_counter() - start) / steps, dtype=torch.float64)
    return hvd.allreduce(seconds, op=hvd.Max).item()


def measure(build, seconds, steps):
    contenders = [ALONE, "hvdlib", "DistributedDataParallel"]
    steppers = {contender: stepper(build, contender) for contender in contenders}
    for step in steppers.values():
        turn(step, 2)
    times, end = {contender: [] for contender in contenders}, time.monotonic() + seconds
    while len(times[ALONE]) < 3 or hvd.broadcast_object(time.monotonic() < end):
        for contender, step in steppers.items():
            times[contender].append(turn(step, steps))
    return times


def report(name, times):
    print(f"{name}: {hvd.size()} ranks, one thread each, {len(times[ALONE])} turns")
    for contender, own in times.items():
        ratios = [alone / taken for alone, taken in zip(times[ALONE], own, strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4)
        efficiency = f"  efficiency {median:.0%} (quartiles {low:.0%} to {high:.0%})"
        milliseconds = statistics.median(own) * 1e3
        print(f"  {contender:24}{milliseconds:7.1f} ms" + efficiency * (contender != ALONE))


def main():
    models = {"mlp": mlp, "transformer": transformer}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", choices=models, help="default: both")
    parser.add_argument("--seconds", type=float, default=20, help="for each model")
    parser.add_argument("--steps", type=int, default=3, help="in a turn")
    options = parser.parse_args()

    hvd.init()
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        store = dist.FileStore(os.path.join(hvd.broadcast_object(folder), "store"), hvd.size())
        dist.init_process_group("gloo", store=store, rank=hvd.rank(), world_size=hvd.size())
        for name in [options.model] if options.model else models:
            times = measure(models[name], options.seconds, options.steps)
            if hvd.rank() == 0:
                report(name, times)
        dist.destroy_process_group()
        del store
        hvd.barrier()


if __name__ == "__main__":
    main()
