import pytest

import hvdlib


@pytest.fixture(params=["shm", "mpi"])
def backend(request):
    return request.param


@pytest.fixture
def start(monkeypatch, backend):
    """Initialises hvdlib on the test's ranks, with settings given as keywords."""

    def init(**settings):
        for name, value in {"backend": backend, **settings}.items():
            monkeypatch.setenv(f"HVDLIB_{name.upper()}", str(value))
        hvdlib.init()
        return hvdlib

    yield init
    hvdlib.shutdown()


@pytest.fixture
def hvd(start):
    """hvdlib, initialised on each backend in turn."""
    return start()
