"""The layer that the library and the harness share."""

import math
import os
import pkgutil
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import _hvdbase
from _hvdbase import framing
from _hvdbase.launchers import Launcher, find_launchers, find_mpirun, without_identity
from _hvdbase.processes import kill_tree
from _hvdbase.ranks import name_ranks, who_gave_what
from _hvdbase.syscalls import pidfd_open
from _hvdbase.units import format_size, parse_seconds, parse_size

pytestmark = pytest.mark.ranks(1)


def test_it_loads_with_the_standard_library_alone():
    names = [module.name for module in pkgutil.iter_modules(_hvdbase.__path__, "_hvdbase.")]
    program = f"""if True:
        import sys
        sys.path.append({str(Path(_hvdbase.__file__).parents[1])!r})
        import {", ".join(names)}
        print(*sorted({{name.split(".")[0] for name in sys.modules}} - sys.stdlib_module_names))
    """
    output = subprocess.check_output([sys.executable, "-I", "-S", "-c", program], text=True)
    assert output.split() == ["__main__", "_hvdbase"]


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *[("512", 512), ("1e6", 10**6), ("1_000", 1000), (" +64 K ", 1 << 16), ("1T", 1 << 40)],
        *[("1.5MiB", 3 << 19), ("8 bytes", 8), ("\N{FULLWIDTH DIGIT TWO}gb", 2 << 30)],
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size
    assert parse_size(format_size(size)) == size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30", 30), ("1e3", 1000), ("10m", 600), ("250 MS", 0.25), ("2h", 7200), ("never", math.inf)],
)
def test_times(text, seconds):
    assert parse_seconds(text) == seconds


@pytest.mark.parametrize("parse", [parse_size, parse_seconds])
@pytest.mark.parametrize("text", ["", "-1", "nan", "1,5", "1 2", "3x", "_1", "1e999999999"])
def test_what_is_no_size_or_time(parse, text):
    with pytest.raises(ValueError, match="write one as"):
        parse(text)


def test_ranks_are_named_in_runs():
    assert name_ranks([3]) == "rank 3"
    assert name_ranks([1, 0]) == "ranks 0, 1"
    assert name_ranks(set(range(1024)) - {512, 1021}) == "ranks 0-511, 513-1020, 1022, 1023"
    assert who_gave_what("abaaa") == "\n  ranks 0, 2-4: a\n  rank 1: b"


STEP = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}
PMI = {"PMI_RANK": "1", "PMI_SIZE": "2"}
TORCH = {"RANK": "1", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "hvdlib-1"}
HVDRUN = TORCH | {"HVDLIB_RANK": "1", "HVDLIB_SIZE": "2", "HVDLIB_RUN_ID": "hvdlib-1"}


@pytest.mark.parametrize(
    ("env", "launchers"),
    [
        ({"RANK": "1", "WORLD_SIZE": "2", "SLURM_PROCID": "0", "HVDLIB_RANK": ""}, []),
        ({"HVDLIB_RANK": "1", "HVDLIB_SIZE": "2"} | PMI, [Launcher.HVDRUN, Launcher.PMI]),
        (
            {"TORCHELASTIC_RUN_ID": "a", "RANK": "1", "WORLD_SIZE": "2"} | STEP,
            [Launcher.TORCHRUN, Launcher.SRUN],
        ),
        (
            {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", "PMIX_RANK": "1"},
            [Launcher.OPEN_MPI, Launcher.PMIX],
        ),
        (STEP | PMI, [Launcher.SRUN]),
        (STEP | PMI | {"MPI_LOCALNRANKS": "2"}, [Launcher.PMI, Launcher.SRUN]),
        (STEP | PMI | {"SLURM_STEP_NUM_TASKS": "1"}, [Launcher.PMI, Launcher.SRUN]),
    ],
    ids=["none", "hvdrun", "torchrun", "Open MPI", "srun", "mpirun in a step", "in a shell's step"],
)
def test_the_innermost_launcher_comes_first(env, launchers):
    assert find_launchers(env) == launchers
    assert not launchers or launchers[0].rank_and_size(env) == (1, 2)
    assert find_launchers(without_identity(env)) == []


@pytest.mark.parametrize(
    ("env", "launchers"),
    [
        (HVDRUN | STEP, [Launcher.HVDRUN, Launcher.SRUN]),
        (TORCH | PMI, [Launcher.PMI]),
        (HVDRUN | {"TORCHELASTIC_RUN_ID": "none"}, [Launcher.TORCHRUN, Launcher.HVDRUN]),
        (HVDRUN | PMI, [Launcher.PMI, Launcher.HVDRUN]),
        (HVDRUN | {"PMI_RANK": "0", "PMI_SIZE": "1"}, [Launcher.HVDRUN, Launcher.PMI]),
    ],
    ids=["in a step", "through mpirun", "around torchrun", "around mpirun", "around one of one"],
)
def test_hvdrun_is_told_from_the_launchers_that_it_imitates_or_starts(env, launchers):
    assert find_launchers(env) == launchers
    assert without_identity(env) == {}


def test_a_master_that_comes_with_a_rank_is_not_the_users():
    master = {"MASTER_ADDR": "node1", "MASTER_PORT": "29500"}
    assert without_identity(master) == master
    assert without_identity(master | {"RANK": "0", "GROUP_RANK": "0"}) == {}


def test_a_child_keeps_the_users_settings():
    settings = dict.fromkeys(["OMPI_MCA_btl", "PMIX_MCA_gds", "HVDLIB_BACKEND", "SLURM_JOB_ID"], "")
    assert without_identity(settings | STEP | {"HVDLIB_SECRET": "a"}) == settings


def test_the_launcher_beside_python_wins(tmp_path, monkeypatch):
    for program in ("environment/mpiexec", "system/mpirun"):
        (tmp_path / program).parent.mkdir()
        (tmp_path / program).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "system"))
    assert find_mpirun(f"{tmp_path}/environment/python") == f"{tmp_path}/environment/mpiexec"
    assert find_mpirun(f"{tmp_path}/other/python") == f"{tmp_path}/system/mpirun"


def test_frames_may_arrive_in_any_pieces():
    frames = [({"a": 1}, b""), (None, b"body"), ([], b"x")]
    data = b"".join(framing.pack(*frame) for frame in frames)
    for size in range(1, len(data) + 1):
        buffer = framing.FrameBuffer(4)
        pieces = [data[start : start + size] for start in range(0, len(data), size)]
        assert [frame for piece in pieces for frame in buffer.feed(piece)] == frames


def test_a_frame_past_the_limit_is_refused_from_its_header():
    with pytest.raises(ConnectionError, match="the limit is 4"):
        framing.FrameBuffer(4).feed(framing.pack(None, b"12345")[:-5])


def test_a_tree_ends_with_its_orphans_and_other_sessions():
    sleeper = "sh -c 'echo $$; exec sleep 600'"
    script = f"({sleeper} &); setsid {sleeper} & wait"
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, process_group=0) as root:
        others = [pidfd_open(int(root.stdout.readline())) for _ in range(2)]
        kill_tree([root.pid])
    assert root.returncode == -signal.SIGKILL
    for descriptor in others:
        assert select.select([descriptor], [], [], 60)[0]
        os.close(descriptor)
