"""The ranks' live logs and debuggers, in the controller's terminal."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable

import pytest

from hvdtest._shared import messages as m

# Tests may run in parallel, but pytest's reporters and counts are for one thread at a time.
REPORTING = threading.RLock()
# A rank that takes longer over a command may be waiting for one that is at a prompt too.
_LONGEST_COMMAND = 1.0
_NO_INPUT = "hvdtest: the debugger is at the end of its input. Under xdist it has none."


class Console:
    """One rank at a time has the prompt, and keeps it until it continues or blocks."""

    def __init__(self, config: pytest.Config, size: int) -> None:
        self._config, self._size = config, size
        self._prompts: dict[int, m.Prompt] = {}
        self._unshown: dict[int, list[str]] = {}
        self._rank: int | None = None
        self._turn_ends = -math.inf

    def read(self, rank: int, message: m.Output | m.Prompt | m.Resumed) -> None:
        match message:
            case m.Output(text, is_labelled=True):
                label = self._label(rank)
                self._write("".join(f"{label}{line}\n" for line in text.split("\n")))
            case m.Output(text) if rank == self._rank:
                self._write(f"{text}\n")
            case m.Output(text):
                self._unshown.setdefault(rank, []).append(f"{text}\n")
            case m.Prompt():
                self._prompts[rank] = message
            case m.Resumed() if rank == self._rank:
                self._rank, self._turn_ends = None, -math.inf

    @property
    def is_waiting(self) -> bool:
        return bool(self._prompts)

    def serve(self, answer: Callable[[int, m.Typed], None]) -> None:
        """Read a command for a rank, if one is due."""
        rank = self._rank
        if rank not in self._prompts:
            if not self._prompts or time.monotonic() < self._turn_ends:
                return
            rank = next(iter(self._prompts))
        assert rank is not None
        prompt = self._prompts.pop(rank)
        with REPORTING:
            if rank != self._rank:
                title = f" PDB on rank {rank}; other ranks and the timeouts wait "
                self._write(f"{title:>^79}\n{''.join(self._unshown.pop(rank, ()))}")
            self._rank = rank
            self._write(self._label(rank) + prompt.text)
            if not (line := self._read_line()):
                self._write(f"{_NO_INPUT}\n")
        self._turn_ends = time.monotonic() + _LONGEST_COMMAND
        answer(rank, m.Typed(prompt.serial, line))

    def say(self, text: str) -> None:
        self._write(f"{text}\n")

    def _label(self, rank: int) -> str:
        return f"[rank {rank}] " if self._size > 1 else ""

    def _write(self, text: str) -> None:
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            with REPORTING:
                terminal.ensure_newline()
                terminal.write(text, flush=True)

    def _read_line(self) -> str:
        if hasattr(self._config, "workerinput"):
            return ""
        # Left so: the next ordinary test resumes it.
        if capture := self._config.pluginmanager.get_plugin("capturemanager"):
            capture.suspend_global_capture(in_=True)
        return sys.stdin.readline()
