import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

import hvdlib
from gpu import toolchain
from lifecycle.whole_jobs import SUITES, launch

__all__ = ["launch"]


@cache
def _why_no_hardware():
    if not hvdlib.cuda_built():
        return "no CUDA driver is installed"
    return None if find_spec("cupy") else "CuPy is not installed"


@pytest.fixture
def simulated(launch, tmp_path):
    """Starts a job of `program(rank)` on the simulated driver, NCCL and CuPy."""
    libraries = toolchain.simulated_libraries()
    path = [toolchain.HERE / "simulator", SUITES, os.environ.get("PYTHONPATH")]
    settings = {
        "LD_LIBRARY_PATH": os.pathsep.join(str(library.parent) for library in libraries),
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "SIMULATED_NCCL_FOLDER": Path(tmp_path),
        "nccl_library": libraries[1],
    }
    return lambda program, size, via="plain", **more: launch(program, size, via, **settings | more)


@pytest.fixture(params=["simulated", pytest.param("hardware", marks=pytest.mark.gpu)])
def on_gpus(request, launch):
    """The same, and then on real GPUs. Ranks share those if there are too few."""
    if request.param == "simulated":
        return request.getfixturevalue("simulated")
    if reason := _why_no_hardware():
        pytest.skip(reason)
    return lambda program, size, via="plain", **settings: launch(program, size, via, **settings)
