"""Suites for pytest-mpi, mpi-pytest and pytest-isolate-mpi, compared with the real plugins."""

import os
import re
import sys
from pathlib import Path

import pytest

from harness.plugins import folder

pytestmark = pytest.mark.ranks(1)

PYTEST_MPI = """
    import os
    import pytest
    from mpi4py import MPI

    pytest.importorskip("pytest_mpi")

    def test_unmarked():
        pass

    @pytest.mark.mpi
    def test_bad_on_last_rank():
        assert MPI.COMM_WORLD.rank == 0

    @pytest.mark.mpi(min_size=2)
    def test_shared_paths(mpi_tmp_path, mpi_tmpdir, mpi_file_name):
        for path in (mpi_tmp_path, mpi_tmpdir, mpi_file_name):
            assert MPI.COMM_WORLD.allgather(str(path)) == [str(path)] * 2
        assert mpi_tmp_path.is_dir() and mpi_tmpdir.check(dir=True)
        assert mpi_file_name.endswith(".hdf5") and not os.path.exists(mpi_file_name)

    @pytest.mark.mpi(min_size=3)
    def test_too_large():
        assert False

    @pytest.mark.mpi(2)
    def test_positional():
        pass

    @pytest.mark.mpi_skip
    def test_skip():
        pass

    @pytest.mark.mpi_break
    def test_break():
        pass

    @pytest.mark.mpi_xfail
    def test_xfail():
        assert False
"""
WITH_MPI = {
    "test_unmarked": "passed",
    "test_bad_on_last_rank": "failed",
    "test_shared_paths": "passed",
    "test_too_large": "skipped",
    "test_positional": "error",
    "test_skip": "skipped",
    "test_break": "skipped",
    "test_xfail": "xfailed",
}
ALL_SKIPPED = dict.fromkeys(WITH_MPI, "skipped")
ONLY_MPI = WITH_MPI | {"test_unmarked": "skipped", "test_xfail": "skipped"}
WITHOUT_MPI = ALL_SKIPPED | {
    "test_unmarked": "passed",
    "test_skip": "passed",
    "test_break": "passed",
    "test_xfail": "failed",
}

MPI_PYTEST = """
    import pytest
    from mpi4py import MPI
    from pytest_mpi import parallel_assert
    from pytest_mpi.parallel_assert import parallel_assert as from_module

    def test_serial():
        assert MPI.COMM_WORLD.size == 1 and from_module is parallel_assert

    @pytest.mark.parallel
    def test_default():
        assert MPI.COMM_WORLD.size == 3
        parallel_assert(MPI.COMM_WORLD.rank == 0, participating=MPI.COMM_WORLD.rank == 0)

    @pytest.mark.parallel(nprocs=[1, 2])
    @pytest.mark.parametrize("word", ["a"])
    def test_sizes(word):
        parallel_assert(MPI.COMM_WORLD.rank == 0, "not the first")

    @pytest.mark.parallel(2)
    class TestClass:
        @pytest.mark.parallel(1)
        def test_closest(self):
            assert MPI.COMM_WORLD.size == 1

    @pytest.mark.parametrize("n", [1, pytest.param(2, marks=pytest.mark.parallel(2))])
    def test_parameter(n):
        assert MPI.COMM_WORLD.size == n
"""
PARALLEL = {
    "test_serial": "passed",
    "test_default": "passed",
    "test_sizes[nprocs=1-a]": "passed",
    "test_sizes[nprocs=2-a]": "failed",
    "test_closest": "passed",
    "test_parameter[1]": "passed",
    "test_parameter[2]": "passed",
}
MATCHING_TWO = {"test_sizes[nprocs=2-a]": "failed", "test_parameter[2]": "passed"}

ISOLATE_MPI = """
    import os
    import pytest

    SEEN = []

    def test_serial(mpi_ranks):
        SEEN.append("serial")
        assert mpi_ranks == 1

    @pytest.mark.mpi(ranks=[1, 2], threads=3, timeout=1, unit="m")
    @pytest.mark.parametrize("word", ["a"])
    def test_sizes(word, mpi_ranks, comm, mpi_tmp_path, mpi_tmpdir):
        assert not SEEN and comm.size == mpi_ranks and os.environ["OMP_NUM_THREADS"] == "3"
        for path in (mpi_tmp_path, mpi_tmpdir):
            assert comm.allgather(str(path)) == [str(path)] * mpi_ranks
        assert mpi_tmp_path.is_dir() and mpi_tmpdir.check(dir=True)

    @pytest.mark.mpi(ranks=2)
    def test_bad_on_last_rank(comm):
        assert comm.rank == 0
"""
ISOLATED = {
    "test_serial": "passed",
    "test_sizes[1-a]": "passed",
    "test_sizes[2-a]": "passed",
    "test_bad_on_last_rank[2]": "failed",
}

# plugin, suite, launched ranks, arguments, verdicts
RUNS = {
    "pytest-mpi": ("pytest-mpi", PYTEST_MPI, None, [], WITHOUT_MPI),
    "pytest-mpi, mpirun": ("pytest-mpi", PYTEST_MPI, 2, ["--with-mpi"], WITH_MPI),
    "mpi-pytest": ("mpi-pytest", MPI_PYTEST, None, [], PARALLEL),
    "mpi-pytest, mpirun": ("mpi-pytest", MPI_PYTEST, 2, ["-m", "parallel[match]"], MATCHING_TWO),
    "pytest-isolate-mpi": ("pytest-isolate-mpi", ISOLATE_MPI, None, [], ISOLATED),
}
each_run = pytest.mark.parametrize(
    ("plugin", "suite", "np", "arguments", "expected"), RUNS.values(), ids=RUNS
)


@pytest.fixture(autouse=True)
def _mpirun_on_path(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def install(monkeypatch, plugin):
    monkeypatch.setenv("PYTHONPATH", str(folder(plugin)), prepend=os.pathsep)


def emulate(project, plugin, suite, *ini):
    project.write(suite)
    lines = ["[pytest]", "addopts = --strict-markers", f"ranks_emulate = {plugin}", *ini]
    project.pytester.makeini("\n".join(lines))


def verdicts(run):
    """pytest-isolate-mpi reports each rank as a test."""
    folded = {}
    for name, outcome in run.outcomes.items():
        test = re.sub(r"\[rank=\d+\]$", "", name)
        if folded.get(test, "passed") == "passed":
            folded[test] = outcome
    return folded


@each_run
@pytest.mark.parametrize("hvdtest", ["off", "merely installed"])
def test_real_plugin(project, monkeypatch, hvdtest, plugin, suite, np, arguments, expected):
    install(monkeypatch, plugin)
    project.write(suite)
    # Under mpirun, mpi-pytest breaks if xdist is installed but turned off.
    command = project.command(*arguments, plugins=["xdist"] if np else [])
    # It also passes no options on to the processes that it starts.
    blocked = [word for word in command if word.startswith("-pno:")]
    monkeypatch.setenv("PYTEST_ADDOPTS", " ".join(blocked + ["-pno:hvdtest"] * (hvdtest == "off")))
    if np:  # Each rank writes a report of its own, and the last one's is read.
        first = [*command, "--junitxml=first.xml", "--basetemp=first"]
        command = [project.mpirun, "-np", str(np - 1), *first, ":", "-np", "1", *command]
    run = project.execute(command)
    assert (verdicts(run), run.status) == (expected, 1), run.out
    assert (project.path / "first.xml").exists() == bool(np)
    assert ("test_sizes[2-a][rank=1]" in run.tests) == (plugin == "pytest-isolate-mpi")


@each_run
@pytest.mark.parametrize("original", ["absent", "installed"])
def test_emulation(project, monkeypatch, original, plugin, suite, np, arguments, expected):
    if original == "installed":
        install(monkeypatch, plugin)
    emulate(project, plugin, suite)
    run = project.run(*arguments, np=np)
    assert (run.outcomes, run.status) == (expected, 1), run.out


@pytest.mark.parametrize(
    ("np", "arguments", "expected"),
    [(None, ["--ranks=2"], WITH_MPI), (2, [], WITH_MPI), (2, ["--only-mpi"], ONLY_MPI)],
    ids=["ranks", "mpirun", "only-mpi"],
)
def test_several_ranks_imply_with_mpi(project, np, arguments, expected):
    emulate(project, "pytest-mpi", PYTEST_MPI)
    assert project.run(*arguments, np=np).outcomes == expected


@pytest.mark.parametrize(
    ("plugin", "suite"),
    [("mpi-pytest", MPI_PYTEST), ("pytest-isolate-mpi", ISOLATE_MPI)],
    ids=["mpi-pytest", "pytest-isolate-mpi"],
)
def test_unmarked_tests_are_serial_under_a_launcher(project, plugin, suite):
    emulate(project, plugin, suite + "\n    def test_serial_world(world): assert world.size == 1")
    run = project.run("-k", "test_serial", np=2)
    assert run.outcomes == {"test_serial": "passed", "test_serial_world": "passed"}


def test_parallel_sizes_combine_with_selection_and_seeds(project):
    emulate(project, "mpi-pytest", MPI_PYTEST)
    selection = ["-m", "parallel[2] or parallel[5]", "-k", "test_sizes"]
    run = project.run(*selection, "--ranks-seeds=2", "--ranks=2,3")
    assert run.outcomes == {f"test_sizes[nprocs=2-a-seed{seed}]": "failed" for seed in (0, 1)}
    assert all("on ranks [1]" in test.text for test in run.tests.values())


def test_limit_on_parallel_sizes(project, monkeypatch):
    monkeypatch.setenv("PYTEST_MPI_MAX_NPROCS", "2")
    emulate(project, "mpi-pytest", MPI_PYTEST)
    run = project.run()
    assert run.status == pytest.ExitCode.INTERRUPTED
    assert "test_default needs 3 ranks, and PYTEST_MPI_MAX_NPROCS is 2" in run.out


def test_isolate_launcher_and_timeout(project):
    suite = """
        import time
        import pytest

        @pytest.mark.mpi(ranks=2)
        def test_slow():
            time.sleep(60)
    """
    launcher = project.path / "launcher"
    launcher.write_text('#!/bin/sh\necho $1 $2 $3 >words\nsize=$3; shift 3\nmpirun -n $size "$@"')
    launcher.chmod(0o755)
    ini = [f"mpi_executable = {launcher}", "mpi_command_line_args = --quiet"]
    emulate(project, "pytest-isolate-mpi", suite, *ini, "mpi_option_for_processes = --tasks")
    timeout = ["--mpi-default-test-timeout", "0.01", "--mpi-default-test-timeout-unit", "m"]
    run = project.run(*timeout, "--verbose-mpi", f"--python-executable={sys.executable}")
    assert run.outcomes == {"test_slow[2]": "failed"}
    assert "0.6 s" in run["test_slow[2]"].text
    assert project.lines("words") == ["--quiet --tasks 2"]
    assert "launcher: " in run.out
    assert "hvdtest has ignored --python-executable" in run.out


def test_no_isolation_leaves_tests_in_pytests_process(project):
    emulate(project, "pytest-isolate-mpi", ISOLATE_MPI, "testpaths = checks")
    (project.path / "checks").mkdir()
    (project.path / "test_it.py").rename(project.path / "checks/test_it.py")
    # This option is known only if the timeout's value was not taken for a path.
    (project.path / "checks/conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--own', action='store_true')"
    )
    run = project.run("--no-mpi-isolation", "--mpi-default-test-timeout", "5", "--own", "-k", "bad")
    assert run.outcomes == {"test_bad_on_last_rank[2]": "passed"}


@pytest.mark.parametrize(
    ("plugin", "marker", "message"),
    [
        ("MPI_pytest", "parallel(2, 3)", "the parallel marker takes one argument"),
        ("pytest_isolate_mpi", "mpi(ranks=[2, 0])", "ranks is [2, 0], not a positive integer"),
        ("pytest-mpj", "mpi", "not one of pytest-mpi, mpi-pytest, pytest-isolate-mpi"),
    ],
)
def test_mistakes(project, plugin, marker, message):
    project.write(f"import pytest\n@pytest.mark.{marker}\ndef test_it(): pass")
    run = project.run(f"--ranks-emulate={plugin}")
    assert run.status in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.USAGE_ERROR)
    assert message in run.out
