"""What the checker adds to a call, and to memory: python suites/harness/checker_cost.py

Each loop runs on two ranks, with `--ranks-check=off` and `on` in turn. Each figure is the median
over those runs. A mean includes the controller's work, where that takes the ranks' cores.

Gloo stalls more often with any work between its calls. So its loops also run unchecked with the
checker's allowance, 20 microseconds, spent in a busy loop before each call.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

LOOPS = """
import json, os, resource, time
import numpy as np, pytest
from mpi4py import MPI

comm, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
pytestmark = pytest.mark.ranks(2, timeout=0)
small, other, medium, target = np.ones(1), np.ones(1), np.ones(4096), np.ones(4096)

def ping_pong(send, receive):
    (send(), receive()) if rank else (receive(), send())

def exchange(sent, received, tag):
    MPI.Request.Waitall([comm.Irecv(received, 1 - rank, tag), comm.Isend(sent, 1 - rank, tag)])

def padded(function):
    def call(*args, **kwargs):
        end = time.perf_counter() + 20e-6
        while time.perf_counter() < end: pass
        return function(*args, **kwargs)
    return call if os.environ["MODE"] == "busy" else function

def record(name, value):
    if rank == 0:
        with open("results", "a") as file:
            print(json.dumps([name, value]), file=file)

def measure(name, calls, step, repeats):
    for n in range(repeats // 10): step(n)
    clock = [time.perf_counter()]
    for n in range(repeats):
        step(n)
        clock.append(time.perf_counter())
    times = np.diff(clock) / calls * 1e6
    record(name, [np.median(times), times.mean()])

def test_mpi():
    peer = 1 - rank
    measure("Allreduce", 1, lambda n: comm.Allreduce(small, other), 20_000)
    measure("Allgatherv", 1, lambda n: comm.Allgatherv(small, [medium, [1, 1]]), 20_000)
    measure("Gatherv", 1, lambda n: comm.Gatherv(small, [medium, [1, 1]]), 20_000)
    measure("bcast", 1, lambda n: comm.bcast(n, n % 2), 20_000)
    measure("Iallreduce, Wait", 2, lambda n: comm.Iallreduce(small, other).Wait(), 20_000)
    send, receive = lambda: comm.Send(small, peer), lambda: comm.Recv(other, peer)
    measure("Send, Recv", 2, lambda n: ping_pong(send, receive), 20_000)
    measure("Irecv, Isend, Waitall", 3, lambda n: exchange(small, other, n), 20_000)
    measure("the same of 32 KiB", 3, lambda n: exchange(medium, target, n), 10_000)

@pytest.mark.parametrize("backend", ["gloo", "hvdlib"])
def test_torch(backend):
    import torch, torch.distributed as dist
    dist.init_process_group(backend)
    one, two, peer = torch.zeros(1), torch.zeros(1), 1 - rank
    repeats = 3000 if backend == "gloo" else 20_000
    all_reduce, wait = padded(dist.all_reduce), padded(lambda work: work.wait())
    isend, irecv = padded(dist.isend), padded(dist.irecv)
    send, receive = padded(lambda: dist.send(one, peer)), padded(lambda: dist.recv(one, peer))
    for name, calls, step in (
        ("all_reduce", 1, lambda n: all_reduce(one)),
        ("all_reduce, wait", 2, lambda n: wait(all_reduce(one, async_op=True))),
        ("send, recv", 2, lambda n: ping_pong(send, receive)),
        ("irecv, isend, wait", 4, lambda n: list(map(wait, [irecv(two, peer), isend(one, peer)]))),
    ):
        measure(f"{backend}: {name}", calls, step, repeats)
    dist.destroy_process_group()

def resident(pid):
    return int(open(f"/proc/{pid}/statm").read().split()[1]) * resource.getpagesize() / 2**20

def test_memory():
    pids = {"a rank": os.getpid(), "the controller": int(os.environ["CONTROLLER"])}
    for n in range(275_000):
        if n == 25_000:
            before = {name: resident(pid) for name, pid in pids.items()}
        exchange(small, other, n)
        comm.Allreduce(small, other)
    for name, pid in pids.items():
        record(name, resident(pid) - before[name])
"""


def run(folder, mode, selection):
    check = "on" if mode == "on" else "off"
    (results := folder / "results").write_text("")
    shell = 'CONTROLLER=$$ exec "$@"'
    command = [sys.executable, "-m", "pytest", "-q", f"--ranks-check={check}", "-k", selection]
    done = subprocess.run(
        ["sh", "-c", shell, "sh", *command],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MODE": mode},
        capture_output=True,
        text=True,
        timeout=600,
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return dict(map(json.loads, results.read_text().splitlines()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch)).joinpath("test_loops.py").write_text(LOOPS)
        runs = {"off": [], "on": [], "busy": []}
        for _ in range(repeats):
            for mode, results in runs.items():
                results.append(run(folder, mode, "gloo" if mode == "busy" else "not memory"))
        headings = "".join(f"{n + ': off':>12}{'added':>8}{'busy':>8}" for n in ("median", "mean"))
        print(f"{'microseconds a call':<28}{headings}")
        for name in runs["on"][0]:
            off, on, busy = (
                np.median([each.get(name, [np.nan] * 2) for each in runs[mode]], axis=0)
                for mode in runs
            )
            columns = zip(off, on - off, busy - off, strict=True)
            cells = (
                "{:12.1f}{:8.1f}{:8.1f}".format(*each).replace("nan", "   ") for each in columns
            )
            print(f"{name:<28}{''.join(cells)}")
        for name, growth in run(folder, "on", "memory").items():
            print(f"Over a million calls, {name} grew by {growth:.1f} MiB")


if __name__ == "__main__":
    main()
