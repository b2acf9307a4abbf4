"""The process that watches a worker, and does what a hung or dead worker cannot.

The launcher's process forks and stays behind as the guardian. A crash of the worker is therefore
hidden from the launcher, which would otherwise kill the job before anything was reported. The
guardian tells the controller how the worker ended, fetches its stack without needing its GIL, and
on leaving kills whatever the worker started. It leaves when told to, or if the controller is gone.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from typing import IO, Any, NoReturn

from hvdtest._channel import Connection
from hvdtest._link import DUMP_SIGNAL, Link
from hvdtest._messages import Died, Exit, Hello, Inspect, Quit, Signal, Stack
from hvdtest._pmi import Relay

_DUMP_PATIENCE = 1.0
_EXIT_PATIENCE = 30.0
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def split(
    rank: int,
    own: Connection,
    guardian: Connection,
    *,
    controller_pid: int | None = None,
    keep_pid: bool = False,
) -> Link:
    """Fork, and return only in the worker.

    A process that already runs MPI or threads cannot carry on in a child. With `keep_pid` it stays
    the worker, at a price: its exit status is unknown and the launcher sees it crash.
    """
    stacks = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - open for life
    watched, held = os.pipe()
    relay = None if keep_pid else Relay.open()
    parent = os.getpid()
    sys.stdout.flush()
    sys.stderr.flush()
    if not keep_pid:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About threads; see `keep_pid`.
        child = os.fork()
    if (child == 0) == keep_pid:
        try:
            own.close()
            os.close(held)
            guardian.send(Hello(rank, "guardian"))
            if relay is not None:
                relay.become_guardian()
            worker, lifeline = (parent, watched) if keep_pid else (child, None)
            _Guardian(guardian, worker, lifeline, stacks, relay, controller_pid).run()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    if not keep_pid:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if relay is not None:
        relay.become_worker()
    guardian.close()
    os.close(watched)
    link = Link(own, stacks, relay)
    link.send(Hello(rank, "worker"))
    return link


class _Guardian:
    def __init__(
        self,
        connection: Connection,
        worker: int,
        lifeline: int | None,
        stacks: IO[bytes],
        relay: Relay | None,
        controller_pid: int | None,
    ) -> None:
        self._connection = connection
        self._worker = worker
        self._lifeline = lifeline  # Closes when a worker that is not our child ends.
        self._stacks = stacks.fileno()
        self._relay = relay
        self._controller_pid = controller_pid
        self._death: Died | None = None
        self._signals, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

    def run(self) -> NoReturn:
        self._reap()  # The worker may have ended before SIGCHLD had a handler.
        order = self._serve()
        status = 1 if order is None else order.status
        if orderly := order is not None and order.orderly:
            status = self._await_worker(status)
        if self._death is None:
            self._signal(signal.SIGKILL)
        if self._lifeline is None:
            self._await_controller()
            _kill_descendants(spare=None)
        # After a crash in an orderly exit, the launcher has to free the ranks in MPI_Finalize.
        if self._relay is not None and not orderly:
            self._relay.sign_off()
        os._exit(status)

    def _serve(self) -> Exit | None:
        while True:
            if not self._wait([self._connection], None):
                continue
            try:
                messages = self._connection.receive()
            except EOFError:
                return None
            for message in messages:
                match message:
                    case Inspect():
                        self._connection.send(Stack(self._dump()))
                    case Signal(number):
                        self._signal(number)
                    case Exit():
                        return message

    def _wait(self, others: list[Connection], timeout: float | None) -> bool:
        """Handle signals and deaths, and say whether one of `others` is readable."""
        lifeline = [] if self._lifeline is None or self._death else [self._lifeline]
        relayed = list(self._relay.sockets) if self._relay else []
        watched: list[Any] = [self._signals, *lifeline, *relayed, *others]
        ready, _, _ = select.select(watched, [], [], timeout)
        if self._signals in ready:
            for number in os.read(self._signals, 64):
                self._on_signal(number)
        if self._lifeline in ready:
            self._announce(None)
        for end in relayed:
            if self._relay and end in ready and (code := self._relay.forward(end)) is not None:
                self._on_abort(code)
        self._reap()
        return any(other in ready for other in others)

    def _on_abort(self, code: int) -> None:
        self._signal(signal.SIGKILL)
        self._death = Died(code, aborted=True)
        self._connection.send(self._death)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGINT:
            self._connection.send(Quit("interrupted", None))
        elif number != signal.SIGCHLD and self._death is None:
            # The launcher is ending the job, and follows this with SIGKILL.
            self._signal(signal.SIGKILL)
            self._announce(None)
            if self._lifeline is None:
                _kill_descendants(spare=self._controller_pid)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._worker and self._death is None:
                    self._announce(os.waitstatus_to_exitcode(ended[1]))
                elif ended[0] == self._controller_pid:
                    self._controller_pid = None

    def _announce(self, status: int | None) -> None:
        self._death = Died(status, self._read_stacks())
        self._connection.send(self._death)

    def _signal(self, number: int) -> None:
        if self._death is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._worker, number)

    def _dump(self) -> str:
        if self._death is not None:
            return self._death.stack
        self._signal(DUMP_SIGNAL)
        self._signal(signal.SIGCONT)
        # The handler writes piecemeal and gives no sign of having finished.
        deadline = time.monotonic() + _DUMP_PATIENCE
        text = ""
        while time.monotonic() < deadline:
            time.sleep(0.05)
            previous, text = text, self._read_stacks()
            if text and text == previous:
                break
        return text

    def _read_stacks(self) -> str:
        return os.pread(self._stacks, 1 << 20, 0).decode(errors="replace")

    def _await_worker(self, status: int) -> int:
        """The report is already written, so trouble at interpreter exit is told here."""
        deadline = time.monotonic() + _EXIT_PATIENCE
        while self._death is None and (left := deadline - time.monotonic()) > 0:
            self._wait([], left)
        if self._death is not None and (self._death.status or 0) >= 0:
            return self._death.status or status
        trouble = "hung" if self._death is None else "crashed"
        print(f"hvdtest: a rank {trouble} while exiting\n{self._dump()}", file=sys.stderr)
        return status or 1

    def _await_controller(self) -> None:
        """It has said its last word, but may still be saving coverage data."""
        deadline = time.monotonic() + _EXIT_PATIENCE
        while self._controller_pid is not None and (left := deadline - time.monotonic()) > 0:
            self._wait([], left)


def _kill_descendants(spare: int | None) -> None:
    """As a subreaper we inherit each killed child's children, so repeating reaches them all."""
    while children := [child for child in _children() if child != spare]:
        for child in children:
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)


def _children() -> list[int]:
    children = []
    for file in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if int((file / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(file.name))
    return children


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
