"""Which GPUs this process sees, found without initialising CUDA in it.

Only the driver knows what CUDA_VISIBLE_DEVICES, CUDA_DEVICE_ORDER, MIG and a control group leave
visible, so nothing here parses them. But the driver answers only after `cuInit`, which freezes
those variables. So a child process asks.
"""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass

from hvdlib._cuda import driver
from hvdlib._cuda.driver import Driver, DriverError, Gpu
from hvdlib._errors import DeviceError

_PATIENCE = 60.0
# The answers of a sound installation that has no GPU to offer.
_NO_GPU = ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY")


@dataclass(frozen=True)
class View:
    gpus: tuple[Gpu, ...] = ()
    why_none: str = ""
    faulty: bool = False  # the user probably meant to have GPUs

    @property
    def uuids(self) -> list[str]:
        return [gpu.uuid for gpu in self.gpus]


def current_view() -> View:
    """Raises DeviceError if the driver gives no answer at all."""
    if (loaded := _load()) is None:
        return View(why_none="no CUDA driver")
    if loaded.is_initialised():  # the variables may have changed since, to no effect
        try:
            return View(tuple(loaded.gpus()))
        except DriverError as error:
            raise DeviceError(f"cannot list the GPUs: {error}") from None
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return View(why_none=f"no GPU is visible with {visibility()}")
    variables = frozenset(item for item in os.environ.items() if item[0].startswith("CUDA_"))
    return _ask_child(loaded.path(), variables)


def uuids_for_peers() -> list[str]:
    """A driver that hangs or crashes must not stop a job that needs no GPU."""
    try:
        return current_view().uuids
    except DeviceError:
        return []


def indices_in_use() -> list[int]:
    loaded = _load()
    return loaded.in_use() if loaded is not None and loaded.is_initialised() else []


def visibility() -> str:
    given = [
        f"{variable}={os.environ[variable]!r}"
        for variable in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
        if variable in os.environ
    ]
    return " and ".join(given) or "CUDA_VISIBLE_DEVICES unset"


def _load() -> Driver | None:
    try:
        return Driver()
    except OSError:
        return None


@functools.lru_cache(maxsize=64)
def _ask_child(path: str, _variables: frozenset[tuple[str, str]]) -> View:
    answer = json.loads(_run([sys.executable, "-I", "-S", driver.__file__, path]))
    if answer.get("gpus"):
        return View(tuple(Gpu(*gpu) for gpu in answer["gpus"]))
    if "gpus" in answer or answer["status"] in _NO_GPU:
        return View(why_none=f"no GPU is visible with {visibility()}")
    return View(why_none=f"{answer['error']}, with {visibility()}", faulty=True)


def _run(command: list[str]) -> str:
    """The line that holds the answer. Libraries may print others."""
    failed = "cannot list the GPUs: the process that asks the CUDA driver"
    pipe = subprocess.PIPE
    try:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, errors="replace"
        )
    except OSError as error:
        raise DeviceError(f"{failed} did not start ({error})") from None
    try:
        output, complaints = child.communicate(timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        raise DeviceError(f"{failed} gave no answer within {_PATIENCE:g} s") from None
    finally:
        child.kill()  # and no wait: a process that is stuck in the driver outlasts SIGKILL
    answers = [line for line in output.splitlines() if line.startswith(('{"gpus"', '{"status"'))]
    if answers:
        return answers[-1]
    if child.returncode < 0:
        raise DeviceError(f"{failed} was killed by signal {-child.returncode}")
    last_words = complaints.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
    raise DeviceError(f"{failed} failed ({last_words})")
