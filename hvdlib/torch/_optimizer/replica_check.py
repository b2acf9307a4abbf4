"""Runs the replica check of an optimizer, just before it steps."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvdlib._core.dispatch import Adasum
from hvdlib._core.objects import digest, exchange, first_difference
from hvdlib._core.reduce_options import ReduceOptions
from hvdlib._core.replica_check import CYCLE_STEPS, Replica, ReplicaCheck, Survey
from hvdlib.torch._internals import scale_of
from hvdlib.torch._optimizer.parameters import named_in_order
from hvdlib.torch._optimizer.sync import Key, ReducerGroup
from hvdlib.torch._replica_check import TorchReplica
from hvdlib.torch._tensors import describe, is_lazy

_CAUSES = (
    "broadcast_parameters() was not called; only some ranks loaded a checkpoint; the ranks list "
    "their parameters in different orders, and named_parameters was not given",
    "the optimizer adds noise or changes .grad within step(); its state or options differ, for "
    "lack of broadcast_optimizer_state(); the program changes weights, loads a checkpoint or steps "
    "on only some ranks; the model changes its weights in forward, as Embedding(max_norm=...) "
    "does; gradients differed within skip_synchronize(), or in a step() of the unwrapped optimizer",
)
_NAME = "replica check"
_BFLOAT16_ROUNDING = 2.0**-8


class Step(NamedTuple):
    """What a rank is about to do. It travels with the sync, at no further cost."""

    key: Key
    taken: int
    rates: dict[str, float]
    weights: int | None  # If a comparison is due, a digest of all that it would exchange.


class _Check(ReplicaCheck):
    """On a GPU each comparison makes the host wait, so it is of all weights, and once a cycle."""

    def survey(self, replica: Replica, everything: bool = False) -> Survey:
        if not (isinstance(replica, TorchReplica) and replica.uses_gpu):
            return super().survey(replica, everything)
        next_due = (self.steps // CYCLE_STEPS + 1) * CYCLE_STEPS
        return super().survey(replica, True)._replace(next_due=next_due)


class Verifier:
    """Tells the core's `ReplicaCheck` about one optimizer."""

    def __init__(
        self, optimizer: Optimizer, options: ReduceOptions, names: dict[Tensor, str]
    ) -> None:
        self.optimizer, self.options, self._names = optimizer, options, names
        self.scaler: Any = None  # The GradScaler that last unscaled its gradients.
        self.scaler_state: Any = None  # from a join() before this rank had used its scaler
        self._trainable: set[str] = set()
        self._survey: Survey | None = None  # behind the last `Step`
        self._has_all_rates = True  # likewise
        replica = functools.partial(Verifier._replica, weakref.proxy(self))
        self.check = _Check(options.process_set, replica, _CAUSES)

    def describe_step(self, key: Key, is_late: bool) -> Step | None:
        """If the gradients' check `is_late`, that one covers the rates that lie on the GPU."""
        self._survey = summary = None
        if not self.check.enabled:
            return None
        if self.check.steps_until_due == 0:
            named = self.weights()
            description = self._describe(named)
            self._survey = survey = self.check.survey(self._replica_of(named))
            summary = digest((description, survey.layout, survey.checksums))
        given = self._given_rates()
        skips_gpu = is_late and summary is None
        rates = {name: float(r) for name, r in given.items() if not (skips_gpu and _is_on_gpu(r))}
        self._has_all_rates = len(rates) == len(given)
        return Step(key, self.check.steps, rates, summary)

    def note_equal_steps(self) -> None:
        """All ranks have described the same step."""
        if self._survey is not None:
            self.check.note_equal(self._survey)
        if self._has_all_rates:
            self.check.note_equal_rates()

    def weights(self) -> list[tuple[str, Tensor]]:
        named = named_in_order(self.optimizer, self._names)
        return [(name, parameter) for name, parameter in named if not is_lazy(parameter)]

    def note_scaler(self, scaler: Any) -> None:
        # Under another scale it has scaled this step's loss already, which the check will report.
        if self.scaler_state and self.scaler_state["scale"] == scaler.get_scale():
            scaler.load_state_dict(self.scaler_state)
        self.scaler, self.scaler_state = scaler, None

    def rates_on_gpu(self) -> list[Tensor]:
        return list(filter(_is_on_gpu, self._given_rates().values())) if self.check.enabled else []

    def _rates(self) -> dict[str, float]:
        return {name: float(rate) for name, rate in self._given_rates().items()}

    def _given_rates(self) -> dict[str, Any]:
        groups, rates = self.optimizer.param_groups, {}
        for index, group in enumerate(groups):
            rate = group.get("lr")
            if isinstance(rate, float | int) or (isinstance(rate, Tensor) and rate.numel() == 1):
                where = f" of parameter group {index}" if len(groups) > 1 else ""
                rates[f"the learning rate{where}"] = rate
        if self.scaler is not None:
            rates["the GradScaler's scale"] = scale_of(self.scaler)
        return rates

    def _describe(self, named: list[tuple[str, Tensor]]) -> tuple[list[str], list[str]]:
        """The weights, and the names of those that count: from the time any rank trains one."""
        self._trainable.update(n for n, p in named if p.requires_grad or p.grad is not None)
        return [f"{name}, {describe(p)}" for name, p in named], sorted(self._trainable)

    def _replica(self) -> TorchReplica:
        named = self.weights()
        given = exchange(self._describe(named), _NAME, self.options.process_set)
        lists = {rank: descriptions for rank, (descriptions, _) in given.items()}
        if error := first_difference("an optimizer's parameters", lists):
            raise error
        self._trainable.update(*(names for _, names in given.values()))
        return self._replica_of(named)

    def _replica_of(self, named: list[tuple[str, Tensor]]) -> TorchReplica:
        process_set = self.options.process_set
        named = [(name, parameter) for name, parameter in named if name in self._trainable]

        def state_of(index: int) -> list[Tensor]:
            # With Adasum, each rank's state follows its own gradients.
            state = (
                {} if self.options.op == Adasum else self.optimizer.state.get(named[index][1], {})
            )
            return [state[key] for key in sorted(state, key=str) if isinstance(state[key], Tensor)]

        # Muon computes its updates in bfloat16, whatever the weights' dtype.
        is_coarse = isinstance(self.optimizer, getattr(torch.optim, "Muon", ()))
        rate = max(float(group["lr"]) for group in self.optimizer.param_groups) if is_coarse else 0
        return TorchReplica(named, self._rates(), process_set, state_of, _BFLOAT16_ROUNDING * rate)


def _is_on_gpu(rate: object) -> bool:
    return isinstance(rate, Tensor) and rate.is_cuda


def verify(own: Verifier, group: ReducerGroup, described: Mapping[int, Any]) -> None:
    if len(described) == 1:  # All ranks have said the same.
        [step] = described.values()
        if step is not None:
            own.note_equal_steps()
        return
    steps = {rank: step for rank, step in described.items() if isinstance(step, Step)}
    if len(steps) < len(described):
        return
    if any(step.weights is not None for step in steps.values()):
        for reducer in group.reducers:  # which can tell why the weights differ
            reducer.late_check.read(reducer.verifier, leave=0)
    stepping = {group.find(step.key) for step in steps.values()}
    if len(stepping) == 1:
        check = stepping.pop().verifier.check
        _compare_if_due(check, [step.taken for step in steps.values()], slack=0)
        check.compare_rates({rank: step.rates for rank, step in steps.items()})
        return
    # The ranks step their optimizers in different orders, so a count may be one ahead.
    checks = [reducer.verifier.check for reducer in group.reducers if reducer in stepping]
    taken = [check.steps if check.enabled else None for check in checks]
    counts = exchange(taken, _NAME, next(iter(stepping)).options.process_set)
    for check, given in zip(checks, zip(*counts.values(), strict=True), strict=True):
        if None not in given:
            _compare_if_due(check, list(given), slack=1)


def _compare_if_due(check: ReplicaCheck, counts: list[int], slack: int) -> None:
    if max(counts) - min(counts) > slack:
        check.restart(max(counts))
    elif max(counts) != min(counts):
        return
    if check.steps_until_due == 0:
        check.compare()
