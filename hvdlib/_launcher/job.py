"""Starts the ranks on this host and supervises them until the last has ended.

A job ends in up to three steps. A failure or an ending signal starts a grace period, in which the
ranks can report and exit by themselves. Those that remain get SIGTERM, and then SIGKILL.
"""

import contextlib
import errno
import os
import select
import shlex
import signal
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

from hvdlib._launcher.guardian import Guardian
from hvdlib._launcher.outcome import Exit, History
from hvdlib._launcher.output import Relay, Stream

_GRACE_AFTER_FAILURE = 5.0
_GRACE_AFTER_SIGNAL = 10.0
_GRACE_AFTER_SIGTERM = 2.0
# For a rank's helper, such as tee, to write the last of its output.
_GRACE_FOR_OUTPUT = 1.0

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP, signal.SIGCONT)


def _hint(program: str) -> str:
    if " " in program and not os.path.exists(program):
        return "; give the command and its arguments without quotes around them"
    return f"; try: python {shlex.quote(program)}" if program.endswith(".py") else ""


class StartError(Exception):
    """A rank could not be started. `status` follows the shell's convention."""

    def __init__(self, program: str, rank: int, error: OSError) -> None:
        if error.errno in (errno.ENOENT, errno.EACCES, errno.ENOEXEC):
            missing = error.errno == errno.ENOENT
            self.status = 127 if missing else 126
            reason = "command not found" if missing else error.strerror
            super().__init__(f"cannot run {program!r}: {reason}{_hint(program)}")
        else:
            self.status = 1
            super().__init__(f"cannot start rank {rank}: {error.strerror}")


@contextlib.contextmanager
def _signal_pipe() -> Iterator[int]:
    """Turn the signals of interest into bytes on a pipe, and yield its reading end."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    numbers = {signal.SIGCHLD, *_PASSED_ON}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        numbers.remove(signal.SIGHUP)  # Under nohup.
    previous_writer = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    try:
        yield reader
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(previous_writer)
        os.close(reader)
        os.close(writer)


def _exit_code(pid: int) -> int | None:
    """How a child ended, if it has. Leaves it unreaped, as the guardian requires."""
    info = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if info is None:
        return None
    return info.si_status if info.si_code == os.CLD_EXITED else -info.si_status


class _Job:
    def __init__(self, relay: Relay) -> None:
        self.history = History()
        self.errors: list[Stream] = []
        self._relay = relay
        self._guardian = Guardian()
        self._ranks: list[subprocess.Popen[bytes]] = []
        self._running: set[int] = set()
        self._deadline: float | None = None
        self._forcing = False

    def start_rank(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        rank = len(self._ranks)
        # The ranks are a background process group, which reading the terminal would suspend.
        inherits_input = rank == 0 and not os.isatty(0)
        try:
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=None if inherits_input else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                preexec_fn=self._guardian.enlist,
            )
        except OSError as error:
            raise StartError(command[0], rank, error) from error
        self._guardian.add(process.pid)
        self._ranks.append(process)
        self._running.add(rank)
        assert process.stdout is not None
        assert process.stderr is not None
        self.errors.append(self._relay.add(rank, process.stdout, process.stderr))

    def supervise(self, signals: int) -> None:
        while self._running:
            left = None if self._deadline is None else max(0, self._deadline - time.monotonic())
            if select.select([signals], [], [], left)[0]:
                for number in os.read(signals, 256):
                    if number in _PASSED_ON:
                        self._pass_on(number)
            self._note_exits()
            if self._running and self._deadline is not None and time.monotonic() >= self._deadline:
                self._force()

    def close(self) -> None:
        self._guardian.kill_job()
        for process in self._ranks:
            process.wait()

    def _note_exits(self) -> None:
        codes = {rank: _exit_code(self._ranks[rank].pid) for rank in sorted(self._running)}
        exits = [Exit(r, code, self._forcing) for r, code in codes.items() if code is not None]
        # Among ranks found dead together, one that was killed is the likelier cause.
        for each in sorted(exits, key=lambda each: each.code >= 0):
            self._running.remove(each.rank)
            self.history.exits.append(each)
            if each.code != 0 and self._deadline is None:
                self._deadline = time.monotonic() + _GRACE_AFTER_FAILURE

    def _pass_on(self, number: int) -> None:
        self._guardian.signal_job(number)
        if number == signal.SIGTSTP:
            os.kill(os.getpid(), signal.SIGSTOP)
        elif number in _ENDING:
            self._guardian.signal_job(signal.SIGCONT)  # A stopped rank could not act on it.
            if self._deadline is None:
                self.history.interrupted_by = number
                self._deadline = time.monotonic() + _GRACE_AFTER_SIGNAL
            elif number == signal.SIGINT:
                self._deadline = time.monotonic()

    def _force(self) -> None:
        if self._forcing:
            self._guardian.kill_job()
            self._deadline = None
            return
        self._forcing = True
        self._guardian.signal_job(signal.SIGTERM)
        self._guardian.signal_job(signal.SIGCONT)
        self._deadline = time.monotonic() + _GRACE_AFTER_SIGTERM


def run_job(command: Sequence[str], environments: Iterable[Mapping[str, str]]) -> History:
    """Run `command` once for each environment. No process of the job outlives the call."""
    relay = Relay()
    with _signal_pipe() as signals, contextlib.closing(_Job(relay)) as job:
        for environment in environments:
            job.start_rank(command, environment)
        relay.start()
        job.supervise(signals)
        relay.wait(_GRACE_FOR_OUTPUT)
    relay.finish()
    for each in job.history.exits:
        each.last_words = job.errors[each.rank].tail
    job.history.write_error = relay.write_error
    return job.history
