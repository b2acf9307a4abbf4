"""Choosing, from a seed, the order in which the ranks' sends and asynchronous calls begin.

Each such call draws a priority, and waits until every other rank is blocked or waits with a lower
one. The order then depends on the seed and not on timing, so it varies which message a wildcard
matches and which request completes first, and a replay repeats it.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from time import sleep

from hvdtest._shared.clock import monotonic

_BUSY, _BLOCKED = 0, 1  # Greater states are priorities.
_STATES = 1 << 20
_CHANGES = 1 << 12
# Time for a rank to wake that the last call has freed, and to come to its next.
_QUIET = 0.008
_POLL_INTERVAL = 0.0005
# A busy rank may be waiting for this one, in a way that the checker does not see.
_LONGEST_WAIT = 0.5
_MOST_IN_A_TEST = 1.0
_MOST_CALLS = 32


class Schedule:
    """One test on one rank. `statuses` has a word for each rank: its test, changes and state."""

    def __init__(self, seed: int, rank: int, test: int, statuses: memoryview | None) -> None:
        self._random = random.Random(f"order/{seed}/{rank}")
        self._rank, self._test, self._statuses = rank, test + 1, statuses
        self._calls = self._changes = 0
        self._state = _BLOCKED
        self._left = _MOST_IN_A_TEST
        self.note_busy()

    def completes_late(self) -> bool:
        """Whether an operation's result is to appear only when it is waited for."""
        return self._random.random() < 0.5

    def note_blocked(self) -> None:
        self._show(_BLOCKED)

    def note_busy(self) -> None:
        self._show(_BUSY)

    def await_turn(self, progress: Callable[[], object] | None) -> None:
        priority = self._random.randrange(_BLOCKED + 1, _STATES)
        self._calls += 1
        if self._statuses is None or self._calls > _MOST_CALLS:
            return
        self._show(priority)
        began = changed = now = monotonic()
        seen: list[int] = []
        while now < began + min(_LONGEST_WAIT, self._left):
            if (words := self._statuses.tolist()) != seen:
                seen, changed = words, now
            elif now > changed + _QUIET and all(self._yields(word, priority) for word in words):
                break
            if progress is not None:
                progress()
            sleep(_POLL_INTERVAL)
            now = monotonic()
        self._left -= now - began
        self.note_busy()

    def _yields(self, word: int, priority: int) -> bool:
        test = word // (_STATES * _CHANGES)
        return test > self._test or (test == self._test and _BUSY < word % _STATES <= priority)

    def _show(self, state: int) -> None:
        if self._statuses is not None and state != self._state:
            self._state, self._changes = state, (self._changes + 1) % _CHANGES
            self._statuses[self._rank] = (self._test * _CHANGES + self._changes) * _STATES + state
