"""Measures one batch. Its rows take turns sample by sample, so that drift hits all alike."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Protocol

from hvdbench._errors import JobError
from hvdbench._rank.library import Message, Step
from hvdbench._rank.worker import MODELS, TENSOR_PARALLEL
from hvdbench._report.columns import case_name
from hvdbench._report.results import RESOLUTION, Row, Status
from hvdbench._report.turns import at_fastest_thread_level, fill_ratios
from hvdbench._run.plan import Entry

_TRAINING_STEPS = 3


class Job(Protocol):
    restarts: int  # How often the ranks were lost, and with them all that they had prepared.

    def ask(self, request: Message) -> list[Message]:
        """Have every rank take a step, and return their replies or raise GroupFailure."""

    def close(self) -> None: ...


def _worst(replies: Sequence[Message], key: str) -> float:
    return max(float(reply.get(key, 0)) for reply in replies)


class Measurement:
    """The steps that measure one row. They do nothing once it has dropped out."""

    def __init__(self, row: Row, entry: Entry, job: Job | None, seconds: float) -> None:
        """A sample is to take about `seconds`."""
        self.row, self._entry, self._job, self._seconds = row, entry, job, seconds
        self._trains = row.operation in MODELS and row.operation != TENSOR_PARALLEL
        self._fewest_calls = self._calls = _TRAINING_STEPS if self._trains else 1
        self._prepared_at: int | None = None

    def prepare(self) -> None:
        if self._trains:  # A few steps fill a sample.
            self._restore()
            return
        while True:
            calls = self._calls
            if not self._time(check=False) or self._calls <= 4 * calls:
                break

    def sample(self, check: bool) -> None:
        if not (replies := self._time(check)):
            return
        row, depth = self.row, self._entry.implementation.depth
        # The ranks wait for each other in every call, so the slowest rewriting sets the pace.
        seconds, rewriting = _worst(replies, "seconds"), _worst(replies, "rewriting") / depth
        row.samples.append(max(seconds / depth - rewriting, RESOLUTION * rewriting))
        if "rewriting" in replies[0]:
            row.rewriting.append(rewriting)
        row.round_trips.append(max(reply.get("round_trips", []) for reply in replies))

    def finish(self) -> None:
        self._step({"step": Step.FINISH})
        if self.row.ran and self.row.wrong:
            self.row.status = Status.WRONG

    def _time(self, check: bool) -> list[Message]:
        """Also sets the length of the next sample."""
        replies = self._step({"step": Step.TIME, "calls": self._calls, "check": check})
        if replies:
            wanted = math.ceil(self._seconds / _worst(replies, "seconds"))
            if 8 * wanted < self._calls:  # The host has become busy.
                self._calls = max(self._fewest_calls, self._calls // 8)
            else:  # Bounded steps keep one misleading sample from setting the length.
                self._calls = min(max(wanted, self._calls), 32 * self._calls)
        return replies

    def _step(self, request: Message) -> list[Message]:
        self._restore()
        return self._ask(request)

    def _restore(self) -> None:
        """Has the ranks allocate and check: once, and again if another row has crashed them."""
        if self._job is not None and self._prepared_at != self._job.restarts:
            self._prepared_at, entry = self._job.restarts, self._entry
            case = {
                "operation": self.row.operation,
                "inputs": asdict(entry.inputs),
                "count": entry.count,
            }
            case |= {"style": entry.implementation.style, "depth": entry.implementation.depth}
            self._ask({"step": Step.PREPARE, "case": case})

    def _ask(self, request: Message) -> list[Message]:
        row = self.row
        if self._job is None or not row.ran:
            return []
        try:
            key = f"{row.implementation}, {case_name(row)}"
            replies = self._job.ask({**request, "row": key})
        except JobError as failure:
            row.status, row.reason, row.output = Status.FAILED, str(failure), failure.output
            return []
        if "missing" in replies[0]:
            row.status, row.reason = Status.MISSING, replies[0]["missing"]
        row.thread_level = replies[0].get("thread_level", "")
        row.wrong = max(row.wrong, sum(reply.get("wrong", 0) for reply in replies))
        for reply in replies:
            if "extra_bytes" in reply:
                row.extra_bytes = max(row.extra_bytes or 0, reply["extra_bytes"])
        if sent := [reply["sent_bytes"] for reply in replies if "sent_bytes" in reply]:
            row.sent_bytes = max(sent) // self._entry.implementation.depth
        return replies


def measure(
    measurements: Sequence[Measurement], repeats: int, progress: Callable[[str], None]
) -> list[Row]:
    for measurement in measurements:
        progress(f"preparing {measurement.row.implementation}")
        measurement.prepare()
    for repeat in range(repeats):
        progress(f"sample {repeat + 1} of {repeats}")
        first = repeat % len(measurements)
        for measurement in [*measurements[first:], *measurements[:first]]:
            measurement.sample(check=repeat == repeats - 1)
    progress("checking")
    for measurement in measurements:
        measurement.finish()
    rows = at_fastest_thread_level([measurement.row for measurement in measurements])
    fill_ratios(rows)
    return rows
