"""Asking the ranks what they wait for, and knowing for how long each answer has held."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection

from hvdtest._shared import calls as c

# A rank that holds the GIL, or is suspended, does not answer.
_PATIENCE = 0.25
# How long calls stay held for what a rank has yet to say.
LONGEST_SILENCE = 5.0


class Surveys:
    def __init__(self) -> None:
        self.states: dict[int, c.RankState] = {}  # The answers to the last one that has ended.
        self.began = self.ended = -math.inf
        self.is_open = False
        self._serials = itertools.count()
        self._serial = -1
        self._answers: dict[int, c.RankState] = {}
        self._asked_at: dict[int, float] = {}  # Of the ranks that owe an answer.
        self._events: Counter[int] = Counter()
        self._since: dict[int, tuple[object, float]] = {}

    def begin(self, ranks: Collection[int], now: float) -> tuple[list[int], c.Survey]:
        """Return whom to ask what."""
        self._serial, self._answers = next(self._serials), {}
        self.is_open, self.began = True, now
        asked = [rank for rank in ranks if rank not in self._asked_at]
        self._asked_at |= dict.fromkeys(asked, now)
        return asked, c.Survey(self._serial)

    def read(self, rank: int, message: c.Calls) -> None:
        self._events[rank] += len(message.events)
        if (state := message.state) is not None and state.survey is not None:
            self._asked_at.pop(rank, None)
            if state.survey == self._serial:
                self._answers[rank] = state

    def end_if_due(self, now: float) -> bool:
        if not self.is_open or (self.began in self._asked_at.values() and now < self.deadline):
            return False
        self.is_open, self.ended, self.states = False, now, self._answers
        self._answers = {}
        since = {}
        for rank, state in self.states.items():
            waits = tuple(wait.serial for wait in state.waits)
            seen = (waits, state.is_running, state.is_at_link, self._events[rank], state.counts)
            earlier = self._since.get(rank)
            since[rank] = earlier if earlier and earlier[0] == seen else (seen, now)
        self._since = since
        return True

    @property
    def deadline(self) -> float:
        return self.began + _PATIENCE

    def unchanged_for(self, rank: int) -> float:
        """From the end of the first survey that saw the rank so, to the start of the last."""
        return self.began - self._since[rank][1] if rank in self.states else -math.inf

    def silent_for(self, rank: int, now: float) -> float:
        return now - self._asked_at.get(rank, now)

    def forget(self) -> None:
        """What the ranks have said is out of date, even in answers that are on their way."""
        self.states, self._since, self._answers, self._serial = {}, {}, {}, -1
