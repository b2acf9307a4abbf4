"""Goals that a matrix file sets for its rows. They are reported, and never fail a run."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from hvdbench._config.runs import Target
from hvdbench._report.columns import case_name
from hvdbench._report.results import Row, Status, TargetResult


def _matches(row: Row, pattern: str) -> bool:
    return fnmatchcase(row.implementation.lower(), " ".join(pattern.lower().split()))


def check_target(target: Target, batch: Sequence[Row]) -> Iterator[TargetResult]:
    """A target that matches nothing is reported too, or a misspelt one would vanish."""
    subjects = [row for row in batch if _matches(row, target.row)]
    if not subjects:
        yield TargetResult(
            batch[0].run, case_name(batch[0]), target.row, target.against, target.wanted
        )
    for row in subjects:
        dtype = target.against_dtype or row.dtype
        references = [
            each for each in batch if _matches(each, target.against) and each.dtype == dtype
        ]
        if references == [row]:
            continue
        result = TargetResult(
            row.run, case_name(row), row.implementation, target.against, target.wanted
        )
        correct = [each for each in references if each.status == Status.OK and each is not row]
        if correct and row.status == Status.OK:
            best = min(correct, key=lambda each: each.seconds)
            result.against = best.implementation + (f", {dtype}" if target.against_dtype else "")
            result.speedup = best.seconds / row.seconds
            result.met = row.seconds <= best.seconds / target.speedup + target.slack_us * 1e-6
        yield result
