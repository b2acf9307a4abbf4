"""The replica check, for Keras's variables and optimizers."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from hvdlib._core.process_set import ProcessSet, binding_of
from hvdlib._core.replica_check import Replica, ReplicaCheck
from hvdlib._core.runtime import current_runtime
from hvdlib.keras import _patches
from hvdlib.keras._backends.protocol import Event
from hvdlib.keras._backends.selection import backend_of
from hvdlib.keras._optimizer_state import is_legacy, slots_of, with_inner
from hvdlib.keras._variables import (
    backend_variable,
    identity,
    is_variable,
    may_differ,
    variable_name,
)
from hvdlib.keras._version import is_tf_keras, keras_of

_CAUSES = (
    "the weights were not broadcast, by BroadcastGlobalVariablesCallback or broadcast_variables; "
    "the optimizer adds noise of its own; a weight that belongs to one rank was not given to "
    "register_local_var",
    "the weights or the optimizer's state were changed or loaded on only some ranks; the "
    "optimizer adds noise of its own; a weight that belongs to one rank was not given to "
    "register_local_var",
)

_serial_numbers = itertools.count()
_of_optimizers: weakref.WeakValueDictionary[int, OptimizerMonitor] = weakref.WeakValueDictionary()


class Monitor:
    """Compares the ranks' `variables()`, given by identity, and the rates of `optimizers()`."""

    def __init__(
        self,
        process_set: ProcessSet,
        variables: Callable[[], dict[int, Any]],
        optimizers: Callable[[], list[Any]],
        causes: tuple[str, str] = _CAUSES,
    ) -> None:
        self.process_set = process_set
        self._variables, self._optimizers = variables, optimizers
        self._check = ReplicaCheck(process_set, self._replica, causes)
        self._binding: object = None
        self._runtime: Any = None
        self._joins = 0
        # Steps that can be counted before the check has to hear of them, and those that have been.
        self._quiet_steps = self._unreported = 0
        self._is_starting = False
        self._keys: list[int] = []
        self._cached: Replica | None = None
        self._members: list[Any] = []
        self._rates: dict[str, float] = {}

    @property
    def enabled(self) -> bool:
        if not self._check.enabled:
            return False
        # New ranks, and those that have missed steps while in join(), have not counted along.
        binding, runtime = binding_of(self.process_set), current_runtime()
        if binding is not self._binding or runtime.joins != self._joins:
            self._binding, self._runtime, self._joins = binding, runtime, runtime.joins
            self._restart()
        return True

    def start(self) -> None:
        """After a broadcast: whatever differs from now on has arisen since."""
        if self.enabled:
            self._restart()
            self._is_starting = True
            try:
                self._check.before_step()
            finally:
                self._is_starting = False

    def count(self, steps: int) -> None:
        # Most steps end here, which has to take no time beside the shortest of them.
        if (
            self._unreported + steps < self._quiet_steps
            and binding_of(self.process_set) is self._binding
            and self._runtime.joins == self._joins
        ):
            self._unreported += steps
        elif self.enabled:
            self._report(steps)

    def compare_everything(self) -> None:
        if self.enabled:
            self._check.steps += self._take_unreported()
            self._check.compare(everything=True)

    def _report(self, steps: int) -> None:
        self._check.after_step(self._take_unreported() + steps)
        # With nothing to compare, the next comparison is that at the end of fit.
        self._quiet_steps = self._check.steps_until_due if self._keys else sys.maxsize

    def _take_unreported(self) -> int:
        steps, self._unreported, self._quiet_steps = self._unreported, 0, 0
        return steps

    def _restart(self) -> None:
        self._take_unreported()
        self._check.restart(0)

    def _replica(self) -> Replica:
        # What a broadcast has just written needs no reading.
        given = {} if self._is_starting else self._variables()
        left_out = may_differ(self.process_set) if given else set()
        keys = [key for key in given if key not in left_out]
        if self._cached is None or keys != self._keys:
            self._keys, self._cached = keys, self._new_replica([given[key] for key in keys])
        self._rates.clear()
        for index, member in enumerate(self._members if keys else ()):
            if (rate := _learning_rate(member)) is not None:
                self._rates["the learning rate" + f" of optimizer {index}" * (index > 0)] = rate
        return self._cached

    def _new_replica(self, variables: list[Any]) -> Replica:
        members = [
            m for each in self._optimizers() for m in with_inner(each) if with_inner(m) == [m]
        ]
        self._members = members

        def state_of(index: int) -> list[Any]:
            return [
                backend_variable(slot) for m in members for slot in slots_of(m, variables[index])
            ]

        backend = backend_of(keras_of(members[0] if members else None))
        named = [(variable_name(variable), backend_variable(variable)) for variable in variables]
        return backend.new_replica(named, self._rates, self.process_set, state_of)


class OptimizerMonitor(Monitor):
    """Watches the variables that a distributed optimizer has been given.

    Horovod's programs broadcast after their first step. So unless a broadcast is known to have come
    before, nothing is compared until a list of variables has been through more than one update.
    """

    def __init__(self, optimizer: Any, process_set: ProcessSet, passes_per_update: int) -> None:
        super().__init__(process_set, lambda: self.variables, lambda: [optimizer])
        self.variables: dict[int, Any] = {}
        self.total_steps = 0
        # By the variables updated.
        self.events: dict[tuple[int, ...], Event] = {}
        self._passes_per_update = passes_per_update
        self._passes: Counter[object] = Counter()
        self._latest: tuple[object, list[Any], bool] = None, [], False
        self._is_comparing = False
        _of_optimizers[next(_serial_numbers)] = self

    def start(self) -> None:
        super().start()
        self._is_comparing = True

    def note_pass(self, variables: list[Any]) -> None:
        """In a graph, it counts each time that the graph has run."""
        key = tuple(map(identity, variables))
        if key not in self.events:
            count = partial(self._count_passes, object(), variables)
            backend = backend_of(keras_of(self._optimizers()[0]))
            self.events[key] = backend.new_event(count, is_step=True)
        self.events[key].happen()

    def count_session_step(self) -> None:
        """A v1 graph runs unseen, so `fit` reports its steps."""
        for event in self.events.values():
            event.action(1, False)

    def _count_passes(self, key: object, variables: list[Any], count: int, in_loop: bool) -> None:
        self.total_steps += count
        self._latest = key, variables, in_loop
        if key not in self._passes:
            self._quiet_steps = 0
        self.count(count)

    def _report(self, steps: int) -> None:
        key, variables, in_loop = self._latest
        earlier = self._passes[key]
        self._passes[key] = earlier + steps
        if not earlier:
            self.variables |= {identity(variable): variable for variable in variables}
        # The program had no chance to broadcast within a call, unless that loops over batches.
        self._is_comparing |= earlier + steps > self._passes_per_update and bool(earlier or in_loop)
        if self._is_comparing:
            super()._report(steps)
        else:
            self._check.steps += steps

    def _restart(self) -> None:
        super()._restart()
        self.variables, self._passes, self._is_comparing = {}, Counter(), False


def optimizer_monitors() -> list[OptimizerMonitor]:
    """In the order in which they were made."""
    return list(_of_optimizers.values())


def _learning_rate(optimizer: Any) -> float | None:
    """That of the next step, of an optimizer that delegates to no other."""
    library = keras_of(optimizer)
    backend = backend_of(library)
    if is_legacy(optimizer):
        rate = getattr(optimizer, "learning_rate", None)
    elif is_tf_keras(optimizer):
        rate = _patches.given_learning_rate(optimizer)
    else:
        rate = optimizer.learning_rate
    if is_variable(rate):
        return float(backend.get_number(rate))
    if rate is None or backend.in_v1_graph():  # where evaluating it would add nodes each time
        return None
    if isinstance(rate, library.optimizers.schedules.LearningRateSchedule):
        rate = rate(optimizer.iterations)
    return float(rate() if callable(rate) else rate)
