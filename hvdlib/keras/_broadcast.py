"""The callback that makes the ranks' variables equal before `fit` takes a step."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from hvdlib._calls import Max
from hvdlib._numpy_api import allreduce
from hvdlib._process_set import ProcessSet, global_process_set
from hvdlib._warnings import warn_caller
from hvdlib.keras._callback import Callback, Logs, is_member
from hvdlib.keras._flavour import backend_of, keras_of, private
from hvdlib.keras._optimizer_kinds import build, is_built, is_optimizer
from hvdlib.keras._options import check_process_set
from hvdlib.keras._replicas import NAME, distributions, optimizers_of, overwrite, variables_of
from hvdlib.keras._variables import LocalVariables, as_list


class BroadcastGlobalVariablesCallback(Callback):
    """Gives every rank the weights and optimizer state of `root_rank`, before the first update of
    each `fit`.

    `local_variables` (variables or layers), and those of a distributed optimizer, are left alone,
    and so are their slots. `device` has no effect.
    """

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

    def register_local_var(self, var: Any) -> None:
        self._local.add(var)

    def on_train_begin(self, logs: Logs = None) -> None:
        if not is_member(self.process_set):
            return
        model = self.model
        if backend_of(keras_of(model)).in_v1_graph():
            self._broadcast()
            return
        if any(not each.has_stepped for each in distributions(optimizers_of(model))):
            # A step that was traced before its optimizer was wrapped would never reduce.
            model.make_train_function(force=True)
        if self._on_any_rank(not _is_complete(model) or _lacks_slots(model)):
            self._intercept_first_step()
        else:
            self._build_optimizer()
            self._broadcast()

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
                backend_of(library).trace_step(model, batches)
            elif library.backend.backend() == "tensorflow":
                # Eager code may not be traceable, so it gets a real batch.
                first = next(batches)
                batches = itertools.chain([first], batches)
                if not model.built and type(model).call is not library.Model.call:
                    model(library.utils.unpack_x_y_sample_weight(first)[0])
            self._build_optimizer()
            return self._broadcast_around(lambda: train_function(batches))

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

    def _broadcast_around(self, step: Callable[[], Any]) -> Any:
        """An eager step may yet create variables."""
        weights, sent = len(self.model.weights), self._broadcast()
        logs = step()
        if len(self.model.weights) > weights:
            warn_caller(
                "the model created weights during its first step, so they are broadcast only "
                "after it; build all its layers before fit()"
            )
        if self._on_any_rank(len(self._shared()) > sent):
            self._broadcast()
        return logs

    def _on_any_rank(self, condition: bool) -> bool:
        return bool(allreduce(condition, name=NAME, op=Max, process_set=self.process_set))

    def _broadcast(self) -> int:
        shared = self._shared()
        overwrite(backend_of(keras_of(self.model)), shared, self.root_rank, self.process_set)
        return len(shared)

    def _shared(self) -> list[Any]:
        return variables_of(self.model, optimizers_of(self.model), self._local.identities())


def _has_own_step(model: Any) -> bool:
    return type(model).train_step is not keras_of(model).Model.train_step


def _lacks_slots(model: Any) -> bool:
    """Whether it takes a step to learn which slots to create."""
    return _has_own_step(model) and not all(map(is_built, optimizers_of(model)))


def _is_complete(model: Any) -> bool:
    return all(layer.built for layer in private(model, "_flatten_layers")())
