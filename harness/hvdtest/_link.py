"""A worker's end of the control channel."""

from __future__ import annotations

import os
import queue
import select
import sys
import threading
from typing import TypeVar

from hvdtest import _hvdlib
from hvdtest._channel import Connection
from hvdtest._messages import Abort, Busy, Inspect, Pending, Watch

_Message = TypeVar("_Message")
_SAMPLE_INTERVAL = 0.2


class Link:
    """A thread reads the connection, so that a rank blocked in a collective still takes orders."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._test_thread = threading.get_ident()
        self._watching = False  # Set by the listener, cleared by the test's thread.
        threading.Thread(target=self._listen, name="hvdtest", daemon=True).start()

    def send(self, message: object) -> None:
        self._watching = False
        self._connection.send(message)

    def receive(self) -> object:
        """Sleep until the next order. If the controller dies, the guardian ends this wait."""
        return self._inbox.get()

    def expect(self, kind: type[_Message]) -> _Message:
        """Skip to the next order of one kind; those before it were overtaken by an interrupt."""
        while not isinstance(message := self.receive(), kind):
            pass
        return message

    def _listen(self) -> None:
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        position = None
        while True:
            if not poller.poll(_SAMPLE_INTERVAL * 1000 if self._watching else None):
                previous, position = position, self._position()
                if self._watching and previous not in (None, position):
                    self._connection.send(Busy())
                continue
            position = None
            try:
                messages = self._connection.receive()
            except EOFError:
                return
            for message in messages:
                self._handle(message)

    def _handle(self, message: object) -> None:
        match message:
            case Abort(reason):
                _hvdlib.abort(reason)
            case Inspect():
                self._connection.send(Pending(_hvdlib.pending_operations()))
            case Watch():
                self._watching = True
            case _:
                self._inbox.put(message)

    def _position(self) -> tuple[int, int]:
        frame = sys._current_frames()[self._test_thread]
        return id(frame.f_code), frame.f_lasti


def capture_paths() -> dict[str, str]:
    """Call while pytest captures file descriptors 1 and 2 into its nameless files."""
    return {
        name: f"/proc/{os.getpid()}/fd/{os.dup(descriptor)}"
        for name, descriptor in (("stdout", 1), ("stderr", 2))
    }
