"""Labelling a rank's output, when pytest does not capture it.

The supervisor does this, so it has what compiled code and children write, and a rank's last words.
"""

from __future__ import annotations

import contextlib
import io
import math
import os
import select
import sys
import time

# A line that is not ended in this time is shown as it is.
_LINE_TIMEOUT = 0.5
_LONGEST_LINE = 1 << 16


class Stream:
    """A pipe that can take the place of the worker's standard output or error."""

    def __init__(self, descriptor: int, rank: int) -> None:
        self.deadline = math.inf
        self._descriptor = descriptor
        self._reader, self._writer = os.pipe()
        self._label = f"[rank {rank}] ".encode()
        self._rest = b""
        os.set_blocking(self._reader, False)

    def fileno(self) -> int:
        return self._reader

    def close_reader(self) -> None:
        os.close(self._reader)

    def divert(self) -> None:
        """In the worker."""
        stream = sys.__stdout__ if self._descriptor == 1 else sys.__stderr__
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)
        os.dup2(self._writer, self._descriptor)

    def forward(self, *, is_last: bool = False) -> None:
        """In the supervisor, whose own end keeps the pipe open."""
        with contextlib.suppress(BlockingIOError):
            self._rest += os.read(self._reader, _LONGEST_LINE)
        *lines, self._rest = self._rest.split(b"\n")
        if lines or self.deadline == math.inf:
            self.deadline = time.monotonic() + _LINE_TIMEOUT
        is_due = is_last or time.monotonic() >= self.deadline or len(self._rest) >= _LONGEST_LINE
        if self._rest and is_due:
            lines, self._rest = [*lines, self._rest], b""
        if not self._rest:
            self.deadline = math.inf
        # Each in one write, so that it does not mix with another rank's.
        with contextlib.suppress(OSError):
            for line in lines:
                text = self._label + line + b"\n"
                while text:
                    select.select([], [self._descriptor], [])
                    text = text[os.write(self._descriptor, text) :]
