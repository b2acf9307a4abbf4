"""One step of a distributed optimizer: accumulate, reduce, apply."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from hvdlib._warnings import warn_caller
from hvdlib.keras._flavour import backend_of, keras_of
from hvdlib.keras._optimizer_kinds import family, scales_loss
from hvdlib.keras._options import Options
from hvdlib.keras._variables import LocalVariables, identity

Apply = Callable[[list[Any]], Any]

ATTRIBUTE = "_distribution_over_ranks"


def distribution_of(optimizer: Any) -> Distribution | None:
    return getattr(optimizer, "__dict__", {}).get(ATTRIBUTE)


class Distribution:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.local = LocalVariables()
        # True while Keras applies reduced gradients, which may take it through a hook again.
        self.applying = False
        # By the variables updated, since one optimizer may take turns between several lists.
        self.windows: dict[tuple[int, ...], Any] = {}
        self.has_stepped = False
        self._traced = False

    def register_local_var(self, var: Any) -> None:
        """The gradient of this variable, or of this layer's variables, stays on its rank."""
        before = self.local.identities()
        self.local.add(var)
        if self._traced and self.local.identities() != before:
            warn_caller(
                "a step of this optimizer is already traced, and goes on reducing the gradient of "
                "this variable; compile the model again, or make a new tf.function"
            )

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
            return update(gradients)
        key = tuple(map(identity, variables))
        if key not in self.windows:
            self.windows[key] = backend.Window(outermost, gradients, variables)
        return self.windows[key].add(gradients, self.options, update)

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
