"""Injecting seeded delays and declared faults into one rank."""

from __future__ import annotations

import contextlib
import os
import random
import signal
from collections import Counter
from collections.abc import Iterator
from time import sleep  # By name: tests patch the module.

from hvdtest._errors import InjectedFaultError
from hvdtest._faults import Fault
from hvdtest._shared.calls import LIBRARY_STEP, LIBRARY_WAIT
from hvdtest._shared.case import Spec
from hvdtest._shared.messages import Fire, Firing
from hvdtest._worker import hvdlib_state
from hvdtest._worker.link import Link

_SHORTEST_DELAY = 50e-6
# Starting and stopping take milliseconds, so only longer delays reorder them.
_LONGEST_DELAY = {"step": 0.01, "wait": 0.01, "init": 0.1, "shutdown": 0.1}
_POINTS = {"submit": "step", LIBRARY_STEP: "step", LIBRARY_WAIT: "wait"}
# Later calls of a library are delayed ever more rarely, so that a long test keeps to its timeout.
_CALLS_IN_FULL = 50


class Injector:
    """The delays and faults of one test on one rank. They depend only on seed, rank and count."""

    def __init__(self, link: Link, rank: int, spec: Spec) -> None:
        self._link = link
        self._faults = [(i, fault) for i, fault in enumerate(spec.faults) if fault.rank == rank]
        self._counts: Counter[str] = Counter()
        self._paused = False
        self._random = None if spec.seed is None else random.Random(f"{spec.seed}/{rank}")
        # Ranks that are delayed equally often stay in step, so each has its own probability.
        self._delay_probability = self._random.choice((0.1, 0.5, 0.9)) if self._random else 0.0

    @property
    def is_active(self) -> bool:
        return bool(self._faults or self._random)

    @property
    def steps(self) -> int:
        return self._counts.total()

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """Have hvdlib report its events. Tests that have no seed or fault pay nothing."""
        if not self.is_active:
            yield
            return
        with hvdlib_state.observed(self.reach):
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For work that depends on which tests ran before, and would shift the count."""
        previous, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = previous

    def reach(self, event: str) -> None:
        __tracebackhide__ = True
        if self._paused:
            return
        point = _POINTS.get(event, event)
        count = self._counts[point]
        self._counts[point] += 1
        probability = self._delay_probability
        if event in (LIBRARY_STEP, LIBRARY_WAIT):
            probability *= min(1.0, _CALLS_IN_FULL / (count + 1))
        if self._random is not None and self._random.random() < probability:
            spread = _LONGEST_DELAY[point] / _SHORTEST_DELAY
            sleep(_SHORTEST_DELAY * spread ** self._random.random())
        for index, fault in self._faults:
            if (fault.at, fault.step) == (point, count):
                self._fire(index, fault)

    def _fire(self, index: int, fault: Fault) -> None:
        __tracebackhide__ = True
        # The controller must know first, or it would take a declared death for a crash.
        self._link.send(Firing(index))
        # For a stop, the supervisor suspends us in this wait, and the answer follows SIGCONT.
        self._link.expect(Fire)
        match fault.action:
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "exit":
                os._exit(fault.code)
            case "raise":
                raise InjectedFaultError(str(fault))
            case "delay":
                sleep(fault.seconds or 0)
