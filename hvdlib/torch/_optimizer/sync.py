"""Decides when gradients are reduced, for all optimizers of a process set together.

Ranks differ in which optimizers a backward pass reaches, and a pass that reaches none goes
unnoticed. So no rank can tell by itself whether a reduction is due. Instead the ranks *sync*: at
the end of a pass that completes an optimizer's gradients, in synchronize() and in step(). Each
sends a request that says how far it has come and which reductions it needs, and all run the
reductions of those that have come least far. A rank that is ahead stays and syncs again until the
others have caught up.

A rank may wait in one of the program's collectives instead, which the others will submit only
after their sync. The engine sees that, and passes it the sync request.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from hvdlib import _native
from hvdlib._core.harness_api import abort
from hvdlib._core.objects import exchange
from hvdlib._core.process_set import ProcessSet, binding_of, global_process_set, has_peers, usable
from hvdlib._errors import MismatchError, PeerLostError, StallError
from hvdlib._native import Role
from hvdlib.torch._optimizer.idle_ranks import IdleState
from hvdlib.torch._optimizer.late_check import Proposal
from hvdlib.torch._optimizer.reducer import Reducer
from hvdlib.torch._optimizer.report import Stage
from hvdlib.torch._tensors import wait_for_stream

_NAME = "optimizers: end of backward(), synchronize() or step()"

# A reducer's agreed number or -1, whether it is a deep copy, and how many of its sort were made
# after it. Counting from the newest makes it irrelevant what a process did before this job.
Key = tuple[int, bool, int]
# None if a reducer needs a reduction, and otherwise a digest of its gradients.
Digest = Callable[[Reducer], int | None]


class _Request(NamedTuple):
    stage: int
    digests: list[tuple[Key, int | None]]
    summaries: dict[Key, int]  # as in `reducer`
    missed: list[Key]
    next_number: int
    note: object


class ReducerGroup:
    """The reducers of one process set.

    Optimizers outlive a job, and so does this. `follow_binding` drops what the ranks have agreed.
    """

    def __init__(self) -> None:
        self.idle = IdleState()
        self._serials: weakref.WeakKeyDictionary[Reducer, tuple[bool, int]] = (
            weakref.WeakKeyDictionary()
        )
        self._counts: Counter[bool] = Counter()
        self._binding: object = None
        self._next_number = 0
        self._thread: int | None = None  # the one that trains; None during a sync

    @property
    def reducers(self) -> list[Reducer]:
        return sorted(self._serials, key=self._serials.__getitem__)

    def add(self, reducer: Reducer, is_copy: bool) -> None:
        self._counts[is_copy] += 1
        self._serials[reducer] = is_copy, self._counts[is_copy]
        self._thread = threading.get_ident()
        reducer.follow_binding()

    def remove(self, reducer: Reducer) -> None:
        self._serials.pop(reducer, None)
        self.idle.missed.discard(reducer)

    def sync(
        self, reducers: list[Reducer], stage: Stage, digest_of: Digest, note: object = None
    ) -> dict[int, object]:
        """Returns each rank's `note`, as `exchange` does."""
        process_set = reducers[0].options.process_set
        self.follow_binding(process_set)
        if stage is not Stage.BACKWARD:
            self.idle.raise_postponed()
        self.idle.forget_postponed()
        while True:
            requests, served = self._sync_once(process_set, reducers, stage, digest_of, note)
            for reducer in served:
                reducer.passes = 0
            if all(request.stage >= stage for request in requests.values()):
                break
            self.idle.missed.update(served)
        if stage is not Stage.BACKWARD:
            self.idle.missed.clear()
        if stage is Stage.SYNCHRONIZE:
            self.idle.note_synchronized(reducers)
        return {rank: request.note for rank, request in requests.items()}

    def answer(self, process_set: ProcessSet) -> bool:
        """Takes part in the others' sync from within a wait. Returns whether it can again."""
        reducers = self.reducers
        if self._thread != threading.get_ident() or any(r.running_pass for r in reducers):
            return False
        self.follow_binding(process_set)
        failed = [reducer for reducer in reducers if has_failed(reducer)]

        def take_part() -> list[Reducer]:
            served = self._sync_once(process_set, failed, Stage.BACKWARD, is_due, None)[1]
            # The program does not know of these results, and may use them on any stream.
            for gradient in {g.device: g for r in served for g in r.gradients}.values():
                wait_for_stream(gradient.parameter)
            return served

        return self.idle.answer(take_part)

    def follow_binding(self, process_set: ProcessSet) -> None:
        if (binding := usable(process_set)) is not self._binding:
            self._binding, self._next_number, self.idle = binding, 0, IdleState()
            for reducer in self._serials:
                reducer.follow_binding()

    def _sync_once(
        self,
        process_set: ProcessSet,
        reducers: list[Reducer],
        stage: Stage,
        digest_of: Digest,
        note: object,
    ) -> tuple[dict[int, _Request], list[Reducer]]:
        """Returns the ranks' requests, and the reducers that ran a reduction."""
        own_digests = {reducer: digest_of(reducer) for reducer in reducers}
        proposals = {r: p for r in reducers if (p := r.late_check.take_proposal()) is not None}
        digests = sorted((self.key(reducer), digest) for reducer, digest in own_digests.items())
        missed = sorted(map(self.key, self.idle.missed))
        summaries = dict(
            sorted((self.key(r), r.summary) for r in reducers if r.summary is not None)
        )
        own = _Request(int(stage), digests, summaries, missed, self._next_number, note)
        # On a GPU, backward ends on a thread of autograd's.
        is_backward = stage is Stage.BACKWARD
        trainer, self._thread = self._thread if is_backward else threading.get_ident(), None
        try:
            role = Role.SYNC_REQUEST if is_backward else Role.ADAPTER
            requests = exchange(own, _NAME, process_set, role)
            self._next_number = max(request.next_number for request in requests.values())
            if len(requests) == 1:  # All have asked the same, and missed the same.
                served = [reducer for reducer in reducers if own_digests[reducer] is None]
                served.sort(key=self._serials.__getitem__)
            else:
                served = self._due(requests)
            for reducer in served:
                if len(requests) == 1 and reducer.summary is not None:
                    self.idle.missed.discard(reducer)
                    reducer.reduce_steady()
                else:
                    self.run(reducer, stage, reducer in reducers)
            if proposals:
                self._conclude(proposals, requests, served)
        finally:
            self._thread = trainer
        return requests, served

    def _conclude(
        self,
        proposals: Mapping[Reducer, Proposal],
        requests: Mapping[int, _Request],
        served: list[Reducer],
    ) -> None:
        """Tells each `LateCheck` how the ranks' digests compared, if all have given one."""
        if len({request.stage for request in requests.values()}) > 1:
            return
        # An idle rank's gradients differ for another reason.
        has_missed = any(request.missed for request in requests.values())
        for reducer in sorted(proposals, key=self._serials.__getitem__):
            given = [
                digest
                for request in requests.values()
                for key, digest in request.digests
                if digest is not None and (len(requests) == 1 or self.find(key) is reducer)
            ]
            if len(requests) == 1 or (len(given) == len(requests) and reducer not in served):
                reducer.late_check.accept(proposals[reducer], reducer.number, reducer.verifier)
            elif len(given) == len(requests) and not has_missed:
                reducer.late_check.always_waits = True

    def _due(self, requests: Mapping[int, _Request]) -> list[Reducer]:
        """In the order in which they were made, which is the same on all ranks."""
        earliest = min(request.stage for request in requests.values())
        digests: dict[Reducer, list[int | None]] = {}
        for request in requests.values():
            for key, digest in request.digests if request.stage == earliest else ():
                digests.setdefault(self.find(key), []).append(digest)
        due = {
            reducer
            for reducer, given in digests.items()
            if None in given or (len(given) == len(requests) and len(set(given)) > 1)
        }
        if earliest != Stage.BACKWARD:
            missed = Counter(self.find(key) for r in requests.values() for key in r.missed)
            due.update(reducer for reducer, count in missed.items() if count < len(requests))
        return sorted(due, key=self._serials.__getitem__)

    def run(self, reducer: Reducer, stage: Stage, is_own: bool) -> None:
        reducer.follow_binding()
        if reducer.number is None:
            reducer.number = self._next_number
            self._next_number += 1
        recency = self.idle.recency(reducer, stage, is_own)
        self.idle.missed.discard(reducer)
        reducer.reduce(recency, has_failed(reducer))

    def _number(self, reducer: Reducer) -> int:
        if reducer.binding is not self._binding or reducer.number is None:
            return -1
        return reducer.number

    def key(self, reducer: Reducer) -> Key:
        is_copy, serial = self._serials[reducer]
        return self._number(reducer), is_copy, self._counts[is_copy] - serial

    def find(self, key: Key) -> Reducer:
        own = {self.key(reducer): reducer for reducer in self._serials}
        if (found := match(key, own)) is not None:
            reducer, number = own[found], key[0]
            if number >= 0 > found[0]:  # agreed while this rank had joined
                reducer.follow_binding()
                reducer.number, self._next_number = number, max(self._next_number, number + 1)
            return reducer
        rank = global_process_set.rank() or 0
        reason = (
            "lacks a DistributedOptimizer that another rank is using; all ranks of a process set "
            "must wrap the same optimizers in the same order, and keep them"
        )
        abort(reason)  # The others do not know, and would wait in the reduction.
        raise MismatchError(f"rank {rank} {reason}", [rank])


def match(key: Key, keys: Collection[Key]) -> Key | None:
    """Another rank's key for the same reducer."""
    if key in keys:
        return key
    numbered = (other for other in keys if other[0] == key[0] >= 0)
    aged = (other for other in keys if other[1:] == key[1:] and -1 in (other[0], key[0]))
    return next(numbered, None) or next(aged, None)


_groups: weakref.WeakKeyDictionary[ProcessSet, ReducerGroup] = weakref.WeakKeyDictionary()


def group_of(process_set: ProcessSet) -> ReducerGroup:
    if process_set not in _groups:
        _groups[process_set] = ReducerGroup()
    return _groups[process_set]


def _answer_sync_request(key: int) -> bool:
    for process_set, group in list(_groups.items()):
        if (binding := binding_of(process_set)) is not None and binding.key == key:
            return group.answer(process_set)
    return False


_native.set_sync_request_handler(_answer_sync_request)


def is_due(_: Reducer) -> None:
    """The `Digest` of a reducer that needs a reduction."""


def sync_after_backward(reducers: Iterable[Reducer]) -> None:
    by_set: dict[ProcessSet, list[Reducer]] = {}
    for reducer in reducers:
        if has_peers(reducer.options.process_set):
            by_set.setdefault(reducer.options.process_set, []).append(reducer)
    # One order on all ranks, or overlapping sets would wait for each other in a circle.
    for process_set in sorted(by_set, key=lambda process_set: usable(process_set).key):
        _groups[process_set].sync(by_set[process_set], Stage.BACKWARD, is_due)


def recover(reducer: Reducer) -> None:
    """Completes the reductions that a backward pass launched before it raised."""
    reducer.follow_binding()
    if has_failed(reducer):
        # If these are why it raised, the program knows, and may be cleaning up before a restart.
        with suppress(PeerLostError, StallError):
            sync_after_backward([reducer])


def has_failed(reducer: Reducer) -> bool:
    return reducer.has_begun_reducing and reducer.running_pass is None
