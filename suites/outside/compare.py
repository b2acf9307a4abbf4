"""Other projects' MPI suites must have the same outcomes with hvdtest as without it.

`tox -e outside` installs the projects and runs this. Each suite comes from the source distribution
of the version that is installed, and runs unchanged on two ranks of MPICH, three ways. In the
reference, which has no hvdtest, each rank writes its own JUnit file. The other two are judged by
the one JUnit file that a user would get.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
RANKS = 2
SECONDS = 600  # For one run of one suite.
OUTCOMES = ("passed", "skipped", "failed")  # Of two ranks' outcomes, the later one here counts.

REFERENCE = "reference"
WAYS = {
    # pytest expands the variable, which MPICH's launcher sets.
    REFERENCE: f"mpirun -np {RANKS} pytest -p no:hvdtest --junitxml=../junit/rank$PMI_RANK.xml",
    "launched": f"mpirun -np {RANKS} pytest --junitxml=../junit/all.xml",
    "plain": f"pytest --ranks {RANKS} --junitxml=../junit/all.xml",
}


@dataclass(frozen=True)
class Project:
    tests: str
    least_passed: int
    left_out: dict[str, str] = field(default_factory=dict)  # A file or a test's id, and why.
    rank_in_id: str = ""  # A pattern for the part of a test's id that differs between ranks.


PROJECTS = {
    # One test fails on PyPI's MPICH. It stays in, since it must also fail with hvdtest.
    "mpi4py": Project(
        tests="test",
        least_passed=1500,
        left_out={
            "test/test_datatype.py::TestDatatypePickle": "slow, and does not communicate",
            "test/test_pack.py": "slow, and does not communicate",
            "test/test_util_dtlib.py": "takes minutes, and does not communicate",
        },
    ),
    # Its `mpi` marks are for pytest-mpi, which is not installed. So every test runs.
    "pylops-mpi": Project(
        tests="tests",
        least_passed=250,
        left_out={
            "tests/test_ffts.py": "needs mpi4py-fft, which is compiled against FFTW",
            "tests/test_proxsolver.py": "iterative solvers, which take minutes on busy cores",
            "tests/test_solver.py": "iterative solvers, which take minutes on busy cores",
            "tests/test_sparsity.py": "iterative solvers, which take minutes on busy cores",
        },
        rank_in_id=r"\[Rank \d+\]$",
    ),
}


@dataclass
class Run:
    status: int | None  # None if it had to be stopped.
    seconds: float
    outcomes: dict[str, str]
    reports: int  # How many JUnit files it wrote.
    sessions: int  # How many pytest sessions spoke on the terminal.


def fetch(name, folder):
    """The project's source distribution, which is downloaded unless `folder` has it."""
    pinned = version(name)
    archive = folder / f"{name.replace('-', '_')}-{pinned}.tar.gz"
    if not archive.exists():
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        subprocess.run(
            [*download, "--no-binary", name, "--dest", folder, f"{name}=={pinned}"], check=True
        )
    return archive


def read_outcomes(files, rank_in_id):
    """Each test's worst outcome, over all ranks, phases and subtests."""
    outcomes = {}
    for file in files:
        for case in ElementTree.parse(file).iter("testcase"):
            test = re.sub(rank_in_id, "", f"{case.get('classname')}::{case.get('name')}")
            tags = {child.tag for child in case}
            outcome = "skipped" if "skipped" in tags else "passed"
            if tags & {"failure", "error"}:
                outcome = "failed"
            outcomes[test] = max(outcome, outcomes.get(test, outcome), key=OUTCOMES.index)
    return outcomes


def execute(command, folder, log):
    """The command's exit status, or None if it ran out of time."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with log.open("wb") as output:
        process = subprocess.Popen(
            [ROOT / "ci/loopback", *command],
            cwd=folder,
            env=os.environ | {"PATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        return process.wait(SECONDS)
    except subprocess.TimeoutExpired:
        return None
    finally:
        process.terminate()  # Lets a launcher end its ranks.
        try:
            process.wait(15)
        except subprocess.TimeoutExpired:
            process.kill()


def run(project, archive, way, results):
    """Runs the suite one way, and leaves its output and JUnit files in the folder `results`."""
    command = [*WAYS[way].split(), project.tests]
    command += [f"--{'deselect' if '::' in test else 'ignore'}={test}" for test in project.left_out]
    shutil.rmtree(results, ignore_errors=True)
    results.mkdir(parents=True)
    log = results / "output.txt"
    # Outside the checkout, where pytest would find this project's configuration.
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        source.mkdir()
        unpack = ["tar", "--no-same-owner", "--strip-components=1", "-xzf", archive]
        subprocess.run(unpack, cwd=source, check=True)
        Path(scratch, "junit").symlink_to(results)
        start = time.monotonic()
        status = execute(command, source, log)
        seconds = time.monotonic() - start
    files = list(results.glob("*.xml"))
    sessions = log.read_bytes().count(b"= test session starts =")
    return Run(status, seconds, read_outcomes(files, project.rank_in_id), len(files), sessions)


def problems(project, runs):
    reference = runs[REFERENCE]
    for way, done in runs.items():
        if done.status is None:
            yield f"{way}: not finished after {SECONDS} s"
        # Ranks that hvdtest had left alone would agree with the reference, and prove nothing.
        expected = RANKS if way == REFERENCE else 1
        if (done.reports, done.sessions) != (expected, expected):
            yield (
                f"{way}: {done.reports} JUnit files and {done.sessions} terminal reports, "
                f"not {expected} of each"
            )
        if (passed := Counter(done.outcomes.values())["passed"]) < project.least_passed:
            yield f"{way}: {passed} tests passed, and at least {project.least_passed} should"
        if (done.status == 0) != (reference.status == 0):
            yield f"{way}: exit status {done.status}, but {reference.status} in the reference"
    for test in sorted({test for done in runs.values() for test in done.outcomes}):
        outcomes = {way: done.outcomes.get(test, "absent") for way, done in runs.items()}
        if len(set(outcomes.values())) > 1:
            yield f"{test}: " + ", ".join(f"{way} {outcome}" for way, outcome in outcomes.items())


def print_row(label, *cells):
    print(f"{label:<20}" + "".join(f"{cell!s:>9}" for cell in cells), flush=True)


def compare(name, output):
    """Prints the project's counts and differences, and returns whether all is well."""
    project = PROJECTS[name]
    archive = fetch(name, output)
    print_row(f"{name} {version(name)}", *OUTCOMES, "status", "seconds")
    runs = {}
    for way in WAYS:
        done = runs[way] = run(project, archive, way, output / name / way)
        counts = Counter(done.outcomes.values())
        print_row(way, *(counts[outcome] for outcome in OUTCOMES), done.status, round(done.seconds))
    found = list(problems(project, runs))
    print(*found or ["no differences"], sep="\n", end="\n\n", flush=True)
    return not found


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("projects", nargs="*", help=f"any of {', '.join(PROJECTS)}; default: all")
    parser.add_argument(
        "--output",
        type=Path,
        default=ROOT / "build/outside",
        help="the folder for downloads, and for each run's output and JUnit files",
    )
    options = parser.parse_args()
    if unknown := [name for name in options.projects if name not in PROJECTS]:
        parser.error(f"no project {unknown[0]!r}; there are: {', '.join(PROJECTS)}")
    output = options.output.resolve()
    if failed := [name for name in options.projects or PROJECTS if not compare(name, output)]:
        sys.exit(f"failed: {', '.join(failed)}; each run's output is in {output}")


if __name__ == "__main__":
    main()
