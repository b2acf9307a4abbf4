"""pytest-timeout, pytest-rerunfailures and pytest-randomly, as released, and pytest's reports."""

import os
import re
import xml.etree.ElementTree as ET

import pytest

from harness.plugins import folder

pytestmark = pytest.mark.ranks(1)


@pytest.fixture
def install(monkeypatch):
    return lambda *names: monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join(str(folder(name)) for name in names)
    )


TIMEOUTS = """
    import time
    import pytest
    from mpi4py import MPI

    {mark}

    @pytest.mark.timeout(1)
    def test_sleep(): time.sleep(100 * MPI.COMM_WORLD.rank)

    @pytest.mark.timeout(60)
    def test_in_time(): MPI.COMM_WORLD.Barrier()

    @pytest.mark.timeout(1)
    def test_deadlock(): MPI.COMM_WORLD.recv()

    @pytest.mark.timeout(1, method="thread")
    def test_thread(): time.sleep(100 * MPI.COMM_WORLD.rank)

    def test_after(): pass
"""


@pytest.mark.parametrize("how", ["marker", "--ranks", "mpirun"])
def test_timeout(project, install, how):
    install("pytest-timeout")
    project.write(TIMEOUTS.format(mark="pytestmark = pytest.mark.ranks(2)" * (how == "marker")))
    # Unchecked, a rank is inside MPI, where no signal reaches it.
    options = ["--ranks-check=off", *["--ranks=2"] * (how == "--ranks")]
    run = project.run(*options, np=2 if how == "mpirun" else None)
    outcomes = ["failed", "passed", "failed", "failed", "passed"]
    assert (run.status, list(run.outcomes.values())) == (1, outcomes[: 3 if how == "mpirun" else 5])
    assert run["test_sleep"].message.startswith("rank 1: Failed: Timeout (>1.0s)")
    assert "Timeout (>1s) from pytest-timeout" in run["test_deadlock"].message
    assert "MPI.COMM_WORLD.recv()" in run["test_deadlock"].text


def test_the_session_timeout_stops_the_run(project, install, on_two):
    install("pytest-timeout")
    project.write("import time\ndef test_first(): time.sleep(0.2)\ndef test_never(): pass")
    run = on_two("--session-timeout=0.1")
    assert (run.status, run.outcomes) == (1, {"test_first": "passed"})
    assert "session-timeout" in run.out


RERUNS = """
    import collections
    import pytest
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    calls = collections.Counter()

    def count(name):
        calls[name] += 1
        return calls[name]

    @pytest.fixture(scope="module", autouse=True)
    def wide():
        assert comm.allreduce(count("wide")) == 2
        yield
        comm.Barrier()

    @pytest.fixture
    def shaky():
        assert count("fixture") > comm.rank

    @pytest.mark.flaky(reruns=1)
    def test_fixture(shaky): comm.Barrier()

    @pytest.mark.flaky(reruns=2)
    def test_always():
        attempts = comm.allgather(count("always"))
        assert comm.rank == 0, attempts

    @pytest.mark.flaky(reruns=2, only_rerun=[KeyError])
    def test_filtered():
        comm.Barrier()
        if comm.rank == 1:
            raise [KeyError, ValueError][count("filtered") - 1]("the cause")

    @pytest.mark.flaky(reruns=1)
    def test_before_a_collective():
        assert count("before") > comm.rank
        comm.Barrier()

    @pytest.mark.flaky(reruns=3)
    def test_in_turns():
        assert comm.allreduce(attempt := count("turns")) == 2 * attempt
        assert attempt != comm.rank + 1
"""


def test_every_rank_reruns_a_test_that_failed_on_one(project, install, on_two):
    install("pytest-rerunfailures")
    project.write(RERUNS)
    run = on_two("--ranks-timeout=30")
    assert "2 failed, 3 passed" in run.out
    assert "7 rerun" in run.out
    assert run["test_always"].message.startswith("rank 1: AssertionError: [3, 3]")
    assert run["test_filtered"].message.startswith("rank 1: ValueError: the cause")


def test_reruns_free_peers_from_hvdlib(project, install, on_two):
    install("pytest-rerunfailures")
    project.write(
        """
        import hvdlib as hvd, numpy as np

        hvd.init()
        attempts = []

        def test_it():
            attempts.append(hvd.allreduce(np.ones(1), op=hvd.Sum))
            assert len(attempts) > hvd.rank()
            assert hvd.allreduce(np.ones(2), op=hvd.Sum).sum() == 4
        """
    )
    run = on_two("--reruns=1", "--ranks-timeout=30")
    assert (run.status, "1 rerun" in run.out) == (0, True)
    assert on_two("--reruns=1", "--fail-on-flaky").status == 7


def test_a_crash_is_rerun_on_new_ranks(project, install):
    install("pytest-rerunfailures")
    project.write(
        """
        import os

        def test_it(world):
            if world.rank == 1 and not os.path.exists("crashed"):
                open("crashed", "w").close()
                os._exit(3)
        """
    )
    run = project.run("--ranks=2", "--reruns=1")
    assert (run.status, "1 rerun" in run.out) == (0, True)


def test_every_rank_uses_the_printed_seed(project, install, np):
    install("pytest-randomly")
    project.write(
        """
        import random
        import pytest

        @pytest.mark.ranks(3)
        @pytest.mark.parametrize("n", range(5))
        def test_it(request, world, n):
            draws = world.gather((n, request.config.option.randomly_seed, random.random()))
            assert len(set(draws)) == 1
            if world.rank == 0:
                with open("draws", "a") as file:
                    print(*draws[0], file=file)
        """
    )
    run = project.run(np=np)
    seed = re.search(r"Using --randomly-seed=(\d+)", run.out)[1]
    draws = project.lines("draws")
    assert (run.status, [line.split()[1] for line in draws]) == (0, [seed] * 5)
    assert project.run("--randomly-seed=last", np=np).status == 0
    assert project.lines("draws") == draws * 2


def test_junit_and_warnings_name_the_ranks(project, np):
    project.write(
        """
        import warnings
        import pytest

        @pytest.mark.ranks(3)
        def test_it(record_testsuite_property, world):
            record_testsuite_property("size", world.size)
            record_testsuite_property(f"host{world.rank}", "<a & b>")
            print("odd" if world.rank % 2 else "even")
            if world.rank:
                warnings.warn("not the root")
        """
    )
    run = project.run(np=np)
    suite = ET.parse(project.junit).find("testsuite/properties")
    hosts = [(f"host{rank}", "<a & b>") for rank in range(3)]
    assert [(entry.get("name"), entry.get("value")) for entry in suite] == [("size", "3"), *hosts]
    assert "[ranks 0, 2]\neven\n[rank 1]\nodd\n" in run["test_it"].output
    assert "UserWarning: not the root [ranks 1, 2]" in run.out
