"""Supervises an elastic job: what happens goes to `Membership`, which decides what follows."""

import contextlib
import time
from typing import Any

from hvdlib._launcher.config.plan import Plan
from hvdlib._launcher.elastic.discovery import Discovery
from hvdlib._launcher.elastic.membership import Membership
from hvdlib._launcher.elastic.workers import Workers
from hvdlib._launcher.outcome import Exit
from hvdlib._launcher.processes.agent import FromAgent
from hvdlib._launcher.processes.agent_link import AgentLink
from hvdlib._launcher.processes.local_ranks import StartError
from hvdlib._launcher.processes.output import OutputForwarder
from hvdlib._launcher.supervisor import Supervisor

_POLL_SECONDS = 0.1  # For cooldowns and time limits. Events wake the supervisor at once.


class ElasticSupervisor(Supervisor):
    processes: Workers

    def __init__(self, plan: Plan, forwarder: OutputForwarder, wake: int) -> None:
        assert plan.elasticity is not None
        super().__init__(plan, forwarder, wake)
        self.history.is_elastic = True
        self._elasticity = plan.elasticity
        self._membership = Membership(plan.elasticity, plan.start_timeout, self.processes)
        self._any_has_started = False

    def supervise(self, signals: int) -> None:
        discovery = Discovery(self._elasticity, self._start_timeout, self._found)
        with contextlib.closing(discovery):
            if self._elasticity.discovery:
                discovery.start()
            self._check()
            super().supervise(signals)
        self.history.exits, self.history.given_up = (
            self._membership.exits,
            self._membership.given_up,
        )

    def _make_processes(self, plan: Plan, forwarder: OutputForwarder) -> Workers:
        def handle(number: int, message: Any) -> None:
            self._post(lambda: self._membership.handle(number, message))

        return Workers(plan, forwarder, self._report, handle)

    def _found(self, slots: dict[str, int]) -> None:
        def update() -> None:
            self._membership.slots.listed = self.processes.listed = slots

        self._post(update)

    def _is_busy(self) -> bool:
        return not self._membership.is_over or self.processes.are_busy()

    def _next_check(self) -> float:
        return time.monotonic() + _POLL_SECONDS

    def _check(self) -> None:
        now, limit = time.monotonic(), self._start_timeout
        for agent, since in self.processes.started_at.items():
            if not (agent.started or agent.finished) and 0 < limit < now - since:
                self._lose(agent, f"never started: {limit:g} s passed (--start-timeout)")
        self.processes.remove_finished()
        if self.history.interrupted_by is not None:
            self._membership.wind_down()
        self._membership.advance(now)
        if self._membership.has_failed():
            self._begin_grace()

    def _handle(self, agent: AgentLink, message: dict[str, Any]) -> None:
        self._any_has_started |= message["kind"] == FromAgent.STARTED
        try:
            super()._handle(agent, message)
        except StartError:
            if message["status"] != 1 and not self._any_has_started:
                raise  # The command is at fault, not the host.
            self._lose(agent, f"never started: {message['text']}")

    def _note_exit(self, each: Exit) -> None:
        self.processes.rendezvous.note_exit(each.rank)
        if self.history.interrupted_by is not None:
            self._membership.wind_down()
        self._membership.note_exit(each, time.monotonic())
