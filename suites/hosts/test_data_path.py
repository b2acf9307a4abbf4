"""Collectives between simulated hosts: their results, their bytes, and their failure."""

import os
import subprocess

import numpy as np
import pytest

import hvdlib as hvd
from hosts import workout
from jobs.inside_rank import caught, post, until
from jobs.job import tool

pytestmark = pytest.mark.ranks(1)


@pytest.mark.parametrize(
    ("via", "hosts"),
    [("plain-tcp", "aaaaa"), ("mpirun", "abab"), ("mpirun", "aabac"), ("mpirun-tcp", "aabb")],
)
def test_results_on_hosts_that_only_differ_by_name(launch, via, hosts):
    def program(rank):
        os.environ["HVDLIB_HOST_ID"] = hosts[rank]
        hvd.init()
        return workout.run_all()

    first, *others = launch(program, len(hosts), via).succeed(240)
    assert all(other == first for other in others)


@pytest.fixture
def across(make_hosts, launch):
    """Starts a job on two hosts, and returns it and them. `via` is "mpich", "ssh" or "ssh-tcp"."""

    def start(program, slots, via, **settings):
        hosts = make_hosts(ssh=True)
        if via == "mpich":
            if b"HYDRA" not in subprocess.check_output([tool("mpirun"), "--version"]):
                pytest.skip("needs MPICH's mpirun")
            starter = hosts.mpich(slots, tool("mpirun"))
        else:
            places = ",".join(f"{host.name}:{n}" for host, n in zip(hosts, slots, strict=True))
            size = str(sum(slots))
            starter = hosts[0].command(tool("hvdrun"), "--gloo", "-np", size, "-H", places)
        path = hosts.environment()["PATH"]
        return launch(program, sum(slots), via, starter=starter, PATH=path, **settings), hosts

    return start


def sent_bytes():
    with open("/proc/net/dev") as table:
        [line] = [line for line in table if "eth0:" in line]
    return int(line.partition(":")[2].split()[8])


@pytest.mark.parametrize(
    ("via", "slots"),
    [("mpich", [2, 2]), ("mpich", [3, 1]), ("ssh", [2, 2]), ("ssh", [3, 1]), ("ssh-tcp", [2, 2])],
)
def test_results_and_bytes_between_real_network_stacks(across, via, slots):
    count = 4 << 20

    def program(rank):
        hvd.init()
        assert (hvd.local_size(), hvd.is_homogeneous()) == (slots[rank >= slots[0]], slots[1] == 2)
        bits, tensor, sent = workout.run_all(), np.ones(count, "float32"), []
        for collective in (hvd.allreduce_, lambda t: hvd.broadcast_(t, 0), hvd.allgather):
            hvd.barrier()
            before = sent_bytes()
            hvd.barrier()
            collective(tensor)
            hvd.barrier()
            sent.append((sent_bytes() - before) / tensor.nbytes)
        return bits, sent

    results = across(program, slots, via)[0].succeed(240)
    assert all(bits == results[0][0] for bits, _ in results)
    # What each host must send at the least, in tensors. Headers count too.
    least = [(1, 1, slots[0]), (1, 0, slots[1])]
    for (_, sent), bounds in zip([results[0], results[-1]], least, strict=True):
        for measured, bound in zip(sent, bounds, strict=True):
            assert measured >= bound
            assert measured <= max(1.1 * bound, 0.05) or via == "ssh-tcp"


@pytest.mark.parametrize(
    ("via", "fault"), [("ssh", "cut"), ("ssh", "kill"), ("ssh-tcp", "cut"), ("mpich", "cut")]
)
def test_a_silent_host_becomes_an_error(across, via, fault):
    def program(rank):
        # Only for the ranks: hvdrun would give up on the host, and end them, at the same moment.
        os.environ["HVDLIB_LINK_TIMEOUT_SECONDS"] = "2"
        hvd.init()
        own_host = [hvd.add_process_set(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
        tensor = hvd.allreduce(np.ones(1 << 20))
        post(f"busy {rank}")
        while (error := caught(hvd.allreduce_, tensor, name="gradient")) is tensor:
            pass
        post(f"error {rank}", (error, hvd.allreduce(np.ones(1), op=hvd.Sum, process_set=own_host)))

    job, hosts = across(program, [2, 2], via)
    until(lambda: all((job.folder / f"busy {rank}").exists() for rank in range(4)), "the job")
    getattr(hosts[1], fault)()
    for rank in range(2 if fault == "kill" else 4):
        until(lambda: job.posted(f"error {rank}"), f"rank {rank}'s error")  # noqa: B023
        error, local_total = job.posted(f"error {rank}")
        assert isinstance(error, hvd.PeerLostError)
        assert error.ranks
        assert set(error.ranks) <= ({2, 3} if rank < 2 else {0, 1})
        assert "can no longer be reached" in str(error)
        assert local_total == 2


def test_torch_distributed_between_real_network_stacks(across):
    def program(rank):
        import torch
        import torch.distributed as dist

        dist.init_process_group("hvdlib")
        totals = []
        for ranks in ([0, 1, 2], [1, 2], [0, 1]):
            group = dist.new_group(ranks)
            if rank in ranks:
                dist.all_reduce(total := torch.full([300_000], rank + 1), group=group)
                totals += total.unique().tolist()
        sending = dist.isend(torch.full([300_000], rank), (rank + 1) % 3)
        source = dist.recv(message := torch.zeros(300_000, dtype=torch.int64))
        sending.wait()
        return totals, [source] == message.unique().tolist() == [(rank - 1) % 3]

    job, _ = across(program, [2, 1], "ssh")
    assert job.succeed(240) == [([6, 3], True), ([6, 5, 3], True), ([6, 5], True)]
