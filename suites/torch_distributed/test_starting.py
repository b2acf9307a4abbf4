"""Registering the name, making and destroying groups, and living beside other backends."""

import atexit
import gc
import os
import socket
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

import hvdlib
from hvdlib.torch._distributed import c10d
from jobs.job import clean_environment, run_job, tool
from torch_distributed.backends import REUSES_GROUP_NAMES, process_group


def total(group=None):
    dist.all_reduce(own := torch.tensor([dist.get_rank() + 1]), group=group)
    return own.item()


SPAWNING = """
import sys, torch, torch.distributed as dist, torch.multiprocessing as mp

def main(rank):
    for method in sys.argv[1:]:
        dist.init_process_group("hvdlib", method, rank=rank, world_size=2)
        dist.all_reduce(total := torch.tensor(rank + 1))
        assert total == 3
        dist.destroy_process_group()

if __name__ == "__main__":
    assert not [name for name in sys.modules if name.startswith("hvdlib")]
    # Having hvdlib installed changes nothing for another backend.
    dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
    assert dist.group.WORLD.name() == "gloo"
    dist.destroy_process_group()
    mp.start_processes(main, nprocs=2, start_method="fork")
    print("done")
"""


def test_import_torch_alone_registers_the_name(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (script := tmp_path / "spawning.py").write_text(SPAWNING)
    methods = [f"tcp://127.0.0.1:{port}", f"file://{tmp_path}/store"]
    env = clean_environment() | {"GLOO_SOCKET_IFNAME": "lo"}
    done = run_job([sys.executable, script, *methods], timeout=120, env=env)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr


RESTARTING = """
import os, torch, torch.distributed as dist, hvdlib.torch

for _ in range(2):
    dist.init_process_group("hvdlib")
    dist.all_reduce(total := torch.tensor(dist.get_rank() + 1), group=dist.new_group())
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and dist.get_rank() == 1:
        os._exit(1)
    dist.destroy_process_group()
os.write(1, b"total %d\\n" % total.item())
"""


@pytest.mark.extended
def test_torchrun_restarts_on_a_store_that_the_dead_have_used(tmp_path):
    (script := tmp_path / "restarting.py").write_text(RESTARTING)
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [tool("torchrun"), *options, "--nproc-per-node=2", "--max-restarts=1", script]
    env = clean_environment() | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    done = run_job(command, timeout=180, env=env)
    assert (done.returncode, done.stdout) == (0, "total 3\n" * 2), done.stderr


def footprint():
    gc.collect()
    maps = Path("/proc/self/maps").read_text().count("memfd:hvdlib")
    tasks = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    threads = sum(name.startswith("hvdlib") for name in tasks) + threading.active_count()
    return len(os.listdir("/proc/self/fd")), maps, threads


@pytest.mark.ranks(3)
@pytest.mark.parametrize("default", ["hvdlib", "gloo"])
@pytest.mark.parametrize("hosts", [1, 2])
def test_members_alone_make_and_destroy_groups_without_a_leak(world, monkeypatch, default, hosts):
    monkeypatch.setenv("HVDLIB_HOST_ID", str(world.rank % hosts))

    def cycle(members):
        if world.rank in members:
            group = dist.new_group(members, backend="hvdlib", use_local_synchronization=True)
            own = torch.tensor([world.rank + 1])
            dist.all_reduce(own, group=group, async_op=True).get_future().wait()
            assert own.item() == sum(members) + len(members)
            dist.destroy_process_group(group)

    with process_group(default):
        footprints = []
        for _ in range(3):
            # A newer torch names a group by how many each member has made, so those are equal.
            for members in ([0, 2], [1], [1, 2], [0], [0, 1, 2]):
                cycle(members)
            world.barrier()
            keys = dist.distributed_c10d._get_default_store().num_keys()
            footprints.append((footprint(), keys))
            world.barrier()
        # Each new name of a group of several leaves one emptied key more than it has members.
        new_keys = 0 if REUSES_GROUP_NAMES else 3 + 3 + 4
        assert footprints[2] == (footprints[1][0], footprints[1][1] + new_keys)
        assert total() == 6
        world.barrier()


@pytest.mark.ranks(3)
def test_a_group_keeps_the_order_of_its_ranks(world):
    for default in ("hvdlib", "gloo"):
        with process_group(default):
            group = dist.new_group([2, 0], backend="hvdlib", sort_ranks=False)
            if world.rank != 1:
                dist.all_gather_object(ranks := [None, None], world.rank, group)
                dist.broadcast(root := torch.tensor(world.rank), 2, group)
                assert (ranks, root.item()) == ([2, 0], 2)
            world.barrier()


@pytest.mark.ranks(2)
def test_beside_a_job_of_hvdlibs_own(world):
    hvdlib.init()
    with process_group("hvdlib"):
        handle = hvdlib.allreduce_async(np.ones(1), op=hvdlib.Sum)
        assert total() == 3
    assert hvdlib.synchronize(handle) == 2
    with process_group("hvdlib"):
        work = dist.all_reduce(one := torch.ones(1), async_op=True)
        hvdlib.shutdown()
        work.wait()
        assert (one.item(), total()) == (2, 3)


@pytest.mark.ranks(2, check=False)  # The checker would put a Work of its own in the way.
@pytest.mark.parametrize(
    "backend",
    [
        "cpu:hvdlib,cuda:gloo",
        "cuda:gloo,cpu:hvdlib",
        "cpu:gloo,cuda:hvdlib",
        "cuda:hvdlib,cpu:gloo",
    ],
)
def test_each_device_gets_its_own_backend(world, backend):
    names = dict(pair.split(":") for pair in backend.split(","))
    with process_group(backend):
        for group in (dist.group.WORLD, dist.new_group()):
            for device, name in names.items():
                assert group._get_backend(torch.device(device)).name() == name
            work = dist.all_reduce(one := torch.ones(1), group=group, async_op=True)
            assert type(work).__module__.startswith("hvdlib") == (names["cpu"] == "hvdlib")
            work.wait()
            dist.all_gather_object(ranks := [None, None], world.rank, group)
            assert (one.item(), ranks) == (2, [0, 1])
            model = torch.nn.Linear(1, 1)
            wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
            wrapped(torch.tensor([2.0 * world.rank])).sum().backward()
            assert model.weight.grad.item() == 1
            dist.barrier(group)
        assert dist.get_pg_count() == len(dist.distributed_c10d._world.pg_map) == 2
        world.barrier()


@pytest.mark.ranks(2)
def test_a_batch_is_coalesced_for_a_backend_that_needs_it(world, monkeypatch):
    """Stands in for NCCL, which no test here can run."""
    calls = []
    nccl = SimpleNamespace(
        _start_coalescing=lambda device: calls.append("start"),
        send=lambda *_: calls.append("send"),
        recv=lambda *_: calls.append("recv"),
        _end_coalescing=lambda device: calls.append("end") or "the batch's work",
    )
    with process_group("cpu:gloo,cuda:hvdlib"), monkeypatch.context() as patch:
        patch.setitem(dist.group.WORLD.others, "cpu", nccl)
        patch.setattr(c10d, "backend_of", lambda *_: SimpleNamespace(supports_coalescing=True))
        batch = [dist.P2POp(op, torch.ones(1), 1 - world.rank) for op in (dist.isend, dist.irecv)]
        assert dist.batch_isend_irecv(batch * 2) == ["the batch's work"]
        world.barrier()
    assert calls == ["start", "send", "recv", "send", "recv", "end"]


@pytest.mark.ranks(1)
def test_an_earlier_exit_handler_can_use_the_group(launch):
    def program(rank):
        def report():
            dist.all_reduce(one := torch.ones(1))
            (launch.folder / f"total{rank}").write_text(str(one.item()))

        atexit.register(report)
        store = dist.FileStore(str(launch.folder / "store"), 2)
        dist.init_process_group("hvdlib", store=store, rank=rank, world_size=2)

    launch(program, 2, "plain").wait()
    assert [(launch.folder / f"total{rank}").read_text() for rank in range(2)] == ["2.0"] * 2
