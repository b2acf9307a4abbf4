"""Supervises an elastic job: what happens goes to the roster, which decides what follows."""

import contextlib
import time
from typing import Any

from hvdlib._launcher.config.plan import Plan
from hvdlib._launcher.elastic.discovery import Discovery
from hvdlib._launcher.elastic.membership import Roster
from hvdlib._launcher.elastic.workers import Workers
from hvdlib._launcher.outcome import Exit
from hvdlib._launcher.processes.agent_link import Remote
from hvdlib._launcher.processes.local_ranks import StartError
from hvdlib._launcher.processes.output import Relay
from hvdlib._launcher.supervisor import Job

_LOOK_SECONDS = 0.1  # For cooldowns and time limits. Events wake the supervisor at once.


class ElasticJob(Job):
    sites: Workers

    def __init__(self, plan: Plan, relay: Relay, wake: int) -> None:
        assert plan.elasticity is not None
        super().__init__(plan, relay, wake)
        self.history.is_elastic = True
        self._elasticity = plan.elasticity
        self._roster = Roster(plan.elasticity, plan.start_timeout, self.sites)
        self._any_has_started = False

    def supervise(self, signals: int) -> None:
        discovery = Discovery(self._elasticity, self._start_timeout, self._found)
        with contextlib.closing(discovery):
            if self._elasticity.discovery:
                discovery.start()
            self._look()
            super().supervise(signals)
        self.history.exits, self.history.given_up = self._roster.exits, self._roster.given_up

    def _make_sites(self, plan: Plan, relay: Relay) -> Workers:
        def hear(number: int, message: Any) -> None:
            self._post(lambda: self._roster.hear(number, message))

        return Workers(plan, relay, self._report, hear)

    def _found(self, slots: dict[str, int]) -> None:
        def update() -> None:
            self._roster.slots.listed = self.sites.listed = slots

        self._post(update)

    def _is_busy(self) -> bool:
        return not self._roster.is_over or self.sites.are_busy()

    def _next_look(self) -> float:
        return time.monotonic() + _LOOK_SECONDS

    def _look(self) -> None:
        now, limit = time.monotonic(), self._start_timeout
        for remote, since in self.sites.started_at.items():
            if not (remote.started or remote.finished) and 0 < limit < now - since:
                self._lose(remote, f"never started: {limit:g} s passed (--start-timeout)")
        self.sites.clear_away()
        if self.history.interrupted_by is not None:
            self._roster.wind_up()
        self._roster.advance(now)
        if self._roster.has_failed():
            self._begin_grace()

    def _hear(self, remote: Remote, message: dict[str, Any]) -> None:
        self._any_has_started |= message["kind"] == "started"
        try:
            super()._hear(remote, message)
        except StartError:
            if message["status"] != 1 and not self._any_has_started:
                raise  # The command is at fault, not the host.
            self._lose(remote, f"never started: {message['text']}")

    def _note_exit(self, each: Exit) -> None:
        self.sites.rendezvous.note_exit(each.rank)
        if self.history.interrupted_by is not None:
            self._roster.wind_up()
        self._roster.note_exit(each, time.monotonic())
