"""hvdlib.run."""

import select
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hvdlib
from _hvdbase.syscalls import pidfd_open
from jobs.job import clean_environment

pytestmark = pytest.mark.ranks(1)


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("use_mpi", [False, True])
def test_results_come_back_in_rank_order_to_any_thread(use_mpi, monkeypatch):
    def train(base, *, length):
        hvdlib.init()
        total = hvdlib.allreduce(np.full(length, base + hvdlib.rank()), op=hvdlib.Sum)
        return hvdlib.rank(), hvdlib.mpi_enabled(), total

    monkeypatch.setenv("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")
    with ThreadPoolExecutor() as pool:
        job = pool.submit(hvdlib.run, train, [10], {"length": 1 << 20}, np=2, use_mpi=use_mpi)
    assert [result[:2] for result in job.result()] == [(0, use_mpi), (1, use_mpi)]
    for _, _, total in job.result():
        np.testing.assert_array_equal(total, np.full(1 << 20, 21))


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", r"(?s)rank 1 failed:.*Traceback.*in train.*KeyError: 'no such sample'"),
        ("die", "rank 1 died without a result; the job's exit status is 137"),
    ],
)
def test_the_rank_that_failed_first_is_reported(how, message):
    def train():
        hvdlib.init()
        if hvdlib.rank() == 1:
            if how == "die":
                signal.raise_signal(signal.SIGKILL)
            hvdlib.shutdown()
            raise KeyError("no such sample")
        hvdlib.barrier()

    with pytest.raises(RuntimeError, match=message):
        hvdlib.run(train, num_proc=2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hosts": "a", "hostfile": "b"}, ValueError, "not both"),
        ({"use_gloo": True, "use_mpi": True}, ValueError, "not both"),
        ({"min_np": 2}, ValueError, "--min-np 2 is more than -np 1"),
        ({"max_np": 0}, ValueError, "a whole number of ranks"),
        ({"num_proc": 0}, ValueError, "1 or more"),
        ({"num_proc": 2, "hosts": "localhost:1"}, ValueError, "more slots"),
        ({"args": [threading.Lock()]}, TypeError, "cannot be pickled"),
    ],
)
def test_bad_arguments_start_nothing(options, error, message):
    with pytest.raises(error, match=message):
        hvdlib.run(print, **options)


def test_horovod_run_finds_the_scripts_modules_and_ends_with_its_caller(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/model.py").write_text("""if True:
        import os, signal
        def train():
            import horovod.common.exceptions
            print(os.getpid())
            signal.pause()
    """)
    (tmp_path / "project/main.py").write_text("""if True:
        import horovod.runner, model
        assert horovod.run is horovod.runner.run
        horovod.run(model.train)
    """)
    command = [sys.executable, "-m", "hvdlib.compat", "project/main.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=clean_environment(), **pipes) as caller:
        pid = int(caller.stdout.readline().removeprefix(b"[0]<stdout>:"))
        with open(pidfd_open(pid)) as rank:
            caller.kill()
            assert select.select([rank], [], [], 60)[0]


@pytest.mark.parametrize(("error", "times"), [("TimeoutError", 1), ("KeyboardInterrupt", 2)])
def test_an_interrupted_caller_is_not_held_by_ranks_that_ignore_sigterm(error, times):
    source = f"""if True:
        import os, signal, hvdlib
        def interrupt(*_):
            raise {error}
        def train():
            signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"ignored\\n"))
            print("training")
            while True:
                signal.pause()
        signal.signal(signal.SIGALRM, interrupt)
        hvdlib.run(train)
    """
    command = [sys.executable, "-c", source]
    with subprocess.Popen(command, env=clean_environment(), stdout=subprocess.PIPE) as caller:
        try:
            for _ in range(times):
                caller.stdout.readline()
                caller.send_signal(signal.SIGALRM)
            assert caller.wait(60) != 0
        finally:
            caller.kill()
