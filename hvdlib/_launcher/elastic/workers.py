"""The processes of an elastic job, and the servers that they call.

Each worker has an agent of its own, on this host too. So one can be started or killed at any time,
and the launcher never runs Python between fork and exec while it has threads.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Any

from _hvdbase import framing
from _hvdbase.launchers import WORKER
from hvdlib._launcher.config.hosts import Host
from hvdlib._launcher.config.plan import Plan
from hvdlib._launcher.elastic.slots import Slot
from hvdlib._launcher.processes import commands
from hvdlib._launcher.processes.agent_link import Remote
from hvdlib._launcher.processes.environment import forwarded
from hvdlib._launcher.processes.job_processes import Sites, allow_many_files
from hvdlib._launcher.processes.local_ranks import StartError, shielding_children
from hvdlib._launcher.processes.output import Relay, Stream, say
from hvdlib._net.addresses import LOOPBACK, Door
from hvdlib._net.server import Server

_PARTING_SECONDS = 1.0
Report = Callable[[Remote, dict[str, Any]], None]


class Workers(Sites):
    """The roster's `Crew`. `hear(number, message)` is called on other threads."""

    def __init__(
        self, plan: Plan, relay: Relay, report: Report, hear: Callable[[int, Any], None]
    ) -> None:
        super().__init__(plan, relay, report)
        self.started_at: dict[Remote, float] = {}
        self.listed = plan.elasticity.slots if plan.elasticity else {}  # Slots, by host.
        self._hear = hear
        self._links: dict[int, socket.socket] = {}  # Each entry is written by its own thread.
        self._doors: dict[str, Door] = {}  # By host.
        # For the roster and for the rendezvous. None faces outward while all workers are here.
        self._servers: dict[Door, tuple[Server, Server]] = {}

    def start(self) -> None:
        allow_many_files()
        self._relay.start()

    def start_worker(self, number: int, slot: Slot) -> None:
        host = Host(slot.host, range(number, number + 1))
        place = {
            "HVDLIB_SECRET": self._secret,
            "HOROVOD_ELASTIC": "1",
            "HOROVOD_RANK": str(number),
            "HOROVOD_SIZE": str(max(number + 1, self._plan.size)),
            "HOROVOD_LOCAL_RANK": str(slot.position),
            "HOROVOD_HOSTNAME": host.hostname,
        }
        is_local, common = host.is_local(), self._plan.environment
        remote = None
        try:
            place[WORKER] = json.dumps([number, self._servers_for(slot.host)[0].address])
            remote = self._add_remote(host, {number: place}, {} if is_local else forwarded(common))
            here = [sys.executable, *commands.main_of("processes.agent")]
            self._reach(remote, here if is_local else commands.ssh_command(self._plan, host))
        except (StartError, OSError) as error:
            remote = remote or self._add_remote(host, {number: place}, {})
            self._report(remote, {"kind": "error", "text": str(error), "status": 1})
        self.started_at[remote] = time.monotonic()

    def kill_worker(self, number: int) -> None:
        for remote in self.remotes:
            if number in remote.running:
                remote.finished = True
                remote.hang_up()

    def tell(self, number: int, kind: str, **details: Any) -> None:
        """It cannot block: a worker that does not read is told only a few short things."""
        with contextlib.suppress(KeyError, OSError):  # Its exit is on the way.
            self._links[number].sendall(framing.pack({"kind": kind, **details}))

    def rendezvous_for(self, hosts: list[str]) -> str:
        outermost = max(hosts, key=lambda host: self._doors[host] != LOOPBACK)
        return self._servers_for(outermost)[1].address

    def announce(self, text: str) -> None:
        say(text)

    def clear_away(self) -> None:
        """An agent that is hung up on kills what its worker has left behind, and exits."""
        for remote in [remote for remote in self.remotes if remote.finished]:
            remote.hang_up()
            self.remotes.remove(remote)
            del self.started_at[remote]
        self._carriers = [carrier for carrier in self._carriers if carrier.poll() is None]

    def close(self) -> None:
        for remote in self.remotes:
            remote.hang_up()
        end = time.monotonic() + _PARTING_SECONDS
        for carrier in self._carriers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                carrier.wait(max(0, end - time.monotonic()))
            carrier.kill()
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
        if name not in self._doors:
            host = Host(name, range(0))
            self._doors[name] = commands.launcher_door(self._plan, [host] * (not host.is_local()))
        if (door := self._doors[name]) not in self._servers:
            roster = Server(door, self._secret, self._attend, self._plan.size)
            rendezvous = Server(door, self._secret, self.rendezvous.serve, self._plan.size)
            self._servers[door] = roster, rendezvous
            roster.start()
            rendezvous.start()
        return self._servers[door]

    def _attend(self, number: int, link: socket.socket) -> None:
        if self._links.setdefault(number, link) is not link:
            return
        try:
            while True:
                self._hear(number, framing.receive(link.recv)[0])
        finally:
            del self._links[number]

    def _reach(self, remote: Remote, command: list[str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs, shielding_children():
            carrier = subprocess.Popen(
                command,
                env=self._plan.environment,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.PIPE,
                start_new_session=True,  # The terminal's signals go by way of the launcher.
            )
        self._carriers.append(carrier)
        messages = carrier.stderr, self._relay.open_other(remote.host)
        threading.Thread(target=self._copy, args=messages, daemon=True).start()
        threading.Thread(target=remote.converse, args=[ours], daemon=True).start()

    def _copy(self, pipe: IO[bytes], stream: Stream) -> None:
        with pipe:
            while data := os.read(pipe.fileno(), 1 << 16):
                self._relay.feed(stream, data)
