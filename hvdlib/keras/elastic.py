"""Elastic training for Keras, with the API of `horovod.keras.elastic`."""

from __future__ import annotations

from typing import Any

import numpy as np

from hvdlib._core.process_set import global_process_set
from hvdlib.elastic import HostsUpdatedInterrupt, ObjectState, State, run
from hvdlib.keras._backends.protocol import Backend
from hvdlib.keras._backends.selection import backend_of
from hvdlib.keras._layer_state import refresh
from hvdlib.keras._model_broadcast import broadcast_model, variables_of
from hvdlib.keras._optimizer.step import distributions
from hvdlib.keras._optimizer_state import build, is_built, is_optimizer, optimizers_of
from hvdlib.keras._patches import layers_of
from hvdlib.keras._variables import LocalVariables
from hvdlib.keras._version import keras_of
from hvdlib.keras.callbacks._elastic import (
    CommitStateCallback,
    UpdateBatchStateCallback,
    UpdateEpochStateCallback,
)

__all__ = [
    "CommitStateCallback",
    "HostsUpdatedInterrupt",
    "KerasState",
    "ObjectState",
    "State",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]


class KerasState(ObjectState):
    """An elastic state that holds the weights of a Keras model and its optimizer's state.

    It builds the optimizer if need be. If the model has further optimizers, build those yourself.
    Local variables are saved and restored, but not synced.

    Args:
        model: A model that has been built.
        optimizer: The default is `model.optimizer`.
        **kwargs: Further values, as in `ObjectState`. The callbacks need `batch=0` and `epoch=0`.

    Raises:
        ValueError: The model has not been built.
    """

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if not getattr(model, "built", False):
            raise ValueError("the model has no weights yet; build it, or call it on a batch")
        super().__init__(**kwargs)
        self.model = model
        self._optimizer = optimizer
        self._save_variables()

    @property
    def optimizer(self) -> Any:
        """The optimizer that was given or assigned, or else the model's."""
        own = getattr(self.model, "optimizer", None)
        return own if self._optimizer is None else self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def save(self) -> None:
        self._save_variables()
        super().save()

    def restore(self) -> None:
        for variable, value in self._saved_variables:
            self._backend().write(variable, value)
        written = [variable for variable, _ in self._saved_variables]
        refresh(self._backend(), layers_of(self.model), written)
        self._drop_gradients()
        super().restore()

    def sync(self) -> None:
        broadcast_model(self.model, self._optimizers(), LocalVariables(), 0, global_process_set)
        self._drop_gradients()
        super().sync()

    def _save_variables(self) -> None:
        read, variables = self._backend().read, variables_of(self.model, self._optimizers(), None)
        self._saved_variables = [(variable, np.array(read(variable))) for variable in variables]

    def _optimizers(self) -> list[Any]:
        """The main one is built, since a worker that joins late has taken no step."""
        main, others = self.optimizer, optimizers_of(self.model)
        if not is_optimizer(main):
            return others
        if not is_built(main):
            build(main, self.model.trainable_weights)
        return [main, *(other for other in others if other is not main)]

    def _drop_gradients(self) -> None:
        for distribution in distributions(self._optimizers()):
            for window in distribution.windows.values():
                window.clear()

    def _backend(self) -> Backend:
        return backend_of(keras_of(self.model))


class TensorFlowKerasState(KerasState):
    """`KerasState` under the name that Horovod's TensorFlow module uses. `backend` is ignored."""

    __module__ = "hvdlib.tensorflow.elastic"

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(model, optimizer, **kwargs)
