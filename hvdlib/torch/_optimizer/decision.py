"""What each rank's `.grad` counts for in a reduction.

A local gradient is combined with the other ranks' by the optimizer's op. A gradient that has been
reduced already counts once, as the mean of what the ranks have made of it. The two are the same
for an average over all ranks, and differ for a sum, or while ranks are idle or have joined. Then it
matters whether a program that changed a reduced gradient has edited it or filled it anew:

    reduced from       stepped   changed alike on all ranks    changed differently
    a backward pass    no        edited                        edited
    a backward pass    in part   edited                        ambiguous
    a backward pass    yes       ambiguous                     filled anew
    the program        no        step(): edited                step(): ambiguous
                                 synchronize(): ambiguous      synchronize(): filled anew
    the program        yes       ambiguous, unless assigned    filled anew

"In part" means that another optimizer shares it, or that others of this one await their step. A
gradient that is alike on all ranks was filled anew if others of the optimizer were. Everything here
follows from the reports alone, so all ranks decide the same.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from hvdlib._core.dispatch import Average, Max, Min, Product, Sum
from hvdlib._errors import MismatchError
from hvdlib.torch._optimizer import idle_ranks
from hvdlib.torch._optimizer.gradient import ABSENT, DENSE
from hvdlib.torch._optimizer.report import HeldGradient, Report, Stage


class Meaning(Enum):
    LOCAL = auto()
    REDUCED = auto()
    STALE = auto()  # An idle rank's copy, which the others' replace.
    AMBIGUOUS = auto()


@dataclass
class Decision:
    """By the index of the gradient."""

    kinds: list[int]
    passed: list[bool]  # on any rank
    weights: dict[int, float] = field(default_factory=dict)  # of this rank's reduced gradient
    refilled: set[int] = field(default_factory=set)  # on this rank, so it counts as local
    unchanged: set[int] = field(default_factory=set)  # equal on all ranks, so it does not travel
    inherited: dict[int, HeldGradient] = field(
        default_factory=dict
    )  # whose history the result keeps
    only_averages: bool = False  # Nothing is local, so the optimizer's op does not apply.


class Decider:
    def __init__(
        self, reports: Mapping[int, Report], active: int, members: list[int], op: int
    ) -> None:
        """If all `active` ranks have sent the same report, `reports` holds it only once."""
        self._reports, self._members, self._size, self._op = reports, members, len(members), op
        self._copies = active // len(reports)
        self._current = idle_ranks.current_ranks(reports)
        self._stage = min(reports[rank].recency.stage for rank in self._current)
        self._indices = sorted({index for report in reports.values() for index in report.held})
        self._has_unused_results = any(
            not (held.stepped or held.filled or held.is_zero)
            for rank in self._current
            for held in reports[rank].held.values()
        )

    def decide(self, rank: int) -> Decision:
        reports = self._reports
        first, *others = reports.values()
        decision = Decision(list(first.kinds), list(map(bool, first.passed)))
        for other in others:
            decision.kinds = list(map(_common_kind, zip(decision.kinds, other.kinds, strict=True)))
            decision.passed = list(map(any, zip(decision.passed, other.passed, strict=True)))
        self._refuse_restored()
        if not self._indices:
            return decision
        idle_ranks.refuse_uneven_discard(reports, self._current)
        is_refill = any(self._meaning(index, False) is Meaning.LOCAL for index in self._indices)
        meanings = {index: self._meanings(index, is_refill) for index in self._indices}
        decision.only_averages = not any(decision.passed) and all(
            kind == ABSENT or meanings.get(index, {}).get(other, Meaning.LOCAL) is not Meaning.LOCAL
            for other, report in reports.items()
            for index, kind in enumerate(report.kinds)
        )
        for index, by_rank in meanings.items():
            self._weigh(decision, index, by_rank, rank)
        return decision

    def _is_indifferent(self, count: int) -> bool:
        """Whether the op leaves a gradient as it is, if `count` ranks all give it."""
        if self._op == Average:
            return count == self._size
        return self._op in (Min, Max) or count == 1

    def _refuse_restored(self) -> None:
        """The program may have discarded a reduced gradient, and put back one derived from it."""
        count = len(self._current) * self._copies
        if count > 1 and not self._is_indifferent(count):
            first, *others = (self._reports[rank].discarded for rank in self._current)
            refilled = {index: sum_ for index, sum_ in first.items() if sum_ is not None}
            if refilled and all(refilled.items() <= other.items() for other in others):
                raise self._ambiguity(min(refilled))

    def _up_to_date(self, index: int) -> list[int]:
        return [
            r for r, report in self._reports.items() if r in self._current or report.passed[index]
        ]

    def _meanings(self, index: int, is_refill: bool) -> dict[int, Meaning]:
        """Of the reduced gradient on each rank that holds one."""
        up_to_date = self._up_to_date(index)
        idle_ranks.refuse_shifted_passes(self._reports, index, up_to_date)
        common = self._meaning(index, is_refill)
        meanings = {
            rank: common if rank in up_to_date else _meaning_when_idle(report.held[index], common)
            for rank, report in self._reports.items()
            if index in report.held
        }
        if Meaning.AMBIGUOUS in meanings.values():
            raise self._ambiguity(index)
        return {rank: meaning or Meaning.STALE for rank, meaning in meanings.items()}

    def _meaning(self, index: int, is_refill: bool) -> Meaning | None:
        """Of what the most recent ranks hold; None if they have cleared it."""
        up_to_date = self._up_to_date(index)
        held = [h for rank in up_to_date if (h := self._reports[rank].held.get(index)) is not None]
        if not held:
            return None
        is_alike = len(held) == len(up_to_date) and len({h.checksum for h in held}) == 1
        stepped, filled = any(h.stepped for h in held), all(h.filled for h in held)
        changed = all(h.changed for h in held)
        if not (stepped or filled) or (is_alike and not changed) or all(h.is_zero for h in held):
            return Meaning.REDUCED
        count = len(up_to_date) * self._copies
        if self._is_indifferent(count):
            return Meaning.REDUCED if is_alike else Meaning.LOCAL  # Both give the same.
        is_explicit = self._stage == Stage.SYNCHRONIZE
        if not filled and (self._has_unused_results or any(h.is_shared for h in held)):
            return Meaning.REDUCED if is_alike else Meaning.AMBIGUOUS  # A step is yet to come.
        if not is_alike:
            return Meaning.LOCAL if stepped or is_explicit else Meaning.AMBIGUOUS
        if not stepped and not is_explicit:
            return Meaning.REDUCED
        if is_refill or (filled and (count == 1 or (stepped and all(h.replaced for h in held)))):
            return Meaning.LOCAL
        return Meaning.AMBIGUOUS

    def _weigh(
        self, decision: Decision, index: int, meanings: dict[int, Meaning], rank: int
    ) -> None:
        reports = self._reports
        counted = [r for r in reports if meanings.get(r) is not Meaning.STALE]
        decision.kinds[index] = _common_kind(tuple(reports[r].kinds[index] for r in counted))
        if meanings.get(rank) is Meaning.LOCAL:
            decision.refilled.add(index)
        held = {r: reports[r].held[index] for r in meanings}
        reduced = [r for r, meaning in meanings.items() if meaning is Meaning.REDUCED]
        if reduced and not decision.passed[index] and Meaning.LOCAL not in meanings.values():
            decision.inherited[index] = held[reduced[0]]
            if len(held) == len(reports) and len({h.checksum for h in held.values()}) == 1:
                decision.unchanged.add(index)
                return
        op = Average if decision.only_averages else self._op
        if op in (Min, Max):
            return
        weight = (1 if op == Sum else self._size) / (len(self._up_to_date(index)) * self._copies)
        if any(op == Product or (weight != 1 and held[r].copy_is_outdated) for r in reduced):
            raise self._ambiguity(index)
        own = meanings.get(rank, Meaning.LOCAL)
        decision.weights[index] = {Meaning.LOCAL: 1.0, Meaning.STALE: 0.0}.get(own, weight)

    def _ambiguity(self, index: int) -> MismatchError:
        name = next(iter(self._reports.values())).parameters[index]
        why = "op is not Average" if self._op != Average else "some ranks are idle or have joined"
        return MismatchError(
            f"the gradient of {name} has been reduced and then changed. It is ambiguous whether it "
            f"now holds an edit of that result or a new local gradient, which matters since {why}. "
            "Edit it before any step() or zero_grad(), or compute it under no_sync(); before "
            "filling in new gradients, call the optimizer's zero_grad() on all ranks",
            self._members,
        )


def _meaning_when_idle(held: HeldGradient, others: Meaning | None) -> Meaning:
    """A rank that is ahead may have filled in a gradient of its own, with no pass."""
    if held.is_zero or not held.changed:
        return Meaning.STALE
    if held.filled and (held.stepped or others is not Meaning.REDUCED):
        return Meaning.LOCAL
    return Meaning.AMBIGUOUS if held.stepped and others is not Meaning.REDUCED else Meaning.STALE


def _common_kind(kinds: tuple[int, ...]) -> int:
    """As in autograd, a sparse gradient and a dense one add up to a dense one."""
    return DENSE if DENSE in kinds else max(kinds, default=ABSENT)
