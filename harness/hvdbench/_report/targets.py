"""Goals that a matrix file sets for its rows. They are reported, and never fail a run."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from hvdbench._config.runs import Target
from hvdbench._report.columns import case_name
from hvdbench._report.results import Row, Verdict


def _matches(row: Row, pattern: str) -> bool:
    return fnmatchcase(row.contender.lower(), " ".join(pattern.lower().split()))


def judge(target: Target, batch: Sequence[Row]) -> Iterator[Verdict]:
    """A target that matches nothing is reported too, or a misspelt one would vanish."""
    subjects = [row for row in batch if _matches(row, target.row)]
    if not subjects:
        yield Verdict(batch[0].run, case_name(batch[0]), target.row, target.against, target.wanted)
    for row in subjects:
        dtype = target.against_dtype or row.dtype
        rivals = [each for each in batch if _matches(each, target.against) and each.dtype == dtype]
        if rivals == [row]:
            continue
        verdict = Verdict(row.run, case_name(row), row.contender, target.against, target.wanted)
        correct = [each for each in rivals if each.status == "ok" and each is not row]
        if correct and row.status == "ok":
            best = min(correct, key=lambda each: each.seconds)
            verdict.against = best.contender + (f", {dtype}" if target.against_dtype else "")
            verdict.speedup = best.seconds / row.seconds
            verdict.met = row.seconds <= best.seconds / target.speedup + target.slack_us * 1e-6
        yield verdict
