"""The one time limit that all steps of start-up share."""

from __future__ import annotations

import time
from collections.abc import Iterable

from hvdlib._errors import PeerLostError, name_ranks


class Deadline:
    def __init__(self, seconds: float) -> None:
        """0 means no limit."""
        self._seconds = seconds
        self._start = time.monotonic()

    def remaining(self, awaited: Iterable[int]) -> float | None:
        """Seconds left. Raises, naming the awaited ranks, if there are none."""
        if not self._seconds:
            return None
        left = self._start + self._seconds - time.monotonic()
        if left <= 0:
            raise self.missed(awaited)
        return min(left, 1e6)  # poll() counts milliseconds in 32 bits

    def missed(self, awaited: Iterable[int]) -> PeerLostError:
        ranks = list(awaited)
        return PeerLostError(
            f"init failed: {name_ranks(ranks) if ranks else 'some rank'} did not call init() "
            f"within {self._seconds:g} s (HVDLIB_START_TIMEOUT)",
            ranks,
        )

    def pause(self, awaited: Iterable[int]) -> None:
        """Between polls: briefly at first, and longer the longer the wait has been."""
        self.remaining(awaited)
        time.sleep(min((time.monotonic() - self._start) / 16, 0.02))
