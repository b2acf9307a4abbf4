"""The waits of a rank's threads, in which the controller can release them or raise."""

from __future__ import annotations

import itertools
import sys
from _thread import get_ident
from collections.abc import Callable, Collection, Sequence
from os import sched_yield
from time import sleep
from typing import TypeVar

from hvdtest._checker.recording.places import locate
from hvdtest._checker.recording.schedule import Schedule
from hvdtest._errors import CallError, PeerStoppedError
from hvdtest._shared import calls as c
from hvdtest._shared.calls import Call
from hvdtest._shared.clock import monotonic

__tracebackhide__ = True

_T = TypeVar("_T")
VERDICTS = (CallError, PeerStoppedError)
_ASK_AFTER = 0.01
_SPINS = 100
_REFRESH_INTERVAL = 0.05
_LONGEST_SLEEP = 0.001


def always() -> bool:
    return True


class Waiting:
    """A context in which the thread is among `waits`. The listener sets `answer`."""

    __slots__ = ("_outer", "_schedule", "_waits", "answer", "wait")

    def __init__(self, wait: c.Wait, waits: dict[int, Waiting], schedule: Schedule | None) -> None:
        self.wait, self._waits, self._schedule = wait, waits, schedule
        self.answer: c.Release | c.Interrupt | None = None

    def __enter__(self) -> Waiting:
        self._outer = self._waits.get(thread := get_ident())  # A signal handler may make calls.
        self._waits[thread] = self
        if self._schedule is not None:
            self._schedule.note_blocked()
        return self

    def __exit__(self, *_: object) -> None:
        if self._outer is None:
            del self._waits[get_ident()]
        else:
            self._waits[get_ident()] = self._outer
        if self._schedule is not None:
            self._schedule.note_busy()

    def raise_if_interrupted(self) -> None:
        if isinstance(answer := self.answer, c.Interrupt):
            raise (PeerStoppedError if answer.is_secondary else CallError)(answer.text) from None


class Waits:
    """`ask` puts a wait to the controller, and `refresh` brings the log up to date."""

    def __init__(
        self,
        ask: Callable[[c.Wait], None],
        refresh: Callable[[], None],
        schedule: Callable[[], Schedule | None],
    ) -> None:
        self.by_thread: dict[int, Waiting] = {}
        self.main = get_ident()
        self._ask, self._refresh, self._schedule = ask, refresh, schedule
        self._serials = itertools.count()

    def answer(self, serials: Collection[int], answer: c.Release | c.Interrupt) -> None:
        for waiting in list(self.by_thread.values()):
            if waiting.wait.serial in serials:
                waiting.answer = answer

    def spin(self, attempt: Callable[[], _T | None]) -> _T | None:
        """Try for a moment, before the wait is worth telling anyone about."""
        for _ in range(_SPINS):
            if result := attempt() or attempt():
                return result
            sched_yield()
        return None

    def wait(
        self,
        name: str,
        attempt: Callable[[], _T | None],
        needs: Callable[[], Sequence[Call]],
        *,
        needs_all: bool = True,
    ) -> _T:
        """Repeat `attempt`, which lets MPI progress, until it has a true result."""
        if result := attempt() or self.spin(attempt):
            return result
        sites = locate(sys._getframe(1)).sites
        with self.waiting(name, sites, (), needs_all=needs_all) as waiting:
            while not (result := self.poll(waiting, attempt, bool, until=_REFRESH_INTERVAL)):
                waiting.wait = waiting.wait._replace(needs=tuple(needs()))
        return result

    def waiting(
        self,
        name: str,
        sites: c.Sites,
        needs: tuple[Call, ...],
        *,
        needs_all: bool = True,
        is_held: bool = False,
        is_native: bool = False,
    ) -> Waiting:
        is_main = get_ident() == self.main
        wait = c.make_wait(
            (next(self._serials), name, sites, needs, needs_all, is_main, is_held, is_native)
        )
        return Waiting(wait, self.by_thread, self._schedule())

    def poll(
        self,
        waiting: Waiting,
        attempt: Callable[[], _T | None],
        progress: Callable[[], object] | None,
        *,
        asks: Callable[[], bool] | None = None,
        until: float | None = None,
    ) -> _T | None:
        """Return a true result, or `None` on a release or after `until` seconds.

        Only a library that needs no `progress` lets the thread sleep. With `asks`, the controller
        is asked once that is true, and in any case soon.
        """
        began = refreshed = monotonic()
        while waiting.answer is None:
            if result := attempt():
                return result
            waited = (now := monotonic()) - began
            if asks is not None and (waited >= _ASK_AFTER or asks()):
                asks = None
                self._ask(waiting.wait)
            if progress is None:
                sleep(min(waited / 8, _LONGEST_SLEEP))
            else:
                progress()
                sched_yield()
            if now >= refreshed + _REFRESH_INTERVAL:
                refreshed = now
                self._refresh()
            if until is not None and waited >= until:
                return None
        waiting.raise_if_interrupted()
        return None
