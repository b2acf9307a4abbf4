"""Goals that a matrix file sets for its rows. They are reported, and never fail a run."""

import statistics
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from hvdbench._config.runs import Target
from hvdbench._report.columns import case_name
from hvdbench._report.results import Row, Signed, State, Status, TargetResult, TargetState
from hvdbench._report.turns import Pair, median_ratio, pairs

# A state that was seen in fewer turns is shown, but does not decide.
_FEWEST_TURNS = 3


def _matches(row: Row, pattern: str) -> bool:
    return fnmatchcase(row.implementation.lower(), " ".join(pattern.lower().split()))


def _holds(target: Target, found: Sequence[Pair]) -> bool:
    slack = target.slack_us * 1e-6
    return median_ratio((own, theirs / target.speedup + slack) for own, theirs in found) >= 1


def _judge(target: Target, row: Row, references: Sequence[Row], result: TargetResult) -> None:
    """It must hold against every reference, over all turns and in each state."""
    found = [pairs(row, each) for each in references]
    if not all(found):
        return
    best, closest = min(zip(references, found, strict=True), key=lambda x: median_ratio(x[1]))
    result.against = best.implementation + (f", {best.dtype}" if target.against_dtype else "")
    result.speedup = median_ratio(closest)
    if target.slack_us:
        result.extra_us = Signed(statistics.median(own - theirs for own, theirs in closest) * 1e6)
    result.met = all(_holds(target, each) for each in found)
    for state in State:
        found = [pairs(row, each, state) for each in references]
        if turns := min(map(len, found)):
            met = all(_holds(target, each) for each in found) if turns >= _FEWEST_TURNS else None
            result.states.append(TargetState(state, turns, min(map(median_ratio, found)), met))
            result.met &= met is not False


def _covers(target: Target, row: Row) -> bool:
    below = target.below_size is None or row.size < target.below_size
    return target.from_size <= row.size and below


def check_target(target: Target, batch: Sequence[Row]) -> Iterator[TargetResult]:
    """A target that matches nothing is reported too, or a misspelt one would vanish."""
    if not (covered := [row for row in batch if _covers(target, row)]):
        return
    subjects = [row for row in covered if _matches(row, target.row)]
    if not subjects:
        yield TargetResult(
            batch[0].run, case_name(covered[0]), target.row, target.against, target.wanted
        )
    for row in subjects:
        offset = row.offset if target.against_offset is None else target.against_offset
        wanted = target.against_dtype or row.dtype, offset
        references = [
            each
            for each in batch
            if _matches(each, target.against) and (each.dtype, each.offset) == wanted
        ]
        if references == [row]:
            continue
        result = TargetResult(
            row.run, case_name(row), row.implementation, target.against, target.wanted
        )
        correct = [each for each in references if each.status == Status.OK and each is not row]
        # One that failed might have been the fastest.
        if correct and row.status == Status.OK and not any(each.failed for each in references):
            _judge(target, row, correct, result)
        if target.against_offset is not None:
            result.against += f" at +{target.against_offset}"
        yield result
