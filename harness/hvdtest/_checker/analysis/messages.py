"""Pairing up the sends and receives of one communicator."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from hvdtest._shared import calls as c
from hvdtest._shared.calls import Call
from hvdtest._shared.datatypes import are_alike

# Calls that have no partner yet. With more, the communicator is no longer checked.
_MOST_UNPAIRED = 50_000

_Envelope = tuple[int, int, int]  # Source, destination and tag.


class Channels:
    """Ranks are those of the communicator. Messages with one envelope do not overtake."""

    def __init__(self) -> None:
        self.is_waived = False
        self._queues: dict[_Envelope, deque[Call]] = {}  # Each has sends, or else receives.
        self._count = 0

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, rank: int, call: Call) -> Call | None:
        """Return the call that it pairs with, if that is known by now."""
        if self.is_waived:
            return None
        queue = self._queues.get(envelope := _envelope(rank, call))
        if queue is None:
            queue = self._queues[envelope] = deque()
        elif queue[0].kind != call.kind:
            self._count -= 1
            if len(queue) == 1:
                del self._queues[envelope]
            return queue.popleft()
        queue.append(call)
        self._count += 1
        if self._count > _MOST_UNPAIRED:
            self.waive()
        return None

    def is_unpaired(self, rank: int, call: Call) -> bool:
        queue = self._queues.get(_envelope(rank, call), ())
        return any((each.number, each.kind) == (call.number, call.kind) for each in queue)

    def remove(self, rank: int, call: Call) -> None:
        if self.is_unpaired(rank, call):
            queue = self._queues[envelope := _envelope(rank, call)]
            queue.remove(next(each for each in queue if each.number == call.number))
            self._count -= 1
            if not queue:
                del self._queues[envelope]

    def replace(self, rank: int, call: Call) -> None:
        """Put it in the place of the unpaired call with its number, if that is there."""
        queue = self._queues.get(_envelope(rank, call), deque())
        for back, each in enumerate(reversed(queue), 1):
            if (each.number, each.kind) == (call.number, call.kind):
                queue[-back] = call
                return

    def put_in_place(self, rank: int, send: Call, test: int) -> bool:
        """If `test` has left a message with this envelope, let `send` stand for that one."""
        queue = self._queues.get(_envelope(rank, send), deque())
        for position, each in enumerate(queue):
            if each.kind == c.SEND and each.origin.test == test:
                queue[position] = send._replace(sent=each.sent)
                return True
        return False

    def unpaired(self, kind: str) -> Iterator[tuple[int, Call]]:
        """Each with the rank that made it."""
        for (source, destination, _), queue in list(self._queues.items()):
            if queue[0].kind == kind:
                yield from [(source if kind == c.SEND else destination, call) for call in queue]

    def has_message_for(self, rank: int, receive: Call) -> bool:
        return any(
            destination == rank and queue[0].kind == c.SEND and receive.accepts(source, tag)
            for (source, destination, tag), queue in self._queues.items()
        )

    def waive(self) -> None:
        self.is_waived, self._queues, self._count = True, {}, 0


def _envelope(rank: int, call: Call) -> _Envelope:
    return (rank, call.peer, call.tag) if call.kind == c.SEND else (call.peer, rank, call.tag)


def difference(send: Call, receive: Call, *, allows_shorter: bool) -> str | None:
    if send.sent is None or receive.received is None:
        return None
    (kind, size), (other_kind, other_size) = send.sent, receive.received
    assert isinstance(size, int)
    if (size or send.sent == c.PICKLE) and not are_alike(kind, other_kind, size):
        return "datatype"
    return None if allows_shorter or size == other_size else "count"
