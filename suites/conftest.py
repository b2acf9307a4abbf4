import os

import pytest

import hvdlib

# Others are "tcp", and "two-level", where rank 1 has one host and the other ranks share a second.
BACKENDS = os.environ.get("TEST_BACKENDS", "shm,mpi").split(",")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def start(request, monkeypatch, backend):
    """Initialises hvdlib on the test's ranks, with settings given as keywords."""

    def choose(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"HVDLIB_{name.upper()}", str(value))

    if backend == "two-level":
        choose(backend="auto", host_id=request.getfixturevalue("world").rank == 1)
    else:
        choose(backend=backend)

    def init(**settings):
        choose(**settings)
        hvdlib.init()
        return hvdlib

    yield init
    hvdlib.shutdown()


@pytest.fixture
def hvd(start):
    """hvdlib, initialised on each backend in turn."""
    return start()
