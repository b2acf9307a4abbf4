"""A rank raises, exits, is killed or is interrupted between operations."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import hvdlib
from jobs.inside_rank import (
    PATIENCE,
    await_death,
    await_stop,
    await_submission,
    caught,
    fetch,
    post,
    send,
)
from jobs.job import EACH_BACKEND, EACH_LAUNCHER, MPI_LAUNCHERS, assert_lost

pytestmark = pytest.mark.ranks(1)


def failing_program(how, victim=1):
    def program(rank):
        hvdlib.init()
        hvdlib.barrier()
        if rank != victim:
            handle = hvdlib.allreduce_async(np.ones(4), name="gradient")
            post(f"waiting {rank}")
            return caught(hvdlib.synchronize, handle), caught(hvdlib.barrier)
        for peer in {0, 1, 2} - {victim}:
            fetch(f"waiting {peer}")
        if how == "raises":
            raise KeyError("no such sample")
        if how == "exits":
            sys.exit(0)
        if how == "killed":
            signal.raise_signal(signal.SIGKILL)
        os._exit(0)

    return program


@pytest.mark.parametrize(
    ("via", "how", "victim", "phrase"),
    [
        *[(via, "raises", 1, "raised KeyError: 'no such sample'") for via in EACH_LAUNCHER],
        *[(via, "exits", 0, "exited") for via in EACH_LAUNCHER],
        ("plain", "killed", 0, "killed"),
        ("plain", "killed", 2, "killed"),
        ("plain", "vanishes", 1, "without shutting down"),
    ],
)
def test_every_survivor_hears_who_was_lost(launch, via, how, victim, phrase):
    job = launch(failing_program(how, victim), 3, via).wait()
    for rank in {0, 1, 2} - {victim}:
        pending, later = job.results[rank]
        assert_lost(pending, victim, phrase, "'gradient'", Path(__file__).name)
        assert_lost(later, victim, phrase)
    assert any(job.statuses) == (how in ("raises", "killed"))


@pytest.mark.parametrize("via", MPI_LAUNCHERS)
def test_a_killed_rank_ends_an_mpi_job(launch, via):
    assert launch(failing_program("killed"), 3, via).wait().statuses != [0]


def test_the_first_loss_is_blamed_after_other_survivors_have_left(launch):
    def program(rank):
        hvdlib.init()
        hvdlib.barrier()
        if rank == 2:
            signal.raise_signal(signal.SIGKILL)
        if rank == 0:
            hvdlib.barrier()
        await_death(0)
        return caught(hvdlib.barrier)

    assert_lost(launch(program, 3, "plain").wait().results[1], 2, "killed")


@pytest.mark.parametrize(
    ("length", "pull_threshold"),
    [(1, 0), (1 << 20, 0), (1 << 20, 1)],
    ids=["small", "staged", "cma"],
)
def test_an_operation_succeeds_though_a_rank_dies_as_it_returns(launch, length, pull_threshold):
    def program(rank):
        # Forks make the race cheap to repeat: each round is a job of its own.
        secret = os.environ["HVDLIB_SECRET"]
        for attempt in range(15):
            if child := os.fork():
                os.waitpid(child, 0)
                continue
            os.environ["HVDLIB_SECRET"] = f"{secret} {attempt}"
            hvdlib.init()
            total = caught(hvdlib.allreduce, np.full(length, rank + 1.0), op=hvdlib.Sum)
            if rank != attempt % 3:
                right = isinstance(total, np.ndarray) and (total == 6).all()
                post(f"outcome {attempt} {rank}", "right" if right else repr(total))
            signal.raise_signal(signal.SIGKILL)
        return {fetch(f"outcome {n} {rank}") for n in range(15) if rank != n % 3}

    assert launch(program, 3, "plain", pull_threshold=pull_threshold).succeed() == [{"right"}] * 3


@pytest.mark.parametrize("via", EACH_BACKEND)
def test_ctrl_c_interrupts_a_blocked_call_and_tells_the_peers(launch, via):
    def program(rank):
        hvdlib.init()
        if rank == 0:
            threading.Thread(target=lambda: (await_submission(), send(0, signal.SIGINT))).start()
            post("interrupted", caught(hvdlib.allreduce, np.ones(2), name="slow"))
        fetch("interrupted")
        error = caught(hvdlib.barrier)  # not "slow", which rank 0 did submit and so may complete
        hvdlib.shutdown()
        hvdlib.init()
        return error, hvdlib.allreduce(np.ones(1), op=hvdlib.Sum).item()

    job = launch(program, 2, via)
    (own, total), (peers, _) = job.succeed()
    assert isinstance(job.posted("interrupted"), KeyboardInterrupt)
    assert "this rank (0) was interrupted" in str(own)
    assert_lost(peers, 0, "KeyboardInterrupt")
    assert total == 2


@pytest.mark.parametrize("via", EACH_BACKEND)
def test_a_handle_outlives_ctrl_c_in_synchronize(launch, via):
    def program(rank):
        hvdlib.init()
        if rank == 1:
            fetch("interrupted")
        handle = hvdlib.allreduce_async(np.ones(1), op=hvdlib.Sum)
        if rank == 0:

            def interrupt_the_wait(_, frame):
                if frame.f_code.co_name == "synchronize":
                    signal.setitimer(signal.ITIMER_REAL, 0)
                    raise KeyboardInterrupt

            signal.signal(signal.SIGALRM, interrupt_the_wait)
            signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
            post("interrupted", caught(hvdlib.synchronize, handle))
        return hvdlib.synchronize(handle).item()

    job = launch(program, 2, via)
    assert job.succeed() == [2, 2]
    assert isinstance(job.posted("interrupted"), KeyboardInterrupt)


def test_ctrl_c_interrupts_init(launch):
    def program(rank):
        if rank == 0:
            return caught(hvdlib.init), hvdlib.is_initialized()
        descriptors = Path(f"/proc/{fetch('pid 0')}/fd")
        while "socket:" not in str([caught(os.readlink, fd) for fd in descriptors.iterdir()]):
            os.sched_yield()
        return send(0, signal.SIGINT)

    error, initialized = launch(program, 2, "plain").succeed()[0]
    assert (type(error), initialized) == (KeyboardInterrupt, False)


def test_a_failed_mpi_job_ends_though_a_peer_never_finalizes(launch):
    """Each of these jobs takes hvdlib's 10 s of grace, so they run side by side."""

    def stuck_job(failure):
        def program(rank):
            import mpi4py

            mpi4py.rc.initialize = failure != "hvdlib started MPI"
            from mpi4py import MPI  # noqa: F401

            if failure == "in init" and rank == 0:
                os.environ["HVDLIB_CHECK"] = "stricter"
            hvdlib.init()
            if rank == 1:
                time.sleep(10 * PATIENCE)
            if failure == "a handled stall":
                sys.exit(str(caught(hvdlib.barrier)))
            raise KeyError

        return launch(program, 2, "mpirun-mpi", stall_shutdown_time_seconds=0.2)

    failures = ("in training", "hvdlib started MPI", "in init", "a handled stall")
    jobs = {failure: stuck_job(failure) for failure in failures}
    for failure, job in jobs.items():
        print(failure)
        assert job.wait(2 * PATIENCE).statuses != [0]


def test_shutdown_does_not_wait_for_a_stopped_peer(launch):
    def program(rank):
        hvdlib.init()
        hvdlib.barrier()
        if rank == 1:
            signal.raise_signal(signal.SIGSTOP)
            return caught(hvdlib.barrier)
        await_stop(1)
        hvdlib.shutdown()
        return send(1, signal.SIGCONT)

    assert_lost(launch(program, 2, "plain").succeed()[1], 0, "shut down")


@pytest.mark.parametrize("via", ["plain", "hvdrun"])
def test_a_killed_job_leaves_no_file_behind(launch, tmp_path, via):
    """Other programs use these folders too, so this asks what the ranks hold there."""

    def program(rank):
        hvdlib.init()
        hvdlib.add_process_set([0])
        hvdlib.allreduce(np.ones(1 << 20))
        links = [caught(os.readlink, fd) for fd in Path("/proc/self/fd").iterdir()]
        inodes = {link[8:-1] for link in links if str(link).startswith("socket:")}
        sockets = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
        links += [row[-1] for row in sockets if row[6] in inodes]
        maps = Path("/proc/self/maps").read_text().splitlines()
        links += [line.split(maxsplit=5)[-1] for line in maps if line.split()[1].endswith("s")]
        post(f"held {rank}", list(map(str, links)))
        hvdlib.barrier()
        signal.raise_signal(signal.SIGKILL)

    (temporary := tmp_path / "temporary").mkdir()
    job = launch(program, 2, via, TMPDIR=temporary).wait()
    held = {*job.posted("held 0"), *job.posted("held 1")} - {str(job.folder / "output")}
    assert "/memfd:hvdlib (deleted)" in held
    assert [name for name in held if name.startswith(("/dev/shm", "/tmp", "/SYSV"))] == []
    assert list(temporary.iterdir()) == []
