"""Ranks go at their own pace where a program needs that, and no skip hides what a peer does."""

import pytest

pytestmark = pytest.mark.ranks(1)

HEAD = """
import os, subprocess, time
import numpy as np, pytest
from mpi4py import MPI
comm = MPI.COMM_WORLD
"""


def write(project, source, **files):
    files["test_it"] = source
    project.write(**{name: HEAD + text.replace("\n        ", "\n") for name, text in files.items()})


def test_waiting_ranks_serve_their_peers(project, on_two):
    write(
        project,
        """
        @pytest.fixture
        def window():
            window = MPI.Win.Create(memory := np.zeros(4), comm=comm)
            yield window
            comm.Barrier()
            window.Free()
            assert memory.sum() == 4 * comm.rank

        def test_passive_target(window):
            if comm.rank == 0:
                window.Lock(1); window.Put(np.ones(4), 1); window.Unlock(1)

        @pytest.fixture
        def receiver():
            yield
            if comm.rank == 1:
                comm.Recv(np.empty(1 << 20), 0)

        def test_received_in_teardown(receiver):
            if comm.rank == 0:
                comm.Send(np.ones(1 << 20), 1)

        pending = []

        def test_posted(world):  # Here rank 1 waits for rank 0, however long that takes.
            if comm.rank == 0:
                comm.Barrier()
                comm.Ssend(np.ones(1 << 20), 1)
            else:
                pending.append(comm.Irecv(np.empty(1 << 20), 0))
                comm.Barrier()

        def test_sent():
            MPI.Request.Waitall(pending)
            if comm.rank == 0:
                comm.ssend("across", 1)

        def test_received_in_the_next_test():
            assert comm.rank == 0 or comm.recv() == "across"
        """,
    )
    run = on_two("--ranks-timeout=30")
    assert (run.status, list(run.outcomes.values())) == (0, ["passed"] * 5)


SERVED = """
        @pytest.fixture(scope="{scope}")
        def ask(request):
            request.getfixturevalue("tmp_path_factory")
            if comm.rank == 0:
                yield lambda question: comm.sendrecv(question, 1)
                comm.send(None, 1)
            else:
                while (question := comm.recv()) is not None:
                    comm.send(2 * question, 0)
                {afterwards}

        @pytest.mark.parametrize("n", range(4))
        def test_double(ask, n):
            if comm.rank == 0:
                assert ask(n) == 2 * n + (n == 1)
"""


@pytest.mark.parametrize(
    ("scope", "afterwards", "good"),
    [
        ("function", "yield", "passed"),
        ("module", "pytest.skip('served')", "skipped"),
        ("session", "pytest.exit('served', 0)", "passed"),
    ],
)
def test_workers_serve_in_a_fixture(project, on_two, scope, afterwards, good):
    write(project, SERVED.format(scope=scope, afterwards=afterwards))
    run = on_two("--ranks-timeout=30")
    assert (run.status, list(run.outcomes.values())) == (1, [good, "failed", good, good])
    assert run["test_double[1]"].message.startswith("rank 0: assert 2 == ")


def test_serving_may_outlast_the_timeout_and_end_in_a_hook(project):
    write(
        project,
        """
        @pytest.fixture(scope="session", autouse=True)
        def serve():
            if comm.rank:
                comm.recv()

        @pytest.mark.parametrize("n", range(6))
        def test_slow(n):
            time.sleep(comm.rank == 0)
        """,
        conftest="""
        def pytest_sessionfinish():
            if comm.rank == 0:
                comm.send(None, 1)
        """,
    )
    run = project.run("--ranks=2", "--ranks-timeout=5")
    assert (run.status, list(run.outcomes.values())) == (0, ["passed"] * 6)


def test_a_hang_among_served_tests_is_charged_to_its_own(project):
    hang = "\n        def test_hang(ask): comm.rank or comm.recv()\n        def test_after(): pass"
    write(project, SERVED.format(scope="session", afterwards="yield") + hang)
    checked = project.run("--ranks=2", "-k", "0 or hang or after")
    assert list(checked.outcomes.values()) == ["passed", "failed", "passed"]
    assert "rank 1, which waits in an earlier test" in checked["test_hang"].message
    options = ("--ranks=2", "--ranks-check=off", "--ranks-timeout=4")
    run = project.run(*options, "-k", "0 or hang or after")
    assert list(run.outcomes.values()) == ["skipped", "failed", "passed"]
    assert "not finished on rank 1" in run["test_double[0]"].message


def test_phases_do_not_wait_for_each_other(project, on_two):
    write(
        project,
        """
        def wait_for(name):
            while comm.rank == 0 and not os.path.exists(name):
                time.sleep(0.01)

        @pytest.fixture
        def around():
            wait_for("called")
            yield
            open(f"torn down {comm.rank}", "w").close()

        def test_it(around):
            open("called", "w").close()
            wait_for("torn down 1")
        """,
    )
    assert on_two("--ranks-timeout=30").outcomes == {"test_it": "passed"}


def test_a_rank_that_skips_meets_a_wide_fixture_later(project, on_two):
    write(
        project,
        """
        @pytest.fixture(scope="module")
        def total(): return comm.allreduce(1)

        @pytest.mark.skipif(comm.rank == 1, reason="only the root")
        def test_root(total): assert total == 2

        def test_all(total): assert comm.allreduce(total) == 4
        """,
    )
    assert on_two().outcomes == {"test_root": "skipped", "test_all": "passed"}


def test_a_skip_or_xfail_hides_no_failure_of_a_slow_peer(project, on_two):
    write(
        project,
        """
        @pytest.mark.parametrize("stop", [pytest.skip, pytest.xfail], ids=["skip", "xfail"])
        def test_slow(stop):
            if comm.rank == 1:
                stop("nothing to check")
            subprocess.run(["sleep", "1.5"])
            assert False, "a real failure"

        @pytest.mark.skipif(comm.rank == 1, reason="marked")
        def test_marked(): assert False, "a real failure"

        @pytest.mark.xfail(strict=True)
        def test_strict(): assert comm.rank == 0

        def test_very_slow():
            if comm.rank == 1:
                pytest.skip("nothing to do")
            subprocess.run(["sleep", "4"])

        def test_after(): assert comm.allreduce(1) == 2
        """,
    )
    run = on_two("--ranks-grace=0.5")
    assert list(run.outcomes.values()) == ["failed"] * 4 + ["skipped", "passed"]
    for name in ("test_slow[skip]", "test_slow[xfail]", "test_marked"):
        assert run[name].message.startswith("rank 0: AssertionError: a real failure")
    assert "rank 0: [XPASS(strict)]" in run["test_strict"].message


@pytest.mark.parametrize("later", ["pass", "comm.Barrier()"], ids=["at once", "passed on"])
def test_a_deadlock_behind_a_skip_fails_that_test(project, on_two, later):
    write(
        project,
        f"""
        def test_skip():
            if comm.rank == 1:
                pytest.skip("no file here")
            comm.Barrier()

        def test_next(): {later}
        def test_last(): {later}
        """,
    )
    checked = on_two()
    assert list(checked.outcomes.values()) == ["failed", "passed", "passed"]
    assert "rank 1, which has skipped and left the test" in checked["test_skip"].message
    run = on_two("--ranks-timeout=4", "--ranks-check=off")
    rest = {"test_next": "passed", "test_last": "passed"} if on_two.replaces_ranks else {}
    assert (run.status, run.outcomes) == (1, {"test_skip": "failed", **rest})
    assert "rank 1 had skipped" in run["test_skip"].text
    assert "comm.Barrier()" in run["test_skip"].text.split("Stack of rank 0")[1]


def test_a_crash_ahead_leaves_a_slow_test_its_result(project):
    write(
        project,
        """
        def test_slow():
            while comm.rank == 0 and not os.path.exists("ahead"):
                time.sleep(0.01)

        def test_crash():
            if comm.rank == 1:
                open("ahead", "w").close()
                os._exit(3)

        def test_after(): assert comm.allreduce(1) == 2
        """,
    )
    run = project.run("--ranks=2")
    assert list(run.outcomes.values()) == ["passed", "failed", "passed"]
    assert "rank 1 exited with status 3" in run["test_crash"].message


def test_exitfirst_ends_cleanly_with_a_rank_ahead(project, on_two):
    write(
        project,
        """
        def test_slow():
            while comm.rank == 0 and not os.path.exists("ahead"):
                time.sleep(0.01)
            assert comm.rank == 1

        def test_next():
            open("ahead", "w").close()
            comm.Barrier()
        """,
    )
    run = on_two("-x")
    assert (run.status, run.outcomes) == (1, {"test_slow": "failed"})
    assert "did not exit cleanly" not in run.out


def test_a_test_that_met_a_broken_runtime_runs_again(project, on_two):
    write(
        project,
        """
        import hvdlib as hvd
        hvd.init()

        def test_slow():
            while comm.rank == 0 and not os.path.exists("ahead"):
                time.sleep(0.01)
            assert comm.rank == 1

        def test_next():
            open("ahead", "w").close()
            assert hvd.allreduce(np.ones(1), op=hvd.Sum) == 2
        """,
    )
    assert on_two().outcomes == {"test_slow": "failed", "test_next": "passed"}


def test_a_failure_ahead_outlives_the_restart_that_it_causes(project):
    write(
        project,
        """
        import hvdlib as hvd
        hvd.init()

        def test_slow():
            while comm.rank == 1 and not os.path.exists("failed"):
                time.sleep(0.01)
            if comm.rank == 1:
                pytest.raises(hvd.PeerLostError, hvd.allreduce, np.ones(1))

        @pytest.fixture
        def note():
            yield
            open("failed", "w").close()

        def test_fails_once(note): assert comm.rank or os.path.exists("failed")
        """,
    )
    assert project.run("--ranks=2").outcomes == {"test_slow": "passed", "test_fails_once": "failed"}


def test_a_hang_is_not_hidden_by_a_crash_ahead(project):
    write(
        project,
        """
        def test_hang(): comm.rank == 0 or comm.recv()
        def test_crash(): comm.rank == 1 or os._exit(3)
        """,
    )
    run = project.run("--ranks=2", "--ranks-timeout=4")
    assert run.outcomes == {"test_hang": "failed", "test_crash": "failed"}


def test_a_rank_ahead_stops_at_a_test_that_uses_world(project):
    write(
        project,
        """
        def test_first(world): world.comm

        def test_slow():
            while comm.rank == 1 and not os.path.exists("ahead"):
                time.sleep(0.01)

        def test_leaves(world):
            if world.rank == 0:
                world.comm.send("stale", 1)
                open("ahead", "w").close()

        def test_finds_none(world): assert world.comm.sendrecv("new", 1 - world.rank) == "new"
        """,
    )
    run = project.run("--ranks=2")
    assert list(run.outcomes.values()) == ["passed", "passed", "failed", "passed"]
    assert project.run("--ranks=2", "--ranks-check=off").status == 0


def test_hypothesis_runs_on_the_ranks_that_reach_it(project):
    write(
        project,
        """
        from hypothesis import given, strategies as st

        @pytest.mark.skipif(comm.rank == 1, reason="only the root")
        @given(st.integers())
        def test_skipped(n): assert n < 5

        def test_branch():
            if comm.rank == 0:
                given(st.integers())(lambda n: None)()
            comm.Barrier()
        """,
    )
    run = project.run("--ranks=2", "--ranks-timeout=8")
    assert run.outcomes == {"test_skipped": "failed", "test_branch": "passed"}


@pytest.mark.parametrize("scope", ["function", "session"])
def test_a_message_left_on_the_communicator_reaches_no_other_test(project, scope):
    write(
        project,
        f"""
        pytestmark = pytest.mark.ranks(2)

        @pytest.fixture(scope="{scope}")
        def own(world): return world.comm

        def test_leaves(own):
            if own.rank == 0:
                own.send("stale", 1, tag=5)
                own.Isend(test_leaves.__dict__.setdefault("large", np.ones(1 << 20)), 1)

        def test_finds_none(own, world):
            assert own is world.comm
            assert own.sendrecv("new", 1 - own.rank) == "new"
        """,
    )
    checked = project.run()
    assert list(checked.outcomes.values()) == ["failed", "passed"]
    assert "2 messages were never received on world.comm" in checked["test_leaves"].text
    run = project.run("--ranks-check=off")
    assert list(run.outcomes.values()) == ["passed"] * 2
    assert "dropped messages left on world.comm: from rank 0 with tag 5 to rank 1" in run.out
