"""Finds ranks that have changed their reduced gradients differently, without waiting for a GPU.

The exact check reads checksums before each step, so the device runs dry. A sync's *pattern* says
how many writes torch has counted for each gradient since it was reduced. Once the exact check has
passed a few times with one pattern, the ranks' digests hold only that. If those differ, the
gradients are read and reduced again as ever. If not, the ranks go on, and compare checksums of
every byte on the GPU, by an allreduce. The host reads the verdict a fixed number of syncs later, so
all ranks raise in the same call. Each has the verdict by itself, so it can read the last ones
when the others have gone.
"""

from __future__ import annotations

import bisect
import math
import os
import weakref
from collections import Counter, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdlib._core import hooks
from hvdlib._core.dispatch import Max
from hvdlib._core.handles import finish_followed
from hvdlib._core.objects import digest
from hvdlib._core.process_set import ProcessSet, binding_of, usable
from hvdlib._core.reduce_options import ReduceOptions
from hvdlib._core.warnings import warn_caller
from hvdlib._errors import DivergenceError
from hvdlib.torch._internals import stream_on, write_count
from hvdlib.torch._optimizer.buckets import start_allreduce
from hvdlib.torch._optimizer.changes import is_dense_on_gpu
from hvdlib.torch._optimizer.gradient import Gradient, start_checksums
from hvdlib.torch._optimizer.parameters import digest_changes
from hvdlib.torch._optimizer.report import Stage

if TYPE_CHECKING:
    from hvdlib.torch._optimizer.replica_check import Verifier

# How often a pattern must pass the exact check.
EXACT_SYNCS = 3
# The host waits if it gets further ahead, and then the device has steps of work left.
LAG_SYNCS = 8
_MAX_PATTERNS = 1024
_NOT_ON_GPU, _REPLACED = -1, -2


class Proposal(NamedTuple):
    """What is behind a rank's digest."""

    pattern: int
    unread: list[tuple[Gradient, Tensor]]  # empty if the digest is exact
    rates: list[Tensor]


class _Verdict(NamedTuple):
    extremes: Tensor  # pinned: the ranks' largest checksums, and the complements of the smallest
    arrival: torch.cuda.Event
    names: list[str]  # of the gradients, which the rates follow
    ends: list[int]  # as in `GpuChecksums`
    step: int

    def first_difference(self) -> int | None:
        if not self.arrival.query():  # type: ignore[no-untyped-call]
            self.arrival.synchronize()
        largest, complements = self.extremes.numpy().reshape(2, -1)
        smallest = ~complements
        if (largest < smallest).any():  # The allreduce has failed, which has an error of its own.
            return None
        rows = np.flatnonzero(largest != smallest)
        return bisect.bisect_right(self.ends, rows[0]) if len(rows) else None


class LateCheck:
    """Of one optimizer."""

    def __init__(self, process_set: ProcessSet) -> None:
        self.always_waits = False  # The ranks have differed before.
        self.is_late = False  # The last sync was checked late.
        self._process_set = process_set
        self._passed: Counter[int] = Counter()  # by pattern
        self._proposal: Proposal | None = None
        self._verdicts: deque[_Verdict] = deque()
        self._pid = os.getpid()

    def digest(
        self, gradients: Sequence[Gradient], stage: Stage, rates: list[Tensor]
    ) -> int | None:
        """As `digest_changes`. The `rates` lie on a GPU, and are compared with the gradients."""
        self.is_late = False
        counts, on_gpu, others = [], [], []
        for gradient in gradients:
            tensor, result = gradient.observe(), gradient.result
            if tensor is None or tensor.is_cpu or not tensor.numel():
                counts.append(_NOT_ON_GPU)
                others.append(gradient)
                continue
            # Whether these need a reduction depends on their values.
            is_usual = result is not None and result.copy is None and is_dense_on_gpu(tensor)
            if result is None or not is_usual or result.stepped or result.filled is not None:
                return digest_changes(gradients, stage)
            (identity, count), (reduced, earlier) = write_count(tensor), result.writes
            counts.append(count - earlier if identity == reduced else _REPLACED)
            on_gpu.append((gradient, tensor))
        if not on_gpu:
            return digest_changes(gradients, stage)
        rates = [rate for rate in rates if rate.device == on_gpu[0][1].device]
        pattern = digest((int(stage), counts, [rate.nbytes for rate in rates]))
        is_late = not self.always_waits and self._passed[pattern] >= EXACT_SYNCS
        exact = digest_changes(others if is_late else gradients, stage)
        if exact is None:
            return None
        self._proposal = Proposal(pattern, on_gpu if is_late else [], rates)
        return hash((pattern, exact)) if is_late else exact

    def take_proposal(self) -> Proposal | None:
        proposal, self._proposal = self._proposal, None
        return proposal

    def accept(self, proposal: Proposal, number: int | None, verifier: Verifier) -> None:
        """All ranks have given the same digest, and call this."""
        if not proposal.unread:
            if len(self._passed) >= _MAX_PATTERNS:
                self._passed.clear()
            self._passed[proposal.pattern] += 1
            self.read(verifier, leave=0)  # The host has waited for the device anyway.
            return
        self._start(proposal, f"optimizer {number}: checksums", verifier.check.steps)
        self.is_late = True
        self.read(verifier, leave=LAG_SYNCS)

    def _start(self, proposal: Proposal, name: str, step: int) -> None:
        for gradient, _ in proposal.unread:
            gradient.measure()
        sums = start_checksums(proposal.unread, proposal.rates)
        extremes = torch.cat([sums.rows, ~sums.rows])
        options = ReduceOptions(op=Max, process_set=self._process_set)
        start_allreduce(options, [extremes], name).wait()
        on_host = torch.empty(len(extremes), dtype=torch.int64, device="cpu", pin_memory=True)
        on_host.copy_(extremes, non_blocking=True)
        arrival = torch.cuda.Event()  # type: ignore[no-untyped-call]
        arrival.record(stream_on(extremes.get_device()))
        names = [gradient.name for gradient, _ in proposal.unread]
        self._verdicts.append(_Verdict(on_host, arrival, names, sums.ends, step))
        if self not in _started:
            weakref.finalize(self, _warn_of, self._verdicts, self._pid)
            _started.add(self)

    def read(self, verifier: Verifier, leave: int) -> None:
        """Reads all verdicts but the newest to `leave`. All ranks call it at the same point."""
        while len(self._verdicts) > leave:
            verdict = self._verdicts.popleft()
            if (index := verdict.first_difference()) is None:
                continue
            finish_followed()  # A failed allreduce leaves anything.
            # From now on the replica check reads the rates, and allows for rounding.
            self.always_waits, self.is_late = True, False
            if index < len(verdict.names):
                self._verdicts.clear()
                name, steps = verdict.names[index], (verdict.step, verifier.check.steps)
                verifier.check.restart()
                ranks = usable(self._process_set).ranks
                raise DivergenceError(_message(name, verdict.step), ranks, name, math.nan, steps)

    def restart(self) -> None:
        """For when the ranks cannot raise together, and may not have seen the same syncs."""
        self._passed.clear()
        self.is_late = False
        _warn_of(self._verdicts, self._pid)

    def end_with_job(self) -> None:
        if binding_of(self._process_set) is None:
            self.restart()


def _warn_of(verdicts: deque[_Verdict], pid: int) -> None:
    unread = list(verdicts)
    verdicts.clear()
    for verdict in unread if pid == os.getpid() else ():  # A forked child cannot use CUDA.
        try:
            index = verdict.first_difference()
        except RuntimeError:  # The GPU has faulted, and the job must still be able to end.
            return
        if index is None:
            continue
        text = f"ranks disagreed about a learning rate or a loss scale in step {verdict.step + 1}"
        if index < len(verdict.names):
            text = _message(verdict.names[index], verdict.step)
        warn_caller(text, RuntimeWarning)
        return


def _message(name: str, step: int) -> str:
    return (
        f"ranks changed the reduced gradient of {name!r} differently in step {step + 1}, so their "
        "weights may differ since. On a GPU that is found only some steps later, if the earlier "
        "steps changed the gradients alike.\n"
        "Likely causes: the program writes through .grad.data on only some ranks, or scales or "
        "clips by a value that has come to differ between them.\n"
        "Make such changes before the reduction, after a backward pass under no_sync(). Or call "
        "broadcast_parameters() and broadcast_optimizer_state() and go on: after this error, the "
        "optimizer waits for the GPU in each step, and averages gradients that differ."
    )


_started: weakref.WeakSet[LateCheck] = weakref.WeakSet()


def _end_with_job() -> None:
    for check in list(_started):
        check.end_with_job()


hooks.runtime_listeners.append(_end_with_job)
