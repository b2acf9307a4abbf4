"""A communicator or process group, as one of its members knows it."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable
from itertools import islice

from hvdtest._checker.recording.board import Picker, picker
from hvdtest._shared.calls import ANY, Call, Data, Declared

# Finding the receives that one may have overtaken takes a look at each.
_MOST_COMPARED = 64


class Communicator:
    def __init__(self, declared: Declared, rank: int) -> None:
        self.id = declared.comm
        self.library = declared.library
        self.is_gloo = declared.is_gloo
        self.members = declared.members
        self.size = len(declared.members)
        self.rank = declared.members.index(rank)
        self.pick = picker(declared.members)
        self.count = 0  # Of collectives.
        self.is_waived = False
        self.receives: dict[int, Call] = {}  # Posted and not yet logged, in order, by number.
        self.forming: dict[Hashable, Communicator] = {}
        self._is_shuffled = False
        self._children: Counter[Hashable] = Counter()

    @functools.cached_property
    def pick_one(self) -> list[Picker]:
        return [picker([member]) for member in self.members]

    def child_id(self, members: tuple[int, ...], tag: int = 0) -> int:
        """The same on all members, which make communicators from this one in the same order."""
        self._children[members, tag] += 1
        return hash((self.id, members, tag, self._children[members, tag]))

    def balance(self, root: int, sent: Data | None, received: Data | None) -> int:
        """A number that sums to zero over the members, if each receives what the others send."""
        return _balance(self.rank, self.size, root, sent, received)

    def match(self, call: Call, source: int, tag: int) -> Call:
        """Return `call` with the envelope of its message, for the log.

        Messages go to receives in the order of posting, and the log has that of completion. Where
        the two may differ, element types are forgotten.
        """
        receives = self.receives
        if not receives and call.peer == source and call.tag == tag:
            return call
        received = receives.get(call.number, call).received
        for earlier in list(islice(receives.values(), _MOST_COMPARED)):
            if earlier.number >= call.number:
                break
            differs = (earlier.received or (None,))[0] != (received or (None,))[0]
            if differs and earlier.accepts(source, tag):
                receives[earlier.number], received = earlier._replace(received=None), None
        else:
            self._is_shuffled |= len(receives) >= _MOST_COMPARED
        if self._is_shuffled:
            received = None
        receives.pop(call.number, None)
        self._is_shuffled &= bool(receives)
        if call.peer == source and call.tag == tag and call.received is received:
            return call
        return call._replace(peer=source, tag=tag, received=received)


@functools.lru_cache(64)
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
