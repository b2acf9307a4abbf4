"""The process that watches a worker, and does what a hung or dead worker cannot.

The worker is the guardian's child, and not the process that the launcher started. Its crash is thus
hidden from the launcher, which would otherwise kill the job before anything was reported. The
guardian tells the controller how the worker ended, fetches its stack without needing its GIL, and
on leaving kills whatever the worker started. It leaves when told to, or if the controller is gone.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import tempfile
import time
import traceback
from typing import IO, Any, NoReturn

from hvdtest._shared.channel import Connection
from hvdtest._shared.messages import Died, Exit, Hello, Inspect, Quit, Signal, Stack
from hvdtest._supervisor import process_tree
from hvdtest._supervisor.pmi import Relay
from hvdtest._worker.link import DUMP_SIGNAL, Link

_DUMP_PATIENCE = 1.0
_EXIT_PATIENCE = 30.0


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
    lifeline, held = os.pipe()  # Held by the process that the launcher started.
    launcher, launched, group = os.getppid(), os.getpid(), os.getpgrp()
    relay = None
    if child := process_tree.fork():
        guardian.close()
        os.close(lifeline)
        if not keep_pid:
            own.close()
            process_tree.be_front(child, launcher, controller_pid)
    else:
        os.close(held)
        os.setpgid(0, 0)
        relay = None if keep_pid else Relay.open()
        process_tree.adopt_orphans()
        if worker := launched if keep_pid else process_tree.fork():
            own.close()
            _guard(rank, _Guardian(guardian, worker, lifeline, stacks, relay))
        process_tree.signal_on_parent_death(signal.SIGKILL)
        os.setpgid(0, group)
        guardian.close()
        os.close(lifeline)
        if relay is not None:
            relay.become_worker()
        # Open MPI 4's launcher may lose its notice of an MPI_Abort. This has the rank itself tell.
        os.environ.setdefault("OMPI_MCA_opal_abort_print_stack", "1")
    link = Link(own, stacks, relay)
    link.send(Hello(rank, "worker"))
    return link


def _guard(rank: int, guardian: _Guardian) -> NoReturn:
    """Whatever happens, this process must not return into the pytest that it is a copy of."""
    try:
        os._exit(guardian.run(rank))
    except BaseException:
        traceback.print_exc()
    os._exit(1)


class _Guardian:
    def __init__(
        self,
        connection: Connection,
        worker: int,
        lifeline: int,
        stacks: IO[bytes],
        relay: Relay | None,
    ) -> None:
        self._connection = connection
        self._worker = worker
        self._lifeline: int | None = lifeline
        self._stacks = stacks.fileno()
        self._relay = relay
        self._death: Died | None = None
        self._signals = process_tree.signal_pipe()

    def run(self, rank: int) -> int:
        if self._relay is not None:
            self._relay.become_guardian()
        self._connection.send(Hello(rank, "guardian"))
        self._reap()  # The worker may have ended before SIGCHLD had a handler.
        order = self._serve()
        status = 1 if order is None else order.status
        if orderly := order is not None and order.orderly:
            status = self._await_worker(status)
        self._signal(signal.SIGKILL)
        process_tree.kill_descendants()
        # After a crash in an orderly exit, the launcher has to free the ranks in MPI_Finalize.
        if self._relay is not None and not orderly:
            self._relay.sign_off()
        return status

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
        lifeline = [] if self._lifeline is None else [self._lifeline]
        relayed = list(self._relay.sockets) if self._relay else []
        watched: list[Any] = [self._signals, *lifeline, *relayed, *others]
        ready, _, _ = select.select(watched, [], [], timeout)
        if self._signals in ready:
            for number in os.read(self._signals, 64):
                self._on_signal(number)
        if self._lifeline in ready:
            self._lifeline = None
            self._on_job_end()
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
        elif number != signal.SIGCHLD:
            self._on_job_end()

    def _on_job_end(self) -> None:
        if self._death is None:
            self._signal(signal.SIGKILL)
            self._announce(None)
        else:
            # The launcher's signal may have reached the worker first, and passed for a crash.
            self._connection.send(Died(None))
        process_tree.kill_descendants()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._worker and self._death is None:
                    self._announce(os.waitstatus_to_exitcode(ended[1]))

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
