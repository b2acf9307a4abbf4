"""A TCP server that hands over only the connections that have authenticated."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable

from _hvdbase import auth
from _hvdbase.descriptors import fill_standard_descriptors
from hvdlib._net import addresses


def _key(secret: str) -> bytes:
    return auth.derive(os.fsencode(secret), "server")


def connect_to_server(
    address: str, secret: str, client: int, seconds: float | None
) -> socket.socket:
    fill_standard_descriptors()
    return auth.connect(addresses.parse_address(address), _key(secret), client, seconds)


class Server:
    """Listens from the start, but has no thread before `start`, so that a launcher may fork.

    `serve(client, link)` runs on a thread of its own, and the link is closed when it returns.
    """

    def __init__(
        self,
        listen_address: addresses.ListenAddress,
        secret: str,
        serve: Callable[[int, socket.socket], None],
        expected: int,
        port: int = 0,
    ) -> None:
        fill_standard_descriptors()
        self._socket = addresses.listen(listen_address, port)
        self.address = f"{listen_address.host}:{self._socket.getsockname()[1]}"
        self._listener = auth.Listener([self._socket], _key(secret), expected)
        self._serve = serve
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="hvdlib-server", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Connections that were handed over stay open."""
        if self._closing:
            return
        self._closing = True
        self._socket.shutdown(socket.SHUT_RDWR)  # Wakes the thread.
        if self._thread.is_alive():
            self._thread.join()
        self._listener.close()
        self._socket.close()

    def _run(self) -> None:
        while not self._closing:
            try:
                clients = self._listener.accept(None)
            except OSError:  # Out of descriptors, until a connection ends.
                time.sleep(0.05)
                continue
            for client in clients:
                threading.Thread(target=self._serve_client, args=client, daemon=True).start()

    def _serve_client(self, client: int, link: socket.socket) -> None:
        with link, contextlib.suppress(OSError):
            self._serve(client, link)
