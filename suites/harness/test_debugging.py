"""pdb on a rank, through a real terminal, and the ranks' uncaptured output."""

import contextlib
import os
import pty
import re
import select
import time

import pytest

from harness.conftest import PATIENCE, read_junit
from harness.plugins import folder

pytestmark = pytest.mark.ranks(1)


class Terminal:
    def __init__(self, project, *args, np):
        self._descriptor, follower = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), follower)
        self._project, self._unread = project, ""
        command = project.command(*args, np=np)
        self.process = project.launch.command(command, os.environ, **streams).process
        os.close(follower)

    def expect(self, text):
        """Return what came before it."""
        deadline = time.monotonic() + PATIENCE
        while not (found := re.search(text, self._unread)):
            ready = select.select([self._descriptor], [], [], max(0, deadline - time.monotonic()))
            data = b""
            with contextlib.suppress(OSError):
                data = os.read(self._descriptor, 4096) if ready[0] else b""
            assert data, f"no {text!r} in:\n{self._unread}"
            self._unread += data.decode(errors="replace").replace("\r", "")
        before, self._unread = self._unread[: found.end()], self._unread[found.end() :]
        return before

    def prompt(self):
        """Return whose it is, and what came before it."""
        text = self.expect(r"\[rank \d\] \(Pdb\) ")
        return int(text[-9]), text

    def type(self, line):
        os.write(self._descriptor, f"{line}\n".encode())

    def finish(self):
        self.expect(r" in [\d.]+s")
        self.process.wait(PATIENCE)
        os.close(self._descriptor)
        return {name: result.outcome for name, result in read_junit(self._project.junit).items()}


def test_breakpoint_stops_one_rank_and_holds_the_timeout(project, np):
    project.write(
        """
        import pytest, mpi4py.MPI

        @pytest.mark.ranks(3, timeout=4)
        def test_sum(world):
            comm, part = world.comm, 10 * world.rank
            if world.rank == 1:
                breakpoint()
            print("stepped over", part)
            assert comm.allreduce(part) == 35
        """
    )
    terminal = Terminal(project, np=np)
    rank, text = terminal.prompt()
    assert rank == 1
    assert "test_it.py(8)test_sum()" in text or "test_it.py(7)test_sum()" in text
    time.sleep(4.5)  # The time that a user takes, which is beyond the limit.
    terminal.type("!part += 5")
    terminal.prompt()
    terminal.type("until 9")
    assert "stepped over 15\n" in terminal.prompt()[1]
    terminal.type("continue")
    assert terminal.finish() == {"test_sum": "passed"}


def test_ranks_take_turns_and_step_over_a_collective(project):
    project.write(
        """
        import pytest

        @pytest.mark.ranks(2)
        def test_both(world):
            breakpoint()
            total = world.comm.allreduce(world.rank + 1)
            assert total == 3
        """
    )
    terminal = Terminal(project, np=None)
    first, _ = terminal.prompt()
    terminal.type("until 7")
    assert terminal.prompt()[0] == 1 - first
    terminal.type("continue")
    assert terminal.prompt()[0] == first
    terminal.type("p total * 111")
    assert "333\n" in terminal.prompt()[1]
    terminal.type("continue")
    assert terminal.finish() == {"test_both": "passed"}


def test_trace_option_stops_each_rank_at_the_start(project, np):
    project.write(
        """
        import pytest

        @pytest.mark.ranks(2)
        def test_traced(world):
            assert world.rank < 2
        """
    )
    terminal, stopped = Terminal(project, "--trace", np=np), []
    for _ in range(2):
        rank, text = terminal.prompt()
        stopped.append((rank, "-> assert world.rank < 2" in text))
        terminal.type("continue")
    assert sorted(stopped) == [(0, True), (1, True)]
    assert terminal.finish() == {"test_traced": "passed"}


def test_pdb_option_stops_at_the_cause_and_quit_ends_the_run(project, np):
    project.write(
        """
        import pytest

        @pytest.mark.ranks(3)
        @pytest.mark.parametrize("culprit", [2, 0, 1])
        def test_fails(world, culprit):
            comm, secret = world.comm, 1000 + world.rank
            assert world.rank != culprit, "the cause"
            comm.Barrier()
        """
    )
    terminal = Terminal(project, "--pdb", np=np)
    for culprit, command in ((2, "continue"), (0, "quit")):
        rank, text = terminal.prompt()
        assert (rank, "AssertionError: the cause" in text) == (culprit, True)
        terminal.type("p secret")
        assert f"{1000 + culprit}\n" in terminal.prompt()[1]
        terminal.type(command)
    assert terminal.finish() == {"test_fails[2]": "failed"}
    assert terminal.process.returncode != 0


def test_a_deadlock_is_debugged_in_the_programs_frame_past_pytest_timeout(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(folder("pytest-timeout")), prepend=os.pathsep)
    project.write(
        """
        import pytest, mpi4py.MPI

        @pytest.mark.ranks(2)
        @pytest.mark.timeout(4)
        def test_stuck(world):
            comm, tag = world.comm, 77
            comm.send("hello", 0) if world.rank else comm.recv(tag=tag)
            world.barrier()
        """
    )
    terminal = Terminal(project, "--pdb", np=None)
    rank, text = terminal.prompt()
    assert (rank, "test_it.py(7)test_stuck()" in text) == (0, True)
    time.sleep(5.5)  # The time that a user takes, which is beyond the limit.
    terminal.type("continue")
    assert terminal.finish() == {"test_stuck": "failed"}
    assert "Timeout" not in read_junit(project.junit)["test_stuck"].text


def test_a_breakpoint_without_input_fails_at_once(project, np):
    project.write(
        """
        import pytest

        @pytest.mark.ranks(3, timeout=0)
        def test_forgotten(world):
            if world.rank == 1:
                breakpoint()
            world.barrier()
        """
    )
    run = project.run(np=np)
    assert run.status != 0
    assert "the debugger is at the end of its input" in run.out


def test_uncaptured_output_and_live_logs_name_their_ranks(project, np):
    project.write(
        """
        import logging, os, subprocess, sys
        import pytest

        @pytest.mark.ranks(3)
        def test_talks(world):
            print(f"printed by {world.rank}\\nin two lines")
            print(f"warned by {world.rank}", file=sys.stderr)
            subprocess.run(["echo", f"child of {world.rank}"])
            logging.info("logged by %d", world.rank)
            logging.debug("too fine")
            os.write(1, f"last words of {world.rank}".encode())
        """
    )
    run = project.run("-s", "--log-cli-level=INFO", "--log-cli-format=%(message)s", np=np)
    for rank in range(3):
        for words in ("printed by", "warned by", "child of", "logged by", "last words of"):
            assert run.out.count(f"[rank {rank}] {words} {rank}") == 1
        assert f"[rank {rank}] in two lines\n" in run.out
    assert "too fine" not in run.out
    captured = project.run("--log-cli-level=INFO", np=np)
    assert re.search(r"\[rank 2\] INFO .* logged by 2\n", captured.out)
    assert "printed by" not in captured.out
