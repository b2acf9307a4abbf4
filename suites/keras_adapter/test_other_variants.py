"""Runs this suite on the other two variants: a process settles on one when it imports Keras."""

import importlib.util
import sys
from pathlib import Path

import pytest

from jobs.job import Jobs, clean_environment, tool

pytestmark = [pytest.mark.ranks(1, timeout=900), pytest.mark.variants("tensorflow")]

# Under a launcher the tests of all sizes share ranks. Each has as many as its largest test.
JOBS = {"torch": (3, {"KERAS_BACKEND": "torch"}), "tf_keras": (2, {"TF_USE_LEGACY_KERAS": "1"})}


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    """Those that were selected run side by side."""
    selected = [
        item.callspec.params["variant"]
        for item in request.session.items
        if item.path == request.path
    ]
    with Jobs(tmp_path_factory.getbasetemp()) as launch:
        started = {}
        for variant in filter(importlib.util.find_spec, selected):
            (size, variables), folder = JOBS[variant], tmp_path_factory.mktemp(variant)
            command = [tool("mpirun"), "-np", str(size), sys.executable, "-m", "pytest", "-q"]
            command += ["-p", "no:cacheprovider", "--tb=short", Path(__file__).parent]
            started[variant] = launch.command(command, clean_environment(**variables), folder)
        yield started


@pytest.mark.parametrize("variant", ["torch", pytest.param("tf_keras", marks=pytest.mark.extended)])
def test_the_suite_passes_on(jobs, variant):
    if variant not in jobs:
        pytest.skip(f"{variant} is not installed")
    status = jobs[variant].process.wait()
    print(jobs[variant].output)
    assert status == 0
