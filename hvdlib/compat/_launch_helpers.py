"""The small modules of `horovod.runner.common.util`, which other projects' launchers import."""

from __future__ import annotations

import base64
import hashlib
import hmac
import os
import secrets
import socket
import time
from typing import Any

import cloudpickle

from _hvdbase.launchers import find_launchers
from hvdlib._bootstrap.host import host_id

SECRET_LENGTH = DIGEST_LENGTH = 32


def make_secret_key() -> bytes:
    return secrets.token_bytes(SECRET_LENGTH)


def compute_digest(key: bytes, message: bytes) -> bytes:
    return hmac.digest(key, message, "sha256")


def check_digest(key: bytes, message: bytes, digest: bytes) -> bool:
    return hmac.compare_digest(compute_digest(key, message), digest)


class TimeoutException(Exception):
    pass


class Timeout:
    """Runs from when it is made. `{activity}` in the message stands for what was awaited."""

    def __init__(self, timeout: float, message: str) -> None:
        self._end = time.monotonic() + timeout
        self._message = message

    def remaining(self) -> float:
        return max(0, self._end - time.monotonic())

    def timed_out(self) -> bool:
        return self.remaining() == 0

    def check_time_out_for(self, activity: str) -> None:
        if self.timed_out():
            raise TimeoutException(self._message.replace("{activity}", activity))


def dumps_base64(obj: object, to_ascii: bool = True) -> str | bytes:
    encoded = base64.b64encode(cloudpickle.dumps(obj))
    return encoded.decode() if to_ascii else encoded


def loads_base64(encoded: str | bytes) -> Any:
    return cloudpickle.loads(base64.b64decode(encoded))


def host_hash(salt: object = None) -> str:
    """Equal for processes that can share memory, and that give the same salt."""
    digest = hashlib.sha256(f"{host_id()} {salt}".encode()).hexdigest()
    return f"{socket.gethostname().partition('.')[0]}-{digest[:32]}"


def get_env_rank_and_size() -> tuple[int, int]:
    """As the launcher's variables give them, before `init`."""
    launchers = find_launchers(os.environ)
    return launchers[0].rank_and_size(os.environ) if launchers else (0, 1)
