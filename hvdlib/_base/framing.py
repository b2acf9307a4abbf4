"""What travels over a proven connection: a JSON message and a body of bytes, after their sizes."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable
from typing import Any

MOST_MESSAGE_BYTES = 16 << 20
_SIZES = struct.Struct("!IQ")
_READ_BYTES = 1 << 20


def read_exactly(read: Callable[[int], bytes], count: int) -> bytes:
    """Never reads ahead, since what follows may belong to the native session."""
    parts = []
    while count:
        if not (part := read(min(count, _READ_BYTES))):
            raise ConnectionError("it closed the connection")
        parts.append(part)
        count -= len(part)
    return b"".join(parts)


def pack(message: Any, body: bytes = b"") -> bytes:
    text = json.dumps(message).encode()
    if len(text) > MOST_MESSAGE_BYTES:
        raise ValueError(f"a message of {len(text)} bytes is past the limit, {MOST_MESSAGE_BYTES}")
    return _SIZES.pack(len(text), len(body)) + text + body


def receive(read: Callable[[int], bytes], most_body_bytes: int = 0) -> tuple[Any, bytes]:
    """Raises `ConnectionError` for a frame that is cut short, malformed or past a limit."""
    sizes = _SIZES.unpack(read_exactly(read, _SIZES.size))
    for size, most in zip(sizes, (MOST_MESSAGE_BYTES, most_body_bytes), strict=True):
        if size > most:
            raise ConnectionError(f"it announced {size} bytes, where the limit is {most}")
    try:
        message = json.loads(read_exactly(read, sizes[0]))
    except (ValueError, RecursionError):
        raise ConnectionError("it sent a malformed message") from None
    return message, read_exactly(read, sizes[1])
