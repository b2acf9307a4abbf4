"""hvdbench end to end. Faults come from a sitecustomize module that wraps hvdlib in the ranks."""

import os
import re
import select
import shutil
import signal
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.ranks(1)

BIN = Path(sys.executable).parent
HVDBENCH = [str(BIN / "hvdbench"), "--repeats", "2"]
ONLY_SHM = ["--backends", "shm", "--peers", "none"]
PATIENCE = 120
ROW = re.compile(r"^ *(\d+ \w*B)  (\S.*?)  +(\S.*)$", re.MULTILINE)
WRAPPER = """
import os, signal, sys
if any(argument.endswith(("_worker.py", "hvdbench")) for argument in sys.argv[:1]):
    import hvdlib, numpy
    real = hvdlib.allreduce_
    def wrapped(array, **options):
        real(array, **options)
        if hvdlib.rank() == 1:
{}
    hvdlib.allreduce_ = wrapped
"""


@pytest.fixture
def on_rank_one(tmp_path):
    """An environment in which rank 1 runs some statements after each allreduce."""

    def environment(statements):
        body = textwrap.indent(statements, " " * 12)
        (tmp_path / "sitecustomize.py").write_text(WRAPPER.format(body))
        return os.environ | {"PYTHONPATH": str(tmp_path), "TMPDIR": str(tmp_path)}

    return environment


def mpirun():
    path = os.pathsep.join([str(BIN), *os.get_exec_path()])
    command = [shutil.which("mpirun", path=path)]
    if "Open MPI" in subprocess.check_output([*command, "--version"], text=True):
        command += ["--allow-run-as-root", "--oversubscribe"]
    return [*command, "-np", "2"]


def run(*arguments, launcher=(), env=None):
    result = subprocess.run(
        [*launcher, *HVDBENCH, *arguments],
        input="",
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        env=env,
    )
    print(result.stdout, result.stderr)
    result.rows = ROW.findall(result.stdout.replace("[0]<stdout>:", ""))
    return result


def wrong(row):
    return int(row[2].split()[3])


def test_the_matrix_has_a_checked_row_for_every_cell_and_contender():
    result = run("--ranks", "3", "--dtypes", "float32,int8", "--sizes", "7,100k")
    assert result.returncode == 0
    names = [name for _, name, _ in result.rows[:3]]
    assert names[:2] == ["hvdlib shm", "hvdlib mpi"]
    assert names[2].startswith("mpi4py ")
    sizes = ["8 B", "100 KiB", "7 B", "100 KiB"]
    assert [row[:2] for row in result.rows] == [(size, name) for size in sizes for name in names]
    assert {wrong(row) for row in result.rows} == {0}
    assert re.findall(r"sum, (\w+), 3 ranks", result.stdout) == ["float32", "int8"]


def test_dtypes_that_a_peer_may_lack():
    result = run("--backends", "shm", "--dtypes", "half,bf16,complex64", "--sizes", "64")
    assert result.returncode == 0
    assert [wrong(row) for row in result.rows if row[1] == "hvdlib shm"] == [0, 0, 0]


def test_missing_peers_are_shown_and_do_not_fail_the_run(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    places = [str(tmp_path / "bare"), str(tmp_path / "absent")]
    result = run("--backends", "shm", "--ranks", "1", "--sizes", "8", "--mpi-env", *places)
    assert result.returncode == 0
    _, _, bare, absent = result.rows
    assert bare[2].startswith("missing: No module named 'mpi4py'")
    assert absent[2] == f"missing: no Python environment at {places[1]}"


def test_wrong_results_crashes_and_hangs_are_reported_and_the_rest_goes_on(on_rank_one):
    faults = """
if array.size == 1: print("last words"); os._exit(3)
if array.size == 2: os.kill(os.getpid(), signal.SIGSTOP)
if array.size == 30000: array[-3:] = 0
"""
    sizes = ["--sizes", "4,8,120000,128k"]
    result = run(*ONLY_SHM, *sizes, "--timeout", "4", env=on_rank_one(faults))
    crashed, hung, corrupt, healthy = result.rows
    assert (crashed[2], hung[2]) == ("FAILED: crashed", "FAILED: hung for 4 s")
    assert "| [1]<stdout>:last words" in result.stdout
    assert (wrong(corrupt), wrong(healthy)) == (3, 0)
    assert result.returncode == 1
    assert "3 of 4 rows" in result.stderr


def test_extra_memory_counts_a_passing_copy_and_not_the_array(on_rank_one):
    env = on_rank_one("if array.nbytes == 48 << 20: array.copy()")
    result = run(*ONLY_SHM, "--sizes", "48M,96M", env=env)
    copying, plain = (float(row[2].split()[-1]) for row in result.rows)
    assert plain <= 32
    assert 44 <= copying <= 48 + 32


def test_under_mpirun_the_launched_ranks_print_one_table():
    result = run("--sizes", "8,64k", launcher=mpirun())
    assert result.returncode == 0
    assert [wrong(row) for row in result.rows] == [0] * 6
    assert result.stdout.count("2 ranks, placed by mpirun") == 1


def test_under_mpirun_an_error_names_its_cell_and_ends_the_run(on_rank_one):
    result = run(*ONLY_SHM, "--sizes", "8", launcher=mpirun(), env=on_rank_one("1 / 0"))
    assert result.returncode != 0
    assert "hvdlib shm, 2 x float32, rank 1: crashed" in result.stderr


def test_under_mpirun_another_rank_count_is_refused():
    result = run("--ranks", "3", launcher=mpirun())
    assert result.returncode != 0
    assert result.stderr.count("--ranks differs from mpirun's 2") == 1


def test_under_hvdrun_its_rank_count_is_used():
    result = run(*ONLY_SHM, "--sizes", "8", launcher=[BIN / "hvdrun", "-np", "3"])
    assert (result.returncode, [wrong(row) for row in result.rows]) == (0, [0])
    assert "float32, 3 ranks" in result.stdout


@pytest.mark.parametrize(
    ("number", "backend"), [(signal.SIGTERM, "shm"), (signal.SIGKILL, "mpi")], ids=["term", "kill"]
)
def test_busy_ranks_end_with_hvdbench(on_rank_one, tmp_path, number, backend):
    os.mkfifo(fifo := tmp_path / "fifo")
    env = on_rank_one(f"os.write(os.open({str(fifo)!r}, os.O_WRONLY), b'!'); signal.pause()")
    command = [*HVDBENCH, "--backends", backend, "--peers", "none", "--sizes", "8"]
    with (
        open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as rank,
        subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as bench,
    ):
        select.select([rank], [], [], PATIENCE)
        bench.send_signal(number)
        assert rank.read(1) == b"!"
        assert select.select([rank], [], [], PATIENCE)[0]
        assert rank.read(1) == b""
    assert bench.returncode != 0
