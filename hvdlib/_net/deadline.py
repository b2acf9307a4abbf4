"""The one time limit that all steps of start-up share."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from _hvdbase.ranks import name_ranks
from hvdlib._errors import PeerLostError

_LONGEST_PAUSE = 0.02


def raise_if_exited(exited: list[int]) -> None:
    if exited:
        message = f"init failed: {name_ranks(exited)} exited without joining"
        raise PeerLostError(message, exited) from None


class Deadline:
    def __init__(self, seconds: float) -> None:
        """0 means no limit."""
        self._seconds = seconds
        self._start = time.monotonic()
        self.exited_ranks: Callable[[], list[int]] = list
        self.is_cancelled: Callable[[], bool] = bool

    def remaining(self, awaited: Iterable[int]) -> float | None:
        """Seconds left. Raises, naming the awaited ranks, if there are none."""
        if not self._seconds:
            return None
        left = self._start + self._seconds - time.monotonic()
        if left <= 0:
            raise self.missed(awaited)
        return min(left, 1e6)  # poll() counts milliseconds in 32 bits

    def is_near(self) -> bool:
        return 0 < self._seconds < time.monotonic() - self._start + 1

    def missed(self, awaited: Iterable[int]) -> PeerLostError:
        ranks = list(awaited)
        return PeerLostError(
            f"init failed: {name_ranks(ranks) if ranks else 'some rank'} did not call init() "
            f"within {self._seconds:g} s (HVDLIB_START_TIMEOUT)",
            ranks,
        )

    def raise_if_any_exited(self) -> None:
        raise_if_exited(self.exited_ranks())

    def interval(self, awaited: Iterable[int]) -> float:
        """How long to wait before asking again. Raises if the job cannot start any more."""
        self.raise_if_any_exited()
        if self.is_cancelled():
            raise PeerLostError("init failed: a worker has left")
        return min(self.remaining(awaited) or _LONGEST_PAUSE, _LONGEST_PAUSE)

    def pause(self, awaited: Iterable[int]) -> None:
        """Between polls: briefly at first, and longer the longer the wait has been."""
        time.sleep(min((time.monotonic() - self._start) / 16, self.interval(awaited)))
