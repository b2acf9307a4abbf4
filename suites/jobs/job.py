"""Runs a function as every rank of a new job, for tests that watch processes start and end.

The function travels by cloudpickle, so it may use the test's local variables, and hvdlib reports
its lines in the test's file. It gets its launcher's rank, and returns what the test asserts on.
"""

import contextlib
import marshal
import os
import pickle
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import cloudpickle
import pytest

from hvdtest._controller.groups.processes import _OPEN_MPI_DEFAULTS
from jobs.inside_rank import PATIENCE

SUITES = Path(__file__).parents[1]
# "plain" is no launcher at all: nobody kills the survivors of a failed rank.
EACH_BACKEND = ["plain", "plain-tcp", "mpirun-mpi"]
MPI_LAUNCHERS = ["mpirun-shm", "mpirun-mpi"]
EACH_LAUNCHER = ["hvdrun", *MPI_LAUNCHERS]


def tool(name):
    found = shutil.which(name, path=os.path.dirname(sys.executable)) or shutil.which(name)
    return found or pytest.skip(f"{name} is not installed")


def clean_environment(**settings):
    """Settings are given by their lower-case names, other variables as they are spelt."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("HVDLIB_", "HOROVOD_"))}
    path = os.pathsep.join(filter(None, [str(SUITES), os.environ.get("PYTHONPATH")]))
    given = {f"HVDLIB_{k.upper()}" if k.islower() else k: str(v) for k, v in settings.items()}
    return _OPEN_MPI_DEFAULTS | kept | {"PYTHONPATH": path} | given


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value):
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file's name
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class Job:
    """`via` is "alone", "plain", "hvdrun" or "mpirun-BACKEND".

    `wrap(rank)` gives the words that come before the command of a plain rank. `starter` replaces
    those of a launcher.
    """

    def __init__(self, folder, program, size, via, wrap=lambda rank: [], starter=(), **settings):
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.size = size
        with open(self.folder / "program", "wb") as file:
            _Pickler(file).dump(program)
        launcher, _, backend = via.partition("-")
        env = clean_environment(**({"backend": backend} if backend else {}) | settings)
        rank = [sys.executable, "-c", "from jobs.inside_rank import main; main()"]
        if launcher == "alone":
            starts = [(rank, env)]
        elif launcher == "plain":
            env |= {"HVDLIB_SIZE": str(size), "HVDLIB_SECRET": secrets.token_hex()}
            starts = [([*wrap(r), *rank], env | {"HVDLIB_RANK": str(r)}) for r in range(size)]
        else:
            starts = [([*(starter or [tool(launcher), "-np", str(size)]), *rank], env)]
        with open(self.folder / "output", "ab") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.processes = [
                subprocess.Popen(command, env=env, cwd=self.folder, **streams)
                for command, env in starts
            ]

    def __repr__(self):
        return "job"

    @property
    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    @property
    def statuses(self):
        """Of each plain rank, or of the launcher."""
        return [process.returncode for process in self.processes]

    @property
    def results(self):
        """What each rank's program returned; None if it did not return."""
        return [self.posted(f"result {rank}") for rank in range(self.size)]

    def posted(self, name):
        path = self.folder / name
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def wait(self, patience=PATIENCE):
        end = time.monotonic() + patience
        for process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(end - time.monotonic())
        if None in self.statuses:
            pytest.fail(f"the job hangs; its ranks returned {self.results}", pytrace=False)
        return self

    def succeed(self, patience=PATIENCE):
        """Waits for a clean end, and returns the results."""
        self.wait(patience)
        assert not any(self.statuses), f"exit statuses {self.statuses}"
        return self.results

    def close(self):
        for process in self.processes:
            process.terminate()
            process.send_signal(signal.SIGCONT)
        for process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()
            process.wait()
        print(self.output)


@pytest.fixture
def launch(tmp_path):
    """Starts a `Job`, and ends it with the test."""
    with contextlib.ExitStack() as jobs:

        def start(program, size, via, **options):
            job = Job(tmp_path, program, size, via, **options)
            jobs.callback(job.close)
            return job

        yield start


def assert_lost(error, rank, *phrases):
    assert type(error).__name__ == "PeerLostError", repr(error)
    assert error.ranks == [rank], repr(error)
    for phrase in (f"rank {rank} ", *phrases):
        assert phrase in str(error), repr(error)
