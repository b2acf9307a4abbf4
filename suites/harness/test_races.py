"""The tools for finding races: hypothesis in lockstep, perturbed schedules and declared faults."""

import re
import shlex

import pytest

pytestmark = pytest.mark.ranks(1)


def test_hypothesis_draws_and_shrinks_in_lockstep(project, np):
    project.write(
        """
        import pytest
        from hypothesis import assume, example, given, note, settings, strategies as st
        from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

        pytestmark = pytest.mark.ranks(3)
        settings.register_profile("few", max_examples=25, print_blob=False)
        settings.load_profile("few")

        def same(world, value):
            assert world.comm.allgather(repr(value)) == [repr(value)] * world.size

        @given(st.lists(st.floats() | st.text()), st.data(), st.randoms(use_true_random=False))
        @example([1.5], None, None)
        def test_same_example(world, values, data, random):
            same(world, values)
            if data is not None:
                same(world, data.draw(st.lists(st.integers()).filter(lambda v: len(v) != 1)))
                same(world, random.random())

        def test_stateful(world):
            class Machine(RuleBasedStateMachine):
                @rule(number=st.integers())
                def step(self, number):
                    same(world, number)

            run_state_machine_as_test(Machine, settings=settings(stateful_step_count=4))

        @given(st.integers(0, 1000))
        def test_assume_on_one_rank(world, number):
            assume(world.rank != 1 or number % 3)
            world.barrier()
            assert number % 3

        @pytest.mark.parametrize("culprit", [0, 2])
        @settings(max_examples=200)
        @given(number=st.integers(0, 10**6))
        def test_shrinks(world, culprit, number):
            note(f"noted {number}")
            assert world.rank != culprit or number < 1234, "too big"
            world.barrier()

        @given(st.integers())
        @example(7)
        def test_explicit(world, number):
            assert (world.rank, number) != (1, 7)

        @given(st.integers())
        def test_blocked(world, number):
            comm = world.comm
            assert world.rank != 1, "the cause"
            comm.Barrier()
        """
    )
    run = project.run("--ranks-grace=2", np=np, plugins=["hypothesispytest"])
    for name in ("test_same_example", "test_stateful", "test_assume_on_one_rank"):
        assert run[name].outcome == "passed"
    for culprit in (0, 2):
        result = run[f"test_shrinks[{culprit}]"]
        assert result.message.startswith(f"rank {culprit}: AssertionError: too big")
        assert "number=1234," in result.text
        assert "noted 1234" in result.text
        assert result.text.count("[rank") == 1
    assert run["test_explicit"].message.startswith("rank 1: assert (1, 7) != (1, 7)")
    assert "AssertionError: the cause" in run["test_blocked"].text
    assert "comm.Barrier()" in run["test_blocked"].text


def test_a_failing_seed_prints_the_command_that_replays_its_delays(project):
    project.write(
        """
        import pytest

        @pytest.fixture
        def delays(world, monkeypatch, request):
            delays = []
            monkeypatch.setattr("hvdtest._worker.injection.sleep", delays.append)
            for _ in range(100):
                world.step()
            with open(f"{request.node.name}-{world.rank}", "a") as file:
                file.write(f"{delays}\\n")
            return delays

        @pytest.mark.ranks(2, seeds=3)
        def test_seeded(delays, request):
            assert delays
            assert "seed1" not in request.node.name

        @pytest.mark.ranks(2)
        def test_calm(delays):
            assert not delays
        """
    )
    run = project.run()
    assert list(run.outcomes.values()) == ["passed", "failed", "passed", "passed"]
    schedules = {path.read_text() for path in project.path.glob("test_seeded*")}
    assert len(schedules) == 6

    command = re.search(r"Replay this schedule with: pytest (.*)", run.out)[1]
    assert project.run(*shlex.split(command), np=2).outcomes == {"test_seeded[seed1]": "failed"}
    for rank in range(2):
        first, replayed = project.lines(f"test_seeded[seed1]-{rank}")
        assert first == replayed

    everything = project.run("--ranks-seeds=2", "-k", "calm")
    assert everything.outcomes == {"test_calm[seed0]": "failed", "test_calm[seed1]": "failed"}


def test_declared_faults(project):
    project.write(
        """
        import os, time
        from pathlib import Path
        import pytest
        from hvdtest import Fault, InjectedFaultError

        def faulty(*args, **options):
            return pytest.mark.ranks(2, faults=[Fault(*args, **options)])

        def await_state(pid, states):
            def state():
                try:
                    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
                except OSError:
                    return "X"

            while state() not in states:
                time.sleep(0.01)

        @pytest.mark.parametrize("states", [
            pytest.param("XZ", marks=faulty("kill", rank=0, step=2), id="kill"),
            pytest.param("XZ", marks=faulty("exit", rank=0, step=2, code=3), id="exit"),
            pytest.param("T", marks=faulty("stop", rank=0, step=2), id="stop"),
        ])
        def test_survivor(world, states):
            victim = world.gather(os.getpid())[0]
            seen = []
            for step in range(4):
                world.step()
                seen.append(world.gather(step))
            assert seen == [[0, 0], [1, 1], [None, 2], [None, 3]]
            await_state(victim, states)

        @faulty("kill", rank=1)
        def test_survivor_fails(world):
            world.step()
            assert False, "in the survivor"

        @faulty("stop", rank=1, seconds=0.2)
        def test_stop_for_a_while(world):
            start = time.monotonic()
            world.step()
            assert world.gather(time.monotonic() - start)[1] >= 0.2

        @faulty("delay", rank=0, step=1, seconds=0.1)
        def test_delay(world):
            world.step()
            start = time.monotonic()
            world.step()
            assert world.gather(time.monotonic() - start)[0] >= 0.1

        @faulty("raise", rank=1)
        def test_raise_caught(world):
            if world.rank == 1:
                with pytest.raises(InjectedFaultError, match="raise rank 1 at step 0"):
                    world.step()
            assert world.gather(world.rank) == [0, 1]

        @faulty("raise", rank=0)
        def test_raise_uncaught(world):
            world.step()
            assert world.gather(world.rank) == [None, 1]

        @faulty("delay", rank=1, step=1, seconds=1)
        def test_never_fires(world):
            world.step()
        """
    )
    run = project.run()
    failed = {name: result.message for name, result in run.tests.items() if result.message}
    assert failed == {
        "test_survivor_fails": "rank 0: AssertionError: in the survivor\nassert False",
        "test_never_fires": "a fault never fired: delay rank 1 at step 1",
    }
    assert "2 failed, 7 passed" in run.out
