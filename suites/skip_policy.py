"""A test or module that is skipped fails instead, unless `EXPECTED` lists that skip.

The reports are changed where they are made, on each rank, so every way of running the suites gives
the same verdict.
"""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable, Generator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

import hvdlib

_CHECKOUT = Path(__file__).parents[1]


def _has_no_gpu() -> bool:
    return not hvdlib.cuda_built() or not any(Path("/dev").glob("nvidia[0-9]*"))


def _is_not_root() -> bool:
    return os.geteuid() != 0


def _in_tox(*names: str) -> bool:
    return any(name in os.environ.get("TOX_ENV_NAME", "") for name in names)


def _lacks_cuda_toolkit() -> bool:
    homes = ["/usr/local/cuda", os.environ.get("CUDA_HOME", "/usr/local/cuda")]
    return not all(Path(home, "include/cuda.h").exists() for home in homes)


def _torch_has_cuda() -> bool:
    torch = find_spec("torch")
    return bool(
        torch and Path(torch.origin or "").with_name("lib").joinpath("libtorch_cuda.so").exists()
    )


@cache
def _forbids_namespaces() -> bool:
    command = ["unshare", "--net", "--pid", "--mount", "--uts", "--fork", "--mount-proc", "true"]
    return subprocess.run(command, capture_output=True).returncode != 0


def _cannot_have_hosts() -> bool:
    """As root on Debian, ci/setup installs the tools that they need."""
    tools = [shutil.which(name, path=f"{os.defpath}:/usr/sbin:/sbin") for name in ("ip", "sshd")]
    unprovided = not all(tools) and not Path("/etc/debian_version").exists()
    return _is_not_root() or unprovided or _forbids_namespaces()


# How the reason starts, and when that is no fault. A test marked `gpu` may also skip without a GPU.
EXPECTED: dict[str, Callable[[], bool]] = {
    "CuPy is not installed": lambda: find_spec("cupy") is None,
    "keras is not installed": lambda: find_spec("keras") is None and not _has_no_gpu(),
    "this machine has a CUDA driver": hvdlib.cuda_built,
    "no CUDA toolkit is installed|needs cuda.h": _lacks_cuda_toolkit,
    "only a CPU build of torch": _torch_has_cuda,
    "NVIDIA's headers are missing": lambda: (
        _in_tox("mpi", "system") and not (_CHECKOUT / ".venv").exists()
    ),
    "needs torch|could not import 'torch'|(ray|torchrun) is not installed": lambda: _in_tox(
        "-core"
    ),
    "needs MPICH's mpirun": lambda: _in_tox("openmpi", "system"),
    "needs Horovod's clients": lambda: not _in_tox("clients"),
    "this Keras has no MultiOptimizer": lambda: _in_tox("oldest"),
    "this torch cannot define a device": lambda: _in_tox("oldest"),
    "this torch has no TorchScript|this torch gives each attempt": lambda: _in_tox("newest"),
    "this torch has no (gather_single|functional gather)": lambda: not _in_tox("newest"),
    "needs root": _is_not_root,
    "cannot make a PID namespace": lambda: _is_not_root() or _forbids_namespaces(),
    "cannot simulate hosts": _cannot_have_hosts,
    "system call numbers unknown": lambda: platform.machine() not in ("x86_64", "aarch64"),
    "needs 9 GiB": lambda: not os.environ.get("TEST_HUGE_TENSORS"),
}


def _fail_unless_expected(report: pytest.TestReport | pytest.CollectReport) -> None:
    assert isinstance(report.longrepr, tuple)
    path, line, text = report.longrepr
    reason = text.removeprefix("Skipped: ")
    if not any(re.match(start, reason) and holds() for start, holds in EXPECTED.items()):
        report.outcome = "failed"
        report.longrepr = (
            f"{path}:{line}: unexpected skip: {reason}\n"
            "Mend its cause, or list it with its condition in suites/skip_policy.py."
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if is_skip and not (item.get_closest_marker("gpu") and _has_no_gpu()):
        _fail_unless_expected(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if report.skipped:
        _fail_unless_expected(report)
    return report
