"""The launcher's end of its conversation with an agent."""

import contextlib
import queue
import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any

from _hvdbase import framing
from hvdlib._launcher.processes.agent import BEATS, GREETING, MOST_OUTPUT_BYTES
from hvdlib._launcher.processes.output import Relay

_MOST_BANNER_BYTES = 1 << 20


class Remote:
    """The ranks of one agent. `tell` and `hang_up` never block, even if the link is cut.

    What the agent reports goes to `report`, on another thread, and ends with "gone".
    """

    def __init__(
        self,
        host: str,
        ranks: Iterable[int],
        order: dict[str, Any],
        relay: Relay,
        report: Callable[["Remote", dict[str, Any]], None],
    ) -> None:
        self.host = host
        self.running = set(ranks)  # These four belong to the supervising thread.
        self.started = False
        self.finished = False
        self.was_signalled = False  # By its host, rather than through the launcher.
        self._streams = {(r, n): relay.open(r, n) for r in self.running for n in (1, 2)}
        self._beat = order["silence"] / BEATS or None
        self._relay = relay
        self._report = report
        self._outbox: queue.SimpleQueue[tuple[Any, threading.Event]] = queue.SimpleQueue()
        self.tell(**order)

    def tell(self, **message: Any) -> threading.Event:
        """The event is set once the message is on its way."""
        self._outbox.put((message, sent := threading.Event()))
        return sent

    def hang_up(self) -> None:
        self.tell()

    def converse(self, link: socket.socket) -> None:
        """Returns when the agent has gone."""
        threading.Thread(target=self._speak, args=[link], daemon=True).start()
        try:
            with contextlib.suppress(OSError), link.makefile("rb") as file:
                banner = b""
                while not banner.endswith(GREETING):
                    line = file.readline(_MOST_BANNER_BYTES - len(banner))
                    if not line:
                        return
                    banner += line
                while True:
                    self._hear(*framing.receive(file.read, MOST_OUTPUT_BYTES))
        finally:
            self._report(self, {"kind": "gone"})

    def _hear(self, message: dict[str, Any], body: bytes) -> None:
        if message["kind"] != "output":
            self._report(self, message)
        elif not self._relay.feed(self._streams[tuple(message["stream"])], body):
            self.tell(kind="close", stream=message["stream"])

    def _speak(self, link: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                try:
                    message, sent = self._outbox.get(timeout=self._beat)
                except queue.Empty:
                    message, sent = {"kind": "beat"}, threading.Event()
                if not message:
                    link.shutdown(socket.SHUT_WR)
                    return
                link.sendall(framing.pack(message))
                sent.set()
