"""Measures one cell of the matrix for every contender."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field

from hvdbench._contenders import Contender
from hvdbench._group import Group, GroupFailure
from hvdbench._values import ITEM_BYTES
from hvdbench._worker import Message

# Long enough to span many scheduler slices, and short enough that contenders alternate often.
_SAMPLE_SECONDS = 0.04


@dataclass(frozen=True)
class Cell:
    ranks: int
    dtype: str
    count: int

    @classmethod
    def of_size(cls, ranks: int, dtype: str, size: int) -> "Cell":
        """The size is rounded up to whole elements."""
        return cls(ranks, dtype, -(-size // ITEM_BYTES[dtype]))

    @property
    def size(self) -> int:
        return self.count * ITEM_BYTES[self.dtype]


@dataclass
class Result:
    cell: Cell
    contender: Contender
    samples: list[float] = field(default_factory=list)  # Seconds a call, on the slowest rank.
    wrong: int = 0  # Over all ranks, in the worse of the two checks.
    extra_bytes: int | None = None
    missing: str | None = None
    failure: GroupFailure | None = None

    @property
    def ran(self) -> bool:
        return self.missing is None and self.failure is None

    @property
    def failed(self) -> bool:
        return self.failure is not None or self.wrong > 0

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def algbw(self) -> float:
        return self.cell.size / self.seconds

    @property
    def busbw(self) -> float:
        """As in nccl-tests: what each rank must send in an optimal allreduce, over the time."""
        return self.algbw * 2 * (self.cell.ranks - 1) / self.cell.ranks

    @property
    def spread(self) -> float | None:
        """The interquartile range over the median."""
        if len(self.samples) < 2:
            return None
        low, middle, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / middle


class _Trial:
    """One contender's way through a cell. Its steps do nothing once it has dropped out."""

    def __init__(self, cell: Cell, contender: Contender, group: Group) -> None:
        self.result = Result(cell, contender, missing=contender.missing)
        self._group = group
        self._calls = 1

    def prepare(self) -> None:
        cell = self.result.cell
        self._ask({"step": "prepare", "dtype": cell.dtype, "count": cell.count})
        # Growing in bounded steps keeps one misleading sample from setting the length.
        while (seconds := self._time()) is not None:
            wanted = math.ceil(_SAMPLE_SECONDS / seconds)
            settled = wanted <= 4 * self._calls
            self._calls = min(wanted, 32 * self._calls)
            if settled:
                break

    def sample(self) -> None:
        if (seconds := self._time()) is not None:
            self.result.samples.append(seconds)

    def finish(self) -> None:
        self._ask({"step": "finish"})

    def _time(self) -> float | None:
        replies = self._ask({"step": "time", "calls": self._calls})
        return max((float(reply["seconds"]) for reply in replies), default=None)

    def _ask(self, request: Message) -> list[Message]:
        result = self.result
        if not result.ran:
            return []
        try:
            replies = self._group.ask(request)
        except GroupFailure as failure:
            result.failure = failure
            return []
        result.missing = replies[0].get("missing")
        result.wrong = max(result.wrong, sum(reply.get("wrong", 0) for reply in replies))
        for reply in replies:
            if "extra_bytes" in reply:
                result.extra_bytes = max(result.extra_bytes or 0, reply["extra_bytes"])
        return replies


def measure(cell: Cell, groups: Mapping[Contender, Group], repeats: int) -> list[Result]:
    """Contenders take turns sample by sample, so that the machine's drift hits all alike."""
    trials = [_Trial(cell, contender, group) for contender, group in groups.items()]
    for trial in trials:
        trial.prepare()
    for repeat in range(repeats):
        first = repeat % len(trials)
        for trial in trials[first:] + trials[:first]:
            trial.sample()
    for trial in trials:
        trial.finish()
    return [trial.result for trial in trials]
