"""The TCP connections that carry rounds, data and messages. Each process set has its own, and no
listener stays open once they are made."""

from __future__ import annotations

import math
import select
import socket
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from hvdlib._bootstrap.mesh import Mesh
from hvdlib._net.deadline import Deadline

Gather = Callable[[Any], list[Any]]  # each rank gives a value, and gets all by rank in the job
_LOOPBACK = "127.0.0.1"


def watch_links(
    links: Mapping[int, socket.socket], seconds: float, *, may_fill: bool = False
) -> None:
    """Has the kernel end a connection whose host has been silent for this long. A host answers for
    a rank that is busy or stopped, so only a cut link or a dead host counts.

    A link that `may_fill` while its rank is stopped is watched only when it has nothing to send.
    """
    for link in links.values():
        if seconds and link.family != socket.AF_UNIX:
            interval = max(1, min(int(seconds / 4), 600))
            probes = min(math.ceil(seconds / interval), 127)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, probes)
            limit = 0 if may_fill else min(math.ceil(seconds * 1000), 2**31 - 1)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit)


def _tune_for_bursts(link: socket.socket) -> None:
    """BBR, where it is the default, would spread each step's burst out with timers."""
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(OSError):  # The system may allow no other.
        if link.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"cubic")


def hung_up(links: Mapping[int, socket.socket]) -> list[int]:
    poller, ranks = select.poll(), {link.fileno(): rank for rank, link in links.items()}
    for descriptor in ranks:
        poller.register(descriptor, select.POLLRDHUP)
    return sorted(ranks[descriptor] for descriptor, _ in poller.poll(0))


@dataclass(frozen=True)
class TcpNetwork:
    rank: int
    secret: bytes
    link_timeout: float
    own_address: str  # empty if peers reach this rank at more than one
    addresses: dict[int, str]  # of the ranks that are not reached by Unix socket

    @classmethod
    def like(cls, rank: int, mesh: Mesh, link_timeout: float, everywhere: bool) -> TcpNetwork:
        """Uses the routes that the mesh took. `everywhere`: TCP within a host too."""
        links = mesh.links
        remote = {peer: link for peer, link in links.items() if link.family != socket.AF_UNIX}
        own = {link.getsockname()[0] for link in remote.values()} or {_LOOPBACK}
        addresses = dict.fromkeys(links, _LOOPBACK) if everywhere else {}
        addresses |= {peer: mesh.host_address(peer) for peer in remote}
        return cls(rank, mesh.secret, link_timeout, own.pop() if len(own) == 1 else "", addresses)

    def connect(
        self, key: int, ranks: list[int], gather: Gather, deadline: Deadline, resources: ExitStack
    ) -> list[list[int]]:
        """Every rank in `gather` calls this. A member gets three sockets to each other member, as
        three lists of descriptors, which close with `resources`."""
        with ExitStack() as open_listeners:
            channels = range(3 if self.rank in ranks else 0)
            listeners = [open_listeners.enter_context(self._listen(len(ranks))) for _ in channels]
            endpoints = gather([self.own_address, *(one.getsockname()[1] for one in listeners)])
            descriptors = []
            for channel, listener in enumerate(listeners):
                secret = self.secret + f" set {key} channel {channel}".encode()
                mesh = Mesh(ranks.index(self.rank), len(ranks), secret, deadline, resources, ranks)
                remote = {
                    member: (
                        endpoints[rank][0] or self.addresses[rank],
                        endpoints[rank][1 + channel],
                    )
                    for member, rank in enumerate(ranks)
                    if rank in self.addresses
                }
                mesh.connect(remote, listener, exit_links=False)
                for link in mesh.links.values():
                    if link.family != socket.AF_UNIX:
                        _tune_for_bursts(link)
                watch_links(mesh.links, self.link_timeout, may_fill=True)
                descriptors.append(mesh.descriptors())
        # Until here no rank can leave in good order, so one that has gone was needed.
        gather(None)
        return descriptors

    def _listen(self, members: int) -> socket.socket:
        addresses = [self.own_address] if self.own_address else self.addresses.values()
        is_ipv6 = any(":" in address for address in addresses)
        return socket.create_server(
            (self.own_address, 0),
            family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
            backlog=members + 128,
            dualstack_ipv6=is_ipv6,
        )
