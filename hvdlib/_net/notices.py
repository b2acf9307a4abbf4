"""What hvdrun and the ranks on its host tell each other when nothing connects them.

A notice is an abstract socket address that derives from the job's secret. It carries no data, and
stands for as long as its socket is open.
"""

from __future__ import annotations

import hashlib
import socket
from collections.abc import Sequence
from contextlib import suppress

# A failed rank says this on stderr, which reaches hvdrun from any host, and is then given the time.
WAITING_FOR_HELPERS = "hvdlib: the program has failed; waiting for "
MOST_SECONDS_FOR_HELPERS = 60.0  # For those that keep writing: a checkpoint, or only a log.


def address(secret: str, topic: str) -> str:
    return "\0hvdlib-notice-" + hashlib.sha256(ascii((secret, topic)).encode()).hexdigest()[:32]


def hold(notice: str) -> socket.socket:
    holder = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    with suppress(OSError):  # Another process holds it, or else the readers rely on a deadline.
        holder.bind(notice)
        holder.shutdown(socket.SHUT_RD)
    return holder


def is_held(notice: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(notice) == 0


class ExitNotices:
    """The launcher's side: which ranks it has seen exit."""

    def __init__(self) -> None:
        self._holders: list[socket.socket] = []

    def post(self, secret: str, rank: int) -> None:
        topics = [f"exited {rank}"]
        if not self._holders:
            topics = [f"exited first {rank}", *topics, "exited"]
        with suppress(OSError):  # Out of descriptors.
            self._holders += [hold(address(secret, topic)) for topic in topics]

    def close(self) -> None:
        while self._holders:
            self._holders.pop().close()


def exited(secret: str, members: Sequence[int]) -> list[int]:
    """Indices into `members`. The first to exit comes alone, as the others may have followed it."""
    if secret and is_held(address(secret, "exited")):
        for topic in ("exited first", "exited"):
            addresses = [address(secret, f"{topic} {member}") for member in members]
            if gone := [index for index, notice in enumerate(addresses) if is_held(notice)]:
                return gone
    return []


def starting_mpi(secret: str, rank: int) -> str:
    """A rank holds this address while it is in MPI_Init, which no exit of a peer interrupts."""
    return address(secret, f"starting MPI {rank}")
