"""Pairing up the collectives of one communicator, and finding those that disagree."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from hvdtest._shared import calls as c
from hvdtest._shared.calls import Call
from hvdtest._shared.datatypes import are_alike

# Calls that only some members have made. With more, the communicator is no longer checked.
_MOST_UNPAIRED = 50_000


def _origins(calls: Mapping[int, Call]) -> set[c.Origin]:
    return {call.origin for call in calls.values()}


def are_of_different_tests(calls: Mapping[int, Call]) -> bool:
    """A fixture may be set up in different tests."""
    return len(origins := _origins(calls)) > 1 and all(each.phase == c.BODY for each in origins)


def may_be_one_cached(calls: Mapping[int, Call]) -> bool:
    """Whether they may be one call that each rank makes when it first needs the result."""
    is_one_line = len({call.sites[:1] for call in calls.values()}) == 1
    return is_one_line and any(call.may_be_cached for call in calls.values())


class Order:
    """Ranks are those of the test. Pairing stops at calls that are `disputed`.

    They are if they disagree, or if some member has made a call at their position that is unseen.
    `crossings` gets the first calls that are paired between two tests, or two phases of one.
    """

    def __init__(self, members: Sequence[int], crossings: deque[Mapping[int, Call]]) -> None:
        self.is_waived = False
        self.disputed: dict[int, Call] = {}
        self.disputed_at = 0.0
        self.reached = dict.fromkeys(members, 0)  # How many each has begun, seen or not.
        self._members, self._crossings = members, crossings
        self._agreed = self._made_up = 0
        self._crossed: set[c.Origin] = set()  # The last different tests whose calls were paired.
        self._queues: dict[int, deque[Call]] = {rank: deque() for rank in members}

    def __bool__(self) -> bool:
        return any(self._queues.values())

    def add(self, rank: int, call: Call) -> None:
        if not self.is_waived and call.number >= self._made_up:
            self._queues[rank].append(call)
            self.reached[rank] = call.number + 1

    def note_agreed(self, rank: int, count: int) -> None:
        """A rank has seen all members make the same call, the last of `count`."""
        self._agreed = max(self._agreed, count)
        self.reached[rank] = max(self.reached[rank], count)

    def advance(self) -> None:
        queues, horizon = self._queues, min(self.reached.values())
        if not self.disputed:
            self._drop_identical()
        while not self.disputed and (heads := {r: q[0] for r, q in queues.items() if q}):
            if (number := min(call.number for call in heads.values())) >= horizon:
                break
            calls = {rank: call for rank, call in heads.items() if call.number == number}
            is_unseen = len(calls) < len(queues) and number >= self._agreed
            if is_unseen or self.difference(calls) or self._need_a_verdict(calls):
                self.disputed, self.disputed_at = calls, time.monotonic()
            else:
                self._pair(calls)
        if any(len(queue) > _MOST_UNPAIRED for queue in queues.values()):
            self.waive()

    def _pair(self, calls: Mapping[int, Call]) -> None:
        for rank in calls:
            self._queues[rank].popleft()
        if len(origins := _origins(calls)) > 1 and origins != self._crossed:
            self._crossed = origins
            if any(origin.phase != c.WIDE_FIXTURE for origin in origins):
                self._crossings.append(calls)

    def _drop_identical(self) -> None:
        """The usual case, in a fraction of the time."""
        queues = list(self._queues.values())
        while all(queues):
            first = queues[0][0]
            if any(queue[0] != first for queue in queues) or first.sent != first.received:
                return
            if first.sent is not None and not isinstance(first.sent[1], int):
                return
            for queue in queues:
                queue.popleft()

    def at(self, number: int) -> dict[int, Call]:
        """The unpaired calls at one position."""
        return {
            rank: call
            for rank, queue in self._queues.items()
            if queue and queue[0].number <= number <= queue[-1].number
            for call in queue
            if call.number == number
        }

    def missing(self, number: int) -> set[int]:
        return {rank for rank, count in self.reached.items() if count <= number}

    def unpaired(
        self, counts: Callable[[int, Call], bool] = lambda *_: True
    ) -> list[tuple[int, Call]]:
        """A caller and its call for each position, in order."""
        calls = {
            call.number: (rank, call)
            for rank, queue in self._queues.items()
            for call in queue
            if counts(rank, call)
        }
        return [calls[number] for number in sorted(calls)]

    def accept(self) -> None:
        self._pair(self.disputed)
        self.disputed = {}
        self.advance()

    def retract(self, rank: int, call: Call) -> None:
        """The rank will not make this call after all."""
        if (queue := self._queues[rank]) and queue[-1] == call:
            self.reached[rank] = queue.pop().number
            self.disputed = {}

    def make_up(self, number: int) -> None:
        """All members begin the same call at this position, whatever they log for it."""
        self._made_up, self.disputed = max(self._made_up, number + 1), {}
        for rank, queue in self._queues.items():
            self.reached[rank] = max(self.reached[rank], number + 1)
            while queue and queue[0].number <= number:
                queue.popleft()

    def waive(self) -> None:
        self.is_waived, self.disputed = True, {}
        for queue in self._queues.values():
            queue.clear()

    def _need_a_verdict(self, calls: Mapping[int, Call]) -> bool:
        """Of a cached helper's calls, the first stands for the rest."""
        if not are_of_different_tests(calls):
            return False
        return not (_origins(calls) == self._crossed and may_be_one_cached(calls))

    def difference(self, calls: Mapping[int, Call]) -> str | None:
        """In what the calls at one position disagree."""
        terms = {(call.operation, call.peer, call.op) for call in calls.values()}
        if len(terms) > 1:
            if len({operation for operation, _, _ in terms}) > 1:
                return "kind or order"
            if len({root for _, root, _ in terms}) > 1:
                return "root"
            if len({op for _, _, op in terms} - {None}) > 1:
                return "op"
        data = {each for call in calls.values() for each in (call.sent, call.received) if each}
        if len(data) > 1 or any(isinstance(sizes, tuple) for _, sizes in data):
            return self._difference_in_data(calls)
        return None

    def _difference_in_data(self, calls: Mapping[int, Call]) -> str | None:
        places = {rank: place for place, rank in enumerate(self._members)}
        sent = [(places[rank], call.sent) for rank, call in calls.items() if call.sent]
        received = [(places[r], call.received) for r, call in calls.items() if call.received]
        is_reduction = any(call.op for call in calls.values())
        found = None
        for source, (kind, sizes) in sent:
            for target, (other_kind, other_sizes) in received:
                size = sizes if isinstance(sizes, int) else sizes[target]
                is_bytes = is_reduction and (kind is None) != (other_kind is None)
                if size and (is_bytes or not are_alike(kind, other_kind, size)):
                    return "datatype"
                if size != (other_sizes if isinstance(other_sizes, int) else other_sizes[source]):
                    found = "count"
        return found
