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
    options.setdefault("input", "")
    return subprocess.run(
        [HVDRUN, *arguments], capture_output=True, text=True, timeout=PATIENCE, **options
    )


class Job:
    """A running hvdrun, whose ranks announce the pids to watch on their first line."""

    def __init__(self, size, command, **options):
        self.size = size
        self.pidfds = []
        self.process = subprocess.Popen(
            [HVDRUN, "-np", str(size), *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            **options,
        )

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
        self.pidfds = [os.pidfd_open(pid) for pid in pids]
        return pids

    def finish(self):
        stdout, stderr = self.process.communicate(timeout=PATIENCE)
        for pidfd in self.pidfds:
            assert select.select([pidfd], [], [], PATIENCE)[0], "a process outlived hvdrun"
        return self.process.returncode, stdout.decode(), stderr.decode()

    def close(self):
        with self.process:
            self.process.kill()
        for pidfd in self.pidfds:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            os.close(pidfd)


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            contextlib.closing(Job(*args, **options))
        )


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
    assert result.stderr.startswith("hvdrun: cannot start rank ")
    assert result.stderr.endswith("Too many open files\n")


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
