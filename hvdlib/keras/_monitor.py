"""The replica check, for Keras's variables and optimizers."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from hvdlib import _runtime
from hvdlib._process_set import ProcessSet
from hvdlib._replica_check import Replica, ReplicaCheck
from hvdlib.keras._flavour import backend_of, keras_of
from hvdlib.keras._optimizer_kinds import family, learning_rate
from hvdlib.keras._slots import slots_of
from hvdlib.keras._variables import identity, label, may_differ, native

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
    """Compares the `variables()` of the ranks, and the rates of their `optimizers()`."""

    def __init__(
        self,
        process_set: ProcessSet,
        variables: Callable[[], list[Any]],
        optimizers: Callable[[], list[Any]],
        causes: tuple[str, str] = _CAUSES,
    ) -> None:
        self.process_set = process_set
        self._variables, self._optimizers = variables, optimizers
        self._check = ReplicaCheck(process_set, self._replica, causes)
        self._binding: object = None
        self._joins = 0
        self._is_starting = False
        self._cached: tuple[list[int], Replica] | None = None
        self._rates: dict[str, float] = {}

    @property
    def enabled(self) -> bool:
        if not self._check.enabled:
            return False
        # New ranks, and those that have sat out steps in join(), have not counted along.
        binding, joins = self.process_set._binding, _runtime.current().joins
        if binding is not self._binding or joins != self._joins:
            self._binding, self._joins = binding, joins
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
        if self.enabled:
            self._check.after_step(steps)

    def compare_everything(self) -> None:
        if self.enabled:
            self._check.compare(everything=True)

    def _restart(self) -> None:
        self._check.restart(0)

    def _replica(self) -> Replica:
        # What a broadcast has just written needs no reading.
        given = [] if self._is_starting else self._variables()
        left_out = may_differ(self.process_set) if given else set()
        variables = [variable for variable in given if identity(variable) not in left_out]
        members = [m for each in self._optimizers() for m in family(each) if family(m) == [m]]
        self._rates.clear()
        for index, member in enumerate(members if variables else ()):
            if (rate := learning_rate(member)) is not None:
                self._rates["the learning rate" + f" of optimizer {index}" * (index > 0)] = rate

        def state_of(index: int) -> list[Any]:
            return [native(slot) for m in members for slot in slots_of(m, variables[index])]

        key = [*map(id, variables), *map(id, members)]
        if self._cached is None or self._cached[0] != key:
            backend = backend_of(keras_of(members[0] if members else None))
            named = [(label(variable), native(variable)) for variable in variables]
            self._cached = key, backend.Replica(named, self._rates, self.process_set, state_of)
        return self._cached[1]


class OptimizerMonitor(Monitor):
    """Watches the variables that a distributed optimizer has been given.

    Horovod's programs broadcast after their first step. So unless a broadcast is known to have come
    before, nothing is compared until a list of variables has been through more than one update.
    """

    def __init__(self, optimizer: Any, process_set: ProcessSet, passes_per_update: int) -> None:
        super().__init__(process_set, lambda: list(self.variables.values()), lambda: [optimizer])
        self.variables: dict[int, Any] = {}
        self.total_steps = 0
        # By the variables updated.
        self.events: dict[tuple[int, ...], Any] = {}
        self._backend = backend_of(keras_of(optimizer))
        self._passes_per_update = passes_per_update
        self._passes: Counter[object] = Counter()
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
            self.events[key] = self._backend.Event(count, is_step=True)
        self.events[key].happen()

    def count_session_step(self) -> None:
        """A v1 graph runs unseen, so `fit` reports its steps."""
        for event in self.events.values():
            event.action(1, False)

    def _count_passes(self, key: object, variables: list[Any], count: int, in_loop: bool) -> None:
        self.total_steps += count
        if not self.enabled:
            return
        earlier = self._passes[key]
        self._passes[key] = earlier + count
        if not earlier:
            self.variables |= {identity(variable): variable for variable in variables}
        if not self._is_comparing:
            # The program had no chance to broadcast within a call, unless that loops over batches.
            if earlier + count <= self._passes_per_update or not (earlier or in_loop):
                self._check.steps += count
                return
            self._is_comparing = True
        self._check.after_step(count)

    def _restart(self) -> None:
        super()._restart()
        self.variables, self._passes, self._is_comparing = {}, Counter(), False


def optimizer_monitors() -> list[OptimizerMonitor]:
    """In the order in which they were made."""
    return list(_of_optimizers.values())
