"""Finds a job's processes, and kills them if the launcher cannot.

The guardian is this file run as a script, so it imports only the standard library. It leads the
process group that the ranks start in, and reads their pids from a pipe that only the launcher
holds. The kernel closes that pipe however the launcher ends, and the guardian then kills the job.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Collection, Iterator


def _stat(pid: int) -> list[bytes]:
    """The fields of proc_pid_stat(5) from the state on; none if the process has gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return stat.read().rpartition(b")")[2].split()
    except OSError:
        return []


def _processes() -> Iterator[tuple[int, int, int]]:
    """The pid, parent and process group of every visible process."""
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if fields := _stat(pid):
            yield pid, int(fields[1]), int(fields[2])


def _members(group: int, ranks: Collection[int]) -> set[int]:
    """The ranks, their groups, and the descendants of those.

    The group alone is not enough: wrappers such as timeout(1) move to one of their own.
    """
    table = list(_processes())
    members = {group, *ranks}
    while found := {
        pid
        for pid, parent, leader in table
        if pid not in members and (parent in members or leader in members)
    }:
        members |= found
    return members


def _catches(pid: int, number: int) -> bool:
    """Whether the process is alive, and has a handler for the signal."""
    fields = _stat(pid)
    return bool(fields) and fields[0] != b"Z" and bool(int(fields[31]) >> (number - 1) & 1)


def _command(pid: int) -> bytes:
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as command:
            return command.read()
    except OSError:
        return b""


def is_exiting(pid: int) -> bool:
    """The kernel may take seconds to free the memory of such a process."""
    fields = _stat(pid)
    return bool(fields) and bool(int(fields[6]) & 0x4)  # PF_EXITING


def _send(target: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(target, number)


def _kill_job(group: int, ranks: Collection[int]) -> None:
    # Stop everything first: a killed parent's children can no longer be traced to the job.
    stopped = {group}
    while running := _members(group, ranks) - stopped:
        for pid in running:
            _send(pid, signal.SIGSTOP)
        stopped |= running
    for pid in stopped - {group}:
        _send(pid, signal.SIGKILL)
    _send(-group, signal.SIGKILL)


class Guardian:
    """The launcher's handle on a job's processes.

    Ranks must stay unreaped until `kill_job` returns, so that their pids are not given to others.
    """

    def __init__(self) -> None:
        self._ranks: list[int] = []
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
        # Signals passed on to the job reach the guardian too. The mask survives exec.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())

    def enlist(self) -> None:
        """Join the job. A new rank calls this between fork and exec, so none is ever unguarded."""
        assert self._process.stdin is not None
        os.setpgid(0, self._process.pid)
        self._process.stdin.write(b"%d\n" % os.getpid())

    def add(self, pid: int) -> None:
        self._ranks.append(pid)

    def signal_job(self, number: int) -> None:
        """Signal the ranks and their children, as a terminal signals its foreground job."""
        if self._process.returncode is None:
            # A group named after a rank exists only if that rank has left ours.
            for group in (self._process.pid, *self._ranks):
                _send(-group, number)

    def find_catchers(self, number: int) -> set[int]:
        """Those that `signal_job` reaches and that have a handler for this signal.

        A fork of such a process, as in a pool, has only inherited the handler, and may never end.
        """
        groups = {self._process.pid, *self._ranks}
        parents = {
            pid: parent
            for pid, parent, group in _processes()
            if group in groups and _catches(pid, number)
        }
        return {
            pid
            for pid, parent in parents.items()
            if parent not in parents or _command(pid) != _command(parent)
        }

    def has_any(self, pids: Collection[int]) -> bool:
        """Whether one of these is still a living process of the job."""
        groups = {self._process.pid, *self._ranks}
        return any(f and f[0] != b"Z" and int(f[2]) in groups for f in map(_stat, pids))

    def kill_job(self) -> None:
        if self._process.returncode is None:
            # The guardian goes first. Were this process killed halfway through, as mpirun kills an
            # agent, the guardian could no longer trace the children of those already dead.
            assert self._process.stdin is not None
            self._process.stdin.close()
            _send(self._process.pid, signal.SIGCONT)
            os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
            _kill_job(self._process.pid, self._ranks)  # In case the guardian itself was killed.
            self._process.wait()


if __name__ == "__main__":
    _kill_job(os.getpid(), [int(line) for line in sys.stdin])
