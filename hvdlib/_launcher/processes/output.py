"""Copies the ranks' output to the launcher's, with a prefix on every line.

A destination that fails, such as a full disk, costs only the output meant for it, and is tried
again with the next. The ranks never notice, unless the reader of their only destination has gone.
"""

import contextlib
import errno
import os
import re
import select
import selectors
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from hvdlib._launcher.processes.local_ranks import StartError
from hvdlib._net.notices import WAITING_FOR_HELPERS

# How long, and up to what length, an unfinished line waits for its end before it is shown.
_HOLD_SECONDS = 0.5
_HOLD_BYTES = 1 << 20
_READ_BYTES = 1 << 16
_TAIL_BYTES = 4096
_NAMES = {1: "stdout", 2: "stderr"}
_FILES = "--output-filename"
# A progress bar redraws its line after a bare carriage return, which would erase the prefix.
_REDRAW = re.compile(rb"\r(?=[^\r\n])")


def say(message: str) -> None:
    # The exit status must survive a closed stderr.
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"hvdrun: {message}\n"))


class _Screen:
    """A file, pipe or terminal, on which at most one line is unfinished."""

    def __init__(self) -> None:
        self.unfinished: Stream | None = None


class Stream:
    """One rank's stdout or stderr. `tail` holds the last of what it wrote."""

    def __init__(
        self,
        label: str,
        target: int,
        screen: _Screen,
        timestamps: bool,
        on_error: Callable[["Stream", str, OSError], None],
        copy: Path | None = None,
    ) -> None:
        self.tail = b""
        self.waits_for_helpers = False
        self.due: float | None = None
        self.muted = False
        self.broken = False
        self.is_copied = copy is not None  # Its file has all that it has written.
        self.is_shown = True
        self._on_error = on_error
        self._label = os.fsencode(label)
        self._prefix = self._label
        self._target = target
        self._screen = screen
        self._timestamps = timestamps
        self._copy = copy
        self._held = b""
        self._last_shown = b"\n"

    def feed(self, data: bytes) -> None:
        if self.muted or not data:
            return
        if self._copy is not None:
            self._append(self._copy, data)
        recent = self.tail + data
        self.tail = recent[-_TAIL_BYTES:]
        self.waits_for_helpers |= WAITING_FOR_HELPERS.encode() in recent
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

    def _append(self, copy: Path, data: bytes) -> None:
        try:
            if not self.is_copied:
                copy.parent.mkdir(parents=True, exist_ok=True)
            # Opened each time, since a large job has more streams than a process has descriptors.
            with copy.open("ab") as file:
                file.write(data)
        except OSError as error:
            self.is_copied = False
            self._on_error(self, _FILES, error)

    def _prefix_later_lines(self, text: bytes) -> bytes:
        text = text[:-1].replace(b"\n", b"\n" + self._prefix) + text[-1:]
        return _REDRAW.sub(lambda _: b"\r" + self._prefix, text)

    def _show(self, text: bytes) -> None:
        unfinished = self._screen.unfinished
        if unfinished is not self and self._last_shown != b"\n" and text.startswith(b"\n"):
            text, self._last_shown = text[1:], b"\n"  # Whoever interrupted the line ended it.
        if not text:
            return
        if self._timestamps:
            self._prefix = time.asctime().encode() + self._label
        if unfinished is self:
            shown = self._prefix_later_lines(self._last_shown + text)[1:]
        else:
            shown = self._prefix + self._prefix_later_lines(text)
            if unfinished is not None:
                shown = b"\n" + shown
        self._last_shown = text[-1:]
        self._screen.unfinished = None if self._last_shown == b"\n" else self
        try:
            write_all(self._target, shown)
        except OSError as error:
            self.is_shown = False
            self._on_error(self, _NAMES[self._target], error)


def write_all(target: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(target, rest) :]
        except BlockingIOError:
            select.select([], [target], [])


class OutputForwarder:
    """Copies on a thread of its own, so that a slow reader never delays a signal or a deadline."""

    def __init__(self, size: int, folder: str | None, timestamps: bool) -> None:
        self.errors: dict[int, Stream] = {}  # Each rank's stderr.
        self.outputs: dict[int, Stream] = {}  # And its stdout.
        self.write_errors: list[str] = []  # One for each destination and cause.
        self.lost_output = False
        self._outlives_reader = folder is not None
        self._size = size
        self._digits = len(str(size - 1))
        self._folder = folder
        self._timestamps = timestamps
        stdout = _Screen()
        self._screens = {1: stdout, 2: stdout if os.path.sameopenfile(1, 2) else _Screen()}
        self._lock = threading.Lock()  # For the streams and the screens.
        self._streams: list[Stream] = []
        self._holding: set[Stream] = set()
        self._pipes: dict[Stream, IO[bytes]] = {}  # The open ones; the thread's once it starts.
        self._drained = threading.Event()
        self._stopping = False
        self._selector = selectors.DefaultSelector()
        self._wake_reader, self._wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._selector.register(self._wake_reader, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="output", daemon=True)

    def open(self, rank: int, target: int) -> Stream:
        """The stream of a rank's descriptor 1 or 2."""
        name, copy = _NAMES[target], None
        if self._folder is not None:
            copy = Path(self._folder, f"rank.{rank:0{self._digits}}", name)
            try:
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(b"")
            except OSError as error:
                # A bad path is refused at the start. A full disk, or a late worker's, can wait.
                if rank < self._size and error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise StartError(f"cannot write {copy}: {error.strerror}") from None
        label, screen = f"[{rank}]<{name}>:", self._screens[target]
        stream = Stream(label, target, screen, self._timestamps, self._note_error, copy)
        self._streams.append(stream)
        (self.errors if target == 2 else self.outputs)[rank] = stream
        return stream

    def waits_for_helpers(self, rank: int) -> bool:
        """A wrapper script may have joined the rank's stderr to its stdout."""
        streams = self.errors.get(rank), self.outputs.get(rank)
        return any(each is not None and each.waits_for_helpers for each in streams)

    def open_other(self, name: str) -> Stream:
        """For the messages of ssh or mpirun."""
        stream = Stream(f"[{name}]: ", 2, self._screens[2], self._timestamps, self._note_error)
        self._streams.append(stream)
        return stream

    def outlive_reader(self) -> None:
        """From now on a closed pipe is not passed on to the ranks."""
        self._outlives_reader = True

    def copy(self, pipe: IO[bytes], stream: Stream) -> None:
        """Take over a pipe, before `start`."""
        self._selector.register(pipe, selectors.EVENT_READ, stream)
        self._pipes[stream] = pipe

    def feed(self, stream: Stream, data: bytes) -> bool:
        """From any thread. Return whether the stream can take more."""
        with self._lock:
            if self._stopping:
                return False
            self._serve(stream, data, ending=False)
            if stream.due is not None:
                self._wake()
            return not stream.broken

    def start(self) -> None:
        self._thread.start()

    def wait(self, seconds: float) -> None:
        """Wait until every writer has closed its pipe, or `seconds` have passed."""
        self._drained.wait(seconds)

    def close(self) -> None:
        """Copy what the pipes hold now, without waiting for a daemon that keeps one open."""
        with self._lock:
            self._stopping = True
        self._wake()
        if self._thread.is_alive():
            self._thread.join()
        self._selector.close()
        os.close(self._wake_reader)
        os.close(self._wake_writer)

    def _wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_writer, b".")

    def _run(self) -> None:
        while not self._stopping:
            if not self._pipes:
                self._drained.set()
            with self._lock:
                for stream in list(self._holding):
                    self._serve(stream, b"", ending=False)
                dues = [stream.due for stream in self._holding if stream.due is not None]
            self._read_pipes(min(dues) - time.monotonic() if dues else None, _READ_BYTES)
        # One read of _HOLD_BYTES empties the largest pipe that a rank can ask for.
        self._read_pipes(0, _HOLD_BYTES)
        for stream in self._streams:
            self._serve(stream, b"", ending=True)
        for pipe in self._pipes.values():
            pipe.close()

    def _read_pipes(self, seconds: float | None, limit: int) -> None:
        for key, _ in self._selector.select(seconds):
            data = os.read(key.fd, limit)
            if (stream := key.data) is not None:
                with self._lock:
                    self._serve(stream, data, ending=not data)
                if stream.broken or not data:
                    self._selector.unregister(key.fd)
                    self._pipes.pop(stream).close()

    def _serve(self, stream: Stream, data: bytes, ending: bool) -> None:
        self._holding.discard(stream)
        if stream.broken:
            return
        stream.feed(data)
        if ending:
            stream.finish()
        elif stream.due is not None and stream.due <= time.monotonic():
            stream.flush()
        if stream.due is not None:
            self._holding.add(stream)

    def _note_error(self, stream: Stream, destination: str, error: OSError) -> None:
        if isinstance(error, BrokenPipeError) and destination != _FILES:
            # As in `hvdrun ... | head`: the rank meets a closed pipe in its turn.
            stream.broken = not self._outlives_reader
            if self._folder is None:
                return
        self.lost_output |= not (stream.is_copied or stream.is_shown)
        message = f"cannot write the ranks' output: {error.strerror} ({destination})"
        if message not in self.write_errors:
            self.write_errors.append(message)
            if self._screens[2].unfinished is not None:
                with contextlib.suppress(OSError):
                    os.write(2, b"\n")
                self._screens[2].unfinished = None
            say(f"{message}; the job goes on")
