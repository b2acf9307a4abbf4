"""hvdlib programs under hvdrun."""

import sys
import textwrap

import pytest

from jobs.job import run_job, tool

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
        hvdlib.init()
        pids = hvdlib.allgather(numpy.array([os.getpid()]))
        peer = os.pidfd_open(int(pids[0]))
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
