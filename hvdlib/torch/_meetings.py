"""Decides when gradients are reduced, for all optimizers of a process set together.

Ranks differ in which optimizers a backward pass reaches, and a pass that reaches none goes
unnoticed. So no rank can tell alone whether a round is due. Instead ranks *meet*: at the end of a
pass that completes an optimizer's gradients, in synchronize() and in step(). Each says how far it
has come and which rounds it needs, and all run every round that any needs. A rank that is ahead
stays and meets again until the others have caught up.

A rank that stayed has *missed* what the others did to the totals in between, such as clipping
them. It gets a copy of theirs before it leaves.

A rank that a pass did not reach may wait in one of the program's collectives instead, which the
others will submit only after their meeting. The engine sees that and summons it to the meeting.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import torch

from hvdlib import _native
from hvdlib._agreement import exchange
from hvdlib._calls import ADAPTER, SUMMONS
from hvdlib._errors import MismatchError, PeerLostError, StallError
from hvdlib._process_set import ProcessSet, global_process_set, has_peers, usable
from hvdlib.torch._internals import after_backward, enclosing_node
from hvdlib.torch._reducer import Reducer
from hvdlib.torch._slots import Slot

BACKWARD, SYNCHRONIZE, STEP = range(3)
_NAME = "optimizers: end of backward(), synchronize() or step()"

# A reducer's agreed number, or -1, and how many were made after it. Counting from the newest
# makes it irrelevant what a process did before this job.
_Key = tuple[int, int]


class _Vote(NamedTuple):
    stage: int
    due: list[_Key]
    missed: list[_Key]
    replaced: list[_Key]
    fingerprints: list[tuple[_Key, int]]
    next_number: int


class _Team:
    """The reducers of one process set."""

    def __init__(self) -> None:
        self._serials: weakref.WeakKeyDictionary[Reducer, int] = weakref.WeakKeyDictionary()
        self._enrolled = 0
        self._binding: object = None
        self._next_number = 0
        self._missed: weakref.WeakSet[Reducer] = weakref.WeakSet()
        self._stayed: weakref.WeakSet[Reducer] = weakref.WeakSet()  # since the program last ran
        self._thread: int | None = None  # the one that trains; None during a meeting

    def enrol(self, reducer: Reducer) -> None:
        self._enrolled += 1
        self._serials[reducer] = self._enrolled
        self._thread = threading.get_ident()

    def meet(self, reducers: list[Reducer], stage: int, due: Callable[[Reducer], bool]) -> None:
        self._stayed.clear()
        while True:
            earliest, served = self._meet_once(reducers[0].recipe.process_set, reducers, stage, due)
            if earliest >= stage:
                break
            self._note_missed(served)
        if stage != BACKWARD:
            self._missed.clear()

    def answer(self, process_set: ProcessSet, again: bool) -> bool:
        """Attends the others' meeting from within a wait. Returns whether it could."""
        if self._thread != threading.get_ident() or _current_pass() is not None:
            return False
        if not again:
            self._stayed.clear()
        reducers = list(self._serials)
        for reducer in reducers:
            reducer.follow_binding()
        # The program may be evaluating, and gradients that were made in that mode are of no use.
        with torch.inference_mode(False), torch.no_grad():
            self._note_missed(self._meet_once(process_set, reducers, BACKWARD, _has_failed)[1])
        return True

    def _note_missed(self, served: list[Reducer]) -> None:
        self._missed.update(served)
        self._stayed.update(served)

    def _meet_once(
        self,
        process_set: ProcessSet,
        reducers: list[Reducer],
        stage: int,
        due: Callable[[Reducer], bool],
    ) -> tuple[int, list[Reducer]]:
        """Returns the earliest stage that any rank is at, and the reducers that ran a round."""
        if (binding := usable(process_set)) is not self._binding:
            self._binding, self._next_number = binding, 0
            self._missed.clear()
        own = _Vote(
            stage,
            self._keys(filter(due, reducers)),
            self._keys(self._missed),
            self._keys(r for r in reducers if stage != BACKWARD and r.replaced),
            sorted((self._key(r), r.fingerprint()) for r in reducers if stage == STEP),
            self._next_number,
        )
        # On a GPU, backward ends on a thread of autograd's.
        trainer, self._thread = self._thread if stage == BACKWARD else threading.get_ident(), None
        try:
            votes = exchange(own, _NAME, process_set, SUMMONS if stage == BACKWARD else ADAPTER)
            self._next_number = max(vote.next_number for vote in votes.values())
            earliest = min(vote.stage for vote in votes.values())
            served = self._find(key for vote in votes.values() for key in vote.due)
            for reducer in served:
                self._run(reducer, reducer in self._stayed)
                self._missed.discard(reducer)
            if earliest != BACKWARD:
                served += self._catch_up(votes, served)
        finally:
            self._thread = trainer
        return earliest, served

    def _run(self, reducer: Reducer, waiting: bool) -> None:
        reducer.follow_binding()
        if reducer.number is None:
            reducer.number = self._next_number
            self._next_number += 1
        reducer.reduce(_has_failed(reducer), waiting)

    def _catch_up(self, votes: dict[int, _Vote], served: list[Reducer]) -> list[Reducer]:
        copied = []
        missed = {rank: self._find(vote.missed) for rank, vote in votes.items()}
        for reducer in self._find(key for vote in votes.values() for key in vote.missed):
            sources = [rank for rank in votes if reducer not in missed[rank]]
            if sources and reducer not in served:
                reducer.copy_totals(sources[0] == global_process_set.rank())
                copied.append(reducer)
        # The program may have made the gradients differ between the ranks, as by adding noise.
        changed = [key for vote in votes.values() for key in vote.replaced]
        if all(vote.stage == STEP for vote in votes.values()):
            seen = {pair for vote in votes.values() for pair in vote.fingerprints}
            changed += [key for key, count in Counter(key for key, _ in seen).items() if count > 1]
        again = [reducer for reducer in self._find(changed) if reducer not in served + copied]
        for reducer in again:
            self._run(reducer, False)
        return again

    def _number(self, reducer: Reducer) -> int:
        if reducer.binding is not self._binding or reducer.number is None:
            return -1
        return reducer.number

    def _key(self, reducer: Reducer) -> _Key:
        return self._number(reducer), self._enrolled - self._serials[reducer]

    def _keys(self, reducers: Iterable[Reducer]) -> list[_Key]:
        return sorted(map(self._key, reducers))

    def _find(self, keys: Iterable[_Key]) -> list[Reducer]:
        """In the order in which they were made, which is the same on all ranks."""
        return sorted({self._lookup(*key) for key in set(keys)}, key=self._serials.__getitem__)

    def _lookup(self, number: int, age: int) -> Reducer:
        for reducer in self._serials:
            if number >= 0 and self._number(reducer) == number:
                return reducer
        for reducer, serial in self._serials.items():
            if self._enrolled - serial == age:
                if number >= 0 and self._number(reducer) < 0:  # agreed while this rank had joined
                    reducer.follow_binding()
                    reducer.number = number
                return reducer
        rank = global_process_set.rank() or 0
        raise MismatchError(
            f"rank {rank} lacks a DistributedOptimizer that another rank is using; all ranks of a "
            "process set must wrap the same optimizers in the same order, and keep them",
            [rank],
        )


_teams: weakref.WeakKeyDictionary[ProcessSet, _Team] = weakref.WeakKeyDictionary()


def enrol(reducer: Reducer) -> None:
    _teams.setdefault(reducer.recipe.process_set, _Team()).enrol(reducer)


def _answer_summons(key: int, again: bool) -> bool:
    for process_set, team in list(_teams.items()):
        if process_set._binding is not None and process_set._binding.key == key:
            return team.answer(process_set, again)
    return False


_native.set_summons_handler(_answer_summons)


def meet(reducers: Iterable[Reducer], stage: int, due: Callable[[Reducer], bool]) -> None:
    by_set: dict[ProcessSet, list[Reducer]] = {}
    for reducer in reducers:
        if has_peers(reducer.recipe.process_set):
            reducer.follow_binding()
            by_set.setdefault(reducer.recipe.process_set, []).append(reducer)
    # One order on all ranks, or overlapping sets would wait for each other in a circle.
    for process_set in sorted(by_set, key=lambda process_set: usable(process_set).key):
        _teams[process_set].meet(by_set[process_set], stage, due)


def recover(reducer: Reducer) -> None:
    """Completes the reductions that a backward pass launched before it raised."""
    if reducer.binding is reducer.recipe.process_set._binding and _has_failed(reducer):
        # If these are why it raised, the program knows, and may be cleaning up before a restart.
        with suppress(PeerLostError, StallError):
            meet([reducer], BACKWARD, _has_failed)


def _has_failed(reducer: Reducer) -> bool:
    running = reducer.current_pass is not None and reducer.current_pass() is not None
    return not running and reducer.in_flight


class _Pass:
    """A running backward pass. Only autograd holds it, so it is gone once the pass has raised."""

    def __init__(self) -> None:
        self.reached: list[Reducer] = []
        after_backward(self._end)

    def _end(self) -> None:
        global _running
        outer = enclosing_node()
        if outer is not None:
            # A reentrant checkpoint has run a pass of its own, within this node of the real one.
            def resume(*_: object) -> None:
                hook.remove()
                after_backward(self._end)

            hook = outer.register_hook(resume)
            return
        _running = None
        complete = [r for r in self.reached if r.passes >= r.passes_per_step]
        try:
            meet(complete, BACKWARD, lambda _: True)
        finally:
            for reducer in self.reached:
                reducer.current_pass = None


_running: weakref.ref[_Pass] | None = None


def _current_pass() -> _Pass | None:
    return None if _running is None else _running()


def on_gradient(reducer: Reducer, slot: Slot) -> None:
    global _running
    process_set = reducer.recipe.process_set
    if process_set._binding is None or not has_peers(process_set):
        slot.unsettle()
        return
    current = _current_pass()
    if current is None:
        current = _Pass()
        _running = weakref.ref(current)
    if reducer not in current.reached:
        reducer.follow_binding()
        recover(reducer)
        current.reached.append(reducer)
        reducer.current_pass = weakref.ref(current)
        reducer.begin_pass(slot)
    reducer.receive(slot)
