"""Verifies that the ranks hold the same weights and learning rates.

All weights are compared before and after the first step. From then on they are cut into parts,
which take turns, so that every byte is compared once in each cycle. Only checksums travel while
they agree. A difference that rounding explains is overwritten, so it cannot grow; any other is a
`DivergenceError`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from _hvdbase.ranks import group_ranks, name_ranks
from hvdlib._core.arrays import Array
from hvdlib._core.numpy_api import broadcast
from hvdlib._core.objects import exchange, first_difference
from hvdlib._core.process_set import Binding, ProcessSet, binding_of, global_process_set
from hvdlib._core.runtime import current_runtime
from hvdlib._core.warnings import warn_caller
from hvdlib._errors import DivergenceError
from hvdlib._settings import ReplicaCheckMode

CYCLE_STEPS = 96
# A comparison has a fixed cost, so a small model is cut into fewer parts.
PART_BYTES = 4 << 20
# Bounds the memory in which values that differ are compared.
PIECE_BYTES = 16 << 20
_PART_COUNTS = [count for count in range(1, CYCLE_STEPS + 1) if CYCLE_STEPS % count == 0]

# What unlike processors may round differently in one step, in units of the last place.
_ULPS_PER_STEP = 8
# 16-bit weights are updated in float32, and rarely round differently at all.
_ULPS_OF_16_BITS = 2
# A weight near zero keeps the rounding errors of the larger values that it came from.
_SMALLEST_SCALE = 2.0**-7
_RATE_TOLERANCE = 1e-5
_FLOAT32_EPS = 2.0**-23
_NAME = "replica check"


class Weight(NamedTuple):
    name: str  # for messages only: weights pair by position
    size: int
    item_bytes: int
    eps: float  # of its dtype; 0 for integers
    update_error: float = 0.0  # how inexact one update may be, beyond the dtype's rounding


class Piece(NamedTuple):
    """Elements `start` to `stop` of a weight, in any order that is the same on all ranks."""

    weight: int
    start: int
    stop: int


class Replica(Protocol):
    """What the check needs from a framework."""

    @property
    def weights(self) -> Sequence[Weight]:
        """The shared trainable weights."""

    def rates(self) -> Mapping[str, float]:
        """The learning rates, under names that are the same on all ranks."""

    def checksums(self, pieces: Sequence[Piece]) -> list[int]: ...

    def read(self, piece: Piece) -> Array:
        """One-dimensional and exact, with floats of less than 32 bits widened."""

    def copy_from(self, root_rank: int, piece: Piece) -> None:
        """Called on all ranks. Overwrites the piece, and the optimizer's state for it."""


class Survey(NamedTuple):
    """One rank's side of a comparison. It vouches for the pieces once all ranks have the same."""

    layout: list[tuple[int, int]]  # each weight's size and item size
    rates: dict[str, float]
    checksums: list[int]  # of the pieces
    pieces: list[Piece]
    parts: list[int]
    is_everything: bool
    next_due: int


class _Gap(NamedTuple):
    piece: Piece
    size: float
    agreeing: list[int]
    differing: list[int]


class ReplicaCheck:
    """The check of one optimizer. All members call `before_step` and `after_step` equally often.

    `causes` are the likely causes of a difference before the first step and after it, in the
    framework's terms.
    """

    def __init__(
        self, process_set: ProcessSet, replica: Callable[[], Replica], causes: tuple[str, str]
    ) -> None:
        self._process_set = process_set
        self._replica = replica
        self._causes = causes
        self._binding: Binding | None = None
        self._has_warned = False
        self.steps = 0
        self.restart()

    def restart(self, steps: int | None = None) -> None:
        """Compares everything again, before and after the next step."""
        self.steps = self.steps if steps is None else steps
        self._due = self.steps
        self._layout: list[tuple[int, int]] = []
        self._all_equal_at: int | None = None
        self._part_equal_at: dict[int, int] = {}
        self._rates_equal_at: int | None = None
        self._scales: dict[Piece, float] = {}

    @property
    def enabled(self) -> bool:
        binding = binding_of(self._process_set)
        if binding is None or binding.index is None or len(binding.ranks) < 2:
            return False
        if binding is not self._binding:  # The ranks may be others, which count from their start.
            self._binding, self._has_warned = binding, False
            self.restart(0)
        return current_runtime().settings.replica_check is not ReplicaCheckMode.OFF

    @property
    def steps_until_due(self) -> int:
        return max(self._due - self.steps, 0)

    def before_step(self) -> None:
        if self.enabled and self._all_equal_at is None:
            self.compare()

    def after_step(self, steps: int = 1) -> None:
        if self.enabled:
            self.steps += steps
            if self.steps >= self._due:
                self.compare()

    def compare(self, everything: bool = False) -> None:
        """Compares the rates, and the part of the weights whose turn it is."""
        replica = self._replica()
        own = self.survey(replica, everything)
        given = exchange((own.layout, own.rates, own.checksums), _NAME, self._process_set)
        known = self._part_equal_at.items()
        since = min(
            (step for part, step in known if own.is_everything or part in own.parts),
            default=self._all_equal_at,
        )
        self._refuse_other_layouts(replica.weights, [layout for layout, _, _ in given.values()])
        self.compare_rates({rank: rates for rank, (_, rates, _) in given.items()})
        if len(given) > 1:
            self._reconcile(replica, own.pieces, {rank: g[2] for rank, g in given.items()}, since)
        self.note_equal(own)

    def survey(self, replica: Replica, everything: bool = False) -> Survey:
        """Reads what `compare` would. It neither communicates nor changes anything."""
        layout = [(weight.size, weight.item_bytes) for weight in replica.weights]
        total = sum(size * item_bytes for size, item_bytes in layout)
        parts = next((n for n in _PART_COUNTS if n * PART_BYTES >= total), CYCLE_STEPS)
        interval = CYCLE_STEPS // parts
        # Steps may be counted several at a time, past the turns of several parts.
        turns = range(min(self._due, self.steps) // interval, self.steps // interval + 1)
        everything |= layout != self._layout or not self._part_equal_at or len(turns) >= parts
        due = list(range(parts)) if everything else [turn % parts for turn in turns]
        spans = [(total * part // parts, total * (part + 1) // parts) for part in due]
        pieces = [
            p for span in ([(0, total)] if everything else spans) for p in _pieces(layout, *span)
        ]
        rates, sums = dict(replica.rates()), replica.checksums(pieces)
        next_due = (self.steps // interval + 1) * interval
        return Survey(layout, rates, sums, pieces, due, everything, next_due)

    def note_equal(self, survey: Survey) -> None:
        self._layout, self._due = survey.layout, survey.next_due
        if self._all_equal_at is None:
            self._all_equal_at, self._due = self.steps, self.steps + 1
        elif survey.is_everything:
            self._part_equal_at = dict.fromkeys(survey.parts, self.steps)
        else:
            self._part_equal_at.update(dict.fromkeys(survey.parts, self.steps))

    def compare_rates(self, given: Mapping[int, Mapping[str, float]]) -> None:
        """Takes each rank's rates. It does not communicate."""
        for name, first in next(iter(given.values())).items() if len(given) > 1 else ():
            groups = group_ranks({rank: rates.get(name, first) for rank, rates in given.items()})
            if self._has_warned or all(_is_close(rate, first) for rate in groups):
                continue
            gap = max(groups) - min(groups)
            sides = "".join(f"\n  {name_ranks(ranks)}: {rate:g}" for rate, ranks in groups.items())
            message = (
                f"ranks disagree about {name}, by {gap:.3g}, {self._when(self._rates_equal_at)}"
                f"{sides}\nLikely causes: a scheduler was stepped on only some ranks, or follows "
                "a loss that was not averaged; only some ranks loaded the optimizer's state; a "
                "rank that called join() missed steps of its scheduler."
            )
            self._fail(message, list(given), name, gap, self._rates_equal_at)
        self.note_equal_rates()

    def note_equal_rates(self) -> None:
        self._rates_equal_at = self.steps

    def _refuse_other_layouts(self, weights: Sequence[Weight], layouts: list[object]) -> None:
        if any(layout != layouts[0] for layout in layouts):
            own = [f"{w.name}, {w.size} values of {w.item_bytes} bytes" for w in weights]
            given = exchange(own, _NAME, self._process_set)
            if error := first_difference("the shared trainable weights", given):
                raise error

    def _reconcile(
        self, replica: Replica, pieces: list[Piece], sums: dict[int, list[int]], since: int | None
    ) -> None:
        """Overwrites what differs by rounding, unless anything differs by more."""
        steps = self.steps - (since or 0)
        gaps, excessive = [], []
        for index, piece in enumerate(pieces):
            groups = group_ranks({rank: own[index] for rank, own in sums.items()})
            if len(groups) > 1:
                agreeing = max(groups.values(), key=len)
                gap, scale = self._measure(replica, piece, agreeing[0])
                gaps.append(_Gap(piece, gap, agreeing, [r for r in sums if r not in agreeing]))
                if gap > _tolerance(replica.weights[piece.weight], scale, steps):
                    excessive.append(gaps[-1])
        if not excessive:
            for found in gaps:
                replica.copy_from(found.agreeing[0], found.piece)
        elif not self._has_warned:
            self._report(replica.weights, excessive, list(sums), since)

    def _measure(self, replica: Replica, piece: Piece, root: int) -> tuple[float, float]:
        """The largest difference from the root on any rank, and the size of the root's values."""
        own = replica.read(piece)
        roots = broadcast(own, root, _NAME, self._process_set)
        with np.errstate(invalid="ignore", over="ignore"):
            differ = (own != roots) & ~(np.isnan(own) & np.isnan(roots))
            gaps = np.abs(np.subtract(own[differ], roots[differ], dtype=np.result_type(own, "f")))
        gap = float(np.nan_to_num(gaps.max(initial=0), nan=math.inf, posinf=math.inf))
        scale = float(np.abs(roots[np.isfinite(roots)]).max(initial=0))
        earlier, self._scales[piece] = self._scales.get(piece, 0.0), scale
        return max(exchange(gap, _NAME, self._process_set).values()), max(scale, earlier)

    def _report(
        self, weights: Sequence[Weight], gaps: list[_Gap], ranks: list[int], since: int | None
    ) -> None:
        worst = max(gaps, key=lambda gap: gap.size)
        name = weights[worst.piece.weight].name
        others = len({gap.piece.weight for gap in gaps}) - 1
        message = (
            f"ranks disagree about the weight {name!r}: on {name_ranks(worst.differing)} it "
            f"differs from that on {name_ranks(worst.agreeing)} by up to {worst.size:.3g}, "
            f"{self._when(since)}."
            + (f" Of the weights compared, {others} more differ." if others else "")
            + f"\nLikely causes: {self._causes[since is not None]}."
        )
        self._fail(message, ranks, name, worst.size, since)

    def _when(self, since: int | None) -> str:
        if since is None:
            return f"before step {self.steps + 1}, the first that was checked"
        return f"which arose between steps {since} and {self.steps}"

    def _fail(self, text: str, ranks: list[int], name: str, gap: float, since: int | None) -> None:
        message = f"{text}\nIf the ranks are meant to differ, set HVDLIB_REPLICA_CHECK=off."
        if current_runtime().settings.replica_check is ReplicaCheckMode.WARN:
            self._has_warned = True
            warn_caller(f"rank {global_process_set.rank()}: {message}", RuntimeWarning)
            return
        steps = (since or 0, self.steps)
        self.restart()
        raise DivergenceError(message, ranks, name, gap, steps)


def _pieces(layout: Sequence[tuple[int, int]], first: int, last: int) -> Iterator[Piece]:
    """The elements that begin within bytes `first` to `last` of the weights, laid end to end."""
    offset = 0
    for index, (size, item_bytes) in enumerate(layout):
        start = max(-((offset - first) // item_bytes), 0)
        stop = min(-((offset - last) // item_bytes), size)
        for begin in range(start, stop, PIECE_BYTES // item_bytes):
            yield Piece(index, begin, min(begin + PIECE_BYTES // item_bytes, stop))
        offset += size * item_bytes


def _tolerance(weight: Weight, scale: float, steps: int) -> float:
    relative = _ULPS_PER_STEP * (steps + 1) * min(weight.eps, _FLOAT32_EPS)
    if weight.eps > _FLOAT32_EPS:
        relative += min(steps, _ULPS_OF_16_BITS) * weight.eps
    return relative * max(scale, _SMALLEST_SCALE) + steps * weight.update_error


def _is_close(first: float, second: float) -> bool:
    is_close = math.isclose(first, second, rel_tol=_RATE_TOLERANCE, abs_tol=1e-15)
    return is_close or (math.isnan(first) and math.isnan(second))
