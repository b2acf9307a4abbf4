"""Reduces the gradients of one optimizer.

A *reduction* gives all ranks the same gradients. The backward passes that it covers are a *window*.
Buckets that fill up during the last of them are launched early, under names that all ranks have
agreed on. The reduction itself then exchanges a report, launches the rest and waits. The *plan*
says which gradients share a bucket. It grows as parameters get their first dense gradient, so
frozen and sparse ones take no room.

A window is *steady* if it has made a dense gradient for each parameter in the plan and for no
other, and added none to a reduced one. Its report then says nothing beyond the parameters and the
plan. So the rank launches all its buckets at once, and sends a *summary* of those two with its sync
request. If all ranks send the same, they only wait for the buckets. Otherwise they all exchange
reports, in which those buckets are like any that left early.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from _hvdbase.ranks import name_ranks
from hvdlib._core.objects import counted_exchange, digest, first_difference
from hvdlib._core.process_set import Binding, binding_of, global_process_set, usable
from hvdlib._core.reduce_options import ReduceOptions
from hvdlib._errors import HorovodInternalError, MismatchError
from hvdlib.torch._internals import view_base
from hvdlib.torch._optimizer.arrivals import Arrivals
from hvdlib.torch._optimizer.buckets import (
    Bucket,
    can_overlap,
    divide,
    keep_freed_memory,
    start_allreduce,
    would_fill_a_bucket,
)
from hvdlib.torch._optimizer.changes import is_plain, is_zero
from hvdlib.torch._optimizer.decision import Decider, Decision
from hvdlib.torch._optimizer.gradient import ABSENT, DENSE, LOCAL, PENDING, SPARSE, Gradient
from hvdlib.torch._optimizer.late_check import LateCheck
from hvdlib.torch._optimizer.parameters import Parameters, add_checksums
from hvdlib.torch._optimizer.report import Recency, Report, describe_discarded, describe_held
from hvdlib.torch._optimizer.sparse import start_sparse
from hvdlib.torch._optimizer.steady import Steady, can_hand_over

if TYPE_CHECKING:
    from hvdlib.torch._optimizer.replica_check import Verifier


class Reducer:
    verifier: Verifier  # The controller sets it.

    def __init__(self, parameters: Parameters, options: ReduceOptions) -> None:
        self.parameters = parameters
        self.options = options
        self.passes_per_step = options.backward_passes_per_step
        self.passes = 0  # that reached this rank's parameters since the last reduction
        self.steps = self.syncs = 0  # since init() or the last join()
        self.syncs_passes = True  # False within no_sync()
        self.is_window_short = False  # The last pass was to be reduced by a later one.
        self.number: int | None = None  # agreed by the ranks, and part of every name
        self.binding: Binding | None = None  # for which `number` and the plan hold
        self.current_pass: weakref.ref[Any] | None = None
        self.thread: int | None = None  # on which the latest pass began
        self.has_begun_reducing = False  # A bucket has filled, so the peers must hear of a failure.
        self.gradients: list[Gradient] = []  # those that this reducer owns
        self._owned_all_at = -1
        self.summary: int | None = None  # from the end of a steady window until its reduction
        self._summarized: tuple[list[str], int] = [], 0
        self._arrivals = Arrivals()
        self.steady: Steady | None = None  # while it has the gradients
        self._next_steady: Steady | None = None  # which may take them at the next window
        self._is_last_pass = self._leaves_early = False  # of the latest pass
        self.on_next_step: Callable[[], None] | None = None
        self._targets_taken: set[int] = set()
        self.late_check = LateCheck(options.process_set)
        self._forget_plan()

    def refresh(self) -> list[Reducer]:
        """Catches up with the optimizer's parameters, and returns the reducers that own them."""
        listed = self.parameters.refresh(self)
        if self._owned_all_at == (changes := Parameters.changes):
            return [self]
        self._forget_steady()
        owners = [gradient.owner for gradient in listed]
        self._owned_all_at = changes if owners.count(self) == len(listed) else -1
        listed = {g: name for g, name in listed.items() if g.owner is self}
        owned = list(listed)
        if owned[: len(self.gradients)] != self.gradients:
            self._forget_plan()
        if owned != self.gradients:
            self.gradients = owned
            for gradient, name in listed.items():
                gradient.name = name
        return [owner for owner in dict.fromkeys([self, *owners]) if owner is not None]

    def follow_binding(self) -> None:
        """What the ranks agreed on does not outlast an init(), after which they may be others."""
        binding = binding_of(self.options.process_set)
        if self.binding is not binding:
            self.binding, self.number, self.steps, self.syncs = binding, None, 0, 0
            self.passes = 0
            self.late_check.restart()
            self._forget_plan()

    def hand_back(self) -> None:
        """Brings the gradients' states back from native code."""
        steady, self.steady = self.steady, None
        if steady is not None:
            steady.hand_back(self._arrivals)

    def _forget_steady(self) -> None:
        self.hand_back()
        self._next_steady = None

    def _forget_plan(self) -> None:
        self._forget_steady()
        self._plan: list[tuple[int, ...]] = []
        self._buckets: list[Bucket] = []
        self._bucket_of: dict[Gradient, Bucket] = {}
        self._summarized = [], 0
        self._end_reduction()

    def _end_reduction(self) -> None:
        self.has_begun_reducing, self._targets_taken, self.summary = False, set(), None
        self._arrivals.end()
        for gradient in self.gradients if self.steady is None else ():
            gradient.was_discarded = False
            # No rank had a gradient, or the allreduce failed; or a newer optimizer has it now.
            if gradient.state is PENDING and gradient.owner is self:
                gradient.clear()
                if gradient.parameter.grad is not None:
                    gradient.after_backward()

    @property
    def running_pass(self) -> Any:
        """None once it has ended or raised."""
        return None if self.current_pass is None else self.current_pass()

    @property
    def uses_gpu(self) -> bool:
        return not all(bucket.is_on_cpu for bucket in self._buckets)

    @property
    def completes_window(self) -> bool:
        return self.syncs_passes and self.passes >= self.passes_per_step

    def begin_step(self) -> None:
        """The program has turned to new gradients."""
        action, self.on_next_step = self.on_next_step, None
        if action is not None:
            action()

    def begin_pass(self, first: Gradient) -> None:
        self.thread = threading.get_ident()
        self.begin_step()
        self.refresh()
        others = (gradient for gradient in self.gradients if gradient is not first)
        if self.passes and first.is_fresh and all(g.parameter.grad is None for g in others):
            self.passes = 0  # The program has discarded the window.
        self.passes += 1
        self._is_last_pass = self.completes_window
        buckets = self._buckets if self._is_last_pass else []
        is_on_cpu = all(bucket.is_on_cpu for bucket in buckets)
        self._leaves_early = not is_on_cpu or can_overlap(self.options.process_set)
        if not (self._is_last_pass and self._hand_over(first)):
            self.hand_back()
            self._arrivals.begin(buckets)
            self.receive(first)

    def _hand_over(self, first: Gradient) -> bool:
        steady = self._next_steady
        if steady is None or self.has_begun_reducing or self._arrivals.reused:
            return False
        if self.steady is None and not steady.take_over(first):
            return False
        self.steady = steady
        return steady.begin_window(first, self._leaves_early)

    def receive(self, gradient: Gradient) -> None:
        self.hand_back()
        if (bucket := self._arrivals.add(gradient)) is not None:
            self.has_begun_reducing = True
            if self._leaves_early:
                self._launch_early(bucket)

    def leave_pass(self) -> None:
        """However it has ended."""
        if self.steady is not None and self.steady.native.is_in_window():
            self.hand_back()
        self.current_pass = self.summary = None

    def after_failed_pass(self, _: object) -> None:
        """Whether the peers hear of it does not depend on how large the buckets are."""
        self.hand_back()
        earlier = (g for g in list(self._arrivals.order)[:-1] if g in self._bucket_of)
        if self._is_last_pass and would_fill_a_bucket(earlier):
            self.has_begun_reducing = True

    def _launch_early(self, bucket: Bucket) -> None:
        """Unless it holds a reduced gradient, whose weight only the reduction can tell."""
        if all(g.result is None or g.observe() is None for g in bucket.gradients):
            for gradient in bucket.gradients:
                gradient.prepare()
            bucket.launch(self.options, self._targets_taken, {})

    def end_local_pass(self) -> None:
        self.hand_back()
        self._arrivals.end()
        self.is_window_short = self.syncs_passes
        for gradient in self._arrivals.order:
            gradient.join_stream()
            gradient.after_local_pass()

    def end_window(self) -> None:
        """If it was steady, launches the remaining buckets and sets `summary`."""
        if (steady := self.steady) is not None and steady.end_window():
            self.summary = steady.summary
            return
        self.hand_back()
        self._arrivals.end()
        if not self._buckets or not all(map(self._launch_whole, self._buckets)):
            return
        if len(self._bucket_of) < len(self.gradients):
            for gradient in self.gradients:
                if gradient not in self._bucket_of:
                    gradient.prepare()
                    if gradient.parameter.grad is not None:
                        return
        descriptions = [gradient.description for gradient in self.gradients]
        if descriptions != self._summarized[0]:
            self._summarized = descriptions, digest((descriptions, self._plan))
            self._next_steady = None
        self.summary = self._summarized[1]

    def _launch_whole(self, bucket: Bucket) -> bool:
        if bucket.pending is not None:
            return bucket.is_whole
        for gradient in bucket.gradients:
            gradient.prepare()
            if gradient.state is not LOCAL or gradient.result or gradient.kind != DENSE:
                return False
        self.has_begun_reducing = True
        bucket.launch(self.options, self._targets_taken, {})
        return True

    def reduce(self, recency: Recency, failed: bool) -> None:
        self._forget_steady()
        try:
            while self._reduce_once(recency, failed):
                pass
        finally:
            self._count_reduction()

    def reduce_steady(self) -> None:
        """All ranks have sent the same summary."""
        try:
            for index, bucket in enumerate(self._buckets):
                bucket.deliver()
                if self.steady is not None:
                    self.steady.native.deliver(index)
            if self._next_steady is None and self._owned_all_at >= 0 and can_hand_over(self):
                self._next_steady = Steady(self, self._buckets, self._summarized[1])
        except BaseException:
            self._forget_steady()
            raise
        finally:
            self._count_reduction()
            if not any(bucket.pending for bucket in self._buckets):
                self._end_reduction()

    def _count_reduction(self) -> None:
        self.syncs, self._arrivals.order, self.is_window_short = self.syncs + 1, {}, False

    def forget_gradients(self) -> None:
        """A view is zeroed and stays, since the program may reach it through a larger buffer."""
        for gradient in self.gradients:
            tensor = gradient.parameter.grad
            if tensor is not None and view_base(tensor) is not None and is_plain(tensor):
                tensor.zero_()
            else:
                gradient.parameter.grad = None
            gradient.clear()
        self._end_reduction()

    def _reduce_once(self, recency: Recency, failed: bool) -> bool:
        """Returns whether another is needed."""
        self.refresh()
        own, process_set = self._report(recency, failed), self.options.process_set
        reports, active = counted_exchange(own, f"optimizer {self.number}: gradients", process_set)
        launched = {name for report in reports.values() for name in report.launched}
        try:
            lists = {rank: report.parameters for rank, report in reports.items()}
            if error := first_difference("an optimizer's parameters", lists):
                raise error
            # A rank that was in join() may have missed part of the plan.
            self._extend_plan(max((r.plan for r in reports.values()), key=len)[len(self._plan) :])
            if ranks := [rank for rank, report in reports.items() if report.failed]:
                text = (
                    f"backward() raised on {name_ranks(ranks)}, so this step's gradients are lost"
                )
                raise HorovodInternalError(text, ranks)
            decider = Decider(reports, active, usable(process_set).ranks, self.options.op)
            decision = decider.decide(global_process_set.rank() or 0)
        except HorovodInternalError:
            self._abandon(launched)
            if failed:
                return False
            raise
        if proposed := dict.fromkeys(i for report in reports.values() for i in report.unplanned):
            new = [i for i in proposed if self.gradients[i] not in self._bucket_of]
            dense = [i for i in new if decision.kinds[i] == DENSE]
            overlaps = any(report.overlaps for report in reports.values())
            self._extend_plan(divide(dense, self.gradients, overlaps))
            keep_freed_memory(self._bucket_of)
        self._transfer(decision, launched, own)
        return any(report.late for report in reports.values())

    def _report(self, recency: Recency, failed: bool) -> Report:
        gradients = self.gradients
        early = {g: sent for bucket in self._buckets for g, sent in bucket.launched.items()}
        waiting = [gradient for gradient in gradients if gradient not in early]
        for gradient in waiting:
            gradient.prepare()
        held = describe_held(gradients) if any(g.result is not None for g in waiting) else {}
        kinds = [
            (DENSE if early[g].is_given else ABSENT) if g in early else g.kind for g in gradients
        ]
        unplanned = [
            index
            for index in reversed(range(len(gradients)))
            if kinds[index] == DENSE and gradients[index] not in self._bucket_of
        ]
        unplanned.sort(key=lambda index: self._arrivals.order.get(gradients[index], 0))
        return Report(
            [gradient.description for gradient in gradients],
            list(self._plan),
            bytes(kinds),
            bytes(early[g].passed if g in early else g.state is LOCAL for g in gradients),
            held,
            describe_discarded(gradients),
            [bucket.name for bucket in self._buckets if bucket.pending is not None],
            unplanned,
            any(gradient.parameter.grad is not None for gradient in early),
            failed,
            recency,
            can_overlap(self.options.process_set),
        )

    def _extend_plan(self, runs: Iterable[tuple[int, ...]]) -> None:
        for run in runs:
            members = [self.gradients[index] for index in run]
            contents = members[0].name + (f" to {members[-1].name}" if len(members) > 1 else "")
            name = f"optimizer {self.number}, bucket {len(self._plan)}: {contents}"
            self._plan.append(run)
            self._summarized = [], 0
            self._buckets.append(Bucket(name, members))
            self._bucket_of.update(dict.fromkeys(members, self._buckets[-1]))

    def _transfer(self, decision: Decision, launched: set[str], own: Report) -> None:
        gradients, options = self.gradients, self.options
        if decision.only_averages:  # What has been reduced is not compressed a second time.
            options = ReduceOptions(
                process_set=options.process_set, sparse_as_dense=options.sparse_as_dense
            )
        weights = {gradients[index]: weight for index, weight in decision.weights.items()}
        moving = {
            gradients[index]: index
            for index, kind in enumerate(decision.kinds)
            if kind != ABSENT and index not in decision.unchanged
        }
        sparse = {g: index for g, index in moving.items() if decision.kinds[index] >= SPARSE}
        without = set(gradients).difference(moving).union(sparse)

        had_pass = any(decision.passed)
        contributed = {index for index, held in own.held.items() if held.contributed}
        if had_pass:
            passed = own.passed
            contributed.update(
                i for i in moving.values() if passed[i] or self._adds_ahead(i, own, decision)
            )

        def set_reduced(gradient: Gradient, result: Tensor) -> None:
            index = moving[gradient]
            if (earlier := decision.inherited.get(index)) is not None:
                filled = earlier.filled
            else:  # Zeros that zero_grad() left belong to the pass that missed them.
                filled = not decision.passed[index] and not (had_pass and is_zero(result))
            gradient.set_reduced(result, index in contributed, filled)
            if earlier is not None and earlier.stepped:
                gradient.step()

        try:
            for bucket in self._buckets:
                is_needed = bucket.name in launched or not without.issuperset(bucket.gradients)
                if bucket.pending is None and is_needed:
                    self.has_begun_reducing = True
                    bucket.launch(options, self._targets_taken, weights, without)
            waits = {
                g: start_sparse(g, decision.kinds[i], weights.get(g, 1.0), options, self.number)
                for g, i in sparse.items()
            }
            for bucket in self._buckets:
                for gradient, sent in (bucket.wait() if bucket.pending else {}).items():
                    if gradient not in without:
                        set_reduced(gradient, bucket.result(gradient, sent))
            for gradient, wait in waits.items():
                set_reduced(gradient, wait())
        finally:
            if not any(bucket.pending for bucket in self._buckets):
                self._end_reduction()
        self._review_held(decision, own)
        add_checksums([g for g in moving if g.result is not None and g.result.filled is not None])

    def _adds_ahead(self, index: int, own: Report, decision: Decision) -> bool:
        """Whether this rank adds to the others' backward pass from ahead of it."""
        if not own.recency.is_outside_pass:
            return False
        tensor = self.gradients[index].parameter.grad
        is_local = index not in own.held or index in decision.refilled
        return is_local and tensor is not None and not is_zero(tensor)

    def _review_held(self, decision: Decision, own: Report) -> None:
        """Those that did not travel."""
        for index, held in own.held.items():
            gradient = self.gradients[index]
            result, tensor = gradient.result, gradient.parameter.grad
            if index in decision.unchanged and result is not None and tensor is not None:
                result.detector.reset(tensor, held.checksum)
            elif decision.kinds[index] == ABSENT:
                gradient.parameter.grad = None
                gradient.clear()
                gradient.was_discarded = False

    def _abandon(self, launched: set[str]) -> None:
        """Completes what any rank has launched, which frees the names, and drops all gradients."""
        begun = [bucket for bucket in self._buckets if bucket.name in launched]
        # This rank has other parameters than the one that launched these, so it can only mismatch.
        plain = ReduceOptions(process_set=self.options.process_set)
        unknown = [
            start_allreduce(plain, [torch.zeros(1, dtype=torch.int8, device="cpu")], name)
            for name in launched.difference(bucket.name for bucket in begun)
        ]
        for bucket in begun:
            if bucket.pending is None:
                bucket.launch(self.options, set(), {}, bucket.gradients)
        for bucket in begun:
            for gradient, sent in bucket.launched.items():
                gradient.parameter.grad = sent.target
            with suppress(MismatchError):
                bucket.wait()
        for pending in unknown:
            with suppress(MismatchError):
                pending.wait()
        self.forget_gradients()
