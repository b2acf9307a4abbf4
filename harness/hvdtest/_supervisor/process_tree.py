"""Parents and children of a rank's processes.

    launcher -> launched process -> supervisor -> worker

Launchers end a job by sending SIGKILL to each rank's process group, which would leave a supervisor
in that group no time to clean up. So the launched process only waits and forwards signals, the
supervisor has a process group of its own, and the worker rejoins that of the launched process.
"""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import time
import warnings
from typing import NoReturn

from _hvdbase.processes import all_processes, kill_tree

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_CONTROLLER_TIMEOUT = 30.0
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def fork() -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings():
        # About native threads, such as a BLAS pool. Callers have checked for Python's and MPI's.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def wait_for_supervisor(supervisor: int, launcher: int, controller: int | None) -> NoReturn:
    """Pass signals on to the supervisor, and exit when it does or the launcher is gone."""
    signals = signal_pipe()
    # Only a wake-up: it also comes when the launcher merely ends the thread that started us.
    signal_on_parent_death(signal.SIGCHLD)
    while not (ended := os.waitpid(supervisor, os.WNOHANG))[0]:
        if os.getppid() != launcher:
            os._exit(1)
        if (number := os.read(signals, 1)[0]) in _STOP_SIGNALS:
            os.kill(supervisor, number)
    # The controller has written its report, but has yet to exit.
    deadline = time.monotonic() + _CONTROLLER_TIMEOUT
    while controller and not os.waitpid(controller, os.WNOHANG)[0] and time.monotonic() < deadline:
        time.sleep(0.01)
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else 1)


def signal_pipe() -> int:
    """From now on SIGCHLD and the signals that stop a job only write their number to this pipe."""
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, *_STOP_SIGNALS):
        signal.signal(number, lambda *_: None)
    return signals


def signal_on_parent_death(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants() -> None:
    """After `adopt_orphans`, that includes daemons, whose parents are gone."""
    while children := [each.pid for each in all_processes() if each.parent == os.getpid()]:
        kill_tree(children)
        for child in children:
            os.waitpid(child, 0)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
