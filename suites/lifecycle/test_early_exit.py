"""A rank exits before `init`, or is killed while the kernel has much of its memory to free."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import hvdlib
from jobs.inside_rank import PATIENCE, await_death, caught, fetch, post, until
from jobs.job import assert_lost, tool

pytestmark = pytest.mark.ranks(1)


@pytest.mark.parametrize("absent", [0, 2])
def test_hvdrun_tells_the_others_of_an_exit_before_init(launch, absent):
    def program(rank):
        if rank == 1:
            await_death(2 - absent)  # That one has only followed, and is not to blame.
        return None if rank == absent else caught(hvdlib.init)

    results = launch(program, 3, "hvdrun", start_timeout=0).succeed()
    for rank in {0, 1, 2} - {absent}:
        assert_lost(results[rank], absent, "exited without joining")


def test_a_job_of_some_ranks_starts_though_the_others_have_exited(launch):
    def program(rank):
        if rank == 1:
            return None
        await_death(1)
        hvdlib.init([0, 2])
        return hvdlib.size()

    assert launch(program, 3, "hvdrun").succeed() == [2, None, 2]


def test_hvdrun_ends_ranks_that_wait_in_mpi_init_for_one_that_exited(launch):
    def program(rank):
        if rank == 0:
            hvdlib.init()
        maps = Path(f"/proc/{fetch('pid 0')}/maps")
        until(lambda: "libmpi" in maps.read_text(), "rank 0 to load MPI")

    job = launch(program, 2, "hvdrun", starter=[tool("hvdrun"), "--mpi", "-np", "2"]).wait()
    assert job.statuses != [0]
    assert "rank 1 exited" in job.output


def test_run_names_a_rank_that_returned_before_init(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RuntimeError, match="rank 1 exited without joining"):
        hvdlib.run(lambda: os.environ["HOROVOD_RANK"] == "1" or hvdlib.init(), num_proc=2)


@pytest.mark.parametrize("via", ["plain", "plain-tcp"])
def test_a_death_is_known_though_the_ranks_usual_sockets_stay_open(launch, via):
    """They do while the kernel frees the memory. Here a child holds them, for as long as needed."""

    def program(rank):
        hvdlib.init()
        hvdlib.barrier()
        if rank == 0:
            post("error", caught(hvdlib.barrier))
            return
        descriptors = map(int, os.listdir("/proc/self/fd"))
        sockets = [
            fd for fd in descriptors if "socket:" in str(caught(os.readlink, f"/proc/self/fd/{fd}"))
        ]
        holder = [sys.executable, "-c", "from jobs.inside_rank import fetch; fetch('error')"]
        subprocess.Popen(holder, pass_fds=sockets)
        signal.raise_signal(signal.SIGKILL)

    assert_lost(launch(program, 2, via).wait(PATIENCE / 2).posted("error"), 1, "killed")
