"""Asking the user's script which hosts there are."""

import errno
import os
import selectors
import subprocess
import threading
import time
from collections.abc import Callable

from _hvdbase.processes import kill_tree
from hvdlib._launcher.config.hosts import MOST_BYTES, parse_discovered
from hvdlib._launcher.config.plan import Elasticity
from hvdlib._launcher.processes.local_ranks import exit_code
from hvdlib._launcher.processes.output import say

_PAUSE_SECONDS = 1.0
_MOST_SECONDS = 30.0
_POLL_SECONDS = 0.02


def discover(
    elasticity: Elasticity, start_timeout: float, is_stopping: Callable[[], bool] = bool
) -> dict[str, int]:
    """Slots by host. Raises `ValueError` if the script fails, hangs or prints something else."""
    seconds = min(start_timeout or _MOST_SECONDS, _MOST_SECONDS)
    try:
        script = _start(elasticity.discovery)
    except OSError as error:
        raise ValueError(f"it could not be run: {error.strerror}") from None
    with script:
        try:
            output, errors = _read(script, seconds, is_stopping)
        finally:
            kill_tree([script.pid])  # It is not reaped yet, so the pid is still its own.
    if script.returncode != 0:
        last = errors.decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise ValueError(f"it exited with status {script.returncode}: {last}".removesuffix(": "))
    return parse_discovered(output, elasticity.slots_per_host)


def _start(command: list[str]) -> subprocess.Popen[bytes]:
    try:
        pipe, nothing = subprocess.PIPE, subprocess.DEVNULL
        return subprocess.Popen(
            command, stdin=nothing, stdout=pipe, stderr=pipe, start_new_session=True
        )
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        return _start(["/bin/sh", *command])  # As a shell treats a script without "#!".


def _read(
    script: subprocess.Popen[bytes], seconds: float, is_stopping: Callable[[], bool]
) -> tuple[bytes, bytes]:
    """Until the script exits, even if a child of its keeps the pipes open."""
    end, texts = time.monotonic() + seconds, (bytearray(), bytearray())
    with selectors.DefaultSelector() as selector:
        for pipe, text in zip((script.stdout, script.stderr), texts, strict=True):
            assert pipe is not None
            selector.register(pipe, selectors.EVENT_READ, text)
        while True:
            has_exited = exit_code(script.pid) is not None
            ready = selector.select(0 if has_exited else _POLL_SECONDS)
            if has_exited and not ready:
                return bytes(texts[0]), bytes(texts[1])
            for key, _ in ready:
                key.data.extend(data := os.read(key.fd, 1 << 16))
                if not data:
                    selector.unregister(key.fd)
            if max(map(len, texts)) > MOST_BYTES:
                raise ValueError(f"it printed more than {MOST_BYTES >> 20} MiB")
            if time.monotonic() > end or is_stopping():
                raise ValueError(f"it did not finish within {seconds:g} s")


class Discovery:
    """Runs the script again and again, on a thread. A run that fails changes nothing."""

    def __init__(
        self, elasticity: Elasticity, start_timeout: float, found: Callable[[dict[str, int]], None]
    ) -> None:
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[elasticity, start_timeout, found])

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(
        self, elasticity: Elasticity, start_timeout: float, found: Callable[[dict[str, int]], None]
    ) -> None:
        trouble = ""
        while not self._stopping.is_set():
            try:
                found(discover(elasticity, start_timeout, self._stopping.is_set))
                trouble = ""
            except ValueError as error:
                if str(error) != trouble and not self._stopping.is_set():
                    say(f"the discovery script failed, so the hosts stay as they were: {error}")
                trouble = str(error)
            self._stopping.wait(_PAUSE_SECONDS)
