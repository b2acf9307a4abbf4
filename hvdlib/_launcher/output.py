"""Copies the ranks' output to the launcher's, with a prefix on every line."""

import os
import re
import select
import selectors
import threading
import time
from typing import IO

# How long, and up to what length, an unfinished line waits for its end before it is shown.
_HOLD_SECONDS = 0.5
_HOLD_BYTES = 1 << 20
_READ_BYTES = 1 << 16
_TAIL_BYTES = 4096
# A progress bar redraws its line after a bare carriage return, which would erase the prefix.
_REDRAW = re.compile(rb"\r(?=[^\r\n])")


class _Screen:
    """A file, pipe or terminal, on which at most one line is unfinished."""

    def __init__(self) -> None:
        self.unfinished: Stream | None = None


class Stream:
    """One rank's stdout or stderr. `tail` holds the last of what it wrote."""

    def __init__(self, pipe: IO[bytes], prefix: str, target: int, screen: _Screen) -> None:
        self.pipe = pipe
        self.tail = b""
        self.due: float | None = None
        self._prefix = prefix.encode()
        self._target = target
        self._screen = screen
        self._held = b""
        self._last_shown = b"\n"

    def feed(self, data: bytes) -> None:
        self.tail = (self.tail + data)[-_TAIL_BYTES:]
        lines, newline, self._held = (self._held + data).rpartition(b"\n")
        if newline:
            self._show(lines + newline)
            self.due = None
        if len(self._held) >= _HOLD_BYTES:
            self.flush()
        elif self._held and self.due is None:
            self.due = time.monotonic() + _HOLD_SECONDS

    def flush(self) -> None:
        held, self._held, self.due = self._held, b"", None
        self._show(held)

    def finish(self) -> None:
        self.flush()
        if self._screen.unfinished is self:
            self._show(b"\n")

    def _prefix_later_lines(self, text: bytes) -> bytes:
        text = text[:-1].replace(b"\n", b"\n" + self._prefix) + text[-1:]
        return _REDRAW.sub(b"\r" + self._prefix, text)

    def _show(self, text: bytes) -> None:
        unfinished = self._screen.unfinished
        if unfinished is not self and self._last_shown != b"\n" and text.startswith(b"\n"):
            text, self._last_shown = text[1:], b"\n"  # Whoever interrupted the line ended it.
        if not text:
            return
        if unfinished is self:
            shown = self._prefix_later_lines(self._last_shown + text)[1:]
        else:
            shown = self._prefix + self._prefix_later_lines(text)
            if unfinished is not None:
                shown = b"\n" + shown
        self._last_shown = text[-1:]
        self._screen.unfinished = None if self._last_shown == b"\n" else self
        _write_all(self._target, shown)


def _write_all(target: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(target, rest) :]
        except BlockingIOError:
            select.select([], [target], [])


class Relay:
    """Copies on a thread of its own, so that a slow reader never delays a signal or a deadline."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._streams: list[Stream] = []  # The open ones; owned by the thread once it starts.
        self._stdout = _Screen()
        self._stderr = self._stdout if os.path.sameopenfile(1, 2) else _Screen()
        self._stop_reader, self._stop_writer = os.pipe()
        self._selector.register(self._stop_reader, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="output", daemon=True)
        self.write_error: OSError | None = None

    def add(self, rank: int, stdout: IO[bytes], stderr: IO[bytes]) -> Stream:
        """Take over a rank's pipes, and return the stream of its stderr."""
        errors = Stream(stderr, f"[{rank}]<stderr>:", 2, self._stderr)
        for stream in (Stream(stdout, f"[{rank}]<stdout>:", 1, self._stdout), errors):
            self._selector.register(stream.pipe, selectors.EVENT_READ, stream)
            self._streams.append(stream)
        return errors

    def start(self) -> None:
        self._thread.start()

    def wait(self, seconds: float) -> None:
        """Wait until every writer has closed its pipe, or `seconds` have passed."""
        self._thread.join(seconds)

    def finish(self) -> None:
        """Copy what the pipes hold now, without waiting for a daemon that keeps one open."""
        os.close(self._stop_writer)
        self._thread.join()
        self._selector.close()
        os.close(self._stop_reader)

    def _run(self) -> None:
        while self._streams:
            dues = [stream.due for stream in self._streams if stream.due is not None]
            timeout = min(dues) - time.monotonic() if dues else None
            ready = {key.data for key, _ in self._selector.select(timeout)}
            stopping = None in ready
            for stream in list(self._streams):
                if not self._serve(stream, stream in ready, stopping):
                    self._selector.unregister(stream.pipe)
                    self._streams.remove(stream)
                    stream.pipe.close()

    def _serve(self, stream: Stream, readable: bool, stopping: bool) -> bool:
        """Return whether the stream stays open."""
        try:
            # One read of _HOLD_BYTES empties the largest pipe that a rank can ask for.
            limit = _HOLD_BYTES if stopping else _READ_BYTES
            data = os.read(stream.pipe.fileno(), limit) if readable else b""
            stream.feed(data)
            if stopping or (readable and not data):
                stream.finish()
                return False
            if stream.due is not None and stream.due <= time.monotonic():
                stream.flush()
        except BrokenPipeError:
            return False  # As in `hvdrun ... | head`: the rank meets a closed pipe in its turn.
        except OSError as error:
            self.write_error = error
            return False
        return True
