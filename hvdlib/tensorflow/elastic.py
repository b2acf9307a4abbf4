"""Elastic training for TensorFlow, with the API of `horovod.tensorflow.elastic`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from hvdlib.elastic import HostsUpdatedInterrupt, ObjectState, State, run
from hvdlib.tensorflow._collectives import broadcast_variables
from hvdlib.tensorflow._ops.op_keys import in_v1_graph

__all__ = ["HostsUpdatedInterrupt", "ObjectState", "State", "TensorFlowState", "run"]


class TensorFlowState(ObjectState):
    """An elastic state that holds TensorFlow variables.

    Args:
        variables: The variables to save, restore and sync. The default is the global variables
            of a v1 graph.
        session: The session of a v1 graph. The default is the default session.
        **kwargs: Further values, as in `ObjectState`.

    Raises:
        ValueError: The variables are in a v1 graph, and there is no session.
    """

    def __init__(
        self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.variables = list(tf.compat.v1.global_variables() if variables is None else variables)
        self.session = session
        self._broadcast = None
        if in_v1_graph() and self.variables:
            self.session = session or tf.compat.v1.get_default_session()
            if self.session is None:
                raise ValueError("in a v1 graph, TensorFlowState needs a session")
            self._broadcast = broadcast_variables(self.variables, 0)
        self._save_variables()

    def save(self) -> None:
        """Copies the variables and the other values into this rank's memory."""
        self._save_variables()
        super().save()

    def restore(self) -> None:
        """Sets the variables and the other values back to the last saved copy."""
        for variable, value in self._saved_variables:
            if self._broadcast is None:
                variable.assign(value)
            else:
                # Unlike an assignment, feeding the initialiser adds no node to the graph.
                self.session.run(variable.initializer, {variable.initializer.inputs[1]: value})
        super().restore()

    def sync(self) -> None:
        """Gives every rank the variables and the other values of rank 0."""
        if self._broadcast is not None:
            self.session.run(self._broadcast)
        elif self.variables:
            broadcast_variables(self.variables, 0)
        super().sync()

    def _save_variables(self) -> None:
        if self._broadcast is None:
            values = [variable.numpy() for variable in self.variables]
        else:
            values = self.session.run(self.variables)
        self._saved_variables = list(zip(self.variables, values, strict=True))


def __getattr__(name: str) -> Any:
    # Keras takes seconds to import, and settles on a backend when it is.
    if name == "TensorFlowKerasState":
        from hvdlib.keras.elastic import TensorFlowKerasState

        return TensorFlowKerasState
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
