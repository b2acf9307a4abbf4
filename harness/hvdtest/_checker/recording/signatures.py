"""The numbers by which members compare a collective on the board."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from hvdtest._checker.recording.board import fingerprint
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._shared.calls import ANY, VARYING, Data, Origin


class Signatures(NamedTuple):
    terms: int  # Equal on all members that agree.
    counts: int | None = None  # If sizes vary: sums to zero if each receives what the others send.
    sizes: int | None = None  # On Gloo, which aborts on a message that is too long: equal if even.


@functools.lru_cache(256)
def sign(comm: Communicator, terms: tuple[Any, ...], origin: Origin, epoch: int) -> Signatures:
    """`terms` are without their buffers."""
    operation, root, op, sent, received = terms
    kind, size = sent or received or (None, 0)
    signature = (fingerprint(operation, op, kind, origin), root, epoch)
    if not operation.endswith(VARYING):
        # A rank that would receive other than it sends must not seem to agree.
        own = comm.rank + 1 if sent and received and sent != received else 0
        return Signatures(hash((signature, size, own)))
    is_even = isinstance(size, int) and (received or sent) == (kind, size)
    sizes = (hash(size) if is_even else -1) if comm.is_gloo else None
    return Signatures(hash(signature), _balance(comm.rank, comm.size, root, sent, received), sizes)


def _balance(rank: int, size: int, root: int, sent: Data | None, received: Data | None) -> int:
    def sizes(data: Data | None) -> list[tuple[int, int]]:
        if data is None:
            return []
        if isinstance(data[1], tuple):
            return [(peer, count) for peer, count in enumerate(data[1]) if count]
        return [(peer, data[1]) for peer in (range(size) if root == ANY else [root]) if data[1]]

    def weight(*transfer: int) -> int:
        return hash(transfer) ** 2 >> 48  # A tuple's hash is so nearly linear that errors cancel.

    total = sum(weight(rank, peer, count) for peer, count in sizes(sent))
    total -= sum(weight(peer, rank, count) for peer, count in sizes(received))
    return total + bool(sent and received and sent[0] != received[0])
