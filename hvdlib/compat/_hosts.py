"""`horovod.runner.common.util.hosts`, on hvdrun's reading of host lists."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from hvdlib._launcher.config import hosts as hvdrun_hosts

__all__ = [
    "INVALID_SLOT_INFO",
    "HostInfo",
    "SlotInfo",
    "get_host_assignments",
    "parse_host_files",
    "parse_hosts",
    "parse_hosts_and_slots",
]


@dataclass
class HostInfo:
    hostname: str
    slots: int

    @staticmethod
    def from_string(host_string: str) -> HostInfo:
        (host,) = hvdrun_hosts.parse_hosts(host_string, source="hosts").items()
        return HostInfo(*host)


@dataclass
class SlotInfo:
    hostname: str
    rank: int
    local_rank: int
    cross_rank: int
    size: int
    local_size: int
    cross_size: int

    def to_response_string(self) -> str:
        _, rank, local_rank, cross_rank, size, local_size, cross_size = astuple(self)
        return f"{rank},{size},{local_rank},{local_size},{cross_rank},{cross_size}"


INVALID_SLOT_INFO = SlotInfo("", -1, -1, -1, -1, -1, -1)


def parse_hosts(hosts_string: str) -> list[HostInfo]:
    return [HostInfo.from_string(entry) for entry in hosts_string.split(",") if entry.strip()]


def parse_hosts_and_slots(hosts: str) -> tuple[list[str], dict[str, int]]:
    slots = hvdrun_hosts.parse_hosts(hosts, source="hosts")
    return list(slots), slots


def parse_host_files(filename: str) -> str:
    """The hostfile in the form that `-H` takes."""
    return ",".join(
        f"[{name}]:{slots}" if ":" in name else f"{name}:{slots}"
        for name, slots in hvdrun_hosts.read_hostfile(filename).items()
    )


def get_host_assignments(
    hosts: Sequence[HostInfo], min_num_proc: int, max_num_proc: int | None = None
) -> list[SlotInfo]:
    """Fills the hosts' slots in order: all of them, or the first `max_num_proc`."""
    slots = [(index, local) for index, host in enumerate(hosts) for local in range(host.slots)]
    slots = slots[:max_num_proc]
    if len(slots) < min_num_proc:
        raise ValueError(f"{min_num_proc} processes need more slots than the hosts' {len(slots)}")
    local_sizes = Counter(index for index, _ in slots)
    cross_sizes = Counter(local for _, local in slots)
    cross_ranks: Counter[int] = Counter()
    assignments = []
    for rank, (index, local) in enumerate(slots):
        sizes = len(slots), local_sizes[index], cross_sizes[local]
        assignments.append(SlotInfo(hosts[index].hostname, rank, local, cross_ranks[local], *sizes))
        cross_ranks[local] += 1
    return assignments
