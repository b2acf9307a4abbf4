import os

import pytest

import hvdlib
from jobs.job import Jobs
from skip_policy import pytest_make_collect_report, pytest_runtest_makereport

__all__ = ["pytest_make_collect_report", "pytest_runtest_makereport"]

# For the processes that tests start. OpenBLAS's idle threads spin for as long as its import takes.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture
def launch(tmp_path):
    """Starts whole jobs, and ends them with the test."""
    with Jobs(tmp_path) as jobs:
        yield jobs


@pytest.fixture(params=["shm", "mpi"])
def backend(request):
    """Suites override this. On "two-level", rank 1 has one host and the others share a second."""
    return request.param


@pytest.fixture
def start(world, monkeypatch, backend):
    """Initialises hvdlib on the test's ranks, with settings given as keywords."""

    def choose(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"HVDLIB_{name.upper()}", str(value))

    base = {"backend": backend}
    if backend == "two-level":
        base = {"backend": "auto", "host_id": world.rank == 1}
    choose(**base)

    def init(**settings):
        choose(**base | settings)
        hvdlib.init()
        return hvdlib

    yield init
    world.barrier()  # Tests look at their runtime after their last collective.
    hvdlib.shutdown()


@pytest.fixture
def hvd(start):
    """hvdlib, initialised on each backend in turn."""
    return start()
