"""A job that has started, and the backend that each of its process sets gets."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import TYPE_CHECKING, Any

from hvdlib import _native

if TYPE_CHECKING:
    from hvdlib._bootstrap.mpi import MpiJob

Gather = Callable[[Any], list[Any]]  # each rank gives a value, and gets all by rank in the job


class Transport(Flag):
    """What moves the data in host memory. Shared memory and one other make a two-level job."""

    SHM = auto()
    TCP = auto()
    MPI = auto()


@dataclass(frozen=True)
class Job:
    rank: int
    hosts: list[str]  # an opaque id for each rank; empty for a number that the job leaves out
    transport: Transport
    session: _native.Session
    mpi: MpiJob | None
    gpus: tuple[tuple[str, ...], ...]  # the UUIDs that each rank saw at init; none in a job of one
    token: str  # random, and equal on all ranks
    secret: bytes = field(repr=False)  # the mesh's; the token is public
    slots: tuple[int, ...]  # in an elastic job, where each rank is on its host; else empty
    cores_each: float  # the cores that this host's ranks may use, over the number of those ranks
    _sets_led: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    @property
    def size(self) -> int:
        return len(self.hosts)

    def leave(self, how: str, is_orderly: bool) -> None:
        """An orderly end waits for the GPU, so that a failure in the last steps is not missed."""
        try:
            if is_orderly:
                self.session.finish_followed(True)
        except Exception:
            if not threading.main_thread().is_alive():
                _native.fail_at_exit()
            raise
        finally:
            self.session.shutdown(how)

    def can_overlap(self, threads: int, ranks: Iterable[int]) -> bool:
        """Whether a transfer among `ranks` can use something that a computation on so many threads
        leaves idle. If not, it takes the same cores, and the switches only slow both down."""
        is_remote = (self.hosts[rank] not in ("", self.hosts[self.rank]) for rank in ranks)
        return self.cores_each > threads or any(is_remote)

    def add_set_alone(self, ranks: list[int], gather: Gather) -> int:
        """Only the members call this, and `gather` is among them. Returns the set's key.

        A job adds all its further sets either so, or with `add_set`.
        """
        local, offset = self._on_this_host(ranks), 0
        if Transport.SHM in self.transport and local[0] == self.rank:
            offset = self.session.reserve_memory(len(local), True)
        records = gather([next(self._sets_led) * self.size + self.rank, offset])
        key: int = records[ranks[0]][0]
        self.add_set(key, ranks, records[local[0]][1])
        return key

    def add_set(self, key: int, ranks: list[int], offset: int | None = None) -> None:
        """Without the `offset` of its shared memory, every rank of the job calls this."""
        local = self._on_this_host(ranks)
        if offset is None:
            shares_memory = local and Transport.SHM in self.transport
            offset = self.session.reserve_memory(len(local), False) if shares_memory else 0
        if self._fits_one_host(ranks):
            if self.rank in ranks:
                self.session.add_shm_set(key, ranks, offset)
            return
        placement = None
        if Transport.SHM in self.transport:
            numbers = {host: number for number, host in enumerate(self.hosts)}
            labels = [numbers[self.hosts[rank]] for rank in ranks]
            placement = _native.Placement(labels, local, offset)
        if Transport.MPI in self.transport:
            assert self.mpi is not None
            self.mpi.add_set(self.session, key, ranks, placement)
        elif self.rank in ranks:
            self.session.add_tcp_set(key, ranks, placement)

    def _on_this_host(self, ranks: list[int]) -> list[int]:
        return [rank for rank in ranks if self.hosts[rank] == self.hosts[self.rank]]

    def _fits_one_host(self, ranks: list[int]) -> bool:
        return Transport.SHM in self.transport and len({self.hosts[rank] for rank in ranks}) == 1
