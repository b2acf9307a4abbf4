"""A communicator or process group, as one of its members knows it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from itertools import islice

from hvdtest._checker.recording.board import picker
from hvdtest._shared.calls import Call, Declared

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

    def child_id(self, members: tuple[int, ...], tag: int = 0) -> int:
        """The same on all members, which make communicators from this one in the same order."""
        self._children[members, tag] += 1
        return hash((self.id, members, tag, self._children[members, tag]))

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
