"""One step of a distributed optimizer: accumulate, reduce, apply."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from hvdlib.keras._optimizer.replica_check import OptimizerMonitor
from hvdlib.keras._optimizer.saved_options import recording_name
from hvdlib.keras._optimizer_kinds import family, is_built, is_legacy, scales_loss
from hvdlib.keras._optimizer_state import own_variables
from hvdlib.keras._options import Options
from hvdlib.keras._variables import LocalVariables, identity, native
from hvdlib.keras._version import backend_of, keras_of

Apply = Callable[[list[Any]], Any]

ATTRIBUTE = "_distribution_over_ranks"


def distribution_of(optimizer: Any) -> Distribution | None:
    return getattr(optimizer, "__dict__", {}).get(ATTRIBUTE)


class Distribution:
    def __init__(self, optimizer: Any, options: Options) -> None:
        self._optimizer = optimizer
        self.options = options
        self.monitor = OptimizerMonitor(
            optimizer, options.process_set, options.backward_passes_per_step
        )
        self.local = LocalVariables()
        # True while Keras applies reduced gradients, which may take it through a hook again.
        self.applying = False
        # By the variables updated, since one optimizer may take turns between several lists.
        self.windows: dict[tuple[int, ...], Any] = {}
        self.has_stepped = False
        # Made by from_config, and so not yet given any options by the program.
        self.is_inherited = False
        self.expects_local_variables = False
        self._names: dict[tuple[str, bool], str] = {}
        self._traced = False

    def register_local_var(self, var: Any) -> None:
        """The gradient of this variable, or of this layer's variables, stays on its rank."""
        before = self.local.identities()
        self.local.add(var)
        if self._traced and self.local.identities() != before:
            self.retrace("register_local_var was called")

    def recording_name(self, name: str) -> str:
        key = name, bool(self.local) or self.expects_local_variables
        if key not in self._names:
            self._names[key] = recording_name(name, self.options, key[1])
        return self._names[key]

    def retrace(self, since: str) -> None:
        """Renews the traced steps of the optimizer."""
        used = [m for m in family(self._optimizer) if is_legacy(m) or is_built(m)]
        state = [native(variable) for member in used for variable in own_variables(member)]
        backend_of(keras_of(self._optimizer)).retrace_updates(state, since)

    def step(
        self,
        outermost: Any,
        gradients: list[Any],
        variables: list[Any],
        apply: Apply,
        aggregated: bool = False,
    ) -> Any:
        """`aggregated` is the caller's word that the gradients are reduced already."""
        if len(gradients) != len(variables):
            raise ValueError(f"got {len(gradients)} gradients for {len(variables)} variables")
        backend = backend_of(keras_of(outermost))
        self.has_stepped = True
        self._traced |= backend.is_tracing()
        # Decided here, because sums of gradients no longer show where they came from.
        origins = backend.origins(gradients, variables)
        if aggregated:
            origins = [backend.REDUCED] * len(gradients)
        update = partial(self._update, outermost, variables, origins, apply)
        if self.options.backward_passes_per_step == 1:
            result = update(gradients)
        else:
            key = tuple(map(identity, variables))
            if key not in self.windows:
                self.windows[key] = backend.Window(outermost, gradients, variables)
            result = self.windows[key].add(gradients, self.options, update)
        self.monitor.note_pass(variables)
        return result

    def _update(
        self,
        outermost: Any,
        variables: list[Any],
        origins: list[Any],
        apply: Apply,
        sums: list[Any],
    ) -> Any:
        reduced = self.reduce(outermost, sums, variables, origins)
        self.applying = True
        try:
            return apply(reduced)
        finally:
            self.applying = False

    def reduce(
        self, outermost: Any, gradients: list[Any], variables: list[Any], origins: list[Any]
    ) -> list[Any]:
        backend, options = backend_of(keras_of(outermost)), self.options
        if self.expects_local_variables and not self.local:
            raise ValueError(
                "the optimizer that this one was saved or copied from had local variables; give "
                "them to register_local_var again before the first step"
            )
        local = self.local.identities()
        is_local = [identity(variable) in local for variable in variables]
        if any(is_local) and not all(is_local):
            _refuse_global_clipnorm(outermost)
        shared = [i for i in range(len(variables)) if not is_local[i]]
        results = list(gradients)
        if shared:
            chosen = ([each[i] for i in shared] for each in (gradients, variables, origins))
            for index, result in zip(shared, backend.reduce(*chosen, options), strict=True):
                results[index] = result
        present = [i for i, result in enumerate(results) if result is not None]
        if options.scale_local_gradients:
            for index in present:
                if is_local[index] and origins[index] is backend.RAW:
                    results[index] = backend.divide_by_size(results[index], options.process_set)
        if scales_loss(outermost) and present and (any(is_local) or backend.REDUCED in origins):
            # An overflow skips the whole update, so every rank must see one that any rank does.
            first, *others = present
            own = [results[i] for i in others if is_local[i] or origins[i] is backend.REDUCED]
            results[first] = backend.share_overflow(results[first], own, options.process_set)
        return results


def _refuse_global_clipnorm(optimizer: Any) -> None:
    if any(getattr(member, "global_clipnorm", None) for member in family(optimizer)):
        raise ValueError(
            "global_clipnorm cannot be used with local variables: the norm would differ between "
            "the ranks, and so would their shared weights. Use clipnorm, or a second optimizer."
        )
