"""Finds regressions between two reports.

Times from different runs cannot be compared, since machines differ and drift. Ratios can: each of
hvdlib's samples is divided by the sample that a reference row took in the same turn.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from hvdbench._report.columns import case_name
from hvdbench._report.results import Cell, Report, Row

_FEWEST_SAMPLES = 3
_Key = tuple[Cell, str]


@dataclass(frozen=True)
class Change:
    case: str
    contender: str
    verdict: str
    reference: str = "-"
    before: float | None = None  # The reference's time over the row's.
    after: float | None = None

    @property
    def is_regression(self) -> bool:
        return self.verdict in ("SLOWER", "FAILS")


class _Side:
    """One report's rows of hvdlib. A case that several runs measured has their samples pooled."""

    def __init__(self, report: Report) -> None:
        self.rows: dict[_Key, Row] = {}
        self.ratios: dict[_Key, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.peers = {row.contender for row in report.rows if row.role == "peer"}
        batches: dict[tuple[int, Cell], list[Row]] = defaultdict(list)
        for row in report.rows:
            batches[row.batch, row.cell].append(row)
        for row in report.rows:
            key = (row.cell, row.contender)
            if row.role == "hvdlib" and (key not in self.rows or row.failed):
                self.rows[key] = row
            for other in batches[row.batch, row.cell] if row.status == "ok" else []:
                is_reference = other.role == "peer" or other.contender == row.yardstick
                if is_reference and other.status == "ok" and other is not row:
                    pairs = zip(other.samples, row.samples, strict=False)
                    self.ratios[key][other.contender] += [theirs / own for theirs, own in pairs]


def _verdict(before: list[float], after: list[float], threshold: float) -> str:
    """A change counts if the middle halves of the two sets of ratios lie that far apart."""
    if min(len(before), len(after)) < _FEWEST_SAMPLES:
        return "too few samples"
    old_low, old, old_high = statistics.quantiles(before, method="inclusive")
    new_low, new, new_high = statistics.quantiles(after, method="inclusive")
    if new_high * (1 + threshold) < old_low:
        return "SLOWER"
    if new_low > old_high * (1 + threshold):
        return "faster"
    return "same" if max(old / new, new / old) <= 1 + threshold else "within noise"


def compare(old_report: Report, new_report: Report, threshold: float) -> Iterator[Change]:
    old, new = _Side(old_report), _Side(new_report)
    for key, row in (old.rows | new.rows).items():
        names = case_name(row), row.contender
        was, now = (key in side.rows and side.rows[key].status == "ok" for side in (old, new))
        if key in new.rows and row.failed:
            yield Change(*names, "FAILS")
        elif was != now:
            yield Change(*names, "only before" if was else "only after")
        elif was:
            before, after = old.ratios[key], new.ratios[key]
            # A peer before a yardstick, and of the peers the one that was fastest.
            order = {
                name: (name not in old.peers, statistics.median(before[name])) for name in before
            }
            if not (shared := sorted(before.keys() & after.keys(), key=order.__getitem__)):
                yield Change(*names, "no common peer")
                continue
            ratios = before[shared[0]], after[shared[0]]
            verdict = _verdict(*ratios, threshold)
            yield Change(*names, verdict, shared[0], *map(statistics.median, ratios))
