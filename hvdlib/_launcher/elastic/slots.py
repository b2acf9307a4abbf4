"""The slots that an elastic job may use."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from hvdlib._errors import MOST_RESETS_WITHOUT_PROGRESS

_LEAST_TO_DOUBLE = 0.5


class Slot(NamedTuple):
    host: str
    position: int


class Slots:
    """A slot whose worker has failed is blacklisted: for good, or for a time that doubles at each
    failure. The other slots of its host are not, since their workers may be the survivors."""

    def __init__(self, listed: dict[str, int], cooldown: tuple[float, float] | None) -> None:
        self.listed = listed
        self.failures: Counter[Slot] = Counter()
        self._cooldown = cooldown
        self._blacklisted_until: dict[Slot, float] = {}

    def is_listed(self, slot: Slot) -> bool:
        return slot.position < self.listed.get(slot.host, 0)

    def blacklist(self, slot: Slot, now: float) -> None:
        least, most = self._cooldown or (math.inf, math.inf)
        doublings = min(self.failures[slot], 64)
        seconds = max(least, _LEAST_TO_DOUBLE) * 2.0**doublings if doublings else least
        self._blacklisted_until[slot] = now + min(seconds, most)
        self.failures[slot] += 1

    def are_hopeless(self, needed: int) -> bool:
        """Whether some keep failing, and fewer than `needed` do not."""
        failing = [s for s, count in self.failures.items() if count > MOST_RESETS_WITHOUT_PROGRESS]
        hopeful = sum(self.listed.values()) - sum(map(self.is_listed, failing))
        return bool(failing) and hopeful < needed

    def free(self, occupied: Collection[Slot], now: float) -> Iterator[Slot]:
        """Pass an infinite `now` for those that will ever be."""
        for host, count in self.listed.items():
            for slot in (Slot(host, position) for position in range(count)):
                until = self._blacklisted_until.get(slot, 0)
                if slot not in occupied and until <= now and until < math.inf:
                    yield slot
