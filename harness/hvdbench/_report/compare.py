"""Finds regressions between two reports.

Times from different runs cannot be compared, since machines differ and drift. Ratios can: each of
hvdlib's samples is divided by the sample that a reference row took in the same turn.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from hvdbench._report.columns import case_name
from hvdbench._report.results import Cell, Report, Role, Row, Status

_FEWEST_SAMPLES = 3
_Key = tuple[Cell, str]


class Verdict(StrEnum):
    FASTER = "faster"
    SAME = "same"
    WITHIN_NOISE = "within noise"
    SLOWER = "SLOWER"
    FAILS = "FAILS"
    TOO_FEW_SAMPLES = "too few samples"
    NO_COMMON_PEER = "no common peer"
    ONLY_BEFORE = "only before"
    ONLY_AFTER = "only after"


@dataclass(frozen=True)
class Change:
    case: str
    implementation: str
    verdict: Verdict
    reference: str = "-"
    before: float | None = None  # The reference's time over the row's.
    after: float | None = None

    @property
    def is_regression(self) -> bool:
        return self.verdict in (Verdict.SLOWER, Verdict.FAILS)


class _Side:
    """One report's rows of hvdlib. A case that several runs measured has their samples pooled."""

    def __init__(self, report: Report) -> None:
        self.rows: dict[_Key, Row] = {}
        self.ratios: dict[_Key, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.peers = {row.implementation for row in report.rows if row.role == Role.PEER}
        batches: dict[tuple[int, Cell], list[Row]] = defaultdict(list)
        for row in report.rows:
            batches[row.batch, row.cell].append(row)
        for row in report.rows:
            key = (row.cell, row.implementation)
            if row.role == Role.HVDLIB and (key not in self.rows or row.failed):
                self.rows[key] = row
            for other in batches[row.batch, row.cell] if row.status == Status.OK else []:
                is_reference = other.role == Role.PEER or other.implementation == row.baseline
                if is_reference and other.status == Status.OK and other is not row:
                    pairs = zip(other.samples, row.samples, strict=False)
                    self.ratios[key][other.implementation] += [
                        theirs / own for theirs, own in pairs
                    ]


def _verdict(before: list[float], after: list[float], threshold: float) -> Verdict:
    """A change counts if the middle halves of the two sets of ratios lie that far apart."""
    if min(len(before), len(after)) < _FEWEST_SAMPLES:
        return Verdict.TOO_FEW_SAMPLES
    old_low, old, old_high = statistics.quantiles(before, method="inclusive")
    new_low, new, new_high = statistics.quantiles(after, method="inclusive")
    if new_high * (1 + threshold) < old_low:
        return Verdict.SLOWER
    if new_low > old_high * (1 + threshold):
        return Verdict.FASTER
    return Verdict.SAME if max(old / new, new / old) <= 1 + threshold else Verdict.WITHIN_NOISE


def compare(old_report: Report, new_report: Report, threshold: float) -> Iterator[Change]:
    old, new = _Side(old_report), _Side(new_report)
    for key, row in (old.rows | new.rows).items():
        names = case_name(row), row.implementation
        was, now = (key in side.rows and side.rows[key].status == Status.OK for side in (old, new))
        if key in new.rows and row.failed:
            yield Change(*names, Verdict.FAILS)
        elif was != now:
            yield Change(*names, Verdict.ONLY_BEFORE if was else Verdict.ONLY_AFTER)
        elif was:
            before, after = old.ratios[key], new.ratios[key]
            # A peer before a baseline, and of the peers the one that was fastest.
            order = {
                name: (name not in old.peers, statistics.median(before[name])) for name in before
            }
            if not (shared := sorted(before.keys() & after.keys(), key=order.__getitem__)):
                yield Change(*names, Verdict.NO_COMMON_PEER)
                continue
            ratios = before[shared[0]], after[shared[0]]
            verdict = _verdict(*ratios, threshold)
            yield Change(*names, verdict, shared[0], *map(statistics.median, ratios))
