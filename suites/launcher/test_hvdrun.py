"""hvdrun as a user meets it: real processes, real signals."""

import contextlib
import json
import os
import resource
import select
import signal
import subprocess
import sys
import textwrap
import time
from importlib.metadata import version
from pathlib import Path

import pytest

from _hvdbase.syscalls import pidfd_open, pidfd_send_signal
from hvdlib._bootstrap.host import cpu_quota
from jobs.job import Job, run_job

pytestmark = pytest.mark.ranks(1)

HVDRUN = str(Path(sys.executable).with_name("hvdrun"))
PATIENCE = 60
PRELUDE = """
import os, signal, subprocess, sys
rank = int(os.environ["HVDLIB_RANK"])
def idle():
    while True:
        signal.pause()
"""


def python(source):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]


def hvdrun(*arguments, **options):
    return run_job([HVDRUN, *arguments], timeout=PATIENCE, **options)


class WatchedJob(Job):
    """A running hvdrun, whose ranks announce the pids to watch on their first line."""

    def __init__(self, size, command, **options):
        words = [HVDRUN, "-np", str(size), *command]
        super().__init__(".", [(words, None)], piped=True, bufsize=0, **options)
        self.size = size
        self.pidfds = []

    def read_until(self, end=b"\n"):
        text = b""
        while not text.endswith(end):
            assert select.select([self.process.stdout], [], [], PATIENCE)[0], text
            byte = self.process.stdout.read(1)
            assert byte, text
            text += byte
        return text.decode()

    def watch(self):
        lines = sorted(self.read_until() for _ in range(self.size))
        pids = [int(pid) for line in lines for pid in line.partition(":")[2].split()]
        self.pidfds = [pidfd_open(pid) for pid in pids]
        return pids

    def finish(self):
        stdout, stderr = self.process.communicate(timeout=PATIENCE)
        for pidfd in self.pidfds:
            assert select.select([pidfd], [], [], PATIENCE)[0], "a process outlived hvdrun"
        return self.process.returncode, stdout.decode(), stderr.decode()

    def close(self):
        self.process.kill()
        super().close()
        for pidfd in self.pidfds:
            with contextlib.suppress(ProcessLookupError):
                pidfd_send_signal(pidfd, signal.SIGKILL)
            os.close(pidfd)


@pytest.fixture
def start(launch):
    return lambda *args, **options: launch.add(WatchedJob(*args, **options))


def test_ranks_learn_their_place_and_a_fresh_secret():
    outer = {"HVDLIB_OWNER": "1", "HVDLIB_RANKS": "4", "HVDLIB_SECRET": "old", "HVDLIB_X": "kept"}
    command = python("""
        import json
        print(json.dumps({k: v for k, v in os.environ.items() if k.startswith(("HVD", "HORO"))}))
    """)
    secrets = set()
    for size in (1, 3):
        lines = hvdrun("-np", str(size), *command, env=os.environ | outer).stdout.splitlines()
        assert len(lines) == size
        for rank, line in enumerate(sorted(lines)):
            seen = json.loads(line.removeprefix(f"[{rank}]<stdout>:"))
            for scope in ("HVDLIB", "HOROVOD", "HOROVOD_LOCAL"):
                assert (seen[f"{scope}_RANK"], seen[f"{scope}_SIZE"]) == (str(rank), str(size))
            assert (seen["HOROVOD_CROSS_RANK"], seen["HOROVOD_CROSS_SIZE"]) == ("0", "1")
            assert seen.keys() & outer.keys() == {"HVDLIB_SECRET", "HVDLIB_X"}
            secrets.add(seen["HVDLIB_SECRET"])
    assert [len(secret) for secret in secrets] == [64, 64]


@pytest.mark.parametrize("flags", [["-np", " 1 "], ["-np=01"], ["--num-proc", "+1", "--"]])
def test_arguments_reach_the_command_intact(flags):
    arguments = ["-np", "7", "--version", "--", "two words", "", "$HOME'*"]
    result = hvdrun(*flags, *python("print(sys.argv[1:])"), *arguments)
    assert (result.returncode, result.stdout) == (0, f"[0]<stdout>:{arguments}\n")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-np", "0", "true"], 2, "1 or more, got '0'"),
        (["-np", "-2", "true"], 2, "1 or more, got '-2'"),
        (["-np", "python", "train.py"], 2, "whole number of ranks, 1 or more, got 'python'"),
        (["true"], 2, "required: -np"),
        (["-np", "2"], 2, "no command to run"),
        (["-np", "2", "no-such-program"], 127, "'no-such-program': command not found"),
        (["-np", "2", "train.py"], 127, "try: python train.py"),
        (["-np", "2", "python train.py"], 127, "without quotes"),
        (["-np", "2", os.devnull], 126, "Permission denied"),
    ],
)
def test_bad_command_lines_are_explained(arguments, status, message):
    result = hvdrun(*arguments)
    assert result.returncode == status
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_running_out_of_descriptors_is_explained():
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))

    result = hvdrun("-np", "100", "sleep", "600", preexec_fn=limit)
    assert result.returncode == 1
    assert result.stderr.startswith("hvdrun: cannot start the job: hvdrun -np 100 needs ")
    assert result.stderr.endswith("the hard limit is 32 (ulimit -Hn)\n")


def test_version_through_the_module(tmp_path):
    command = [sys.executable, "-m", "hvdlib._launcher", "--version"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=PATIENCE)
    assert printed == version("hvdlib") + "\n"


def test_lines_stay_whole_and_in_order():
    source = """
        for i in range(2000):
            os.write(1 + i % 2, b"%d %s\\n" % (i, b"x" * 100))
        os.write(1, b"unfinished")
    """
    result = hvdrun("-np", "3", *python(source))
    for name, text, first in (("stdout", result.stdout, 0), ("stderr", result.stderr, 1)):
        expected = [f"{i} {'x' * 100}" for i in range(first, 2000, 2)]
        expected += ["unfinished"] if name == "stdout" else []
        lines = text.splitlines()
        assert len(lines) == 3 * len(expected)
        for rank in range(3):
            prefix = f"[{rank}]<{name}>:"
            assert [x.removeprefix(prefix) for x in lines if x.startswith(prefix)] == expected


def test_bytes_and_carriage_returns_pass_through(start):
    job = start(1, python(r"os.write(1, b'\xff\r\n\n1%\r2%\n')"))
    stdout, _ = job.process.communicate(timeout=PATIENCE)
    assert stdout == b"@\xff\r\n@\n@1%\r@2%\n".replace(b"@", b"[0]<stdout>:")


def test_an_unfinished_line_appears_and_is_continued(start):
    source = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        print("loading...", end="")
        signal.sigwait([signal.SIGUSR1])
        print(" done")
    """
    job = start(1, python(source))
    assert job.read_until(b"...") == "[0]<stdout>:loading..."
    job.process.send_signal(signal.SIGUSR1)
    assert job.finish() == (0, " done\n", "")


def test_only_rank_zero_reads_the_input():
    result = hvdrun("-np", "2", "cat", input="hello\n")
    assert (result.returncode, result.stdout) == (0, "[0]<stdout>:hello\n")


def test_a_closed_output_ends_the_job(start):
    job = start(2, ["yes"])
    job.read_until()
    job.process.stdout.close()
    assert job.process.wait(PATIENCE) == 128 + signal.SIGPIPE


def test_closed_standard_descriptors_do_not_change_the_status():
    script = """ "$0" -np 2 sh -c 'cat && echo out && echo err >&2 && exit 5' <&- >&- 2>&- """
    assert subprocess.run(["sh", "-c", script, HVDRUN], timeout=PATIENCE).returncode == 5


def test_an_interrupted_line_gets_its_prefix_again(start):
    source = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        print(os.getpid())
        for _ in range(2):
            signal.sigwait([signal.SIGUSR1])
            print("ab"[rank], end="")
    """
    job = start(2, python(source))
    first, second = job.watch()
    shown = ""
    for pid, letter in [(first, b"a"), (second, b"b"), (first, b"a\n"), (second, b"b\n")]:
        os.kill(pid, signal.SIGUSR1)
        shown += job.read_until(letter)
    assert shown.splitlines() == ["[0]<stdout>:a", "[1]<stdout>:b"] * 2
    assert job.finish() == (0, "", "")


def test_a_full_disk_is_a_failure():
    command = ["sh", "-c", '"$0" -np 1 echo hello >/dev/full', HVDRUN]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 1
    assert "cannot write the ranks' output: No space left" in result.stderr


# More than a pipe holds, so the rank is still writing after the first write has failed.
CHATTY = """
    for _ in range(300):
        print("x" * 1000)
    print("trained", file=sys.stderr)
"""


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("    raise KeyError('late')", 1)])
def test_a_full_disk_under_the_files_costs_only_the_files(tmp_path, ending, status):
    (tmp_path / "rank.0").mkdir()
    for name in ("stdout", "stderr"):
        (tmp_path / "rank.0" / name).symlink_to("/dev/full")
    result = hvdrun("-np", "1", "--output-filename", tmp_path, *python(CHATTY + ending))
    assert (result.returncode, len(result.stdout.splitlines())) == (status, 300)
    assert "[0]<stderr>:trained" in result.stderr
    assert ("KeyError: 'late'" in result.stderr) == bool(ending)
    assert "No space left on device (--output-filename)" in result.stderr


def test_a_full_stdout_does_not_stop_the_ranks():
    command = ["sh", "-c", '"$@" >/dev/full', "sh", HVDRUN, "-np", "1", *python(CHATTY)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, "[0]<stderr>:trained" in result.stderr) == (1, True)


def test_the_files_outlive_the_reader_of_stdout(start, tmp_path):
    job = start(1, ["--output-filename", tmp_path, *python(CHATTY)])
    job.process.stdout.close()
    assert job.process.wait(PATIENCE) == 0
    assert len((tmp_path / "rank.0/stdout").read_text().splitlines()) == 300


def test_a_reader_that_dies_of_the_signal_does_not_stop_a_checkpoint(start):
    job = start(1, python(SAVING.replace('print("saved")', 'print("x" * 300_000)')))
    (saver,) = job.watch()
    job.process.terminate()
    job.read_until()
    job.process.stdout.close()
    os.kill(saver, signal.SIGUSR1)
    assert job.process.wait(PATIENCE) == 0


@pytest.mark.parametrize("flags", [[], ["--mpi"], ["--min-np", "1"]], ids=str)
def test_each_rank_gets_its_share_of_the_usable_cores(flags):
    def threads(size, cores, **variables):
        env = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"} | variables
        env["PRTE_MCA_rmaps_default_mapping_policy"] = ":oversubscribe"
        source = "import hvdlib, os; hvdlib.init(); print(os.environ['OMP_NUM_THREADS'])"
        result = hvdrun(
            *["-np", str(size), *flags, sys.executable, "-c", source],
            env=env,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        return [line.partition(":")[2] for line in result.stdout.splitlines()]

    cores = sorted(os.sched_getaffinity(0))[: max(1, int(min(2, cpu_quota())))]
    assert threads(1, cores) == [str(len(cores))]
    assert threads(2, cores) == ["1", "1"]
    if not flags:
        assert threads(1, cores[:1]) == ["1"]
        assert threads(2, cores, OMP_NUM_THREADS="7") == ["7", "7"]


def test_survivors_may_report_and_the_rest_are_ended(start):
    source = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        if rank == 2:
            signal.signal(signal.SIGTERM, lambda *_: print("staying"))
        print(os.getpid())
        signal.sigwait([signal.SIGUSR1]) if rank == 0 else idle()
        sys.exit("my peer is gone")
    """
    job = start(4, python(source))
    survivor, victim, _, stopped = job.watch()
    os.kill(stopped, signal.SIGSTOP)
    os.kill(victim, signal.SIGKILL)
    assert select.select([job.pidfds[1]], [], [], PATIENCE)[0]
    os.kill(survivor, signal.SIGUSR1)
    status, stdout, stderr = job.finish()
    assert (status, stdout) == (128 + signal.SIGKILL, "[2]<stdout>:staying\n")
    assert stderr.splitlines() == [
        "[0]<stderr>:my peer is gone",
        "hvdrun: ended ranks 2, 3, which did not exit in time",
        "hvdrun: rank 1 failed first: it was killed by SIGKILL",
    ]


def test_a_rank_that_is_slow_to_die_is_still_the_first_to_fail():
    """As while the kernel frees its memory. Here the main thread exits, and another stays."""
    source = """
        import ctypes, threading
        if rank == 0:
            sys.exit("PeerLostError")
        threading.Thread(target=idle).start()
        ctypes.CDLL(None).pthread_exit(None)
    """
    result = hvdrun("-np", "2", *python(source))
    assert "hvdrun: rank 1 failed first" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_ending_signal_reaches_every_rank_even_a_stopped_one(start, number):
    source = f"""
        signal.pthread_sigmask(signal.SIG_BLOCK, [{int(number)}])
        print(os.getpid())
        sys.exit(signal.Signals(signal.sigwait([{int(number)}])).name)
    """
    job = start(2, python(source), preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    os.kill(job.watch()[1], signal.SIGSTOP)
    job.process.send_signal(number)
    status, _, stderr = job.finish()
    assert status == 128 + number
    assert sorted(stderr.splitlines()) == [
        f"[0]<stderr>:{number.name}",
        f"[1]<stderr>:{number.name}",
        f"hvdrun: the job was interrupted by {number.name}",
    ]


def test_a_second_interrupt_ends_ranks_that_ignored_the_first(start):
    source = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        print(os.getpid())
        print(signal.Signals(signal.sigwait([signal.SIGINT])).name)
        idle()
    """
    job = start(1, python(source))
    job.watch()
    job.process.send_signal(signal.SIGINT)
    assert job.read_until() == "[0]<stdout>:SIGINT\n"
    job.process.send_signal(signal.SIGINT)
    status, _, stderr = job.finish()
    assert status == 128 + signal.SIGINT
    assert "ended rank 0" in stderr


# Each rank saves its work after SIGTERM, for as long as the test wants: until SIGUSR1.
SAVING = """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    def save(*_):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        print("saving")
        signal.sigwait([signal.SIGUSR1])
        print("saved")
        sys.exit()
    signal.signal(signal.SIGTERM, save if rank == 0 else signal.SIG_DFL)
    print(os.getpid())
    idle()
"""


def test_the_sender_of_sigterm_decides_how_long_the_ranks_get(start):
    """These outlast any grace period of hvdrun's own, so they run side by side."""
    wrapper = ["sh", "-c", '"$@"; true', "sh"]
    jobs = {
        "alone": start(1, python(SAVING)),
        "a peer dies of it": start(2, python(SAVING)),
        "a peer dies of it before hvdrun gets it": start(2, python(SAVING)),
        "its wrapper dies of it": start(1, [*wrapper, *python(SAVING)]),
    }
    savers = []
    for name, job in jobs.items():
        saver, *peers = job.watch()
        if "before" in name:
            os.kill(peers[0], signal.SIGTERM)
            assert select.select([job.pidfds[1]], [], [], PATIENCE)[0]
        job.process.terminate()
        assert job.read_until() == "[0]<stdout>:saving\n"
        savers.append(saver)
    assert select.select([job.pidfds[0] for job in jobs.values()], [], [], 11)[0] == []
    for saver, (name, job) in zip(savers, jobs.items(), strict=True):
        os.kill(saver, signal.SIGUSR1)
        assert job.finish()[:2] == (0 if name == "alone" else 143, "[0]<stdout>:saved\n"), name


def test_a_fork_that_only_inherited_the_handler_is_not_waited_for(start):
    source = """
        parent = os.getpid()
        signal.signal(signal.SIGTERM, lambda *_: os.getpid() == parent and sys.exit(143))
        if child := os.fork():
            print(parent, child)
        idle()
    """
    job = start(1, python(source))
    job.watch()
    job.process.terminate()
    assert job.finish()[0] == 143


def test_a_grace_period_limits_it(start):
    job = start(1, ["--grace-period", "0.5", *python(SAVING)])
    job.watch()
    job.process.terminate()
    status, stdout, stderr = job.finish()
    assert (status, "saved" in stdout) == (143, False)
    assert "ended rank 0, which did not exit in time" in stderr


def test_a_hangup_is_ignored_under_nohup(start):
    source = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP, signal.SIGUSR1])
        print(os.getpid())
        print(signal.Signals(signal.sigwait([signal.SIGHUP, signal.SIGUSR1])).name)
    """
    job = start(1, python(source), preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    job.watch()
    job.process.send_signal(signal.SIGHUP)
    job.process.send_signal(signal.SIGUSR1)
    assert job.finish() == (0, "[0]<stdout>:SIGUSR1\n", "")


def test_hvdrun_can_be_suspended_and_resumed(start):
    source = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
        print(os.getpid())
        signal.sigwait([signal.SIGCONT])
    """
    job = start(2, python(source))
    job.watch()
    job.process.send_signal(signal.SIGTSTP)
    assert os.waitid(os.P_PID, job.process.pid, os.WSTOPPED).si_code == os.CLD_STOPPED
    job.process.send_signal(signal.SIGCONT)
    assert job.finish() == (0, "", "")


@pytest.mark.parametrize("wrapper", [[], ["timeout", "600"]], ids=["plain", "own-group"])
def test_nothing_outlives_a_killed_hvdrun(start, wrapper):
    source = """
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        child = subprocess.Popen(["sleep", "600"], start_new_session=rank == 0)
        print(os.getpid(), child.pid)
        idle()
    """
    job = start(2, [*wrapper, *python(source)])
    pids = job.watch()
    assert len(pids) == 4
    os.kill(pids[2], signal.SIGSTOP)
    job.process.kill()
    assert job.finish()[0] == -signal.SIGKILL


def test_a_child_left_behind_is_ended_with_the_job(start):
    source = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
        signal.sigwait([signal.SIGUSR1])
    """
    job = start(1, python(source))
    os.kill(job.watch()[0], signal.SIGUSR1)
    assert job.finish() == (0, "", "")


def test_output_can_be_stamped_and_kept(tmp_path):
    command = ["sh", "-c", "echo out $HOROVOD_RANK; printf err >&2"]
    result = hvdrun("-np", "11", "-prefix-timestamp", "--output-filename", tmp_path / "a", *command)
    stamps = dict(line.split("[")[::-1] for line in result.stdout.splitlines())
    assert stamps.keys() == {f"{rank}]<stdout>:out {rank}" for rank in range(11)}
    assert all(map(time.strptime, stamps.values()))
    assert (tmp_path / "a/rank.03/stdout").read_text() == "out 3\n"
    assert (tmp_path / "a/rank.10/stderr").read_text() == "err"
