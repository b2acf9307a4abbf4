"""Finds the ranks that have pinned a GPU, without waiting for any of them.

A *claim* is an abstract socket address, made of the job, the GPU and the rank, that carries no
data. A rank claims before it looks for the claims of others, so of two ranks that pin one GPU at
least one sees the other. The kernel drops the claims of a rank that dies.
"""

from __future__ import annotations

import hashlib
import socket

from hvdlib._bootstrap.job import Job
from hvdlib._core import runtime as _runtime
from hvdlib._net.notices import is_held

_own: dict[str, socket.socket] = {}  # at most one, by the job's token


def claim(job: Job, uuid: str) -> list[int]:
    """Replaces this rank's claim. Returns the other ranks of its host that hold one on `uuid`."""
    own_host = job.hosts[job.rank]
    peers = [rank for rank, host in enumerate(job.hosts) if host == own_host and rank != job.rank]
    address = _address(job, uuid, job.rank)
    if peers and not is_held(address):
        release()
        own = _own[job.token] = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        own.bind(address)
        own.shutdown(socket.SHUT_RD)
    return [peer for peer in peers if is_held(_address(job, uuid, peer))]


def release() -> None:
    while _own:
        _own.popitem()[1].close()


def _address(job: Job, uuid: str, rank: int) -> str:
    digest = hashlib.sha256(ascii((job.token, uuid, rank)).encode())
    return "\0hvdlib-gpu-" + digest.hexdigest()[:32]


def _release_if_stale() -> None:
    if _runtime.active is None or _runtime.active.job.token not in _own:
        release()


_runtime.mirrors.append(_release_if_stale)
