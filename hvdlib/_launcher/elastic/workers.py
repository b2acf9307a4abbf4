"""The processes of an elastic job, and the servers that they call.

Each worker has an agent of its own, on this host too. So one can be started or killed at any time,
and the launcher never runs Python between fork and exec while it has threads.
"""

import contextlib
import json
import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from typing import IO, Any

from _hvdbase import framing
from _hvdbase.launchers import WORKER
from hvdlib._launcher.config.hosts import Host
from hvdlib._launcher.config.plan import Plan
from hvdlib._launcher.elastic.membership import Slot
from hvdlib._launcher.processes import commands
from hvdlib._launcher.processes.agent import FromAgent
from hvdlib._launcher.processes.agent_link import AgentLink
from hvdlib._launcher.processes.environment import forwarded
from hvdlib._launcher.processes.job_processes import JobProcesses, allow_many_files
from hvdlib._launcher.processes.local_ranks import StartError, shielding_children
from hvdlib._launcher.processes.output import OutputForwarder, Stream, say
from hvdlib._net.addresses import LOOPBACK, ListenAddress
from hvdlib._net.elastic_messages import ToWorker
from hvdlib._net.server import Server

_CLOSING_SECONDS = 1.0
Report = Callable[[AgentLink, dict[str, Any]], None]


class Workers(JobProcesses):
    """The `WorkerControl` of `Membership`. `handle(number, message)` runs on other threads."""

    def __init__(
        self,
        plan: Plan,
        forwarder: OutputForwarder,
        report: Report,
        handle: Callable[[int, Any], None],
    ) -> None:
        super().__init__(plan, forwarder, report)
        self.started_at: dict[AgentLink, float] = {}
        self.listed = plan.elasticity.slots if plan.elasticity else {}  # Slots, by host.
        self._handle = handle
        self._links: dict[int, socket.socket] = {}  # Each entry is written by its own thread.
        self._listen_addresses: dict[str, ListenAddress] = {}  # By host.
        # For the membership and for the rendezvous. None faces outward while all workers are here.
        self._servers: dict[ListenAddress, tuple[Server, Server]] = {}

    def start(self) -> None:
        allow_many_files()
        self._forwarder.start()

    def start_worker(self, number: int, slot: Slot) -> None:
        host = Host(slot.host, range(number, number + 1))
        variables = {
            "HVDLIB_SECRET": self._secret,
            "HOROVOD_ELASTIC": "1",
            "HOROVOD_RANK": str(number),
            "HOROVOD_SIZE": str(max(number + 1, self._plan.size)),
            "HOROVOD_LOCAL_RANK": str(slot.position),
            "HOROVOD_HOSTNAME": host.hostname,
            # Alone among torch's, it stays true. Trainers take it for a sign of a launcher, and
            # then fail for want of the others, where they would have trained a copy each.
            "LOCAL_RANK": str(slot.position),
        }
        is_local, common = host.is_local(), self._plan.environment
        agent = None
        try:
            variables[WORKER] = json.dumps([number, self._servers_for(slot.host)[0].address])
            agent = self._add_agent(
                host, {number: variables}, {} if is_local else forwarded(common)
            )
            agent.begin({})
            here = commands.local_agent_command()
            self._start_agent(agent, here if is_local else commands.ssh_command(self._plan, host))
        except (StartError, OSError) as error:
            agent = agent or self._add_agent(host, {number: variables}, {})
            self._report(agent, {"kind": FromAgent.ERROR, "text": str(error), "status": 1})
        self.started_at[agent] = time.monotonic()

    def kill_worker(self, number: int) -> None:
        for agent in self.agents:
            if number in agent.running:
                agent.finished = True
                agent.hang_up()

    def send(self, number: int, kind: ToWorker, **details: Any) -> None:
        """It cannot block: a worker that does not read is told only a few short things."""
        with contextlib.suppress(KeyError, OSError):  # Its exit is on the way.
            self._links[number].sendall(framing.pack({"kind": kind, **details}))

    def rendezvous_for(self, hosts: list[str]) -> str:
        outermost = max(hosts, key=lambda host: self._listen_addresses[host] != LOOPBACK)
        return self._servers_for(outermost)[1].address

    def announce(self, text: str) -> None:
        say(text)

    def remove_finished(self) -> None:
        """An agent that is hung up on kills what its worker has left behind, and exits."""
        for agent in [agent for agent in self.agents if agent.finished]:
            agent.hang_up()
            self.agents.remove(agent)
            del self.started_at[agent]
        self._commands = [process for process in self._commands if process.poll() is None]

    def close(self) -> None:
        for agent in self.agents:
            agent.hang_up()
        end = time.monotonic() + _CLOSING_SECONDS
        for process in self._commands:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, end - time.monotonic()))
            process.kill()
        for pair in self._servers.values():
            for server in pair:
                server.close()
        super().close()

    def _ranks_on(self, host: Host) -> int:
        """As many as there may come to be, since a worker cannot change its threads later."""
        assert self._plan.elasticity is not None
        slots = self.listed.get(host.name, 1)
        if self._is_local(host.name):
            slots = sum(n for name, n in self.listed.items() if self._is_local(name))
        return max(1, min(slots, self._plan.elasticity.most))

    def _servers_for(self, name: str) -> tuple[Server, Server]:
        if name not in self._listen_addresses:
            host = Host(name, range(0))
            self._listen_addresses[name] = commands.launcher_address(
                self._plan, [host] * (not host.is_local())
            )
        if (listen_address := self._listen_addresses[name]) not in self._servers:
            membership = Server(listen_address, self._secret, self._serve_client, self._plan.size)
            rendezvous = Server(
                listen_address, self._secret, self.rendezvous.serve, self._plan.size
            )
            self._servers[listen_address] = membership, rendezvous
            membership.start()
            rendezvous.start()
        return self._servers[listen_address]

    def _serve_client(self, number: int, link: socket.socket) -> None:
        if self._links.setdefault(number, link) is not link:
            return
        try:
            while True:
                self._handle(number, framing.receive(link.recv)[0])
        finally:
            del self._links[number]

    def _start_agent(self, agent: AgentLink, command: list[str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs, shielding_children():
            process = subprocess.Popen(
                command,
                env=self._plan.environment,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.PIPE,
                start_new_session=True,  # The terminal's signals go by way of the launcher.
            )
        self._commands.append(process)
        messages = process.stderr, self._forwarder.open_other(agent.host)
        threading.Thread(target=self._copy, args=messages, daemon=True).start()
        threading.Thread(target=agent.serve, args=[ours], daemon=True).start()

    def _copy(self, pipe: IO[bytes], stream: Stream) -> None:
        with pipe:
            while data := os.read(pipe.fileno(), 1 << 16):
                self._forwarder.feed(stream, data)
