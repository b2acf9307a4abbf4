"""A rank's main thread ends while its other threads or its children live on."""

import atexit
import functools
import gzip
import multiprocessing.util
import os
import queue
import resource
import signal
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import hvdlib
from jobs.inside_rank import caught, fetch, post
from jobs.job import assert_lost

pytestmark = pytest.mark.ranks(1)


def helper_that_never_ends(kind):
    def prefetch():
        batches = queue.Queue(2)
        while True:
            batches.put(0)

    def poll():
        while True:
            time.sleep(0.05)

    def start():
        context = multiprocessing.get_context("fork")
        if kind == "pool":
            ThreadPoolExecutor(1).submit(prefetch)
        elif kind == "queue":
            sys.unread = context.Queue()
            sys.unread.put(bytes(1 << 20))
        else:
            make = context.Process if "process" in kind else threading.Thread
            make(target=poll if "polling" in kind else prefetch).start()

    return start


@pytest.mark.parametrize(
    ("kind", "how", "via", "status", "phrase"),
    [
        *[(kind, "raise", "hvdrun", 1, "raised KeyError") for kind in ("pool", "process", "queue")],
        ("polling thread", "raise", "hvdrun", 1, "raised KeyError"),
        ("thread", "raise", "mpirun-mpi", 1, "raised KeyError"),
        *[(kind, "return", "hvdrun", 0, "exited") for kind in ("thread", "process", "queue")],
        ("pool", "exit", "hvdrun", 3, "exited"),
        ("polling thread", "exit", "hvdrun", 3, "ended its main thread"),
        ("polling process", "return", "hvdrun", 0, "exited"),
    ],
)
def test_the_peers_are_told_and_the_rank_ends(launch, kind, how, via, status, phrase):
    start_helper = helper_that_never_ends(kind)

    def program(rank):
        hvdlib.init()
        if rank == 0:
            return caught(hvdlib.barrier)
        atexit.register(post, "exit handler", True)
        start_helper()
        if how == "raise":
            raise KeyError("a bad batch")
        return sys.exit(3) if how == "exit" else None

    # Only a helper that polls, after a main thread that did not fail, should need the limit.
    limit = 0.5 if "polling" in kind and how != "raise" else 0
    job = launch(program, 2, via, deadlock_time_seconds=limit).wait()
    assert_lost(job.results[0], 1, phrase)
    assert (job.statuses, job.posted("exit handler")) == ([status], True)
    assert "hvdlib: the main thread has ended; not waiting for" in job.output
    assert "Exception ignored" not in job.output


def test_the_peers_hear_of_an_exception_before_any_helper_is_waited_for(launch):
    def program(rank):
        hvdlib.init()
        if rank == 0:
            return post("error", caught(hvdlib.barrier))
        threading.Thread(target=lambda: post("helper saw", fetch("error"))).start()
        raise KeyError

    assert_lost(launch(program, 2, "hvdrun").wait().posted("helper saw"), 1, "raised KeyError")


def test_an_exception_before_init_ends_the_rank_too(launch):
    start_helper = helper_that_never_ends("thread")

    def program(rank):
        if rank == 0:
            return caught(hvdlib.init)
        start_helper()
        raise KeyError

    assert_lost(launch(program, 2, "hvdrun").wait().results[0], 1, "exited without joining")


@pytest.mark.parametrize(
    "evidence", ["its code", "a method", "an argument", "a queued task", "an earlier call"]
)
def test_a_thread_may_communicate_after_a_long_pause(launch, evidence):
    def program(rank):
        class Model:
            def step(self):
                return hvdlib.allreduce(np.ones(1), op=hvdlib.Sum).item()

        def pause():
            threading.main_thread().join()
            time.sleep(2 * rank)

        def plain():
            pause()
            post(f"total {rank}", hvdlib.allreduce(np.ones(1), op=hvdlib.Sum).item())

        def indirect(trainer):
            pause()
            post(f"total {rank}", trainer.model.step())

        def opaque(steps):
            steps[0]()
            pause()
            post(f"total {rank}", steps[0]())

        def handed(reduce):
            pause()
            post(f"total {rank}", reduce(np.ones(1)).item())

        hvdlib.init()
        if evidence == "a queued task":
            pool = ThreadPoolExecutor(1)
            pool.submit(time.sleep, 2 * rank)
            pool.submit(lambda: post(f"total {rank}", Model().step()))
            return
        target, *arguments = {
            "an argument": [handed, functools.partial(hvdlib.allreduce, op=hvdlib.Sum)],
            "its code": [plain],
            "a method": [indirect, types.SimpleNamespace(model=Model())],
            "an earlier call": [opaque, [Model().step]],
        }[evidence]
        threading.Thread(target=target, args=arguments).start()

    job = launch(program, 2, "hvdrun", deadlock_time_seconds=0.6)
    job.succeed()
    assert [job.posted(f"total {rank}") for rank in range(2)] == [2, 2]


def test_a_rank_that_no_peer_waits_for_stays_in_the_job(launch):
    def program(rank):
        def load_and_train(steps):
            end = time.monotonic() + 1.5
            while time.monotonic() < end:
                Path("cache").write_bytes(bytes(1 << 20))
            post("error", caught(steps[0]))

        hvdlib.init()
        threading.Thread(target=load_and_train, args=[[hvdlib.barrier]]).start()

    job = launch(program, 1, "hvdrun", deadlock_time_seconds=0.5)
    job.succeed()
    assert (job.folder / "error").exists()
    assert job.posted("error") is None


def test_a_signal_handler_may_wake_a_thread_to_communicate(launch):
    def program(_):
        def save():
            asked.wait()
            post("saved", hvdlib.allgather_object(1))

        hvdlib.init()
        asked = threading.Event()
        signal.signal(signal.SIGUSR1, lambda *_: asked.set())
        subprocess.Popen(["sh", "-c", "sleep 2; kill -USR1 $PPID"])
        threading.Thread(target=save).start()

    job = launch(program, 1, "hvdrun")
    job.succeed()
    assert job.posted("saved") == [1]


@pytest.mark.parametrize("make", ["thread", "process"])
def test_a_rank_that_multiprocessing_started_tells_its_peers_too(launch, make):
    def program(rank):
        def run():
            hvdlib.init()
            if rank == 0:
                return post("error", caught(hvdlib.barrier))
            fork = multiprocessing.get_context("fork")
            helper = threading.Thread if make == "thread" else fork.Process
            helper(target=fetch, args=["error"]).start()
            raise KeyError

        child = multiprocessing.get_context("fork").Process(target=run)
        child.start()
        child.join()

    assert_lost(launch(program, 2, "plain").wait().posted("error"), 1, "failed")


@pytest.mark.parametrize("make", ["thread", "process"])
def test_a_helper_that_is_writing_is_waited_for(launch, make):
    def program(_):
        def save():
            for _ in range(40):
                Path("checkpoint").write_bytes(bytes(1000))
                time.sleep(0.05)
            post("saved", True)

        hvdlib.init()
        fork = multiprocessing.get_context("fork")
        (threading.Thread if make == "thread" else fork.Process)(target=save).start()

    job = launch(program, 1, "hvdrun", deadlock_time_seconds=0.4)
    job.succeed()
    assert job.posted("saved")


def test_what_a_blocked_thread_has_written_reaches_its_file(launch):
    def program(_):
        def log():
            with open("log", "w") as file:
                file.write("the last loss")
                threading.Event().wait()

        hvdlib.init()
        with gzip.open("data.gz", "wt") as sys.closed_file:  # whose fileno() is an AttributeError
            pass
        threading.Thread(target=log).start()

    job = launch(program, 1, "hvdrun")
    job.succeed()
    assert (job.folder / "log").read_text() == "the last loss"


def test_a_pending_alarm_may_wake_a_thread(launch):
    def program(_):
        hvdlib.init()
        asked = threading.Event()
        signal.signal(signal.SIGALRM, lambda *_: asked.set())
        signal.alarm(2)
        threading.Thread(target=lambda: post("woken", asked.wait())).start()

    job = launch(program, 1, "hvdrun")
    job.succeed()
    assert job.posted("woken")


def test_a_long_queue_of_tasks_is_drained_in_little_memory(launch):
    def program(_):
        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

        hvdlib.init()
        pool, done = ThreadPoolExecutor(1), []
        pool.submit(time.sleep, 3)
        for index in range(5000):
            pool.submit(lambda index=index: done.append(index))
        before = peak()
        pool.submit(lambda: post("outcome", [len(done), peak() - before]))

    job = launch(program, 1, "hvdrun")
    job.succeed()
    count, growth = job.posted("outcome")
    assert count == 5000
    assert growth < 50 << 20


def test_a_rank_forked_while_its_parent_handles_an_error_has_not_failed(launch):
    def program(rank):
        def train():
            threading.main_thread().join()
            post(f"total {rank}", hvdlib.allreduce(1, op=hvdlib.Sum))

        def run():
            hvdlib.init()
            threading.Thread(target=train).start()

        try:
            raise KeyError
        except KeyError:
            child = multiprocessing.get_context("fork").Process(target=run)
            child.start()
        child.join()

    job = launch(program, 2, "plain").wait()
    assert [job.posted(f"total {rank}") for rank in range(2)] == [2, 2]


@pytest.mark.parametrize("is_redirected", [False, True])
def test_hvdrun_lets_a_failed_rank_finish_its_checkpoint(launch, is_redirected):
    def program(rank):
        def save():
            for _ in range(160):  # which outlasts the time that hvdrun gives to other ranks
                Path("checkpoint").write_bytes(bytes(1 << 20))
                print("saving" * 100, file=sys.stderr)
                time.sleep(0.05)
            post("saved", True)

        hvdlib.init()
        if rank == 0:
            hvdlib.barrier()
        if is_redirected:
            os.dup2(1, 2)
            sys.stderr = Path("log").open("w")  # noqa: SIM115
        threading.Thread(target=save, name="saver").start()
        raise KeyError

    job = launch(program, 2, "hvdrun").wait()
    assert job.posted("saved")
    assert "the program has failed; waiting for saver" in job.output
    assert "rank 1 failed first" in job.output


def test_a_slow_finalizer_is_not_taken_for_a_blocked_helper(launch):
    def program(_):
        def upload():
            time.sleep(2)
            post("uploaded", True)

        hvdlib.init()
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        multiprocessing.util.Finalize(None, upload, exitpriority=0)

    job = launch(program, 1, "hvdrun")
    job.succeed()
    assert job.posted("uploaded")
