"""The rows of a report, and the figures that follow from their samples."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

# Two rows with the same `Cell` did the same work.
Cell = tuple[str, str, int, str, int, str]


class Role(StrEnum):
    """Saved reports hold these values."""

    HVDLIB = "hvdlib"
    PEER = "peer"  # Another library that does the same work.
    BASELINE = "yardstick"  # It does less work, and other rows' efficiency refers to it.


class Status(StrEnum):
    """Saved reports hold these values."""

    OK = "ok"
    WRONG = "wrong"
    FAILED = "failed"  # Its job crashed or hung.
    MISSING = "missing"  # It is not installed, or does not support the case.


@dataclass
class Row:
    """Saved reports hold these fields, so a new one needs a default."""

    run: str
    operation: str
    device: str
    ranks: int
    dtype: str
    size: int
    implementation: str
    role: Role
    batch: int = 0  # Rows of one batch took turns, so their samples pair up by position.
    binding: str = ""
    baseline: str = ""
    status: Status = Status.OK
    reason: str = ""
    output: str = ""  # The last that a failed job printed.
    samples: list[float] = field(default_factory=list)  # Seconds a call, on the slowest rank.
    wrong: int = 0  # Over all ranks, in the worse of the two checks.
    extra_bytes: int | None = None
    vs_peer: float | None = None
    efficiency: float | None = None
    hosts: str = ""  # Ranks on each simulated host, as in "3+1".
    sent_bytes: int | None = None  # In one call, by the host that sent most.

    @property
    def cell(self) -> Cell:
        return self.operation, self.device, self.ranks, self.dtype, self.size, self.hosts

    @property
    def ran(self) -> bool:
        return self.status in (Status.OK, Status.WRONG)

    @property
    def failed(self) -> bool:
        return self.status in (Status.WRONG, Status.FAILED)

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def algbw(self) -> float | None:
        return self.size / self.seconds if self.size else None

    @property
    def busbw(self) -> float | None:
        """As in nccl-tests: what each rank must send in an optimal algorithm, over the time."""
        share = (self.ranks - 1) / self.ranks
        factors = {"allgather": share, "alltoall": share, "reducescatter": share, "broadcast": 1}
        return None if self.algbw is None else self.algbw * factors.get(self.operation, 2 * share)

    @property
    def sent_over_least(self) -> float | None:
        """In any allreduce among h hosts, some host must send 2(h-1)/h of the size."""
        hosts = self.hosts.count("+") + 1
        if self.sent_bytes is None or self.operation not in ("allreduce", "burst"):
            return None
        return self.sent_bytes / (self.size * 2 * (hosts - 1) / hosts)

    @property
    def spread(self) -> float | None:
        """The interquartile range over the median."""
        if len(self.samples) < 2:
            return None
        low, middle, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / middle


@dataclass
class TargetResult:
    """One row against one target. Without both times, nothing is known."""

    run: str
    case: str
    implementation: str
    against: str
    wanted: str
    speedup: float | None = None
    met: bool | None = None


@dataclass
class Report:
    created: str
    command: str
    machine: dict[str, Any]
    software: dict[str, Any]
    settings: dict[str, Any]
    rows: list[Row] = field(default_factory=list)
    targets: list[TargetResult] = field(default_factory=list)
    complete: bool = False


def fill_ratios(batch: Sequence[Row]) -> None:
    """Fill in each correct row's ratios to the others."""
    correct = [row for row in batch if row.status == Status.OK]
    for row in correct:
        alike = [other for other in correct if other.cell == row.cell]
        peers = [other.seconds for other in alike if other.role == Role.PEER]
        row.vs_peer = min(peers) / row.seconds if peers else None
        for other in alike:
            if other.implementation == row.baseline:
                row.efficiency = other.seconds / row.seconds


def sections(rows: Iterable[Row]) -> list[list[Row]]:
    grouped: dict[tuple[str, str, str, int, str], list[Row]] = {}
    for row in rows:
        grouped.setdefault((row.run, row.operation, row.device, row.ranks, row.hosts), []).append(
            row
        )
    return list(grouped.values())
