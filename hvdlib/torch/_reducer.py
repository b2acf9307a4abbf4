"""Reduces the gradients of one optimizer.

A *round* turns every rank's gradients into totals. Buckets that fill up during the last backward
pass of a step are launched early, under names that all ranks have agreed on. The round itself
then exchanges a report, launches the rest and waits. Whatever it decides follows from the reports
alone, so all ranks decide alike. The *plan* says which slots share a bucket. It grows as
parameters get their first dense gradient, so frozen and sparse ones take no room.
"""

from __future__ import annotations

import operator
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from hvdlib._agreement import counted_exchange, first_difference
from hvdlib._calls import Sum
from hvdlib._errors import HorovodInternalError, MismatchError, name_ranks
from hvdlib._process_set import Binding
from hvdlib.torch._buckets import Bucket, Recipe, divide
from hvdlib.torch._slots import ABSENT, DENSE, SPARSE, Slot, watch_lazy
from hvdlib.torch._sparse import sparse_allreduce_async
from hvdlib.torch._tensors import is_lazy

# What has become of the last round's totals.
SPENT, KEPT, DISCARDED = range(3)

# By id of the parameter. Two reducers must never move the same gradient.
_owners: weakref.WeakValueDictionary[int, Reducer] = weakref.WeakValueDictionary()
_is_retired = operator.attrgetter("retired")


class _Report(NamedTuple):
    parameters: list[str]
    plan: list[tuple[int, ...]]
    kinds: bytes
    launched: list[int]
    unplanned: list[int]  # in the order in which their gradients came
    late: bool  # a gradient came after its bucket had left
    failed: bool  # backward raised after launching
    totals: int
    bystander: bool


class Reducer:
    def __init__(
        self,
        list_parameters: Callable[[], list[Tensor]],
        names: Mapping[Tensor, str],
        recipe: Recipe,
        passes_per_step: int,
        on_gradient: Callable[[Reducer, Slot], None],
    ) -> None:
        self.recipe = recipe
        self.passes_per_step = passes_per_step
        self.passes = 0  # that reached this rank's parameters since the last round
        self.number: int | None = None  # agreed by the ranks, and part of every name
        self.binding: Binding | None = None  # for which `number` and the plan hold
        self.current_pass: weakref.ref[object] | None = None
        self._list_parameters = list_parameters
        self._names = names
        self._on_gradient = on_gradient
        self._slots: list[Slot] = []
        self._by_id: dict[int, Slot] = {}
        self._lazy: set[int] = set()  # ids of the parameters that were hooked while lazy
        self._totals = SPENT
        self._contributed = False
        self._arrivals: dict[Slot, int] = {}  # in this pass, in order
        self._repeaters: set[Slot] = set()
        self._awaited: dict[Bucket, set[Slot]] = {}
        self._full: Bucket | None = None
        self._forget_plan()
        self.refresh(take_over=True)

    def refresh(self, take_over: bool = False) -> list[Reducer]:
        """Catches up with the optimizer's parameters, and returns the reducers that own them."""
        parameters = self._list_parameters()
        if list(map(id, parameters)) == list(self._by_id) and not any(
            map(_is_retired, self._slots)
        ):
            return [self]
        slots, owners = {}, {self: None}
        for index, parameter in enumerate(parameters):
            key = id(parameter)
            slot = self._by_id.get(key)
            if slot is None or slot.retired:
                owner = _owners.get(key)
                rival = None if owner is None else owner._by_id.get(key)
                if owner is not None and rival is not None and not rival.retired:
                    if not take_over:
                        owners[owner] = None
                        continue
                    rival.retired = True
                if is_lazy(parameter):
                    self._await_birth(parameter)
                if is_lazy(parameter) or not parameter.is_leaf:
                    continue
                slot = self._adopt(parameter, self._names.get(parameter) or f"parameter {index}")
            slots[key] = slot
        listed = list(slots.values())
        if listed[: len(self._slots)] != self._slots:
            self._forget_plan()
        self._slots, self._by_id = listed, slots
        return list(owners)

    def _adopt(self, parameter: Tensor, name: str) -> Slot:
        reference, on_gradient = weakref.ref(self), self._on_gradient

        def forward(slot: Slot) -> None:
            if (reducer := reference()) is not None:
                on_gradient(reducer, slot)

        slot = Slot(parameter, name)
        slot.watch(forward)
        _owners[id(parameter)] = self
        return slot

    def _await_birth(self, parameter: Tensor) -> None:
        """A first gradient shows that a lazy module has made its parameters."""
        reference = weakref.ref(self)

        def born(parameter: Tensor) -> None:
            reducer = reference()
            if reducer is not None and id(parameter) not in reducer._by_id:
                reducer.refresh()
                if (slot := reducer._by_id.get(id(parameter))) is not None:
                    reducer._on_gradient(reducer, slot)

        if id(parameter) not in self._lazy:
            self._lazy.add(id(parameter))
            weakref.finalize(self, watch_lazy(parameter, born).remove)

    def follow_binding(self) -> None:
        """What the ranks agreed on does not outlast an init(), after which they may be others."""
        binding = self.recipe.process_set._binding
        if self.binding is not binding:
            self.binding, self.number, self._totals = binding, None, SPENT
            self.recipe = replace(self.recipe, joined=0)
            self._forget_plan()

    def _forget_plan(self) -> None:
        self._plan: list[tuple[int, ...]] = []
        self._buckets: list[Bucket] = []
        self._bucket_of: dict[Slot, Bucket] = {}
        self._holders: list[Slot] = []  # of the last round's totals

    @property
    def in_flight(self) -> bool:
        return any(bucket.flight is not None for bucket in self._buckets)

    @property
    def unreduced(self) -> bool:
        discarded = self._totals == DISCARDED or self._cleared()
        return discarded or any(slot.unreduced for slot in self._slots)

    def _cleared(self, arrived: Slot | None = None) -> bool:
        """Whether the totals went without the optimizer being told, as in a module's zero_grad().

        All must be gone: programs set single gradients to None to leave them out of a step.
        """
        if self._totals != KEPT or not self._holders or self.in_flight:
            return False
        return all(s.was_cleared() if s is arrived else s.is_cleared() for s in self._holders)

    @property
    def replaced(self) -> bool:
        return any(slot.replaced for slot in self._slots)

    def fingerprint(self) -> int:
        """Equal on all ranks, unless the program has changed the totals in different ways."""
        return zlib.crc32(b"".join([slot.sample() for slot in self._holders]))

    def note_zero_grad(self, caller: Reducer) -> None:
        self.passes = 0
        if self._totals == KEPT:
            self._totals = DISCARDED
        for slot in self._shared_with(caller):
            slot.unsettle()

    def note_step(self, caller: Reducer) -> None:
        self.passes, self._totals = 0, SPENT
        for slot in self._shared_with(caller):
            slot.note_step()

    def _shared_with(self, other: Reducer) -> list[Slot]:
        """Another optimizer touches only its own parameters, so the rest keep their totals."""
        if other is self:
            return self._slots
        keys = map(id, other._list_parameters())
        return [self._by_id[key] for key in keys if key in self._by_id]

    def begin_pass(self, first: Slot) -> None:
        self.refresh()
        if self._cleared(first):
            self._totals = DISCARDED
        self.passes += 1
        self._arrivals, self._full, self._awaited = {}, None, {}
        if self.passes >= self.passes_per_step:
            self._awaited = {
                bucket: {slot for slot in bucket.slots if slot.parameter.requires_grad}
                for bucket in self._buckets
                if self._repeaters.isdisjoint(bucket.slots)
            }

    def receive(self, slot: Slot) -> None:
        slot.note_gradient(self.recipe.share)
        if slot in self._arrivals:  # shared between reentrant checkpoints
            self._repeaters.add(slot)
        self._arrivals[slot] = len(self._arrivals)
        # A full bucket waits for the next gradient, so the program's hooks on the last have run.
        full, self._full = self._full, None
        if full is not None:
            full.launch(self.recipe)
        bucket = self._bucket_of.get(slot)
        if bucket is None or bucket.flight is not None or slot.kind != DENSE:
            return
        if (awaited := self._awaited.get(bucket)) and slot in awaited:
            awaited.remove(slot)
            if not awaited:
                self._full = bucket

    def reduce(self, failed: bool = False, waiting: bool = False) -> None:
        """Runs a round. `waiting`: the program has not run since the last one."""
        if self._cleared():
            self._totals = DISCARDED
        try:
            while self._round(failed, waiting and not self._contributed):
                pass
        finally:
            self.passes, self._arrivals, self._full, self._awaited = 0, {}, None, {}

    def copy_totals(self, is_source: bool) -> None:
        if not is_source:
            self._drop_gradients()
        self._round(False, False, copies=True)

    def _drop_gradients(self) -> None:
        for slot in self._slots:
            slot.parameter.grad = None
            slot.unsettle()

    def _round(self, failed: bool, bystander: bool, copies: bool = False) -> bool:
        """Returns whether another is needed."""
        self.refresh()
        own = self._report(failed, bystander)
        process_set = self.recipe.process_set
        reports, active = counted_exchange(own, f"optimizer {self.number}: gradients", process_set)
        if (joined := (process_set.size() or active) - active) != self.recipe.joined:
            self.recipe = replace(self.recipe, joined=joined)
        recipe = Recipe(process_set, Sum, copies=True) if copies else self.recipe
        error: HorovodInternalError | None = first_difference(
            "an optimizer's parameters", {rank: r.parameters for rank, r in reports.items()}
        )
        if error is None:
            # A rank that sat in join() may have missed part of the plan.
            self._extend_plan(max((r.plan for r in reports.values()), key=len)[len(self._plan) :])
            error = _failure(reports) or _uneven_discard(reports)
        launched = {index for report in reports.values() for index in report.launched}
        if error is not None:
            self._abandon(launched)
            if failed:
                return False
            raise error

        counted = list(reports.values())
        if any(report.totals == DISCARDED for report in counted):
            counted = [report for report in counted if not report.bystander]
            if bystander:
                self._drop_gradients()
        kinds = [_common_kind(given) for given in zip(*(r.kinds for r in counted), strict=True)]
        self._contributed = not bystander and any(own.kinds)
        self._plan_for(kinds, counted)
        self._transfer(recipe, kinds, launched)
        self._totals = KEPT
        self._holders = [s for s, kind in zip(self._slots, kinds, strict=True) if kind != ABSENT]
        # A lone total has no other whose absence would show that it was cleared.
        if self.recipe.share != 1 or len(self._holders) == 1:
            for slot in self._holders:
                slot.look_ahead()
        return any(report.late for report in counted)

    def _report(self, failed: bool, bystander: bool) -> _Report:
        kinds = {slot: slot.kind for slot in self._slots}
        launched, late = [], False
        for index, bucket in enumerate(self._buckets):
            if bucket.flight is not None:
                launched.append(index)
                late |= any(kinds[slot] != ABSENT for slot in bucket.slots)
                kinds.update(dict.fromkeys(bucket.flight.given, DENSE))
        unplanned = [
            index
            for index, slot in reversed(list(enumerate(self._slots)))
            if kinds[slot] == DENSE and slot not in self._bucket_of
        ]
        unplanned.sort(key=lambda index: self._arrivals.get(self._slots[index], 0))
        return _Report(
            [slot.measure() for slot in self._slots],
            list(self._plan),
            bytes(kinds.values()),
            launched,
            unplanned,
            late,
            failed,
            self._totals,
            bystander,
        )

    def _plan_for(self, kinds: list[int], reports: list[_Report]) -> None:
        proposed = dict.fromkeys(index for report in reports for index in report.unplanned)
        new = [i for i in proposed if kinds[i] == DENSE and self._slots[i] not in self._bucket_of]
        self._extend_plan(divide(new, self._slots))

    def _extend_plan(self, runs: Iterable[tuple[int, ...]]) -> None:
        for run in runs:
            slots = [self._slots[index] for index in run]
            contents = slots[0].name + (f" to {slots[-1].name}" if len(slots) > 1 else "")
            bucket = Bucket(f"optimizer {self.number}, bucket {len(self._plan)}: {contents}", slots)
            self._plan.append(run)
            self._buckets.append(bucket)
            self._bucket_of.update(dict.fromkeys(slots, bucket))

    def _transfer(self, recipe: Recipe, kinds: list[int], launched: set[int]) -> None:
        agreed = dict(zip(self._slots, kinds, strict=True))
        dense = {slot for slot, kind in agreed.items() if kind == DENSE}
        for index, bucket in enumerate(self._buckets):
            if bucket.flight is None and (index in launched or not dense.isdisjoint(bucket.slots)):
                bucket.launch(recipe, [slot for slot in bucket.slots if slot not in dense])
        sparse = {
            slot: _start_sparse(slot, kind - SPARSE, recipe, f"optimizer {self.number}: {index}")
            for index, (slot, kind) in enumerate(agreed.items())
            if kind >= SPARSE
        }
        for bucket in self._buckets:
            if bucket.flight is not None:
                bucket.land(dense, recipe.share)
        for slot, wait in sparse.items():
            slot.settle(wait())

    def _abandon(self, launched: set[int]) -> None:
        """Completes what any rank has launched, which frees the names, and drops the results."""
        self._totals = SPENT
        begun = [bucket for index, bucket in enumerate(self._buckets) if index in launched]
        for bucket in begun:
            if bucket.flight is None:
                blank = Bucket(bucket.name, bucket.slots)
                blank.launch(self.recipe, bucket.slots)
                bucket.flight = blank.flight
        for bucket in begun:
            with suppress(MismatchError):
                bucket.land(set(), 1.0)


def _common_kind(kinds: tuple[int, ...]) -> int:
    """As in autograd, a sparse gradient and a dense one add up to a dense one."""
    return DENSE if DENSE in kinds else max(kinds)


def _start_sparse(slot: Slot, sparse_dims: int, recipe: Recipe, name: str) -> Callable[[], Tensor]:
    name, shape = f"{name}, {slot.name}", slot.parameter.shape
    gradient = slot.contribution(recipe.share)
    if gradient is None:
        indices = torch.empty((sparse_dims, 0), dtype=torch.int64, device=slot.device)
        values = torch.empty((0, *shape[sparse_dims:]), dtype=slot.dtype, device=slot.device)
        gradient = torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)
    if not recipe.sparse_as_dense:
        wait = sparse_allreduce_async(gradient.coalesce(), name, recipe.op, recipe.process_set)
        return lambda: wait().coalesce()
    dense = gradient.detach().to_dense()
    transfer = recipe.start([dense], name)

    def sparse_again() -> Tensor:
        transfer.wait()
        return dense.to_sparse(sparse_dims)

    return sparse_again


def _failure(reports: dict[int, _Report]) -> HorovodInternalError | None:
    ranks = [rank for rank, report in reports.items() if report.failed]
    message = f"backward() raised on {name_ranks(ranks)}, so this step's gradients are lost"
    return HorovodInternalError(message, ranks) if ranks else None


def _uneven_discard(reports: dict[int, _Report]) -> MismatchError | None:
    dropped = [rank for rank, r in reports.items() if r.totals == DISCARDED]
    kept = [rank for rank, r in reports.items() if r.totals == KEPT and not r.bystander]
    if not (dropped and kept):
        return None
    return MismatchError(
        f"zero_grad() on {name_ranks(dropped)} discarded reduced gradients that {name_ranks(kept)} "
        "kept. Discard them on all ranks; if backward() can miss the model on some, call "
        "synchronize() first",
        dropped + kept,
    )
