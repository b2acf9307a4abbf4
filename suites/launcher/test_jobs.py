"""hvdlib programs under hvdrun."""

import errno
import json
import os
import socket
import sys
import textwrap

import pytest

import hvdlib
from jobs.inside_rank import caught
from jobs.job import clean_environment, run_job, tool

pytestmark = pytest.mark.ranks(1)


def run_script(size, source, cwd):
    script = "import os, signal, sys, numpy, hvdlib\n" + textwrap.dedent(source)
    command = [tool("hvdrun"), "-np", str(size), sys.executable, "-c", script]
    return run_job(command, cwd=cwd, timeout=120)


def test_ranks_find_each_other_without_mpi(tmp_path):
    source = """
        hvdlib.init()
        total = hvdlib.allreduce(numpy.array([hvdlib.rank() + 1]), op=hvdlib.Sum)
        print(hvdlib.rank(), hvdlib.size(), total[0], "mpi4py.MPI" in sys.modules)
    """
    result = run_script(3, source, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert sorted(result.stdout.splitlines()) == [f"[{r}]<stdout>:{r} 3 6 False" for r in range(3)]


ENCLOSING = {
    **dict.fromkeys(["RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "ROLE_RANK"], "7"),
    **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "8"),
    "MASTER_ADDR": "127.0.0.9",
    "MASTER_PORT": "1",
    "TORCHELASTIC_RUN_ID": "none",
    "TORCHELASTIC_USE_AGENT_STORE": "True",
}


def environments(*flags, **variables):
    """Each rank's, in order."""
    source = "import json, os; print(json.dumps(dict(os.environ)))"
    command = [tool("hvdrun"), *flags, sys.executable, "-c", source]
    result = run_job(command, env=clean_environment(**variables), timeout=60)
    return [json.loads(line.partition(":")[2]) for line in sorted(result.stdout.splitlines())]


def test_torch_distributed_starts_as_under_torchrun_even_inside_another_job(launch):
    def program(rank):
        import torch.distributed as dist

        dist.init_process_group("gloo")
        hvdlib.init()
        dist.all_gather_object(ranks := [None] * 2, rank)
        dist.destroy_process_group()
        return ranks, hvdlib.size(), dist.is_torchelastic_launched()

    job = launch(program, 2, "hvdrun", GLOO_SOCKET_IFNAME="lo", **ENCLOSING)
    assert job.succeed() == [([0, 1], 2, True)] * 2


@pytest.mark.parametrize("controller", ["--gloo", "--mpi"])
def test_the_master_port_is_held_for_the_job(launch, controller):
    def program(_):
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        with socket.socket() as other:
            taken = caught(other.bind, address)
        socket.create_server(address).close()
        return address[0], taken and taken.errno

    job = launch(program, 1, "hvdrun", starter=[tool("hvdrun"), "-np", "1", controller])
    assert job.succeed() == [("127.0.0.1", errno.EADDRINUSE)]


@pytest.mark.parametrize("controller", ["--gloo", "--mpi"])
def test_ranks_get_their_own_place_and_the_users_master_unless_that_is_blank(controller):
    given = {"MASTER_ADDR": " ", "MASTER_PORT": "1234", "WORLD_SIZE": "8", "NODE_RANK": "7"}
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "NODE_RANK"
    seen = environments("-np", "2", controller, **given)
    assert [[int(each[n]) for n in names] for each in seen] == [[r, 2, r, 2, 0, 0] for r in (0, 1)]
    assert {(each["MASTER_ADDR"], each["MASTER_PORT"]) for each in seen} == {("127.0.0.1", "1234")}


def test_an_elastic_worker_gets_no_variable_that_could_turn_false():
    seen = environments("-np", "2", "--min-np", "2", **ENCLOSING)
    assert [each.keys() & ENCLOSING for each in seen] == [{"LOCAL_RANK", "TORCHELASTIC_RUN_ID"}] * 2
    assert [each["LOCAL_RANK"] for each in seen] == ["0", "1"]


def test_a_launcher_that_a_rank_starts_makes_the_job(launch):
    def program(rank):
        hvdlib.init()
        return hvdlib.allgather_object(rank)

    starter = [tool("hvdrun"), "-np", "1", tool("mpirun"), "-np", "2"]
    assert launch(program, 2, "hvdrun", starter=starter).succeed() == [[0, 1]] * 2


def test_the_survivors_of_a_killed_rank_report_it(tmp_path):
    source = """
        hvdlib.init()
        hvdlib.barrier()
        if hvdlib.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        hvdlib.barrier()
    """
    result = run_script(3, source, tmp_path)
    *lines, verdict = result.stderr.splitlines()
    assert {line[:3] for line in lines if "PeerLostError" in line} == {"[0]", "[2]"}
    assert verdict == "hvdrun: rank 1 failed first: it was killed by SIGKILL"
    assert result.returncode == 137


def test_a_rank_that_raised_is_blamed_though_its_peer_exits_sooner(tmp_path):
    source = """
        import select
        from _hvdbase.syscalls import pidfd_open
        hvdlib.init()
        pids = hvdlib.allgather(numpy.array([os.getpid()]))
        peer = pidfd_open(int(pids[0]))
        hvdlib.barrier()
        if hvdlib.rank() == 1:
            hvdlib.shutdown()
            select.select([peer], [], [])
            sys.exit(7)
        hvdlib.barrier()
    """
    result = run_script(2, source, tmp_path)
    assert result.stderr.endswith("hvdrun: rank 1 failed first: it exited with status 7\n")
    assert result.returncode == 7
