"""The control channel: pickles on a socket whose two ends have proved they know a secret."""

from __future__ import annotations

import hmac
import json
import os
import secrets
import shutil
import socket
import struct
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from pickle import HIGHEST_PROTOCOL, dumps, loads  # By name: tests patch the module.

_LENGTH = struct.Struct("!Q")
_NONCE_BYTES = _PROOF_BYTES = 32
# sockaddr_un holds about 100 bytes, and TMPDIR can be longer.
_LONGEST_SOCKET_FOLDER = 60


@dataclass(frozen=True)
class Endpoint:
    """Where the controller listens: a Unix socket's path, or a host when `port` is set."""

    address: str
    port: int | None
    secret: str

    def encode(self) -> str:
        return json.dumps([self.address, self.port, self.secret])

    @classmethod
    def decode(cls, text: str) -> Endpoint:
        return cls(*json.loads(text))

    def proof(self, role: bytes, nonces: bytes) -> bytes:
        return hmac.digest(self.secret.encode(), role + nonces, "sha256")


class Connection:
    """Any thread may send; one thread receives."""

    def __init__(self, sock: socket.socket) -> None:
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = sock
        self._buffer = bytearray()
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object) -> None:
        """A lost peer is not an error here: the receiving side finds out, and acts on it."""
        body = dumps(message, HIGHEST_PROTOCOL)
        with self._sending:
            try:
                self._socket.sendall(_LENGTH.pack(len(body)) + body)
            except TimeoutError:
                self._socket.shutdown(socket.SHUT_RDWR)  # Half a message has been written.
            except OSError:
                pass

    def receive(self) -> list[object]:
        """Read once, and return the messages that this completes. Raises `EOFError`."""
        try:
            data = self._socket.recv(1 << 18)
        except OSError as error:
            raise EOFError from error
        if not data:
            raise EOFError
        self._buffer += data
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(loads(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages

    def close(self) -> None:
        self._socket.close()


def connect(endpoint: Endpoint, timeout: float) -> Connection:
    """Raises `OSError` if nobody listens, or the listener does not know the secret."""
    sock = socket.socket(socket.AF_UNIX if endpoint.port is None else socket.AF_INET)
    try:
        sock.settimeout(timeout)
        port = endpoint.port
        sock.connect(endpoint.address if port is None else (endpoint.address, port))
        nonces = _read(sock, _NONCE_BYTES) + (mine := secrets.token_bytes(_NONCE_BYTES))
        sock.sendall(mine + endpoint.proof(b"rank", nonces))
        expected = endpoint.proof(b"controller", nonces)
        if not hmac.compare_digest(_read(sock, _PROOF_BYTES), expected):
            raise ConnectionError("the listener does not know this run's secret")
    except BaseException:
        sock.close()
        raise
    sock.settimeout(None)
    return Connection(sock)


class Handshake:
    """The controller's side of authentication. It never waits: a silent caller delays nobody."""

    _SEND_TIMEOUT = 30.0

    def __init__(self, sock: socket.socket, endpoint: Endpoint) -> None:
        self._socket = sock
        self._endpoint = endpoint
        self._nonce = secrets.token_bytes(_NONCE_BYTES)
        self._answer = b""
        sock.settimeout(self._SEND_TIMEOUT)
        sock.sendall(self._nonce)

    def fileno(self) -> int:
        return self._socket.fileno()

    def advance(self) -> Connection | None:
        """Call when readable. Raises `OSError` if the caller leaves or fails the challenge."""
        wanted = _NONCE_BYTES + _PROOF_BYTES
        if not (data := self._socket.recv(wanted - len(self._answer))):
            raise ConnectionError("closed during authentication")
        self._answer += data
        if len(self._answer) < wanted:
            return None
        nonces = self._nonce + self._answer[:_NONCE_BYTES]
        expected = self._endpoint.proof(b"rank", nonces)
        if not hmac.compare_digest(self._answer[_NONCE_BYTES:], expected):
            raise ConnectionError("the caller does not know this run's secret")
        self._socket.sendall(self._endpoint.proof(b"controller", nonces))
        return Connection(self._socket)

    def close(self) -> None:
        self._socket.close()


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    endpoint: Endpoint

    @classmethod
    def open(cls, host: str | None = None) -> Listener:
        """Listen on a Unix socket in a private folder, or on TCP at `host`."""
        secret = secrets.token_hex(32)
        if host is not None:
            sock = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
            address, port = sock.getsockname()
            return cls(sock, Endpoint(address, port, secret))
        parent = None if len(tempfile.gettempdir()) < _LONGEST_SOCKET_FOLDER else "/tmp"
        path = os.path.join(tempfile.mkdtemp(prefix="hvdtest-", dir=parent), "socket")
        sock = socket.socket(socket.AF_UNIX)
        sock.bind(path)
        sock.listen(socket.SOMAXCONN)
        return cls(sock, Endpoint(path, None, secret))

    def fileno(self) -> int:
        return self.socket.fileno()

    def accept(self) -> Handshake:
        sock, _ = self.socket.accept()
        try:
            return Handshake(sock, self.endpoint)
        except OSError:
            sock.close()
            raise

    def close(self) -> None:
        self.socket.close()
        if self.endpoint.port is None:
            shutil.rmtree(Path(self.endpoint.address).parent, ignore_errors=True)


def _read(sock: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := sock.recv(count - len(data))):
            raise ConnectionError("closed during authentication")
        data += more
    return data
