"""A socket between every two ranks.

Each rank listens, connects to the lower ranks and accepts the higher ones. Ranks of one host use
abstract Unix sockets, which leave no file behind; their names derive from the job's secret, so no
server is needed to find them. A connection counts only once it has sent a token that also derives
from the secret, and nothing else that it sends is read before that.
"""

from __future__ import annotations

import hmac
import json
import os
import selectors
import socket
import struct
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from hvdlib._bootstrap.deadline import Deadline
from hvdlib._errors import PeerLostError

_TOKEN_BYTES = 32
_LENGTH = struct.Struct("=I")
_CREDENTIALS = struct.Struct("=iII")
_MOST_STRANGERS = 64


class Mesh:
    """Its sockets close with `resources`."""

    def __init__(
        self, rank: int, size: int, secret: bytes, deadline: Deadline, resources: ExitStack
    ) -> None:
        self._rank = rank
        self._size = size
        self._secret = secret
        self._deadline = deadline
        self._resources = resources
        self._peers: dict[int, socket.socket] = {}

    @property
    def size(self) -> int:
        return self._size

    def connect(self, remote: Mapping[int, tuple[str, int]], tcp: socket.socket | None) -> None:
        """`remote` holds the addresses of ranks on other hosts, which reach this one at `tcp`."""
        if self._size == 1:
            return
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._address(self._rank))
            listener.listen(self._size + _MOST_STRANGERS)
            for peer in range(self._rank):
                with self._talking_to(peer):
                    self._peers[peer] = self._dial(peer, remote.get(peer))
                    self._peers[peer].sendall(self._token(self._rank, peer))
            self._accept([listener] if tcp is None else [listener, tcp])

    def allgather(self, record: Any) -> list[Any]:
        data = json.dumps(record).encode()
        for peer, link in self._peers.items():
            with self._talking_to(peer):
                link.sendall(_LENGTH.pack(len(data)) + data)
        records = []
        for peer in range(self._size):
            if peer == self._rank:
                records.append(json.loads(data))
            else:
                (length,) = _LENGTH.unpack(self._receive(peer, _LENGTH.size))
                records.append(json.loads(self._receive(peer, length)))
        return records

    def broadcast_descriptor(self, fd: int) -> int:
        """Rank 0's descriptor. Those that a rank receives close with `resources`."""
        if self._rank != 0:
            return self._take_descriptor(0)
        for peer in self._peers:
            self._give_descriptor(peer, fd)
        return fd

    def allgather_descriptors(self, fd: int) -> list[int]:
        """The peers' descriptors by rank, and -1 for this one. Each is sent only once it is asked
        for, because the kernel limits how many a user may have in flight."""
        fds = [-1] * self._size
        for distance in range(1, self._size):
            source, target = ((self._rank + step) % self._size for step in (-distance, distance))
            with self._talking_to(source):
                self._peers[source].sendall(b"?")
            self._receive(target, 1)
            self._give_descriptor(target, fd)
            fds[source] = self._take_descriptor(source)
        return fds

    def descriptors(self) -> list[int]:
        return [self._peers[p].fileno() if p in self._peers else -1 for p in range(self._size)]

    def pids(self) -> list[int]:
        """As this process sees them: the kernel translates between PID namespaces, or gives 0."""
        pids = [0] * self._size
        for peer, link in self._peers.items():
            credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            pids[peer] = _CREDENTIALS.unpack(credentials)[0]
        return pids

    def _give_descriptor(self, peer: int, fd: int) -> None:
        with self._talking_to(peer):
            socket.send_fds(self._peers[peer], [b"."], [fd])

    def _take_descriptor(self, peer: int) -> int:
        with self._talking_to(peer):
            _, fds, _, _ = socket.recv_fds(self._peers[peer], 1, 1)
            if not fds:
                raise ConnectionError("it sent no shared memory")
        self._resources.callback(os.close, fds[0])
        return fds[0]

    def _derive(self, purpose: str) -> bytes:
        return hmac.digest(self._secret, purpose.encode(), "sha256")

    def _address(self, rank: int) -> str:
        return "\0hvdlib-" + self._derive(f"address {rank}").hex()[:32]

    def _token(self, caller: int, listener: int) -> bytes:
        return self._derive(f"token {caller} {listener}")

    @contextmanager
    def _talking_to(self, peer: int) -> Iterator[None]:
        if peer in self._peers:
            self._peers[peer].settimeout(self._deadline.remaining([peer]))
        try:
            yield
        except TimeoutError:
            raise self._deadline.missed([peer]) from None
        except (ConnectionError, socket.gaierror) as error:
            raise PeerLostError(f"init failed: lost rank {peer} ({error})", [peer]) from None

    def _dial(self, peer: int, address: tuple[str, int] | None) -> socket.socket:
        if address is not None:
            link = socket.create_connection(address, self._deadline.remaining([peer]))
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return self._resources.enter_context(link)
        link = self._resources.enter_context(socket.socket(socket.AF_UNIX))
        link.settimeout(self._deadline.remaining([peer]))
        while True:
            try:
                link.connect(self._address(peer))
            except (ConnectionRefusedError, BlockingIOError):
                self._deadline.pause([peer])
            else:
                return link

    def _accept(self, listeners: list[socket.socket]) -> None:
        awaited = {self._token(p, self._rank): p for p in range(self._rank + 1, self._size)}
        strangers: dict[socket.socket, bytes] = {}
        with selectors.DefaultSelector() as selector, ExitStack() as cleanup:

            @cleanup.callback
            def close_strangers() -> None:
                for link in strangers:
                    link.close()

            def judge(link: socket.socket) -> None:
                selector.unregister(link)
                if (peer := awaited.pop(strangers.pop(link), None)) is None:
                    link.close()
                else:
                    self._peers[peer] = self._resources.enter_context(link)

            for listener in listeners:
                selector.register(listener, selectors.EVENT_READ, listener)
            while awaited:
                for key, _ in selector.select(self._deadline.interval(awaited.values())):
                    if key.data in strangers:
                        more = _read_some(key.data, _TOKEN_BYTES - len(strangers[key.data]))
                        strangers[key.data] += more
                        if not more or len(strangers[key.data]) == _TOKEN_BYTES:
                            judge(key.data)
                    elif key.data in listeners:
                        if len(strangers) > self._size + _MOST_STRANGERS:
                            judge(next(iter(strangers)))
                        link, _ = key.data.accept()
                        strangers[link] = b""
                        selector.register(link, selectors.EVENT_READ, link)

    def _receive(self, peer: int, count: int) -> bytes:
        """Exactly `count` bytes: what follows them belongs to the native session."""
        data = b""
        with self._talking_to(peer):
            while len(data) < count:
                if not (more := self._peers[peer].recv(count - len(data))):
                    raise ConnectionError("it closed the connection")
                data += more
        return data


def _read_some(link: socket.socket, count: int) -> bytes:
    try:
        return link.recv(count)
    except OSError:
        return b""
