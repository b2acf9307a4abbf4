"""One result for each test, whatever happens on the ranks."""

import pytest

pytestmark = pytest.mark.ranks(1)


def test_failures_are_folded_and_secondary_ones_set_aside(project, np):
    project.write(
        """
        import pytest

        pytestmark = pytest.mark.ranks(3)

        def test_same():
            print("the same words")
            assert object() is None

        def test_different(world):
            print(f"words of {world.rank}")
            if world.rank == 2:
                raise KeyError("two")
            raise ValueError("low")

        def test_secondary(world):
            assert world.rank != 1, "the cause"
            world.barrier()

        def test_forgotten_gather(world):
            if world.rank != 0:
                world.gather(None)

        def test_stray_message(world):
            if world.comm.rank == 0:
                world.comm.send("stale", dest=1)
            assert False

        def test_next(world):
            if world.comm.rank == 0:
                world.comm.send("new", dest=1)
            elif world.rank == 1:
                assert world.comm.recv(source=0) == "new"
        """
    )
    run = project.run(np=np)
    assert run.status == 1
    assert "5 failed, 1 passed" in run.out

    same = run["test_same"]
    assert same.message.startswith("ranks 0-2: assert")
    assert same.text.count("def test_same") == same.output.count("the same words") == 1

    low, two = run["test_different"].text.split("[rank 2]")
    assert "[ranks 0, 1]" in low
    assert "ValueError: low" in low
    assert "KeyError: 'two'" in two
    for rank in range(3):
        assert f"[rank {rank}] " in run.out.split(f"\nwords of {rank}\n")[0].splitlines()[-1]

    secondary = run["test_secondary"]
    assert secondary.message.startswith("rank 1: AssertionError: the cause")
    assert "ranks 0, 2 failed only because of this" in secondary.text
    assert "PeerStoppedError" not in secondary.text

    assert "rank 0 left without joining in" in run["test_forgotten_gather"].message


def test_a_rank_whose_gather_failed_is_not_named_as_having_left(project):
    project.write(
        """
        import os
        import pytest
        from hvdtest import PeerStoppedError

        @pytest.mark.ranks(3)
        def test_late(world):
            if world.rank == 2:
                world.gather(None)
            reasons = []
            while world.rank == 1 and len(reasons) < 200:
                with pytest.raises(PeerStoppedError) as raised:
                    world.gather(None)
                if os.path.exists("reported"):
                    reasons.append(str(raised.value))
            print(*set(reasons), sep="\\n")
        """,
        conftest="""
        import pytest

        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport():
            report = yield
            if report.failed:
                open("reported", "w").close()
            return report
        """,
    )
    reasons = {line for line in project.run()["test_late"].output.splitlines() if "left" in line}
    assert reasons == {"waited for all ranks, but rank 0 left without joining in"}


def test_skips_xfails_and_fixture_errors_on_some_ranks(project, np):
    project.write(
        """
        import unittest
        import pytest
        from mpi4py import MPI

        pytestmark = pytest.mark.ranks(3)
        RANK = MPI.COMM_WORLD.rank

        @pytest.fixture
        def bad_setup():
            assert RANK != 2, "in setup"

        @pytest.fixture
        def bad_teardown():
            yield
            assert RANK != 0, "in teardown"

        @pytest.fixture(scope="module")
        def bad_module():
            assert RANK != 1, "in module"

        @pytest.fixture(scope="module")
        def collective(world):
            return world.gather(RANK)

        def test_setup(bad_setup): MPI.COMM_WORLD.Barrier()
        def test_teardown(bad_teardown): pass
        def test_module(bad_module, collective): pass
        def test_after_module(collective): assert collective == [0, 1, 2]

        @pytest.mark.skipif(RANK == 1, reason="marked")
        def test_skipif(): pass

        def test_skip(world):
            if RANK == 2:
                pytest.skip("not here")
            world.barrier()

        def test_skip_everywhere(): pytest.skip("nowhere")

        def test_failure_beats_skip():
            if RANK == 0:
                pytest.skip("not here")
            assert RANK == 1

        @pytest.mark.xfail(raises=AssertionError)
        def test_xfail(world):
            assert RANK != 1
            if RANK == 2:
                world.barrier()

        @pytest.mark.xfail(strict=True)
        def test_xpass(): pass

        class TestUnittest(unittest.TestCase):
            def test_unittest(self): self.assertNotEqual(RANK, 1)

            @unittest.expectedFailure
            def test_expected(self): self.assertNotEqual(RANK, 1)
        """
    )
    run = project.run(np=np)
    assert run.outcomes == {
        "test_setup": "error",
        "test_teardown": "error",
        "test_module": "error",
        "test_after_module": "passed",
        "test_skipif": "skipped",
        "test_skip": "skipped",
        "test_skip_everywhere": "skipped",
        "test_failure_beats_skip": "failed",
        "test_xfail": "xfailed",
        "test_xpass": "failed",
        "test_unittest": "failed",
        "test_expected": "failed",
    }
    assert "rank 2: AssertionError: in setup" in run["test_setup"].message
    assert "rank 0: AssertionError: in teardown" in run["test_teardown"].message
    assert run["test_skip"].message == "not here (on rank 2)"
    assert run["test_skip_everywhere"].message == "nowhere"
    assert run["test_unittest"].message == "rank 1: AssertionError: 1 == 1"


def test_a_collection_error_is_shown_once(project):
    project.write("import missing_module", test_other="def test_fine(): pass")
    run = project.run(np=2)
    assert run.status == 2
    assert run.out.count("E   ModuleNotFoundError") == 1
    assert "test_fine" not in run.tests


def test_a_crash_on_import_is_reported(project):
    project.write(
        """
        import os
        import pytest

        if os.environ.get("HVDLIB_RANK") == "1":
            print("going down", flush=True)
            os._exit(9)

        @pytest.mark.ranks(2, mpi=False)
        @pytest.mark.parametrize("number", range(2))
        def test_never(number): pass
        """
    )
    run = project.run()
    assert list(run.outcomes.values()) == ["error", "error"]
    assert "during collection, rank 1 exited with status 9" in run["test_never[1]"].message
    assert "going down" in run["test_never[1]"].text


def test_pytest_exit_on_one_rank_ends_the_run(project, np):
    project.write(
        """
        import pytest

        @pytest.mark.ranks(3)
        def test_exit(world):
            if world.rank == 1:
                pytest.exit("enough", returncode=6)
            world.barrier()

        def test_never(): assert False
        """
    )
    run = project.run(np=np)
    assert run.status == 6
    assert "rank 1: enough" in run.out
    assert "test_never" not in run.tests


LOST_RANKS = """
    import ctypes, os, threading
    import pytest
    from mpi4py import MPI

    pytestmark = pytest.mark.ranks(3)

    def test_before(): pass

    @pytest.mark.ranks(3, check=False)
    def test_blocked(world):
        assert world.rank != 1, "the cause"
        MPI.COMM_WORLD.Barrier()

    @pytest.mark.ranks(3, timeout=2)
    def test_hang(world):
        print(f"last words of {world.rank}")
        if world.rank == 0:
            ctypes.PyDLL(None).sleep(1000)  # With the GIL held.
        threading.Event().wait()

    def test_segfault(world):
        print(f"last words of {world.rank}")
        world.barrier()
        if world.rank == 0:
            ctypes.string_at(0)
        MPI.COMM_WORLD.Barrier()

    def test_exit(world):
        world.barrier()
        if world.rank == 2:
            os._exit(0)
        MPI.COMM_WORLD.Barrier()

    def test_abort(world):
        world.barrier()
        if world.rank == 1:
            MPI.COMM_WORLD.Abort(7)
        MPI.COMM_WORLD.Barrier()

    def test_after(world):
        assert world.comm.allreduce(1) == 3
"""

EVIDENCE = {
    "test_blocked": [
        "rank 1: AssertionError: the cause",
        "ranks 0, 2 had not finished 1 s after rank 1 stopped",
        "Stack of ranks 0, 2",
        "in test_blocked\n    MPI.COMM_WORLD.Barrier()",
    ],
    "test_hang": [
        "timed out after 2 s on ranks 0-2",
        "Stack of rank 0",
        "ctypes.PyDLL(None).sleep(1000)",
        "Stack of ranks 1, 2",
        "threading.Event().wait()",
        "last words of 0",
    ],
    "test_segfault": ["rank 0 died of signal 11", "ctypes.string_at(0)", "last words of 0"],
    "test_exit": ["rank 2 exited with status 0"],
    "test_abort": [],
}


def check_evidence(run, name):
    result = run[name]
    assert result.outcome == "failed"
    for expected in EVIDENCE[name]:
        assert expected in f"{result.message}\n{result.text}\n{result.output}"
    assert "/_pytest/" not in result.text
    if name == "test_abort":
        assert "mpi_abort" in run.out.lower()


def test_plain_pytest_replaces_a_lost_group(project):
    project.write(LOST_RANKS)
    run = project.run("--ranks-grace=1")
    assert run.status == 1
    for name in EVIDENCE:
        check_evidence(run, name)
    assert run.out.index("AssertionError: the cause") < run.out.index("= FAILURES =")
    assert run["test_before"].outcome == run["test_after"].outcome == "passed"


@pytest.mark.parametrize("name", EVIDENCE)
def test_mpirun_reports_and_stops_when_ranks_are_lost(project, name):
    project.write(LOST_RANKS)
    run = project.run("--ranks-grace=1", "-k", f"before or after or {name}", np=3)
    assert run.status != 0
    check_evidence(run, name)
    assert run.outcomes == {"test_before": "passed", name: "failed"}
    assert "1 failed, 1 passed" in run.out
    assert f"add: --deselect test_it.py::{name}" in run.out
    assert "run without mpirun: pytest --ranks=3" in run.out


@pytest.mark.parametrize("np", [None, 3])
def test_an_abort_is_named_though_the_launcher_says_nothing(project, monkeypatch, np):
    """Open MPI 4 loses its notice of an abort now and then. Told to be quiet, it never has one."""
    project.write(LOST_RANKS)
    monkeypatch.setenv("OMPI_MCA_orte_execute_quiet", "1")
    check_evidence(project.run("-k", "test_abort", np=np), "test_abort")


def test_mpirun_waits_for_ranks_that_are_busy_rather_than_blocked(project):
    project.write(
        """
        import os

        def test_uneven(world):
            assert world.rank == 0, "the cause"
            while not os.path.exists("release"):
                sum(number for number in range(1000))

        def test_after(): pass
        """
    )
    process = project.start(project.command("--ranks-grace=2", np=2))
    assert any("AssertionError: the cause" in line for line in process.stdout)
    (project.path / "release").touch()
    assert project.finish(process).outcomes == {"test_uneven": "failed", "test_after": "passed"}


def test_a_crash_at_interpreter_exit_fails_the_run(project, np):
    project.write(
        """
        import atexit, ctypes
        import pytest

        @pytest.mark.ranks(3)
        def test_time_bomb(world):
            if world.rank == 1:
                atexit.register(ctypes.string_at, 0)
        """
    )
    run = project.run(np=np)
    assert run.status != 0
    assert ("a rank crashed while exiting" if np else "rank 1 died of signal 11") in run.out


def test_torch_distributed_needs_neither_mpi_nor_hvdlib(project):
    project.write(
        """
        import sys
        import pytest

        pytestmark = pytest.mark.ranks(2)

        @pytest.fixture
        def dist(world):
            import torch.distributed as dist

            store = f"file://{world.tmp_path}/store"
            dist.init_process_group("gloo", store, rank=world.rank, world_size=world.size)
            yield dist
            if dist.is_initialized():
                dist.destroy_process_group()

        def test_closed_connection(dist, world):
            dist.barrier()
            try:
                assert world.rank == 0, "the cause"
                dist.barrier()
            finally:
                dist.destroy_process_group()

        def test_sum(dist, world):
            import torch

            value = torch.tensor(world.rank + 1)
            dist.all_reduce(value)
            assert value == 3
            assert not {"mpi4py", "hvdlib"} & sys.modules.keys()

        def test_blocked(dist, world):
            assert world.rank == 1, "the cause"
            dist.barrier()
        """
    )
    run = project.run("--ranks-launcher=none", "--ranks-grace=2")
    assert run["test_sum"].outcome == "passed"
    assert run["test_closed_connection"].message.startswith("rank 1: AssertionError: the cause")
    assert "rank 0 failed only because of this" in run["test_closed_connection"].text
    assert run["test_blocked"].message.startswith("rank 0: AssertionError: the cause")
    assert "dist.barrier()" in run["test_blocked"].text.split("rank 1: waits for rank 0")[1]
