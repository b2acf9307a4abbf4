"""Waiting for every rank to finish a phase, and deciding what to do when one does not.

A rank has *stopped* when its phase, or its hypothesis example, ended in anything but a pass. Its
peers may now wait for it for ever, so they are freed by ever stronger means:

1. at once, exchanges on the control channel are refused;
2. after a moment, hvdlib is aborted. The moment lets peers that were about to fail by themselves
   do so, which keeps reports the same from run to run. Peers in `hvdlib.init` are joined first;
3. after the grace period the group is given up, as nothing frees a rank from another library.
"""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from hvdtest import _messages as m
from hvdtest._faults import Fault, is_fatal
from hvdtest._group import Evidence, Group
from hvdtest._names import fold, name_ranks

_MOMENT = 0.5
# Shrinking fails hundreds of examples, and cannot afford a full moment for each.
_MOMENT_IN_EXAMPLE = 0.02


@dataclass(frozen=True)
class Breakdown:
    """Why a group was given up. If `blocked`, the cause is the stop of another rank."""

    kind: Literal["crash", "timeout", "blocked"]
    headline: str
    evidence: Evidence


@dataclass
class Ending:
    results: dict[int, m.Arrived]
    breakdown: Breakdown | None = None


class QuitError(Exception):
    def __init__(self, rank: int, message: m.Quit) -> None:
        super().__init__(f"rank {rank}: {message.reason}")
        self.status = message.status


@dataclass
class _Stop:
    """The state of the rescue that the first stopped rank began."""

    began: float
    abort_at: float
    give_up_at: float
    results: dict[int, m.Arrived] = field(default_factory=dict)
    aborted: bool = False
    joins: int = 0
    shown: bool = False


class Rounds:
    """The phases of one test, which share a deadline and a list of faults."""

    def __init__(
        self,
        group: Group,
        ranks: Iterable[int],
        *,
        timeout: float,
        grace: float,
        faults: Sequence[Fault] = (),
        on_delay: Callable[[dict[int, m.Arrived]], None] | None = None,
    ) -> None:
        """With `on_delay` the group is irreplaceable, and busy ranks outlast the grace period."""
        self.ranks = list(ranks)  # Less those that faults have removed.
        self.unfired = dict(enumerate(faults))
        self.frozen: list[int] = []
        self._group = group
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._grace = grace
        self._on_delay = on_delay
        self._size = len(self.ranks)
        self._thaws: dict[int, float] = {}
        self._arrived: dict[int, m.Arrived] = {}
        self._waiting: dict[int, m.Gather] = {}
        self._reporting: set[int] = set()
        self._stop: _Stop | None = None

    def play(self, order: object) -> Ending:
        """Send `order` to the ranks and wait for their answers. Raises `QuitError`."""
        self._arrived, self._waiting, self._stop = {}, {}, None
        self._reporting.clear()
        if any(rank in self._group.deaths for rank in self.ranks):
            return self._give_up("crash")
        self._group.tell(self.ranks, order)
        while any(rank not in self._arrived for rank in self.ranks):
            event = self._group.next_event(self._next_alarm())
            if event is not None and event[0] in self.ranks:
                if isinstance(event[1], m.Died):
                    return self._give_up("crash")
                self._handle(*event)
                self._settle_exchange()
            if verdict := self._ring_alarms():
                return self._give_up(verdict)
        return Ending(self._arrived)

    def _handle(self, rank: int, message: object) -> None:
        match message:
            case m.Arrived():
                self._arrived[rank] = message
                self._note(rank, message, _MOMENT)
            case m.Gather(ending=ending):
                self._waiting[rank] = message
                if ending is not None:
                    failed = ending.outcome == "failed"
                    self._note(rank, ending, _MOMENT_IN_EXAMPLE if failed else _MOMENT)
            case m.Reporting(now=True):
                self._reporting.add(rank)
            case m.Reporting(now=False):
                self._reporting.discard(rank)
            case m.Firing(index):
                self._fire(self.unfired.pop(index))
            case m.Busy() if self._stop is not None:
                self._extend(self._stop)
            case m.Starting(count) if self._stop is not None and count > self._stop.joins:
                self._stop.joins = count
                self._stop.give_up_at = max(self._stop.give_up_at, time.monotonic() + self._grace)
                self._group.tell(set(self.ranks).difference(self._running()), m.JoinAndAbort())
            case m.Quit():
                raise QuitError(rank, message)

    def _note(self, rank: int, result: m.Arrived, moment: float) -> None:
        if result.outcome in ("passed", "xpassed"):
            return
        now = time.monotonic()
        if self._stop is None:
            self._stop = _Stop(now, now + moment, math.inf)
            self._group.tell(self._running(), m.Watch())
        self._stop.results[rank] = result
        if self._stop.aborted:
            self._abort([rank])
        # After a declared fault the survivors may take as long as the test allows.
        if result.outcome != "excused":
            self._stop.give_up_at = min(self._stop.give_up_at, now + self._grace)

    def _extend(self, stop: _Stop) -> None:
        now = time.monotonic()
        if any(result.outcome == "failed" for result in stop.results.values()):
            if self._on_delay is None:
                return
            if not stop.shown and now > stop.began + self._grace / 2:
                stop.shown = True
                self._on_delay(stop.results)
        stop.give_up_at = max(stop.give_up_at, now + self._grace)

    def _fire(self, fault: Fault) -> None:
        if fault.action == "stop":
            self._group.tell_guardians([fault.rank], m.Signal(signal.SIGSTOP))
            if fault.seconds is None:
                self.frozen.append(fault.rank)
            else:
                self._thaws[fault.rank] = time.monotonic() + fault.seconds
        else:
            self._group.tell([fault.rank], m.Fire())
        if is_fatal(fault):
            self.ranks.remove(fault.rank)
            self._group.write_off(fault.rank)

    def _running(self) -> list[int]:
        """Ranks that have reached the end of neither the phase nor the example."""
        return [
            rank
            for rank in self.ranks
            if rank not in self._arrived
            and (rank not in self._waiting or self._waiting[rank].ending is None)
        ]

    def _settle_exchange(self) -> None:
        if not self._waiting:
            return
        excused = {rank for rank, result in self._arrived.items() if result.outcome == "excused"}
        if gone := self._arrived.keys() - excused:
            culprits = _blame({rank: self._arrived[rank] for rank in gone})
            self._refuse(list(self._waiting), f"{culprits} left without joining in")
            return
        purposes = fold({rank: gather.purpose for rank, gather in self._waiting.items()})
        if (ahead := purposes.pop("example", None)) and purposes:
            behind = [rank for ranks in purposes.values() for rank in ranks]
            culprits = _blame({rank: self._waiting[rank].ending for rank in ahead})
            self._refuse(behind, f"{culprits} left the example without joining in")
        elif len(purposes) > 1:
            self._refuse(list(self._waiting), "some ranks draw from hypothesis while others gather")
        elif len(self._waiting) + len(excused) == len(self.ranks):
            waiting, self._waiting = self._waiting, {}
            payloads = [waiting[r].payload if r in waiting else None for r in range(self._size)]
            self._group.tell(waiting, m.Gathered(payloads, bool(self._stop and self._stop.aborted)))
            if ahead:
                self._stop = None

    def _refuse(self, ranks: list[int], reason: str) -> None:
        self._group.tell(ranks, m.Refused(f"waited for all ranks, but {reason}"))
        for rank in ranks:
            del self._waiting[rank]

    def _next_alarm(self) -> float:
        alarms = [self._deadline, *self._thaws.values()]
        if self._stop is not None:
            alarms += [self._stop.abort_at, self._stop.give_up_at]
        return min(alarms)

    def _ring_alarms(self) -> Literal["timeout", "blocked"] | None:
        now = time.monotonic()
        for rank in [rank for rank, when in self._thaws.items() if when <= now]:
            del self._thaws[rank]
            self._group.tell_guardians([rank], m.Signal(signal.SIGCONT))
            self._group.tell([rank], m.Fire())
        if all(rank in self._arrived for rank in self.ranks):
            return None
        if (stop := self._stop) is not None:
            if stop.abort_at <= now:
                stop.abort_at, stop.aborted = math.inf, True
                self._abort(list(stop.results))
            if stop.give_up_at <= now:
                if not self._reporting.issuperset(self._running()):
                    return "blocked"
                stop.give_up_at = now + self._grace
        return "timeout" if self._deadline <= now else None

    def _abort(self, ranks: list[int]) -> None:
        self._group.tell(ranks, m.Abort(f"the test stopped on {name_ranks(ranks)}"))

    def _give_up(self, kind: Literal["crash", "timeout", "blocked"]) -> Ending:
        results = {**(self._stop.results if self._stop else {}), **self._arrived}
        dead = [rank for rank in self._group.deaths if rank in self.ranks]
        late = sorted({*self._running(), *dead})
        evidence = self._group.inspect(late)
        if kind == "crash":
            deaths = self._group.deaths
            headline = describe_deaths({r: deaths[r] for r in deaths if r in self.ranks})
        elif kind == "timeout":
            headline = f"timed out after {self._timeout:g} s on {name_ranks(late)}"
        else:
            assert self._stop is not None
            headline = (
                f"{name_ranks(late)} had not finished {self._grace:g} s after "
                f"{name_ranks(self._stop.results)} stopped"
            )
        return Ending(results, Breakdown(kind, headline, evidence))


def _blame(gone: dict[int, m.Arrived | None]) -> str:
    """Not ranks that only followed a peer: whether they have left yet is a matter of timing."""
    first = [rank for rank, result in gone.items() if result is None or result.outcome != "echo"]
    return name_ranks(first or gone)


def describe_deaths(deaths: dict[int, m.Died]) -> str:
    known = {rank: _manner(death) for rank, death in deaths.items() if death.status is not None}
    if not known:
        return f"lost {name_ranks(deaths)}: killed from outside, or by the launcher after MPI_Abort"
    return "; ".join(f"{name_ranks(ranks)} {manner}" for manner, ranks in fold(known).items())


def _manner(death: m.Died) -> str:
    assert death.status is not None
    if death.aborted:
        return f"called MPI_Abort with code {death.status}"
    if death.status >= 0:
        return f"exited with status {death.status}"
    return f"died of signal {-death.status} ({signal.strsignal(-death.status)})"
