"""Passing suites: sizes, the world fixture, and pytest's own features."""

import pytest

pytestmark = pytest.mark.ranks(1)


def test_sizes_and_world(project, np):
    project.write(
        """
        import os
        import unittest
        import pytest
        from mpi4py import MPI

        def note(request, world):
            with open("seen", "a") as file:
                file.write(f"{request.node.name} {world.rank}/{world.size}\\n")

        @pytest.mark.ranks(2, 3)
        def test_each(request, world):
            note(request, world)
            assert (world.comm.rank, world.comm.size) == (world.rank, world.size)
            assert world.comm.allreduce(world.rank) == sum(range(world.size))
            big = world.gather(bytes([world.rank]) * 1_000_000)
            assert big == [bytes([rank]) * 1_000_000 for rank in range(world.size)]
            assert not any(world.tmp_path.iterdir())
            world.barrier()
            (world.tmp_path / str(world.rank)).touch()
            world.barrier()
            assert len(list(world.tmp_path.iterdir())) == world.size

        @pytest.mark.ranks(2)
        def test_own_folder(tmp_path, world):
            assert len(set(world.gather(tmp_path))) == 2

        def test_unmarked(request, world):
            note(request, world)

        @pytest.mark.ranks(1)
        def test_once(request, world):
            note(request, world)
            assert MPI.COMM_WORLD.size == world.comm.size == 1
            assert world.gather("x") == ["x"]
            assert world.tmp_path.is_dir()

        @pytest.mark.ranks(2)
        class TestClass:
            def test_inherits(self, world):
                assert world.size == 2

            @pytest.mark.ranks(3)
            def test_closest_wins(self, world):
                assert world.size == 3

        @pytest.mark.ranks(2, 3)
        class TestUnittest(unittest.TestCase):
            @pytest.fixture(autouse=True)
            def take(self, request, world):
                self.note = lambda: note(request, world)

            def test_method(self):
                self.note()
        """
    )
    run = project.run(np=np)
    assert run.status == 0
    assert run.out.count("test session starts") == run.out.count("9 passed") == 1
    sizes = {"test_once": 1, "test_unmarked": np or 1}
    sizes |= {f"{name}[ranks{n}]": n for name in ("test_each", "test_method") for n in (2, 3)}
    expected = [f"{name} {rank}/{size}" for name, size in sizes.items() for rank in range(size)]
    assert sorted(project.lines("seen")) == sorted(expected)


def test_fixtures_of_every_scope(project, np):
    body = """
        import pytest

        @pytest.mark.parametrize("number", [1, 2])
        def test_{name}(by_session, by_module, by_function, number, world):
            assert world.gather(number) == [number] * world.size
    """
    project.write(
        test_a=body.format(name="a"),
        test_b=body.format(name="b"),
        conftest="""
        import pytest

        def traced(scope):
            @pytest.fixture(scope=scope, name=f"by_{scope}")
            def fixture(world):
                def note(sign):
                    assert world.comm.allreduce(1) == world.size
                    with open(f"rank{world.rank}", "a") as file:
                        file.write(sign + scope[0])
                note("+")
                yield
                note("-")
            return fixture

        session, module, function = map(traced, ["session", "module", "function"])
        """,
    )
    assert project.run("--ranks=2", np=np).status == 0
    for rank in range(2):
        assert project.lines(f"rank{rank}") == ["+s" + "+m+f-f+f-f-m" * 2 + "-s"]


def test_wide_fixtures_match_the_size_of_each_test(project):
    project.write(
        """
        import pytest

        @pytest.fixture(scope="session")
        def total(world):
            return world.comm.allreduce(1)

        @pytest.mark.ranks(2, 3, 4)
        @pytest.mark.parametrize("again", [0, 1])
        def test_total(total, world, again):
            assert total == world.size
        """
    )
    assert list(project.run(np=3).outcomes.values()) == ["passed"] * 6


def test_ordinary_and_ranked_tests_interleave(project):
    body = """
        import pytest

        @pytest.fixture(scope="module", autouse=True)
        def module(world):
            yield
            with open("ended", "a") as file:
                file.write(f"{{__name__}} {{world.rank}}/{{world.size}}\\n")

        def test_ordinary_{0}(): pass

        @pytest.mark.ranks(2)
        def test_ranked_{0}(): pass
    """
    project.write(test_a=body.format("a"), test_b=body.format("b"))
    assert project.run().status == 0
    ended = [f"test_{name} {rank}" for name in "ab" for rank in ("0/1", "0/2", "1/2")]
    assert sorted(project.lines("ended")) == ended


def test_selection_exitfirst_and_last_failed(project, np):
    project.write(
        """
        import pytest

        pytestmark = pytest.mark.ranks(2)

        def test_unwanted(): assert False
        def test_good(): pass
        def test_bad(world): assert world.rank == 0
        def test_after(): pass
        """
    )
    first = project.run("-q", "-x", "-k", "not unwanted", np=np, plugins=["hypothesispytest"])
    assert first.status == 1
    assert first.outcomes == {"test_good": "passed", "test_bad": "failed"}
    assert "1 failed, 1 passed, 1 deselected" in first.out
    assert "test session starts" not in first.out
    assert project.run("--lf", np=np).outcomes == {"test_bad": "failed"}


def test_groups_are_reused_unless_a_test_asks_for_fresh_ones(project, np, monkeypatch):
    monkeypatch.setenv("UNWANTED", "1")
    project.write(
        """
        import os
        import pytest

        AT_IMPORT = os.environ.get("COLOUR"), os.environ.get("UNWANTED")

        @pytest.fixture(autouse=True)
        def note(world):
            pids = world.gather(os.getpid())
            if world.rank == 0:
                with open("pids", "a") as file:
                    file.write(f"{pids}\\n")

        @pytest.mark.ranks(2)
        def test_first(): pass

        @pytest.mark.ranks(2, env={"COLOUR": "red", "UNWANTED": None})
        def test_environment():
            assert AT_IMPORT == ("red", None)

        @pytest.mark.ranks(1, fresh=True)
        def test_fresh(): pass

        @pytest.mark.ranks(2)
        def test_last():
            assert AT_IMPORT == (None, "1")
        """
    )
    assert project.run(np=np).status == 0
    first, environment, fresh, last = project.lines("pids")
    assert first == last
    assert len({first, environment, fresh}) == 3


def test_children_do_not_inherit_the_identity_of_a_rank(project, np, monkeypatch):
    monkeypatch.setenv("OMPI_MCA_btl_base_verbose", "0")
    project.write(
        f"""
        import multiprocessing, os, subprocess, sys
        import pytest

        ALONE = "from mpi4py import MPI; assert MPI.COMM_WORLD.size == 1"
        NAMES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "HVDLIB_RANK", "HVDLIB_SIZE",
                 "HVDLIB_SECRET", "HVDLIB_RANKS", "HVDLIB_OWNER")

        def inherited():
            sys.exit(any(name in os.environ for name in NAMES))

        @pytest.mark.parametrize("how", [
            pytest.param("mpi", marks=pytest.mark.ranks(2)),
            pytest.param("plain", marks=pytest.mark.ranks(2, mpi=False)),
        ])
        def test_child(how, world):
            assert any(name in os.environ for name in NAMES)
            if world.rank == 1:
                for env in (None, dict(os.environ)):
                    lines = subprocess.check_output("env", env=env, text=True).splitlines()
                    assert not [line for line in lines if line.split("=")[0] in NAMES]
                    assert "OMPI_MCA_btl_base_verbose=0" in lines
                assert os.system('test -z "$PMI_RANK$PMIX_RANK$HVDLIB_RANK"') == 0
                child = multiprocessing.get_context("spawn").Process(target=inherited)
                child.start()
                child.join()
                assert child.exitcode == 0

        @pytest.mark.ranks(1)
        def test_nested_mpirun():
            code = "from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 2"
            subprocess.run([{project.mpirun!r}, "-np", "2", sys.executable, "-c", code], check=True)
        """
    )
    assert list(project.run(np=np).outcomes.values()) == ["passed"] * 3


def test_warnings_properties_and_subtests_reach_the_report(project, np):
    project.write(
        """
        import threading, warnings
        import pytest

        pytestmark = pytest.mark.ranks(3)

        def test_extras(record_property, world):
            warnings.warn("said by every rank", UserWarning)
            record_property(f"from{world.rank}", threading.Lock())

        def test_subtests(subtests, world):
            for number in range(3):
                with subtests.test(number=number):
                    assert (number, world.rank) != (1, 2)
        """
    )
    run = project.run(np=np)
    assert run.out.count("UserWarning: said by every rank") == 1
    assert all(f'name="from{rank}"' in project.junit.read_text() for rank in range(3))
    (line,) = [line for line in run.out.splitlines() if line.startswith("SUBFAILED")]
    assert "test_subtests - rank 2: assert (1, 2)" in line
    assert "test_subtests - rank 2: contains 1 failed subtest" in run.out
    assert run.status == 1


def test_xdist_workers_each_start_their_own_ranks(project):
    body = """
        import pytest

        @pytest.fixture(scope="module")
        def total(world):
            return world.comm.allreduce(1)

        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("number", range(4))
        def test_{0}(total, world, number):
            assert total == 2
            assert (number, world.rank) != (3, 1)

        def test_ordinary_{0}(world):
            assert world.size == 1
    """
    project.write(test_a=body.format("a"), test_b=body.format("b"))
    run = project.run("-n", "2", plugins=["xdist"])
    assert "2 failed, 8 passed" in run.out
    assert run["test_b[3]"].message.startswith("rank 1: assert (3, 1) != (3, 1)")
    assert "[rank 1]" in run["test_b[3]"].text


def test_the_plugin_is_inert_when_nothing_asks_for_ranks(project):
    project.write(
        """
        import subprocess, sys, threading

        def test_plain():
            assert threading.active_count() == 1
            assert subprocess.Popen.__init__.__code__.co_filename == subprocess.__file__
            assert not {"hvdtest._controller", "hvdlib", "mpi4py"} & sys.modules.keys()
        """
    )
    assert project.run().outcomes == {"test_plain": "passed"}


def test_coverage_combines_over_ranks(project, np):
    project.write(
        """
        import pytest
        import subject

        @pytest.mark.ranks(2)
        def test_shared(world):
            subject.branch(world.rank)

        @pytest.mark.ranks(1, fresh=True)
        def test_fresh():
            subject.branch(2)
        """,
        subject="""
        def branch(number):
            if number == 0:
                return "a"
            if number == 1:
                return "b"
            return "c"
        """,
    )
    coverage = ["-m", "coverage", "run", "--branch", "--include=subject.py", *(["-p"] * bool(np))]
    assert project.run(np=np, python=[*coverage, "-m", "pytest"]).status == 0
    python = project.command()[0]
    if np:
        assert project.execute([python, "-m", "coverage", "combine"]).status == 0
    assert project.execute([python, "-m", "coverage", "report", "--fail-under=100"]).status == 0
