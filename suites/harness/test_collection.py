"""The ranks' collection decides which tests there are, and their conftest files the rest."""

import pytest

pytestmark = pytest.mark.ranks(1)

HEAD = "import pytest\nfrom mpi4py import MPI\ncomm = MPI.COMM_WORLD\n"


def write(project, **files):
    project.write(**{name: HEAD + text.replace("\n        ", "\n") for name, text in files.items()})


def write_sized_suite(project):
    write(
        project,
        conftest="""
        collect_ignore = ["test_ignored.py"] if comm.size < 2 else ["test_serial.py"]
        """,
        test_ignored="def test_unignored(): assert False",
        test_serial="def test_serial(): assert False",
        test_skipped="""
        if comm.size < 2:
            pytest.skip("needs 2 ranks", allow_module_level=True)

        def test_unskipped(): assert False
        """,
        test_roots="""
        @pytest.mark.parametrize("root", range(comm.size))
        def test_root(root): assert comm.bcast(comm.rank) == root
        """,
    )


SIZED = {
    "test_unignored": "failed",
    "test_unskipped": "failed",
    "test_root[0]": "passed",
    "test_root[1]": "failed",
}


def test_tests_that_exist_only_at_the_size(project, on_two):
    write_sized_suite(project)
    run = on_two()
    assert (run.status, run.outcomes) == (1, SIZED)
    listed = on_two("--collect-only", "-q")
    assert listed.status == 0
    assert {line.partition("::")[2] for line in listed.out.split() if "::" in line} == set(SIZED)
    assert "  <Module test_roots.py>\n    <Function test_root[0]>" in on_two("--co").out


def test_xdist_workers_take_their_tests_from_their_ranks(project):
    write_sized_suite(project)
    assert project.run("--ranks=2", "-n2", plugins=["xdist"]).outcomes == SIZED


def test_each_size_has_its_own_collection(project):
    write(
        project,
        test_it="""
        @pytest.mark.parametrize("root", range(comm.size))
        def test_root(root): assert root < comm.size

        @pytest.mark.ranks(1)
        def test_alone(): assert comm.size == 1
        """,
    )
    names = [f"test_root[{root}-ranks{size}]" for size in (2, 3) for root in range(size)]
    assert project.run("--ranks=2,3").outcomes == dict.fromkeys([*names, "test_alone"], "passed")


def test_a_marked_test_has_the_parameters_and_the_world_of_its_own_size(project, np):
    write(
        project,
        conftest="""
        def pytest_collection_modifyitems(items):
            for item in items:
                if item.name == "test_unskipped" and comm.size != 2:
                    item.add_marker(pytest.mark.skip)
        """,
        test_it="""
        pytestmark = pytest.mark.ranks(2, timeout=30)

        @pytest.mark.parametrize("root", range(comm.size))
        def test_root(root): assert comm.bcast(comm.rank) == root

        @pytest.mark.parametrize("size", [comm.size])
        def test_world(size): assert comm.allreduce(1) == size == 2

        def test_unskipped(): assert False

        @pytest.mark.skip
        def test_never(): pass

        if comm.size == 2:
            def test_defined(): assert False
        """,
    )
    assert project.run(np=np).outcomes == {
        "test_never": "skipped",
        "test_defined": "failed",
        "test_root[0]": "passed",
        "test_root[1]": "failed",
        **({"test_root[2]": "skipped"} if np else {}),
        "test_world[2]": "passed",
        "test_unskipped": "failed",
    }


def test_ids_parameters_and_tests_may_differ_by_rank(project, on_two):
    write(
        project,
        test_it="""
        import random

        @pytest.mark.parametrize("n", [comm.rank + 1])
        def test_uneven(n): assert comm.allreduce(n) == 3

        @pytest.mark.parametrize("n", [comm.rank, 1 - comm.rank])
        def test_rotated(n): assert comm.allreduce(n) == 1

        @pytest.mark.parametrize("n", range(comm.rank + 1))
        def test_longer(n): assert n == 0

        if comm.rank == 1:
            def test_extra(): comm.ssend("across", 0)

        def test_last(): assert comm.rank == 1 or comm.recv() == "across"
        """,
    )
    run = on_two()
    assert [name for name, outcome in run.outcomes.items() if outcome != "passed"] == [
        "test_longer[1]"
    ]
    assert len(run.tests) == 7
    assert run["test_longer[1]"].message.startswith("rank 1: assert 1 == 0")


def test_names_may_hold_the_rank_and_orders_may_differ(project, on_two):
    write(
        project,
        conftest="""
        def pytest_collection_modifyitems(items):
            if comm.rank == 1:
                items[-2:] = items[:-3:-1]
        """,
        test_it="""
        globals()[f"test_on_{comm.rank}"] = lambda world: world.barrier()

        def test_between(): pass
        def test_root(): comm.Barrier()
        def test_other(): comm.Barrier()
        del globals()[["test_other", "test_root"][comm.rank]]

        def test_then(): pass
        def test_a(): comm.Barrier()
        def test_b(): comm.Barrier()
        """,
    )
    run = on_two()
    names = ["on_0", "between", "root", "other", "then", "b@rank 1", "a", "b@rank 0"]
    assert (run.status, run.outcomes) == (0, {f"test_{name}": "passed" for name in names})


def test_a_collection_error_on_one_rank_is_no_pass(project, np):
    write(project, test_it="assert comm.rank != 1\n@pytest.mark.ranks(2)\ndef test_it(): pass")
    run = project.run(np=np)
    assert run.status != 0
    assert "assert 1 != 1" in run.out
    assert "passed" not in run.outcomes.values()


@pytest.mark.parametrize(
    "check",
    [
        "assert comm.size == 2",
        "def pytest_configure():\n    if comm.size < 2: pytest.exit('needs 2 ranks')",
        "def pytest_sessionstart():\n    if comm.size < 2: comm.Abort()",
        "def pytest_sessionfinish(session): session.exitstatus = 2 - comm.size",
    ],
    ids=["import", "configure", "start", "finish"],
)
def test_a_conftest_file_may_insist_on_the_size(project, on_two, check):
    option = "\ndef pytest_addoption(parser): parser.addoption('--colour')"
    write(
        project,
        conftest=check + option,
        test_it="def test_it(request): assert request.config.option.colour == 'red'",
    )
    run = on_two("--colour", "red")
    assert (run.status, run.outcomes) == (0, {"test_it": "passed"})


def test_a_conftest_file_that_fails_on_the_ranks_is_named(project, on_two):
    write(project, conftest="assert comm.rank != 1, 'the cause'", test_it="def test_it(): pass")
    run = on_two()
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "rank 1: a conftest file failed to load" in run.out
    assert "AssertionError: the cause" in run.out


GATE = """
        seen = []

        def pytest_runtest_logreport(report):
            if report.when == "call":
                seen.append(report.outcome)

        def pytest_terminal_summary(terminalreporter):
            terminalreporter.line(f"calls: {comm.allreduce(len(seen))}")

        def pytest_sessionfinish(session):
"""


def test_a_rank_can_fail_the_session(project, on_two):
    gate = "    if comm.rank == 1 and seen: session.exitstatus = 3"
    write(project, conftest=GATE + " " * 8 + gate, test_it="def test_it(): pass")
    run = on_two()
    assert (run.status, run.outcomes) == (3, {"test_it": "passed"})
    assert "the session of rank 1 ended with exit status 3" in run.out
    assert "calls: 2" in run.out


@pytest.mark.parametrize(("clearing", "status"), [("(0, 1)", 0), ("(0,)", 1)])
def test_a_failure_is_cleared_only_if_every_rank_does_so(project, on_two, clearing, status):
    gate = f"    if comm.rank in {clearing}: session.exitstatus = 0"
    write(project, conftest=GATE + " " * 8 + gate, test_it="def test_it(): assert False")
    assert on_two().status == status


ODD_ENDINGS = {
    "error after the tests": """
        @pytest.hookimpl(wrapper=True)
        def pytest_runtestloop():
            result = yield
            assert comm.rank == 0
            return result
        """,
    "exit in a hook": """
        def pytest_sessionfinish():
            if comm.rank == 1: __import__("os")._exit(7)
        """,
    "teardown after pytest.exit": """
        @pytest.fixture(scope="session", autouse=True)
        def wide():
            yield
            assert comm.rank == 0

        def pytest_runtest_call(): pytest.exit("enough", 0)
        """,
    "nothing on one rank": """
        def pytest_collection_modifyitems(items):
            if comm.rank == 1: items.clear()
        """,
}


@pytest.mark.parametrize("ending", ODD_ENDINGS)
def test_a_session_that_ends_badly_on_one_rank_fails_the_run(project, on_two, ending):
    write(project, conftest=ODD_ENDINGS[ending], test_it="def test_it(): pass")
    run = on_two()
    assert run.status != 0
    assert "rank 1" in run.out


@pytest.mark.parametrize("hook", ["pytest_sessionstart", "pytest_collection_finish"])
def test_a_rank_may_leave_before_the_tests(project, on_two, hook):
    leave = f"def {hook}():\n    if comm.rank == 1: pytest.exit('not needed', 0)"
    write(project, conftest=leave, test_it="def test_bad(): assert False\ndef test_good(): pass")
    run = on_two()
    assert (run.status, run.outcomes) == (1, {"test_bad": "failed", "test_good": "passed"})
    assert on_two("-k", "good").status == 0


def test_a_marked_test_s_ranks_can_fail_the_session(project):
    gate = "    if comm.rank == 1: session.exitstatus = 1"
    write(project, conftest=GATE + " " * 8 + gate, test_it="@pytest.mark.ranks(2)\ndef test(): 0")
    run = project.run()
    assert run.status == 1
    assert "the session of rank 1 ended with exit status 1" in run.out


@pytest.mark.parametrize("folder", ["", "deep/er/"])
def test_a_project_keeps_its_own_ranks_option(project, folder):
    conftest = """
        def pytest_addoption(parser):
            parser.addoption("--ranks", type=int, default=2)
            parser.addini("ranks", "how many", default="5")

        def pytest_configure(config):
            config.addinivalue_line("markers", "ranks(kind): ours")
    """
    test = """
        import sys, pytest

        def test_it(request):
            assert request.config.getoption("--ranks") == request.config.option.ranks > 1
            assert request.config.getini("ranks") == "5"
            assert "hvdtest._worker" not in sys.modules
    """
    project.write(**{f"{folder}conftest": conftest, f"{folder}test_it": test})
    assert project.run().outcomes == {"test_it": "passed"}
    if not folder:
        project.write(test_own="import pytest\n@pytest.mark.ranks('many')\ndef test_own(): pass")
        assert project.run("--ranks", "3").outcomes == {"test_it": "passed", "test_own": "passed"}


def test_a_project_keeps_a_ranks_marker_that_it_reads(project, on_two):
    write(
        project,
        conftest="""
        def pytest_configure(config):
            config.addinivalue_line("markers", "ranks(*numbers): run only on these")

        def pytest_runtest_setup(item):
            if comm.rank not in item.get_closest_marker("ranks").args:
                pytest.skip("not here")
        """,
        test_it="@pytest.mark.ranks(1)\ndef test_it(): assert False",
    )
    assert on_two().outcomes == {"test_it": "failed"}


def test_last_failed_finds_a_test_by_each_rank_s_own_id(project, on_two):
    write(
        project,
        test_it="""
        @pytest.mark.parametrize("n", [10 * comm.rank, 10 * comm.rank + 1])
        def test_a(n): assert comm.allreduce(n) == 10 or n != 11

        def test_b(): assert False
        """,
    )
    on_two()
    run = on_two("--lf")
    assert run.outcomes == {"test_a[1]": "failed", "test_b": "failed"}
    assert run["test_a[1]"].message.startswith("rank 1: assert (12 == 10")


def test_a_suite_sees_nothing_of_the_plugin_and_may_mock_what_that_uses(project, on_two):
    write(
        project,
        test_it="""
        import os, threading
        from unittest import mock

        @pytest.fixture(params=["mpi4py.MPI.COMM_WORLD", "pickle.dumps", "os.getpid"])
        def mocked(request):
            with mock.patch(request.param, side_effect=OSError) as patched:
                threading.Event().wait(0.03 * comm.rank)
                yield
                assert not patched.mock_calls

        def test_mocked(mocked): pass

        def test_alone():
            assert threading.active_count() == 1
            assert "WORLD_SIZE" not in os.environ
        """,
    )
    assert list(on_two().outcomes.values()) == ["passed"] * 4


def test_settings_may_be_toml_values(project):
    (project.path / "tox.ini").unlink()
    project.pytester.makepyprojecttoml("[tool.pytest]\nranks = [2, 3]\nranks_timeout = 20")
    project.write("def test_it(): pass")
    assert list(project.run().tests) == ["test_it[ranks2]", "test_it[ranks3]"]


def test_the_size_is_not_taken_for_a_path(project):
    project.pytester.makeini("[pytest]\ntestpaths = checks")
    project.write(
        **{
            "checks/conftest": "def pytest_addoption(parser): parser.addoption('--colour')",
            "checks/test_it": "def test_it(world): assert world.size == 2",
        }
    )
    assert project.run("--ranks", "2", "--colour=red").outcomes == {"test_it": "passed"}
