"""`hvdlib info`."""

import platform
import re
import subprocess
from importlib import metadata

import numpy as np
import pytest

from jobs.job import clean_environment, tool

pytestmark = pytest.mark.ranks(1)


def run(*arguments, cwd=None, **settings):
    command, env = [tool("hvdlib"), *arguments], clean_environment(**settings)
    return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=100)


def info(**options):
    done = run("info", **options)
    assert (done.returncode, done.stderr) == (0, "")
    return dict(re.findall(r"^  (\S+) +(.*)$", done.stdout, re.MULTILINE))


def test_it_shows_versions_backends_mpi_simd_and_settings():
    shown = info(HOROVOD_FUSION_THRESHOLD="1k")
    assert shown["hvdlib"] == metadata.version("hvdlib")
    assert (shown["Python"], shown["numpy"]) == (platform.python_version(), np.__version__)
    assert shown["shm"] == "available"
    assert re.match(r"available: .*MPI.*\d", shown["mpi"])
    assert shown["HVDLIB_FUSION_THRESHOLD"] == "1024"
    used, *usable = re.findall(r"\w+", shown["SIMD"].replace("usable", ""))
    assert used == usable[0]
    assert info(simd=usable[-1])["SIMD"].startswith(f"{usable[-1]} (")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise ImportError('No module named mpi4py')", "No module named mpi4py"),
        ("import os; os.kill(os.getpid(), 9)", "killed by signal 9"),
    ],
)
def test_it_says_why_mpi_is_unavailable(tmp_path, source, reason):
    (tmp_path / "mpi4py.py").write_text(source)
    shown = info(PYTHONPATH=f"{tmp_path}:{clean_environment()['PYTHONPATH']}", pull_threshold=0)
    assert shown["mpi"].startswith("unavailable: ")
    assert reason in shown["mpi"]
    assert shown["shm"] == "available"
    assert shown["process_vm_readv"] == "off (HVDLIB_PULL_THRESHOLD=0)"


def test_it_says_when_the_mpi_library_is_missing(tmp_path):
    shown = info(MPI4PY_LIBMPI=tmp_path / "libmpi.so")
    assert re.match("unavailable: .*cannot load MPI library", shown["mpi"])


def test_it_does_not_import_the_current_folders_modules(tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise SystemExit('a script of the user')")
    assert info(cwd=tmp_path)["mpi"].startswith("available")


def test_it_refuses_a_bad_setting_and_mentions_an_unknown_one():
    done = run("info", backend="gloo", bakend="shm")
    assert done.returncode == 2
    assert done.stderr.splitlines() == [
        "hvdlib: HVDLIB_BAKEND is not a setting of hvdlib; did you mean HVDLIB_BACKEND?",
        "hvdlib: HVDLIB_BACKEND='gloo' is not valid; use one of auto, shm, tcp, mpi, nccl",
    ]


def test_without_a_command_it_shows_its_usage():
    done = run()
    assert done.returncode == 2
    assert "{info,strip}" in done.stderr
