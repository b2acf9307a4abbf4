"""A rank's forks and subprocesses."""

import multiprocessing
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import hvdlib
from jobs.inside_rank import PATIENCE, caught, fetch, post
from jobs.job import EACH_BACKEND, EACH_LAUNCHER, assert_lost

pytestmark = pytest.mark.ranks(1)


@pytest.mark.parametrize("via", EACH_LAUNCHER)
def test_a_fork_may_end_in_any_way_without_disturbing_its_parent(launch, via):
    def program(rank):
        def fail():
            raise KeyError("in the child")

        endings = [
            lambda: os._exit(0),
            lambda: signal.raise_signal(signal.SIGKILL),
            lambda: (hvdlib.shutdown(), os._exit(0)),
        ]
        if via == "hvdrun":  # mpi4py itself finalises MPI in a fork that runs its exit handlers
            endings += [lambda: sys.exit(0), fail]
        hvdlib.init()
        statuses, totals = [], set()
        for ending in endings:
            handle = hvdlib.allreduce_async(np.ones(1 << 19), op=hvdlib.Sum)
            if rank == 0:
                if not (child := os.fork()):
                    ending()
                statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            totals.update(np.unique(hvdlib.synchronize(handle)))
        hvdlib.barrier()
        return statuses, totals

    statuses = [0, -9, 0, 0, 1] if via == "hvdrun" else [0, -9, 0]
    job = launch(program, 2, via, timeline="trace.json")
    assert job.succeed() == [(statuses, {2}), ([], {2})]
    assert (job.folder / "trace.json").read_text().count("trace_end") == 1


@pytest.mark.parametrize("via", EACH_LAUNCHER)
def test_a_fork_knows_its_rank_but_cannot_communicate(launch, via):
    def program(rank):
        def worker():
            data = np.ones(2)
            errors = [
                caught(hvdlib.allreduce, data),
                caught(hvdlib.broadcast_async, data, 0),
                caught(hvdlib.synchronize, handle),
                caught(hvdlib.add_process_set, [0]),
                caught(hvdlib.start_timeline, "trace.json"),
            ]
            post(f"child {rank}", (errors, caught(hvdlib.init), hvdlib.rank(), hvdlib.size()))

        hvdlib.init()
        handle = hvdlib.allreduce_async(np.ones(1), op=hvdlib.Sum)
        child = multiprocessing.get_context("fork").Process(target=worker)
        child.start()
        child.join()
        hvdlib.barrier()
        return child.exitcode, hvdlib.synchronize(handle).item()

    job = launch(program, 2, via)
    assert job.succeed() == [(0, 2)] * 2
    for rank in range(2):
        errors, init_error, *place = job.posted(f"child {rank}")
        assert place == [rank, 2]
        assert [(type(e), "forked" in str(e)) for e in errors] == [
            (hvdlib.HorovodInternalError, True)
        ] * 5
        assert isinstance(init_error, ValueError)
        assert "child of a rank" in str(init_error)


@pytest.mark.parametrize("kind", ["fork", "subprocess"])
def test_a_child_does_not_keep_a_dead_parent_looking_alive(launch, kind):
    def program(rank):
        hvdlib.init()
        if rank == 0:
            post("errors", [caught(hvdlib.barrier), hvdlib.shutdown(), caught(hvdlib.init)])
            return os.kill(fetch("child"), signal.SIGKILL)  # fails unless the child still lives
        if kind == "subprocess":
            child = subprocess.Popen(["sleep", str(2 * PATIENCE)], close_fds=False).pid
        elif not (child := os.fork()):
            signal.alarm(2 * PATIENCE)
            signal.pause()
        post("child", child)
        return signal.raise_signal(signal.SIGKILL)

    job = launch(program, 2, "plain").wait()
    assert job.statuses == [0, -9]
    in_barrier, _, in_init = job.posted("errors")
    assert_lost(in_barrier, 1, "killed")
    assert_lost(in_init, 1, "exited")


@pytest.mark.parametrize("via", EACH_BACKEND)
def test_a_subprocess_cannot_join_as_its_parent(launch, via):
    def program(_):
        def init_in_subprocess():
            command = [sys.executable, "-c", "import hvdlib; hvdlib.init()"]
            done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
            return done.stderr.splitlines()[-1]

        hvdlib.init()
        refusals = [init_in_subprocess()]
        hvdlib.shutdown()
        refusals.append(init_in_subprocess())
        hvdlib.init()
        return refusals, os.getpid(), hvdlib.allreduce(np.ones(1), op=hvdlib.Sum).item()

    for refusals, pid, total in launch(program, 2, via).succeed():
        assert total == 2
        for refusal in refusals:
            assert refusal.startswith(
                f"ValueError: this process is a child of a rank (process {pid})"
            )


def test_the_child_of_a_lone_process_is_a_job_of_its_own(launch):
    def program(_):
        def worker():
            hvdlib.init()
            post("child", hvdlib.allreduce(np.array([5.0])).item())

        hvdlib.init()
        child = multiprocessing.get_context("fork").Process(target=worker)
        child.start()
        child.join()
        return child.exitcode, fetch("child"), hvdlib.allreduce(np.array([6.0])).item()

    assert launch(program, 1, "alone").succeed() == [(0, 5, 6)]
