"""Libraries that were written for Horovod, unchanged. `ci/extended clients` installs them."""

import sys
from pathlib import Path

import pytest

from jobs.job import clean_environment, run_job, tool


@pytest.fixture
def run(tmp_path):
    """Runs a module of this folder under hvdlib.compat, and gives what each of two ranks saved."""
    import torch

    def run(module, *arguments, launcher=True):
        command = [sys.executable, "-m", "hvdlib.compat", "-m", f"clients.{module}", *arguments]
        done = run_job(
            [tool("hvdrun"), "-np", "2"] * launcher + command,
            cwd=tmp_path,
            env=clean_environment(OMP_NUM_THREADS=1),
            timeout=None,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return [torch.load(Path(tmp_path, f"rank{rank}.pt")) for rank in range(2)]

    return run
