"""Finding and ending a process tree.

Run as a script, this file is the *reaper*, so it imports nothing of hvdlib's. The reaper leads the
process group that a launcher's children start in, and reads their pids from a pipe that only the
launcher holds. The kernel closes that pipe however the launcher ends, and the reaper kills them.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    is_zombie: bool
    is_exiting: bool  # The kernel may take seconds to free the memory of such a process.
    cpu_ticks: int  # Its own, and those of the children that it has waited for.
    caught_signals: int  # A bit for each, from signal 1 up.


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:  # The process has gone.
        return b""


def find_process(pid: int) -> Process | None:
    if not (text := _read(pid, "stat")):
        return None
    state, *rest = text.rpartition(b")")[2].split()
    field = dict(enumerate(map(int, rest), 4))  # As proc_pid_stat(5) numbers them.
    ticks = sum(field[number] for number in range(14, 18))
    is_exiting = bool(field[9] & 0x4)  # PF_EXITING
    return Process(pid, field[4], field[5], state == b"Z", is_exiting, ticks, field[34])


def all_processes() -> Iterator[Process]:
    return filter(None, map(find_process, map(int, filter(str.isdigit, os.listdir("/proc")))))


def process_tree(roots: Iterable[int], *, with_groups: bool = False) -> set[int]:
    """The roots and their descendants, and perhaps the process groups that any of them leads."""
    found = set(roots)
    table = list(all_processes()) if found else []
    while more := {
        each.pid
        for each in table
        if each.pid not in found and (each.parent in found or (with_groups and each.group in found))
    }:
        found |= more
    return found


def send_signal(target: int, number: int) -> None:
    """To a process, or to a group if `target` is negative. It may have gone."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(target, number)


def kill_tree(roots: Collection[int]) -> None:
    """Kills the roots, their descendants and their groups, but never the caller.

    The group alone would not do: wrappers such as timeout(1) move to one of their own. The roots
    must be unreaped, so that their pids have not been given to others.
    """
    # Stop everything first: a killed parent's children can no longer be traced to it.
    stopped = {os.getpid()}
    while running := process_tree(roots, with_groups=True) - stopped:
        for pid in running:
            send_signal(pid, signal.SIGSTOP)
        stopped |= running
    for pid in stopped - {os.getpid()}:
        send_signal(pid, signal.SIGKILL)


class Reaper:
    """A launcher's handle on its children, which must stay unreaped until `kill_all` returns."""

    def __init__(self) -> None:
        self._children: list[int] = []
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            preexec_fn=self._detach,
        )

    @staticmethod
    def _detach() -> None:
        os.setpgid(0, 0)
        # Signals passed on to the children reach the reaper too. The mask survives exec.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())

    def register_self(self) -> None:
        """A new child calls this between fork and exec, so the reaper knows it from the start."""
        assert self._process.stdin is not None
        os.setpgid(0, self._process.pid)
        self._process.stdin.write(b"%d\n" % os.getpid())

    def add(self, pid: int) -> None:
        self._children.append(pid)

    def signal_all(self, number: int) -> None:
        """Signals the children and theirs, as a terminal signals its foreground group."""
        if self._process.returncode is None:
            for group in self._groups():
                send_signal(-group, number)

    def find_catchers(self, number: int) -> set[int]:
        """Those that `signal_all` reaches and that have a handler for this signal.

        A fork of such a process, as in a pool, has only inherited the handler, and may never end.
        """
        parents = {
            each.pid: each.parent
            for each in self._living(all_processes())
            if each.caught_signals >> (number - 1) & 1
        }
        return {
            pid
            for pid, parent in parents.items()
            if parent not in parents or _read(pid, "cmdline") != _read(parent, "cmdline")
        }

    def has_any(self, pids: Collection[int]) -> bool:
        """Whether `signal_all` would still reach one of these."""
        return any(self._living(filter(None, map(find_process, pids))))

    def kill_all(self) -> None:
        if self._process.returncode is None:
            # The reaper goes first. Were this process killed halfway through, as mpirun kills an
            # agent, the reaper could no longer trace the children of those already dead.
            assert self._process.stdin is not None
            self._process.stdin.close()
            send_signal(self._process.pid, signal.SIGCONT)
            os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
            kill_tree(self._groups())  # In case the reaper itself was killed.
            self._process.wait()

    def _groups(self) -> list[int]:
        """A group named after a child exists only if that child has left the reaper's."""
        return [self._process.pid, *self._children]

    def _living(self, processes: Iterable[Process]) -> Iterator[Process]:
        groups = set(self._groups())
        return (each for each in processes if each.group in groups and not each.is_zombie)


if __name__ == "__main__":
    kill_tree([os.getpid(), *map(int, sys.stdin)])
    os.killpg(0, signal.SIGKILL)  # For one that was forked while its parent was being stopped.
