"""Makes the ranks' variables equal."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from hvdlib._core.dispatch import as_group
from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib.tensorflow._checks import op_order
from hvdlib.tensorflow._collectives import grouped_broadcast
from hvdlib.tensorflow._ops import dispatch, op_keys


def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """Gives each variable the value that it has on `root_rank`, and returns those values."""
    group = as_group(variables)
    for variable in group:
        if not hasattr(variable, "assign"):
            raise ValueError(f"only variables can be broadcast in place, not {type(variable)}")
    values = grouped_broadcast(group, root_rank, name, False, process_set)
    if group:
        key = op_keys.scoped(name or "broadcast", tf.executing_eagerly())
        values = op_order.verify_variables(group, key, dispatch.ranks_of(process_set), values)
    assigned = [variable.assign(value) for variable, value in zip(group, values, strict=True)]
    if tf.compat.v1.executing_eagerly_outside_functions():
        return values
    with tf.control_dependencies([getattr(result, "op", result) for result in assigned]):
        return [tf.identity(value) for value in values]


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> tf.Operation | None:
    """`broadcast_`, which in a graph returns one op. `inplace` has no effect."""
    values = broadcast_(variables, root_rank, None, process_set)
    return None if tf.executing_eagerly() else tf.group(*values)


def broadcast_global_variables(root_rank: int) -> tf.Operation:
    """An op that broadcasts all the global variables of a v1 graph."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        raise RuntimeError(
            "broadcast_global_variables() needs a v1 graph, as only that lists its variables; "
            "use broadcast_variables()"
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):  # type: ignore[misc]
    """Broadcasts all global variables whenever a monitored session has been created."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank = root_rank
        self.device = device
        self.bcast_op: tf.Operation | None = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self.bcast_op)
