import gc
import os
import runpy
from pathlib import Path

import pytest

import hvdlib

# Others are "tcp", and "two-level", where rank 1 has one host and the other ranks share a second.
BACKENDS = os.environ.get("TEST_BACKENDS", "shm,mpi").split(",")

# For the processes that tests start. OpenBLAS's idle threads spin for as long as its import takes.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
_STARTUP = Path(__file__).with_name("startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(_STARTUP)]))
runpy.run_path(str(_STARTUP / "sitecustomize.py"))
# These test how programs end, or run the examples, so what they start takes no shortcuts.
_ORDINARY = {"diagnosis", "lifecycle", "regressions", "tensorflow_adapter", "torch_adapter"}


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def _ordinary_python(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.path.relative_to(_STARTUP.parent).parts[0] in _ORDINARY:
            patch.setenv("TEST_ORDINARY_PYTHON", "1")
        yield


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def start(request, monkeypatch, backend):
    """Initialises hvdlib on the test's ranks, with settings given as keywords."""

    def choose(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"HVDLIB_{name.upper()}", str(value))

    base = {"backend": backend}
    if backend == "two-level":
        base = {"backend": "auto", "host_id": request.getfixturevalue("world").rank == 1}
    choose(**base)

    def init(**settings):
        choose(**base | settings)
        hvdlib.init()
        return hvdlib

    yield init
    hvdlib.shutdown()


@pytest.fixture
def hvd(start):
    """hvdlib, initialised on each backend in turn."""
    return start()
