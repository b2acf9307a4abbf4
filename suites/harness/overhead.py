"""Measure what hvdtest adds to each test: `python suites/harness/overhead.py [--ranks N]`.

The suite is empty tests that request `world` and an empty fixture. Time is taken from the end of
the first test to the start of the last, so start-up and exit are counted apart.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _hvdbase.launchers import find_mpirun

SUITE = """
import pytest

@pytest.fixture
def nothing():
    yield

@pytest.mark.parametrize("number", range({tests}))
def test_nothing(world, nothing, number):
    pass
"""

CLOCK = """
import time

starts = []

def pytest_runtest_logstart():
    starts.append(time.perf_counter())

def pytest_terminal_summary():
    if starts:
        with open("seconds", "w") as file:
            file.write(str((starts[-1] - starts[1]) / (len(starts) - 2)))
"""


def measure(command, folder, tests):
    """Return the seconds for each test, and for the rest of the run."""
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    elapsed = time.perf_counter() - start
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    each = float((folder / "seconds").read_text())
    return each, elapsed - each * tests


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--tests", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.tests < 3 or options.ranks < 2 or options.repeats < 1:
        parser.error("needs at least 3 tests, 2 ranks and 1 repeat")
    mpirun = find_mpirun() or sys.exit("mpirun was not found")
    pytest = [sys.executable, "-m", "pytest", "-q"]
    ranks = str(options.ranks)
    commands = {
        "pytest, one process": pytest,
        f"pytest --ranks {ranks}": [*pytest, "--ranks", ranks],
        f"mpirun -np {ranks} pytest": [mpirun, "-np", ranks, *pytest],
    }
    print(f"{'':24}{'ms a test':>10}{'start and exit, s':>20}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "test_nothing.py").write_text(SUITE.format(tests=options.tests))
        (folder / "conftest.py").write_text(CLOCK)
        for label, command in commands.items():
            runs = [measure(command, folder, options.tests) for _ in range(options.repeats)]
            each, rest = map(statistics.median, zip(*runs, strict=True))
            print(f"{label:24}{each * 1000:10.2f}{rest:20.2f}")


if __name__ == "__main__":
    main()
