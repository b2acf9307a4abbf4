"""What the checker adds to a call, and to memory: python suites/harness/checker_cost.py

Each loop runs on two ranks, with `--ranks-check=off` and `on` in turn. Each figure is the median
over those runs. A mean includes the controller's work, where that takes the ranks' cores.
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
    one, peer = torch.zeros(1), 1 - rank
    measure(f"{backend}: all_reduce", 1, lambda n: dist.all_reduce(one), 3000)
    step = lambda n: dist.all_reduce(one, async_op=True).wait()
    measure(f"{backend}: all_reduce, wait", 2, step, 3000)
    send, receive = lambda: dist.send(one, peer), lambda: dist.recv(one, peer)
    measure(f"{backend}: send, recv", 2, lambda n: ping_pong(send, receive), 3000)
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


def run(folder, check, selection):
    (results := folder / "results").write_text("")
    shell = 'CONTROLLER=$$ exec "$@"'
    command = [sys.executable, "-m", "pytest", "-q", f"--ranks-check={check}", "-k", selection]
    done = subprocess.run(
        ["sh", "-c", shell, "sh", *command],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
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
        runs = {"off": [], "on": []}
        for _ in range(repeats):
            for check, results in runs.items():
                results.append(run(folder, check, "not memory"))
        headings = "".join(f"{name + ': off':>12}{'added':>8}" for name in ("median", "mean"))
        print(f"{'microseconds a call':<28}{headings}")
        for name in runs["on"][0]:
            off, on = (np.median([each[name] for each in runs[check]], axis=0) for check in runs)
            cells = (f"{base:12.1f}{added:8.1f}" for base, added in zip(off, on - off, strict=True))
            print(f"{name:<28}{''.join(cells)}")
        for name, growth in run(folder, "on", "memory").items():
            print(f"Over a million calls, {name} grew by {growth:.1f} MiB")


if __name__ == "__main__":
    main()
