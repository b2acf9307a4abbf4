"""Starting whole jobs, for tests that watch processes start and end.

Tests use the `launch` fixture, a `Jobs`, which ends what they started:

    launch(program, size, via, **settings)   a function as every rank; see `FunctionJob`
    launch.command(words, env=...)           any command, such as hvdrun with its flags

`run_job` runs a command to its end. Special cases subclass `Job` and go through `launch.add`.
"""

import contextlib
import marshal
import os
import pickle
import secrets
import signal
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import cloudpickle
import pytest

from _hvdbase.launchers import OPEN_MPI_DEFAULTS, find_program
from jobs.inside_rank import PATIENCE

SUITES = Path(__file__).parents[1]
# "plain" is no launcher at all: nobody kills the survivors of a failed rank.
EACH_BACKEND = ["plain", "plain-tcp", "mpirun-mpi"]
MPI_LAUNCHERS = ["mpirun-shm", "mpirun-mpi"]
EACH_LAUNCHER = ["hvdrun", *MPI_LAUNCHERS]


def tool(name):
    return find_program(name) or pytest.skip(f"{name} is not installed")


def clean_environment(**settings):
    """Settings are given by their lower-case names, other variables as they are spelt."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("HVDLIB_", "HOROVOD_"))}
    path = os.pathsep.join(filter(None, [str(SUITES), os.environ.get("PYTHONPATH")]))
    given = {f"HVDLIB_{k.upper()}" if k.islower() else k: str(v) for k, v in settings.items()}
    return OPEN_MPI_DEFAULTS | kept | {"PYTHONPATH": path} | given


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value):
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file's name
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def write_program(parent, program):
    """Makes a job's folder, in which `inside_rank.main` finds `program`."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    with open(folder / "program", "wb") as file:
        _Pickler(file).dump(program)
    return folder


class Job:
    """The processes of `starts`, which are pairs of a command and its environment.

    They work in `folder` and write to its file `output`, or to pipes if `piped`. Other options are
    those of `Popen`.
    """

    def __init__(self, folder, starts, piped=False, **options):
        self.folder = Path(folder)
        self._piped = piped
        self._has_own_session = options.get("start_new_session", False)
        with contextlib.ExitStack() as stack:
            sink = subprocess.PIPE if piped else stack.enter_context(open(self._log, "ab"))
            options = {"stdin": subprocess.DEVNULL, "stdout": sink, "stderr": sink} | options
            self.processes = [
                subprocess.Popen(command, env=env, cwd=folder, **options) for command, env in starts
            ]

    def __repr__(self):
        return "job"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def _log(self):
        return self.folder / "output"

    @property
    def process(self):
        """The launcher."""
        (only,) = self.processes
        return only

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def statuses(self):
        """Of each plain rank, or of the launcher."""
        return [process.returncode for process in self.processes]

    def has_ended_within(self, seconds):
        end = time.monotonic() + seconds
        for process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(end - time.monotonic())
        return None not in self.statuses

    def close(self):
        """SIGTERM comes first, so that a launcher can end its ranks."""
        self._signal(signal.SIGTERM)
        self._signal(signal.SIGCONT)
        self.has_ended_within(5)
        self._signal(signal.SIGKILL)
        for process in self.processes:
            with process:  # Closes its pipes, and waits.
                pass
        if not self._piped:
            print(self.output[-100_000:])

    def _signal(self, number):
        for process in self.processes:
            if process.poll() is None:
                (os.killpg if self._has_own_session else os.kill)(process.pid, number)


class FunctionJob(Job):
    """Runs `program(rank)` on each rank. `via` is "alone", "plain", "hvdrun" or "mpirun-BACKEND".

    The function travels by cloudpickle, so it may use the test's local variables, and hvdlib
    reports its lines in the test's file. It returns what the test asserts on.

    `wrap(rank)` gives the words that come before the command of a plain rank. `starter` replaces
    those of a launcher.
    """

    def __init__(self, folder, program, size, via, wrap=lambda rank: [], starter=(), **settings):
        self.size = size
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
        super().__init__(write_program(folder, program), starts)

    @property
    def results(self):
        return results_in(self.folder, self.size)

    def posted(self, name):
        return _posted(self.folder / name)

    def wait(self, patience=PATIENCE):
        if not self.has_ended_within(patience):
            pytest.fail(f"the job hangs; its ranks returned {self.results}", pytrace=False)
        return self

    def succeed(self, patience=PATIENCE):
        """Waits for a clean end, and returns the results."""
        self.wait(patience)
        assert not any(self.statuses), f"exit statuses {self.statuses}"
        return self.results


def results_in(folder, size):
    """What each rank's program returned; None if it did not return."""
    return [_posted(folder / f"result {rank}") for rank in range(size)]


def _posted(path):
    return pickle.loads(path.read_bytes()) if path.exists() else None


class Jobs(contextlib.ExitStack):
    """Starts jobs in `folder`, and ends them when it is closed."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def __call__(self, program, size, via, **options):
        return self.add(FunctionJob(self.folder, program, size, via, **options))

    def command(self, command, env=None, cwd=None, **options):
        return self.add(Job(cwd or self.folder, [(command, env)], **options))

    def add(self, job):
        return self.enter_context(job)


def run_job(command, *, timeout, env=None, cwd=".", input="", **options):
    """As `subprocess.run` with text, but a launcher that hangs may first end its ranks."""
    options |= {"piped": True, "stdin": subprocess.PIPE, "text": True}
    with Job(cwd, [(command, env)], **options) as job:
        stdout, stderr = job.process.communicate(input, timeout)
    return subprocess.CompletedProcess(command, job.process.returncode, stdout, stderr)


def assert_lost(error, rank, *phrases):
    assert type(error).__name__ == "PeerLostError", repr(error)
    assert error.ranks == [rank], repr(error)
    for phrase in (f"rank {rank} ", *phrases):
        assert phrase in str(error), repr(error)
