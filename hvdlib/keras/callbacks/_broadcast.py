"""The callback that makes the ranks' variables equal before `fit` takes a step."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from hvdlib._core.dispatch import Max
from hvdlib._core.numpy_api import allreduce
from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib._core.reduce_options import check_process_set
from hvdlib.keras import _patches
from hvdlib.keras._backends.selection import backend_of
from hvdlib.keras._model_broadcast import NAME, broadcast_model, overwrite, variables_of
from hvdlib.keras._optimizer.fit_check import Fit, watch_fits
from hvdlib.keras._optimizer_state import build, is_built, is_optimizer, optimizers_of
from hvdlib.keras._patches import layers_of
from hvdlib.keras._variables import LocalVariables, as_list, identity
from hvdlib.keras._version import keras_of
from hvdlib.keras.callbacks._base import Callback, Logs, is_member


class BroadcastGlobalVariablesCallback(Callback):
    """Gives every rank the root's weights, optimizer state and loss scale at the start of `fit`.

    The broadcast comes before the first update of each `fit`. The callback first builds the model
    and its optimizers if need be, including optimizers that are attributes of the model. Weights
    that an eager first step creates are sent before they are used. From then on, it checks that
    the ranks' trainable weights stay equal. See `broadcast_variables` for layers whose state is
    not all weights.

    The local variables of a distributed optimizer are skipped, with their optimizer slots. For
    that, a custom optimizer must keep its slots as Keras's do, in a list with an entry for each
    variable. The callback refuses one whose slots it cannot attribute.

    Args:
        root_rank: The rank whose values every rank gets.
        device: Has no effect.
        local_variables: Further variables or layers to skip. Their gradients are still reduced.
        process_set: The ranks that take part. On the others the callback does nothing.
    """

    __module__ = "hvdlib.keras.callbacks"
    _start_checks: Callable[[], None] | None = None  # Of the latest fit.

    def __init__(
        self,
        root_rank: int,
        device: str = "",
        local_variables: Any = None,
        *,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        super().__init__()
        check_process_set(process_set)
        self.root_rank = root_rank
        self.process_set = process_set
        self._local = LocalVariables()
        for variable in as_list(local_variables):
            self._local.add(variable)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_start_checks": None}

    def register_local_var(self, var: Any) -> None:
        """Adds a variable or a layer to `local_variables`. Call it before `fit`."""
        self._local.add(var)

    def set_model(self, model: Any) -> None:
        """Keras calls it with the model that is about to be trained."""
        super().set_model(model)
        watch_fits(keras_of(model))

    def checked_by(self, fit: Fit) -> None:
        """Connects the callback to the replica check of one `fit`. Only hvdlib calls it."""
        self._start_checks = fit.watch(self.process_set)

    def on_train_begin(self, logs: Logs = None) -> None:
        if not is_member(self.process_set):
            return
        model = self.model
        if backend_of(keras_of(model)).in_v1_graph():
            self._begin()
            return
        if self._on_any_rank(not _is_complete(model) or _lacks_slots(model)):
            self._intercept_first_step()
        else:
            self._build_optimizer()
            self._begin()

    def _intercept_first_step(self) -> None:
        """No callback is told what the batches look like, and building takes that."""
        model: Any = self.model
        # A fit that failed before its first step has left its interception behind.
        train_function = getattr(model.train_function, "intercepted", model.train_function)
        library = keras_of(model)
        is_traced = library.backend.backend() == "tensorflow" and not model.run_eagerly

        def first_step(batches: Any) -> Any:
            vars(model)["train_function"] = train_function
            if is_traced:
                from hvdlib.keras._backends import tensorflow

                tensorflow.trace_step(model, batches)
            elif library.backend.backend() == "tensorflow":
                # Eager code may not be traceable, so it gets a real batch.
                first = next(batches)
                batches = itertools.chain([first], batches)
                if not model.built and type(model).call is not library.Model.call:
                    model(library.utils.unpack_x_y_sample_weight(first)[0])
            self._build_optimizer()
            return self._broadcast_around(lambda: train_function(batches), is_traced)

        vars(first_step)["intercepted"] = train_function
        vars(model)["train_function"] = first_step

    def _build_optimizer(self) -> None:
        """Only a step of Keras's own is known to update exactly the trainable weights."""
        model, optimizer = self.model, getattr(self.model, "optimizer", None)
        if not is_optimizer(optimizer):
            return
        if not _has_own_step(model) or (
            self._on_any_rank(is_built(optimizer)) and not is_built(optimizer)
        ):
            build(optimizer, model.trainable_weights)

    def _broadcast_around(self, step: Callable[[], Any], is_traced: bool) -> Any:
        """An eager step may yet create variables."""
        sent = len(self._begin())
        observing = _observing_new_weights(keras_of(self.model), self._broadcast_new)
        with nullcontext() if is_traced else observing:
            logs = step()
        if self._on_any_rank(len(self._shared()) > sent):
            self._broadcast()
        return logs

    def _broadcast_new(self, weights: list[Any]) -> None:
        shared = set(map(identity, self._shared()))
        chosen = [weight for weight in weights if identity(weight) in shared]
        overwrite(backend_of(keras_of(self.model)), chosen, self.root_rank, self.process_set)

    def _on_any_rank(self, condition: bool) -> bool:
        return bool(allreduce(condition, name=NAME, op=Max, process_set=self.process_set))

    def _begin(self) -> list[Any]:
        shared = self._broadcast()
        if self._start_checks is not None:
            self._start_checks()
        return shared

    def _broadcast(self) -> list[Any]:
        model = self.model
        return broadcast_model(
            model, optimizers_of(model), self._local, self.root_rank, self.process_set
        )

    def _shared(self) -> list[Any]:
        return variables_of(self.model, optimizers_of(self.model), self._local.identities())


def _observing_new_weights(
    library: Any, observer: Callable[[list[Any]], None]
) -> AbstractContextManager[None]:
    """`observer` gets each weight once it has a value, and before its layer computes with it."""
    pending: list[Any] = []

    def report(added: list[Any]) -> None:
        pending.extend(added)
        is_ready = pending and all(map(_patches.has_value, pending))
        if is_ready and not backend_of(library).is_tracing():
            observer(pending.copy())
            pending.clear()

    return _patches.observing_builds(library, report)


def _has_own_step(model: Any) -> bool:
    return type(model).train_step is not keras_of(model).Model.train_step


def _lacks_slots(model: Any) -> bool:
    """Whether it takes a step to learn which slots to create."""
    return _has_own_step(model) and not all(map(is_built, optimizers_of(model)))


def _is_complete(model: Any) -> bool:
    return all(layer.built for layer in layers_of(model))
