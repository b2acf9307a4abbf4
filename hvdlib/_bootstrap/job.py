"""A job that has started, and the backend that each of its process sets gets."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from enum import Flag, auto
from typing import TYPE_CHECKING

from _hvdbase.descriptors import fill_standard_descriptors
from hvdlib import _native
from hvdlib._bootstrap.tcp import Gather, TcpNetwork
from hvdlib._net.deadline import Deadline

if TYPE_CHECKING:
    from hvdlib._bootstrap.mpi import MpiJob


class Transport(Flag):
    """What moves the data in host memory. Shared memory and one other make a two-level job."""

    SHM = auto()
    TCP = auto()
    MPI = auto()


@dataclass(frozen=True)
class Job:
    rank: int
    hosts: list[str]  # an opaque id for each rank
    transport: Transport
    session: _native.Session
    mpi: MpiJob | None
    tcp: TcpNetwork | None
    start_timeout: float
    gpus: tuple[tuple[str, ...], ...]  # the UUIDs that each rank saw at init; none in a job of one
    token: str  # random, and equal on all ranks
    slots: tuple[int, ...]  # in an elastic job, where each rank is on its host; else empty
    cores_each: float  # the cores that this host's ranks may use, over the number of those ranks

    @property
    def size(self) -> int:
        return len(self.hosts)

    def add_set(self, key: int, ranks: list[int], gather: Gather) -> None:
        """Every rank of the job calls this, member or not."""

        def no_rank_has_left() -> list[int]:
            if self.session.broken():
                gather(None)  # raises, and names the rank
            return []

        fill_standard_descriptors()
        with ExitStack() as resources:
            sockets: list[list[int]] = []
            if self.tcp is not None and not self._fits_one_host(ranks):
                deadline = Deadline(self.start_timeout)
                deadline.exited_ranks = no_rank_has_left
                sockets = self.tcp.connect(key, ranks, gather, deadline, resources)
            self.open_set(key, ranks, sockets)

    def open_set(self, key: int, ranks: list[int], sockets: list[list[int]]) -> None:
        local = [rank for rank in ranks if self.hosts[rank] == self.hosts[self.rank]]
        if self._fits_one_host(ranks):
            if local:
                self.session.add_shm_set(key, ranks)
            return
        placement = None
        if Transport.SHM in self.transport:
            numbers = {host: number for number, host in enumerate(self.hosts)}
            labels = [numbers[self.hosts[rank]] for rank in ranks]
            placement = self.session.reserve_placement(labels, local)
        if self.tcp is None:
            assert self.mpi is not None
            self.mpi.add_set(self.session, key, ranks, placement)
        elif sockets:
            self.session.add_tcp_set(key, ranks, placement, *sockets)

    def _fits_one_host(self, ranks: list[int]) -> bool:
        return Transport.SHM in self.transport and len({self.hosts[rank] for rank in ranks}) == 1
