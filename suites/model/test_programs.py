"""Generated multi-rank programs do what a sequential model says.

For a longer search from another seed: MODEL_EXAMPLES=5000 MODEL_SEED=7 pytest suites/model
"""

import contextlib
import os
import socket
import sys
import tempfile
from multiprocessing.connection import Connection

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings

from hvdlib import Sum
from jobs.job import Jobs, clean_environment, tool
from model.programs import programs
from model.sequential import check
from model.steps import Call, Job, Raised, Submit

pytestmark = pytest.mark.ranks(1, timeout=0)  # Every wait here has its own limit.

RANKS = 4
PATIENCE = 60


class Workers:
    """Ranks that serve one program after another, and are replaced if one crashes or hangs."""

    def __init__(self, backend):
        self.backend = backend
        self.resources = contextlib.ExitStack()
        self.connections = []

    def start(self):
        # The path of a socket must be shorter than pytest's own folders can be.
        folder = self.resources.enter_context(tempfile.TemporaryDirectory())
        address = os.path.join(folder, "parent")
        listener = self.resources.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(address)
        listener.listen(RANKS)
        listener.settimeout(3 * PATIENCE)  # so that init's own limit, which says why, comes first

        launcher = tool("mpirun" if self.backend == "mpi" else "hvdrun")
        command = [launcher, "-np", str(RANKS), sys.executable, "-m", "model.interpreter", address]
        env = clean_environment(backend=self.backend, deadlock_time_seconds=PATIENCE / 4)
        self.process = self.resources.enter_context(Jobs(folder)).command(command, env).process
        accepted = [
            self.resources.enter_context(Connection(listener.accept()[0].detach()))
            for _ in range(RANKS)
        ]
        self.connections = sorted(accepted, key=receive)

    def run(self, program):
        """For each job, each rank's outcomes."""
        try:
            if not self.connections:
                self.start()
            for connection in self.connections:
                connection.send(program)
            return list(zip(*map(receive, self.connections), strict=True))
        except BaseException:
            self.connections = []
            self.resources.close()
            raise

    def stop(self):
        with self.resources:
            for connection in self.connections:
                connection.send(None)
            if self.connections:
                assert self.process.wait(PATIENCE) == 0


def receive(connection):
    assert connection.poll(PATIENCE), "a rank hangs"
    return connection.recv()


@pytest.fixture
def workers(backend):
    workers = Workers(backend)
    yield workers
    workers.stop()


@seed(int(os.environ.get("MODEL_SEED", "0")))
@settings(
    max_examples=int(os.environ.get("MODEL_EXAMPLES", "80")),
    deadline=None,
    database=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
@given(program=programs)
def test_programs_follow_the_model(workers, program):
    for job, outcomes in zip(program, workers.run(program), strict=True):
        check(job, outcomes)


def test_the_model_refuses_wrong_outcomes():
    step = Submit(0, (0, 1), None, Call("allreduce", "float32", ((2,),), Sum), True, False)
    total = step.inputs(0)[0] + step.inputs(1)[0]
    job, right = Job({}, [[step], [step]]), {0: [total]}
    check(job, [right, right])
    for wrong in ([total + 1], [total.astype(np.float64)], Raised("PeerLostError", [0], "")):
        with pytest.raises(AssertionError, match="rank 1 got"):
            check(job, [right, {0: wrong}])
    with pytest.raises(AssertionError, match="rank 0 got a result"):
        check(Job({}, [[step], []]), [right, {}])
