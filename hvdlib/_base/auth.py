"""Both ends of every connection prove that they know a key, before anything else is read.

    caller:   knock  = its number, a random challenge, and their MAC
    listener: answer = a random challenge, and the MAC of the knock and that challenge
    caller:   a MAC of the same two, under another label

All three have fixed sizes. A listener says nothing to a caller that cannot knock, and a recorded
knock leads no further, since each MAC after it covers a fresh challenge from the other end.
What follows the proof is neither encrypted nor signed.
"""

from __future__ import annotations

import errno
import hmac
import secrets
import selectors
import socket
import struct
import time
from collections.abc import Iterable
from dataclasses import dataclass

from hvdlib._base.framing import read_exactly

_CHALLENGE_BYTES = 16
_MAC_BYTES = 32
_CLAIM = struct.Struct(f"!I{_CHALLENGE_BYTES}s")
# Unproven connections that are kept, beyond one for each expected caller.
_MOST_STRANGERS = 64


class TurnedAwayError(ConnectionError):
    """The listener hung up: it has another key, has gone, or had to make room among strangers."""


def derive(secret: bytes, purpose: str) -> bytes:
    return hmac.digest(secret, purpose.encode(), "sha256")


def _mac(key: bytes, label: bytes, text: bytes) -> bytes:
    return hmac.digest(key, label + b"\0" + text, "sha256")


def prove(link: socket.socket, key: bytes, caller: int) -> None:
    """The caller's side. It blocks for as long as the socket's timeout allows."""
    claim = _CLAIM.pack(caller, secrets.token_bytes(_CHALLENGE_BYTES))
    try:
        link.sendall(claim + _mac(key, b"knock", claim))
        answer = read_exactly(link.recv, _CHALLENGE_BYTES + _MAC_BYTES)
        said = claim + answer[:_CHALLENGE_BYTES]
        if hmac.compare_digest(answer[_CHALLENGE_BYTES:], _mac(key, b"listener", said)):
            link.sendall(_mac(key, b"caller", said))
            return
    except ConnectionError:
        raise TurnedAwayError("it hung up, as it does on a caller with another secret") from None
    raise ConnectionError("what listens there does not know this job's secret")


@dataclass
class _Stranger:
    heard: bytes = b""
    said: bytes = b""  # Both challenges, once it has knocked.


class Gate:
    """The listener's side. It never waits for any one caller."""

    def __init__(self, listeners: Iterable[socket.socket], key: bytes, expected: int) -> None:
        self._key = key
        self._room = expected + _MOST_STRANGERS
        self._strangers: dict[socket.socket, _Stranger] = {}  # Oldest first.
        self._selector = selectors.DefaultSelector()
        for listener in listeners:
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ, listener)

    def admit(self, seconds: float | None) -> list[tuple[int, socket.socket]]:
        """Waits up to `seconds` for anything to happen. Returns the callers that it proved."""
        proven = []
        for key, _ in self._selector.select(seconds):
            link = key.data
            if link in self._strangers:
                if (caller := self._hear(link)) is not None:
                    self._forget(link)
                    link.setblocking(True)
                    proven.append((caller, link))
            elif link.fileno() >= 0:  # Not a stranger that was dropped earlier in this loop.
                self._accept(link)
        return proven

    def close(self) -> None:
        for link in self._strangers:
            link.close()
        self._selector.close()

    def _accept(self, listener: socket.socket) -> None:
        if len(self._strangers) >= self._room:
            self._make_room()
        try:
            link, _ = listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                if not self._strangers:
                    raise
                self._make_room()
            return
        link.setblocking(False)
        self._strangers[link] = _Stranger()
        self._selector.register(link, selectors.EVENT_READ, link)

    def _make_room(self) -> None:
        self._drop(min(self._strangers, key=lambda link: bool(self._strangers[link].said)))

    def _hear(self, link: socket.socket) -> int | None:
        stranger = self._strangers[link]
        due = _MAC_BYTES if stranger.said else _CLAIM.size + _MAC_BYTES
        try:
            if not (more := link.recv(due - len(stranger.heard))):
                raise ConnectionError
            stranger.heard += more
            if len(stranger.heard) < due:
                return None
            claim, mac = stranger.heard[:-_MAC_BYTES], stranger.heard[-_MAC_BYTES:]
            label = b"caller" if stranger.said else b"knock"
            if not hmac.compare_digest(mac, _mac(self._key, label, stranger.said or claim)):
                raise ConnectionError
            if stranger.said:
                return int(_CLAIM.unpack_from(stranger.said)[0])
            challenge = secrets.token_bytes(_CHALLENGE_BYTES)
            stranger.heard, stranger.said = b"", claim + challenge
            link.sendall(challenge + _mac(self._key, b"listener", stranger.said))
        except OSError:
            self._drop(link)
        return None

    def _forget(self, link: socket.socket) -> None:
        self._selector.unregister(link)
        del self._strangers[link]

    def _drop(self, link: socket.socket) -> None:
        self._forget(link)
        link.close()


def call(address: tuple[str, int], key: bytes, caller: int, seconds: float | None) -> socket.socket:
    """A proven TCP connection. `seconds` stays its timeout."""
    retries = 5  # A flood of strangers can push a rightful caller out before it has knocked.
    while True:
        link = socket.create_connection(address, seconds)
        try:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            prove(link, key, caller)
        except BaseException as error:
            link.close()
            if not (retries and isinstance(error, TurnedAwayError)):
                raise
            retries -= 1
            time.sleep(0.01)
        else:
            return link
