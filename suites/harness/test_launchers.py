"""Launchers other than a local mpirun, and bad input."""

import os
import sys
from pathlib import Path

import pytest

from hvdtest import Fault

pytestmark = pytest.mark.ranks(1)

PAIR = """
    def test_pair(world):
        assert world.gather(world.rank) == [0, 1]

    def test_bad(world):
        assert world.rank == 0
"""
PAIR_OUTCOMES = {"test_pair": "passed", "test_bad": "failed"}
RENDEZVOUS = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"


@pytest.mark.parametrize("nodes", [1, 2])
def test_srun_variables(project, nodes):
    project.write(PAIR)
    step = {
        "SLURM_JOB_ID": str(os.getpid()),
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": str(nodes),
        "HVDTEST_HOST": "127.0.0.1",
    }
    command = project.command()
    tasks = [project.start(command, env=os.environ | step | {"SLURM_PROCID": r}) for r in "10"]
    silent, reporting = (project.finish(task) for task in tasks)
    assert reporting.outcomes == PAIR_OUTCOMES
    assert (reporting.status, silent.status, silent.out) == (1, 1, "")


def test_a_batch_script_is_not_a_job(project, monkeypatch):
    for name, value in {"SLURM_JOB_ID": "1", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"}.items():
        monkeypatch.setenv(name, value)
    project.write("def test_alone(world): assert world.size == 1")
    assert project.run().status == 0


def test_hvdrun(project):
    project.write(PAIR)
    hvdrun = os.path.join(os.path.dirname(sys.executable), "hvdrun")
    run = project.execute([hvdrun, "-np", "2", *project.command()])
    assert (run.status, run.outcomes) == (1, PAIR_OUTCOMES)


@pytest.mark.parametrize(
    ("launcher", "options", "size"),
    [
        ("hvdrun -np 2", [], None),
        (f"torchrun {RENDEZVOUS} --nproc-per-node=2 --no-python", [], None),
        ("hvdrun -np 2", ["--ranks-launcher=none"], 1),
        ("hvdrun --mpi -np 2", [], 2),
    ],
)
def test_a_launcher_without_mpi_gives_mpi_tests_no_pass(project, launcher, options, size):
    project.write(
        f"""
        from mpi4py import MPI

        def test_sum(): assert MPI.COMM_WORLD.allreduce(1) == {size or "MPI.COMM_WORLD.size"}
        """
    )
    program, *flags = launcher.split()
    command = [Path(sys.executable).with_name(program), *flags, *project.command(), *options]
    run = project.finish(project.start(command))
    assert (run.status, run.outcomes) == (
        (0, {"test_sum": "passed"}) if size else (1, {"test_sum": "failed"})
    )
    assert ("MPI sees each rank as a job of one" in run.out) == (size is None)


def test_ranks_on_several_hosts_find_the_controller_through_mpi(project, monkeypatch):
    monkeypatch.setenv("HVDTEST_HOST", "127.0.0.1")
    project.write(
        PAIR,
        main="""
        import os, sys
        import pytest
        from mpi4py import MPI

        os.environ["MPI_LOCALNRANKS"] = os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"] = "1"
        sys.exit(pytest.main(sys.argv[1:]))
        """,
    )
    run = project.run(np=2, python=["main.py"])
    assert (run.status, run.outcomes) == (1, PAIR_OUTCOMES)


def test_a_caller_without_the_secret_is_dropped_unread(project):
    project.write(
        "import pytest\n@pytest.mark.ranks(2)\ndef test_fine(): pass",
        # A launcher knows where the controller listens, and calls before any rank does.
        launcher=f"""
        import json, os, pickle, socket, sys
        from _hvdbase import framing

        class Witness:
            def __reduce__(self):
                return os.mkdir, ("unpickled",)

        address, port, _ = json.loads(json.loads(os.environ["HVDTEST_PARAMETERS"])["endpoint"])
        assert port is None and os.stat(os.path.dirname(address)).st_mode & 0o077 == 0
        body = pickle.dumps(Witness())
        silent, unauthenticated = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        silent.connect(address)
        silent.set_inheritable(True)
        unauthenticated.connect(address)
        unauthenticated.sendall(bytes(52) + framing.pack(None, body))
        try:
            assert unauthenticated.makefile("rb").read() == b""
        except ConnectionResetError:
            pass
        os.execv({project.mpirun!r}, [{project.mpirun!r}, *sys.argv[1:]])
        """,
    )
    run = project.run(f"--ranks-launcher={sys.executable} launcher.py")
    assert run.outcomes == {"test_fine": "passed"}
    assert not (project.path / "unpickled").exists()


def test_a_value_too_large_for_the_channel_is_refused_by_its_sender(project):
    project.write(
        """
        import pytest

        @pytest.mark.ranks(2)
        def test_large(world, monkeypatch):
            monkeypatch.setattr("hvdtest._worker.rank_world.MOST_MESSAGE_BYTES", 4000)
            with pytest.raises(ValueError, match="takes 1000 bytes a rank"):
                world.gather(bytes(1000))
            assert world.gather(bytes(900)) == [bytes(900)] * 2
        """
    )
    assert project.run("--ranks-timeout=2m").outcomes == {"test_large": "passed"}


def test_xdist_under_mpirun_is_refused_with_the_right_command(project):
    run = project.run("-n", "2", np=2, plugins=["xdist"])
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert run.out.count("xdist cannot share the ranks of mpirun") == 1
    (command,) = [line for line in run.out.splitlines() if line.startswith("  pytest --ranks=2")]
    assert command.endswith("-n 2")


@pytest.mark.parametrize(
    ("argument", "status", "words"),
    [
        ("--collect-only", 0, "2 tests collected"),
        ("--no-such-option", 4, "unrecognized arguments"),
        ("test_it.py::test_absent", 4, "ERROR: not found"),
        ("-knothing", 5, "2 deselected in"),
    ],
)
def test_mpirun_says_everything_once(project, argument, status, words):
    project.write(PAIR)
    run = project.run(argument, np=2)
    assert (run.status, run.out.count(words)) == (status, 1)


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--ranks=0", "--ranks is '0', not a list of positive integers"),
        ("--ranks-timeout=soon", "--ranks-timeout is 'soon', not a number of seconds"),
        ("-oranks_seeds=-1", "the ini setting ranks_seeds is '-1', not a positive integer"),
    ],
)
def test_bad_settings(project, argument, words):
    run = project.run(argument)
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert words in run.out


def test_bad_markers_fail_only_their_tests(project):
    bad = {
        "0": "a size is 0, not a positive integer",
        "[2, 3]": "a size is [2, 3]",
        "2, tiemout=1": "unknown argument 'tiemout'",
        "2, timeout=-1": "timeout is -1",
        "2, env={'A': 1}": "env is {'A': 1}",
        "2, seeds=0": "seeds is 0",
        "2, faults=['kill']": "not a list of hvdtest.Fault",
        "2, faults=[Fault('kill', rank=2)]": "cannot kill rank 2 at step 0: the test has 2",
        "1, faults=[Fault('kill', rank=0)]": "no rank to finish the test",
    }
    tests = [f"@pytest.mark.ranks({text})\ndef test_{i}(): pass" for i, text in enumerate(bad)]
    head = "import pytest\nfrom hvdtest import Fault\ndef test_good(): pass"
    project.write("\n".join([head, *tests]))
    run = project.run()
    assert run["test_good"].outcome == "passed"
    for index, words in enumerate(bad.values()):
        assert words in run[f"test_{index}"].text


@pytest.mark.parametrize(
    ("launcher", "words"),
    [
        ("no-such-mpirun", "the launcher 'no-such-mpirun' was not found"),
        ("sh -c 'echo no slots; exit 3'", "exited with status 3\n\nno slots"),
        ("none", "an MPI launcher, but --ranks-launcher=none does not start MPI"),
    ],
)
def test_launcher_trouble_is_named(project, launcher, words):
    project.write("import pytest\n@pytest.mark.ranks(2)\ndef test_comm(world): world.comm")
    assert words in project.run(f"--ranks-launcher={launcher}")["test_comm"].text
    run = project.run("-oranks=2", f"--ranks-launcher={launcher}")
    assert run.status != 0
    assert words in run.out


@pytest.mark.parametrize(
    ("lack", "mpi", "under", "words"),
    [
        ("sys.modules['mpi4py'] = None", True, "", "mpi4py is not installed"),
        ("processes.find_mpirun = lambda: None", True, "", "no mpirun was found"),
        (
            "processes.find_mpirun = lambda: None; sys.modules['mpi4py'] = type(sys)('stub')",
            *(True, "", "no mpirun was found"),
        ),
        ("", False, "", "the test has mpi=False"),
        ("", True, "hvdrun", "this job's launcher does not start MPI"),
    ],
)
def test_a_missing_communicator_names_its_cause(project, lack, mpi, under, words):
    project.write(
        f"import pytest\n@pytest.mark.ranks(2, mpi={mpi})\ndef test_comm(world): world.comm",
        conftest=f"import sys\nfrom hvdtest._controller.groups import processes\n{lack}",
    )
    launcher = [Path(sys.executable).with_name(under), "-np", "2"] if under else []
    run = project.execute([*launcher, *project.command()])
    assert f"an MPI launcher, but {words}" in run["test_comm"].text


def test_ranks_that_mpi_does_not_connect_are_no_pass(project):
    project.write(
        """
        from mpi4py import MPI

        def test_sum(): assert MPI.COMM_WORLD.allreduce(1) == MPI.COMM_WORLD.size
        """,
        foreign="""
        import os, subprocess, sys

        job = os.environ | {"HVDLIB_SIZE": "2", "HVDLIB_SECRET": "shared"}
        for rank in [subprocess.Popen(sys.argv[3:], env=job | {"HVDLIB_RANK": r}) for r in "01"]:
            rank.wait()
        """,
    )
    run = project.run("--ranks=2", f"--ranks-launcher={sys.executable} foreign.py")
    assert run["test_sum"].message.startswith("MPI sees each rank as a job of one")
    assert project.run("--ranks=2", "--ranks-launcher=none").status == 0


@pytest.mark.parametrize(
    ("action", "options", "words"),
    [
        ("melt", {}, "action is 'melt', not one of kill, exit, stop, raise, delay"),
        ("kill", {"at": "lunch"}, "at is 'lunch'"),
        ("kill", {"step": -1}, "step is -1"),
        ("kill", {"seconds": 1}, "applies to delay and stop"),
        ("delay", {}, "needs seconds"),
        ("stop", {"seconds": 0}, "seconds is 0"),
    ],
)
def test_bad_faults(action, options, words):
    with pytest.raises(ValueError, match=words):
        Fault(action, rank=0, **options)
