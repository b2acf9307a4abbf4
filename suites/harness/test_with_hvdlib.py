"""With hvdlib the plugin frees blocked ranks, so no failure costs a group."""

import pytest

pytestmark = pytest.mark.ranks(1)

STARTS = {
    "at_import": "hvd.init()",
    "in_session_fixture": """
@pytest.fixture(scope="session", autouse=True)
def runtime():
    hvd.init()
    yield
    hvd.shutdown()
""",
    "in_function_fixture": """
@pytest.fixture(autouse=True)
def runtime():
    hvd.init()
    yield
    hvd.shutdown()
""",
}

HEAD = """
import os
import numpy as np
import pytest
import hvdlib as hvd
from hvdtest import Fault

def total():
    return int(hvd.allreduce(np.ones(1), op=hvd.Sum)[0])
"""


def write(project, start, tests):
    project.write(HEAD + STARTS.get(start, "") + tests.replace("\n        ", "\n"))


@pytest.mark.parametrize("start", STARTS)
def test_a_failure_beside_a_collective_costs_one_test(project, np, start):
    write(
        project,
        start,
        """
        pytestmark = pytest.mark.ranks(3)
        history = []

        def test_failure(world):
            history.append("failure")
            assert world.rank != 1, "the cause"
            total()

        def test_skip(world):
            if world.rank == 0:
                pytest.skip("not here")
            total()

        @pytest.mark.ranks(2)
        def test_subset():
            assert hvd.size() == total() == 2

        def test_next():
            assert total() == 3
            assert history == ["failure"]
        """,
    )
    run = project.run(np=np)
    assert list(run.outcomes.values()) == ["failed", "failed", "passed", "passed"]
    assert "rank 0" in run["test_skip"].text
    assert "skipped" in run["test_skip"].text
    failure = run["test_failure"]
    assert failure.message.startswith("rank 1: AssertionError: the cause")
    assert "ranks 0, 2 failed only because of this" in failure.text
    assert "PeerLostError" not in failure.text


@pytest.mark.parametrize("before", ["pass", "world.comm.Barrier()"], ids=["alone", "after MPI"])
def test_a_runtime_that_a_failed_test_started_is_shut_down(project, np, before):
    write(
        project,
        None,
        f"""
        pytestmark = pytest.mark.ranks(2)

        def test_failure(world):
            hvd.init()
            assert world.rank == 0
            hvd.shutdown()

        def test_next():
            assert not hvd.is_initialized()

        def test_failure_before_init(world):
            {before}
            assert world.rank == 0, "the cause"
            hvd.init()
            total()

        def test_last():
            hvd.init()
            assert total() == 2
        """,
    )
    run = project.run(np=np)
    assert list(run.outcomes.values()) == ["failed", "passed", "failed", "passed"]
    assert "rank 0 failed only because of this" in run["test_failure_before_init"].text


def test_leaks_are_reported_and_do_not_reach_the_next_test(project, np):
    write(
        project,
        "in_session_fixture",
        """
        pytestmark = pytest.mark.ranks(3)

        @pytest.fixture(scope="module")
        def pair():
            pair = hvd.add_process_set([0, 1])
            yield pair
            hvd.remove_process_set(pair)

        def use(pair):
            if hvd.rank() < 2:
                assert hvd.allreduce(np.ones(1), op=hvd.Sum, process_set=pair)[0] == 2

        def test_pending(pair):
            use(pair)
            if hvd.rank() == 1:
                hvd.allreduce_async(np.full(1, 100.0), name="orphan", op=hvd.Sum)

        def test_after_pending(pair):
            assert hvd.allreduce(np.ones(1), name="orphan", op=hvd.Sum)[0] == 3
            use(pair)

        def test_set():
            hvd.add_process_set([1, 2])

        def test_after_set(pair):
            assert hvd.remove_process_set(hvd.add_process_set([1, 2]))
            use(pair)

        def test_last():
            hvd.add_process_set([0, 2])
        """,
    )
    run = project.run(np=np)
    assert list(run.outcomes.values()) == ["error", "passed", "error", "passed", "error"]
    assert "rank 1: pending operation" in run["test_pending"].text
    assert "orphan" in run["test_pending"].text
    assert "ranks 0-2: process set [1, 2]" in run["test_set"].text
    assert "[0, 1]" not in run["test_set"].text


def test_a_hang_shows_pending_operations(project):
    write(
        project,
        "at_import",
        """
        @pytest.mark.ranks(2, timeout=2)
        def test_hang(world):
            hvd.allreduce(np.ones(1), name=f"name{world.rank}")
        """,
    )
    text = project.run()["test_hang"].text
    assert "timed out after 2 s on ranks 0, 1" in text
    for rank in range(2):
        assert f"name{rank}" in text.split(f"Pending on rank {rank}:")[1].splitlines()[1]


def test_hypothesis_shrinks_while_peers_wait_in_a_collective(project):
    write(
        project,
        "in_session_fixture",
        """
        from hypothesis import given, strategies as st

        @given(st.integers(0, 1000))
        def test_shrinks(number):
            assert hvd.rank() != 1 or number < 37, "too big"
            assert hvd.allreduce(np.ones(number), op=hvd.Sum).sum() == 2 * number

        def test_next():
            assert total() == 2
        """,
    )
    run = project.run(np=2)
    assert run.outcomes == {"test_shrinks": "failed", "test_next": "passed"}
    assert run["test_shrinks"].message.startswith("rank 1: AssertionError: too big")
    assert "number=37," in run["test_shrinks"].text


def test_faults_and_seeds_follow_the_library_s_events(project):
    write(
        project,
        "in_function_fixture",
        """
        import time

        @pytest.mark.parametrize("_", [
            pytest.param(0, id=a, marks=pytest.mark.ranks(3, faults=[Fault(a, rank=1, step=2)]))
            for a in ("kill", "raise")
        ])
        def test_survivors(_):
            assert total() == 3
            with pytest.raises(hvd.PeerLostError) as caught:
                total()  # A survivor may still be in this one when the victim starts the next.
                total()
            assert list(caught.value.ranks) == [1]

        @pytest.mark.ranks(2, faults=[
            Fault("delay", rank=0, at=at, seconds=0.01) for at in ("init", "wait", "shutdown")
        ])
        def test_every_point():
            assert hvd.synchronize(hvd.allreduce_async(np.ones(1), op=hvd.Sum))[0] == 2

        @pytest.mark.ranks(2, seeds=[5])
        def test_delays(monkeypatch):
            delays = []
            monkeypatch.setattr("hvdtest._worker.injection.sleep", delays.append)
            assert [total() for _ in range(100)] == [2] * 100
            assert delays
        """,
    )
    assert list(project.run().outcomes.values()) == ["passed"] * 4
