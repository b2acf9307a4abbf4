import faulthandler
import os
import signal
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from gpu import toolchain
from gpu.rank import NCCL_LOG, nccl_calls
from hvdlib._cuda.visible import current_view
from jobs.job import SUITES


@pytest.fixture
def simulated(launch, tmp_path):
    """Starts a job of `program(rank)` on the simulated driver, NCCL and CuPy."""
    libraries = toolchain.simulated_libraries()
    path = [toolchain.HERE / "simulator", SUITES, os.environ.get("PYTHONPATH")]
    settings = NCCL_LOG | {
        "LD_LIBRARY_PATH": os.pathsep.join(str(library.parent) for library in libraries),
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "CUDA_VISIBLE_DEVICES": toolchain.ALL_VISIBLE,
        "SIMULATED_NCCL_FOLDER": Path(tmp_path),
        "nccl_library": libraries[1],
    }
    return lambda program, size, via="plain", **more: launch(program, size, via, **settings | more)


@cache
def _real_gpus():
    return current_view()


@pytest.fixture
def hardware(launch, tmp_path):
    """The same on real GPUs. If they are too few, NCCL is told that each rank has its own host."""
    gpus = _real_gpus().gpus or pytest.skip(_real_gpus().why_none)
    if find_spec("cupy") is None:
        pytest.skip("CuPy is not installed")
    settings = NCCL_LOG | {"NCCL_SOCKET_IFNAME": "lo"}
    if library := os.environ.get("HVDLIB_NCCL_LIBRARY"):
        settings["nccl_library"] = library

    def start(program, size, via="plain", **more):
        def with_stacks(rank):
            faulthandler.enable()
            faulthandler.register(signal.SIGTERM, chain=True)  # which ends a job that hangs
            return program(rank)

        if size > len(gpus):
            more.setdefault("wrap", lambda rank: ["env", f"NCCL_HOSTID=rank{rank}"])
        return launch(with_stacks, size, via, **settings | more)

    yield start
    for log in Path(tmp_path).glob("*/nccl.*.log"):
        lines = log.read_text(errors="replace").splitlines()
        print(*[line for line in lines if "NCCL WARN" in line][:10], *lines[-3:], sep="\n")


@pytest.fixture(params=["simulated", pytest.param("hardware", marks=pytest.mark.gpu)])
def on_gpus(request):
    """Each of the two. A rank fails if NCCL has served it against `uses_nccl`, or has not."""
    start = request.getfixturevalue(request.param)

    def start_checked(program, size, via="plain", uses_nccl=None, **settings):
        if uses_nccl is None:
            uses_nccl = size > 1 and settings.get("backend", "auto") in ("auto", "nccl")

        def checked(rank):
            result = program(rank)
            assert bool(nccl_calls()) == uses_nccl, f"NCCL's log has {nccl_calls()}"
            return result

        return start(checked, size, via, **settings)

    return start_checked
