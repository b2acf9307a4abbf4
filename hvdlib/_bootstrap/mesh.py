"""A socket between every two ranks.

Each rank listens, connects to the lower ranks and accepts the higher ones. Ranks of one host use
abstract Unix sockets, which leave no file behind; their names derive from the job's secret, so no
server is needed to find them. A connection counts only once both ends have authenticated.
"""

from __future__ import annotations

import errno
import os
import resource
import socket
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from io import BytesIO
from typing import Any, TypeVar

from _hvdbase import auth, framing
from hvdlib._errors import PeerLostError
from hvdlib._net.deadline import Deadline

T = TypeVar("T")

_CREDENTIALS = struct.Struct("=iII")
_LOST = (errno.ENOTCONN, errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH)
# At the peak of `init`, when Python and the engine both hold each socket.
_DESCRIPTORS_FOR_A_PEER = 12
_OTHER_DESCRIPTORS = 256


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(count, hard)), hard))


class Mesh:
    """Its sockets close with `resources`."""

    def __init__(
        self,
        rank: int,
        size: int,
        secret: bytes,
        deadline: Deadline,
        resources: ExitStack,
        ranks_in_job: list[int] | None = None,
    ) -> None:
        """`rank` and `size` count the mesh's members, which may be only some `ranks_in_job`."""
        self._rank = rank
        self._size = size
        self._secret = secret
        self._deadline = deadline
        self._resources = resources
        self._peers: dict[int, socket.socket] = {}
        self._exit_links: dict[int, socket.socket] = {}
        self._ranks_in_job = ranks_in_job or list(range(size))

    @property
    def size(self) -> int:
        return self._size

    @property
    def secret(self) -> bytes:
        return self._secret

    @property
    def ranks_in_job(self) -> list[int]:
        return self._ranks_in_job

    @property
    def own_rank_in_job(self) -> int:
        return self._ranks_in_job[self._rank]

    @property
    def links(self) -> Mapping[int, socket.socket]:
        """By rank in the job."""
        return {self._ranks_in_job[peer]: link for peer, link in self._peers.items()}

    def by_rank_in_job(self, values: Sequence[T], absent: T, size: int = 0) -> list[T]:
        """Spreads a value for each member over a list of at least `size` ranks."""
        spread = [absent] * max(max(self._ranks_in_job) + 1, size)
        for rank, value in zip(self._ranks_in_job, values, strict=True):
            spread[rank] = value
        return spread

    def among(self, ranks: list[int]) -> Mesh:
        """The same sockets, for these members alone and numbered in their order."""
        index, in_job = ranks.index(self._rank), [self._ranks_in_job[rank] for rank in ranks]
        part = Mesh(index, len(ranks), self._secret, self._deadline, self._resources, in_job)
        part._peers = {i: self._peers[rank] for i, rank in enumerate(ranks) if i != index}
        return part

    def connect(
        self,
        remote: Mapping[int, tuple[str, int]],
        tcp: socket.socket | None,
        *,
        exit_links: bool = True,
    ) -> None:
        """`remote` holds the addresses of ranks on other hosts, which reach this one at `tcp`.

        `exit_links` are a second socket to each peer, by which the engine learns early of a death.
        Their clients add the size to their rank.
        """
        if self._size == 1:
            return
        _allow_descriptors(_DESCRIPTORS_FOR_A_PEER * self._size + _OTHER_DESCRIPTORS)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._address(self._rank))
            listener.listen(socket.SOMAXCONN)
            for peer in range(self._rank):
                with self._talking_to(peer):
                    self._peers[peer] = self._connect_to(peer, remote.get(peer), self._rank)
                    if exit_links:
                        client = self._size + self._rank
                        self._exit_links[peer] = self._connect_to(peer, remote.get(peer), client)
            self._accept([listener] if tcp is None else [listener, tcp], exit_links)

    def allgather(self, record: Any) -> list[Any]:
        frame = framing.pack(record)
        for peer, link in self._peers.items():
            with self._talking_to(peer):
                link.sendall(frame)
        records = []
        for peer in range(self._size):
            read = BytesIO(frame).read if peer == self._rank else self._peers[peer].recv
            with self._talking_to(peer):
                records.append(framing.receive(read)[0])
        return records

    def broadcast_descriptor(self, fd: int) -> int:
        """Rank 0's descriptor. Those that a rank receives close with `resources`."""
        if self._rank != 0:
            return self._take_descriptor(0)
        for peer in self._peers:
            self._give_descriptor(peer, fd)
        return fd

    def allgather_descriptors(self, fd: int) -> list[int]:
        """The peers' descriptors by rank, and -1 for this one. Each is sent only once it is asked
        for, because the kernel limits how many a user may have in flight."""
        fds = [-1] * self._size
        for distance in range(1, self._size):
            source, target = ((self._rank + step) % self._size for step in (-distance, distance))
            with self._talking_to(source):
                self._peers[source].sendall(b"?")
            with self._talking_to(target):
                framing.read_exactly(self._peers[target].recv, 1)
            self._give_descriptor(target, fd)
            fds[source] = self._take_descriptor(source)
        return fds

    def descriptors(self) -> list[int]:
        return [self._peers[p].fileno() if p in self._peers else -1 for p in range(self._size)]

    def exit_descriptors(self) -> list[int]:
        links = self._exit_links
        return [links[p].fileno() if p in links else -1 for p in range(self._size)]

    def host_address(self, rank_in_job: int) -> str:
        peer = self._ranks_in_job.index(rank_in_job)
        with self._talking_to(peer):
            return str(self._peers[peer].getpeername()[0])

    def pids(self) -> list[int]:
        """As this process sees them: the kernel translates between PID namespaces, or gives 0."""
        pids = [0] * self._size
        for peer, link in self._peers.items():
            credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            pids[peer] = _CREDENTIALS.unpack(credentials)[0]
        return pids

    def _give_descriptor(self, peer: int, fd: int) -> None:
        with self._talking_to(peer):
            socket.send_fds(self._peers[peer], [b"."], [fd])

    def _take_descriptor(self, peer: int) -> int:
        with self._talking_to(peer):
            _, fds, _, _ = socket.recv_fds(self._peers[peer], 1, 1)
            if not fds:
                raise ConnectionError("it sent no shared memory")
        self._resources.callback(os.close, fds[0])
        return fds[0]

    def _address(self, rank: int) -> str:
        return "\0hvdlib-" + auth.derive(self._secret, f"address {rank}").hex()[:32]

    def _key(self, listener: int) -> bytes:
        return auth.derive(self._secret, f"listener {listener}")

    @contextmanager
    def _talking_to(self, peer: int) -> Iterator[None]:
        rank = self._ranks_in_job[peer]
        if peer in self._peers:
            self._peers[peer].settimeout(self._deadline.remaining([rank]))
        try:
            yield
        except TimeoutError:
            raise self._deadline.missed([rank]) from None
        except OSError as error:
            if (
                not isinstance(error, ConnectionError | socket.gaierror)
                and error.errno not in _LOST
            ):
                raise
            raise PeerLostError(f"init failed: lost rank {rank} ({error})", [rank]) from None

    def _connect_to(self, peer: int, address: tuple[str, int] | None, client: int) -> socket.socket:
        rank = self._ranks_in_job[peer]
        if address is None:
            return self._connect_locally(peer, client)
        try:
            link = auth.connect(address, self._key(peer), client, self._deadline.remaining([rank]))
        except OSError as error:
            raise PeerLostError(
                f"init failed: cannot reach rank {rank} at {address[0]}:{address[1]} ({error}). "
                "If that is the wrong network, set HVDLIB_NETWORK_INTERFACES",
                [rank],
            ) from None
        return self._resources.enter_context(link)

    def _connect_locally(self, peer: int, client: int) -> socket.socket:
        rank = self._ranks_in_job[peer]
        while True:
            with ExitStack() as attempt:
                link = attempt.enter_context(socket.socket(socket.AF_UNIX))
                link.settimeout(self._deadline.remaining([rank]))
                try:
                    link.connect(self._address(peer))
                    auth.authenticate(link, self._key(peer), client)
                except (ConnectionRefusedError, BlockingIOError, auth.RejectedError):
                    pass  # It is not there yet, has given up for now, or has too many connections.
                else:
                    self._resources.enter_context(attempt.pop_all())
                    return link
            self._deadline.pause([rank])

    def _accept(self, listeners: list[socket.socket], exit_links: bool) -> None:
        awaited = set(range(self._rank + 1, self._size))
        if exit_links:
            awaited |= {self._size + peer for peer in awaited}
        with closing(auth.Listener(listeners, self._key(self._rank), self._size)) as listener:
            while awaited:
                ranks = sorted({self._ranks_in_job[client % self._size] for client in awaited})
                for client, link in listener.accept(self._deadline.interval(ranks)):
                    if client in awaited:
                        awaited.remove(client)
                        links = self._peers if client < self._size else self._exit_links
                        links[client % self._size] = self._resources.enter_context(link)
                    else:
                        link.close()
