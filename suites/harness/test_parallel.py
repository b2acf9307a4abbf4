"""`--ranks-lanes`: tests outside a launcher's job run in parallel."""

import os
import signal

import pytest

pytestmark = pytest.mark.ranks(1)

PRELUDE = """
    import os, threading, time, warnings
    import pytest

    pytestmark = pytest.mark.ranks(1)

    def note(text):
        with open("notes", "a") as file:
            file.write(text + "\\n")

    def meet(own, other):
        open(own, "w").close()
        while not os.path.exists(other):
            time.sleep(0.01)
"""


def write(project, **files):
    project.write(**{name: PRELUDE + source for name, source in files.items()})


def test_files_overlap_and_each_keeps_its_order_and_fixtures(project):
    file = """
    @pytest.fixture(scope="module")
    def wide():
        note("{own} set up")
        yield
        note("{own} torn down")

    def test_{own}_meets(wide):
        meet("{own}", "{other}")
        note("{own} met")

    @pytest.mark.ranks(2, mpi=False)
    def test_{own}_fails(world):
        warnings.warn("from {own}")
        assert world.rank == 0, "the cause in {own}"

    def test_{own}_last(wide):
        note("{own} last")
    """
    launched = """
    @pytest.mark.ranks(2)
    def test_launched():
        note("launched")
    """
    a, b = file.format(own="a", other="b"), file.format(own="b", other="a")
    write(project, test_a=a, test_b=b, test_c=launched)
    run = project.run("--ranks-lanes=2", np=2)
    assert run.status == 1
    assert "2 failed, 5 passed" in run.out
    notes = project.lines("notes")
    assert notes[:2] == ["launched"] * 2
    for own in "ab":
        assert [n[2:] for n in notes if n[:2] == f"{own} "] == [
            "set up",
            "met",
            "last",
            "torn down",
        ]
        assert f"the cause in {own}" in run[f"test_{own}_fails"].message
        assert f"UserWarning: from {own}" in run.out
    assert project.processes() == []


def test_a_crash_costs_one_test_and_exitfirst_stops_every_thread(project):
    crash = """
    def test_crash():
        meet("a", "b")
        os._exit(3)

    def test_after_the_crash(): pass
    """
    bystander = """
    def test_bystander():
        meet("b", "reported")

    def test_after_the_bystander(): pass
    """
    project.write(
        conftest="""
        import pytest

        @pytest.hookimpl(trylast=True)
        def pytest_runtest_logreport(report):
            if report.failed:
                open("reported", "w").close()
        """
    )
    write(project, test_a=crash, test_b=bystander)
    run = project.run("--ranks-lanes=2", "-x", np=2)
    assert run.status == 1
    assert run.outcomes == {"test_crash": "failed", "test_bystander": "passed"}
    assert "exited with status 3" in run["test_crash"].message


def test_a_thread_that_ends_badly_costs_no_other_its_tests(project):
    early = """
    @pytest.fixture(scope="session")
    def broken():
        yield
        open("ended", "w").close()
        raise OSError("no clean end")

    def test_early(broken):
        meet("a", "b")
    """
    late = """
    @pytest.mark.parametrize("step", range(10))
    def test_late(step):
        meet("b", "a")
        time.sleep(0.1)
        assert not os.path.exists("ended")
    """
    write(project, test_a=early, test_b=late)
    run = project.run("--ranks-lanes=2", np=2)
    assert (run.status, "no clean end" in run.out) == (1, True)
    assert list(run.outcomes.values()) == ["passed"] * 11


def test_stepwise_skips_no_test_that_has_not_run(project):
    launched = """
    @pytest.mark.ranks(2)
    def test_launched(): assert False
    """
    write(project, test_a="\n    def test_alone(): pass", test_b=launched)
    run = project.run("--ranks-lanes=2", "--sw", np=2)
    assert run.outcomes == {"test_alone": "passed", "test_launched": "failed"}


STUCK = """
    @pytest.fixture
    def slow_to_release():
        yield
        time.sleep(1)
        note("released")

    def test_stuck(slow_to_release):
        meet("{own}", "never")
"""


def test_pytest_exit_in_one_thread_ends_the_others(project):
    leave = """
    def test_leave():
        meet("b", "a")
        pytest.exit("enough", 7)
    """
    write(project, test_a=STUCK.format(own="a"), test_b=leave)
    run = project.run("--ranks-lanes=2", "--ranks-grace=20", np=2)
    assert (run.status, "enough" in run.out) == (7, True)
    assert project.lines("notes") == ["released"]
    project.wait_until(lambda: not project.processes())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_the_end_of_the_launcher_ends_every_thread(project, number):
    write(project, test_a=STUCK.format(own="a"), test_b=STUCK.format(own="b"))
    process = project.start(project.command("--ranks-lanes=2", "--ranks-grace=1", np=2))
    project.wait_until(lambda: all((project.path / own).exists() for own in "ab"))
    os.killpg(process.pid, number)
    project.wait_until(lambda: not project.processes())
    assert project.finish(process).outcomes == {}
