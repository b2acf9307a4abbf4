"""No process outlives a run, however the run ends."""

import os
import signal

import pytest

pytestmark = pytest.mark.ranks(1)

STUBBORN = """
    import ctypes, os, subprocess, threading
    import pytest

    @pytest.fixture
    def resource(world):
        yield
        open(f"released{world.rank}", "w").close()

    @pytest.mark.ranks(3)
    def test_stubborn(world, resource):
        subprocess.Popen(["sleep", "1000"], start_new_session=True, env={"PATH": os.defpath})
        world.barrier()
        open(f"ready{world.rank}", "w").close()
        while world.rank == 1:
            ctypes.PyDLL(None).system(b"exec sleep 1000")  # Deaf to SIGINT, with the GIL held.
        threading.Event().wait()
"""

CONTROLLER_PID = """
    import os

    def pytest_runtest_logstart():
        with open("controller", "w") as file:
            file.write(str(os.getpid()))
"""


@pytest.fixture
def stuck_run(project, np):
    project.write(STUBBORN, conftest=CONTROLLER_PID)
    process = project.start(project.command(*([] if np else ["--ranks-grace=0"]), np=np))
    project.wait_until(lambda: len(list(project.path.glob("ready*"))) == 3)
    assert len(project.processes()) > 6
    return process


def test_ctrl_c(project, stuck_run, np):
    os.killpg(stuck_run.pid, signal.SIGINT)
    if not np:
        project.wait_until((project.path / "released0").exists)
        os.killpg(stuck_run.pid, signal.SIGINT)  # Rank 1 will never clean up.
    run = project.finish(stuck_run)
    project.wait_until(lambda: not project.processes())
    assert project.junit.exists()
    if not np:
        assert run.status == pytest.ExitCode.INTERRUPTED
        assert "KeyboardInterrupt" in run.out


def test_killed_controller(project, stuck_run):
    os.kill(int(project.lines("controller")[0]), signal.SIGKILL)
    assert project.finish(stuck_run).status != 0
    project.wait_until(lambda: not project.processes())


def test_children_of_a_passing_test_are_gone_when_pytest_returns(project, np):
    project.write(
        """
        import os
        import pytest

        @pytest.mark.ranks(2)
        def test_daemon():
            assert os.system("setsid sleep 1000 &") == 0
        """
    )
    assert project.run(np=np).status == 0
    assert project.processes() == []


def test_killed_launcher(project):
    project.write(
        """
        import threading

        def test_hang(world):
            world.barrier()
            open("ready", "w").close()
            threading.Event().wait()
        """
    )
    process = project.start(project.command(np=2))
    project.wait_until((project.path / "ready").exists)
    process.kill()
    project.wait_until(lambda: not project.processes())
    assert project.finish(process).outcomes == {"test_hang": "failed"}


@pytest.mark.parametrize("ranks_die_first", [False, True])
def test_terminating_the_launcher_stops_tests_outside_its_job(project, ranks_die_first):
    project.write(
        """
        import os
        import threading
        import pytest

        with open("importers", "a") as file:  # The launched ranks come first.
            file.write(f"{os.getpid()}\\n")

        @pytest.mark.ranks(1)
        def test_hang():
            open("ready", "w").close()
            threading.Event().wait()
        """
    )
    process = project.start(project.command(np=2))
    project.wait_until((project.path / "ready").exists)
    for pid in project.lines("importers")[:2] if ranks_die_first else []:
        os.kill(int(pid), signal.SIGTERM)
        project.wait_until(lambda pid=pid: not os.path.exists(f"/proc/{pid}"))
    process.terminate()
    project.wait_until(lambda: not project.processes())
    assert "passed" not in project.finish(process).out
