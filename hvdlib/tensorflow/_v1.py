"""What only programs with v1 graphs need: broadcasting in a session, and v1 optimizers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from hvdlib._core.compression import Compressor, NoCompression
from hvdlib._core.dispatch import Adasum, Average, refuse_misplaced
from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib._core.reduce_options import ReduceOptions
from hvdlib.tensorflow import _gradient_origins, _patches
from hvdlib.tensorflow._collectives import broadcast_variables
from hvdlib.tensorflow._gradients import reduce_gradients, source_id

_Optimizer = tf.compat.v1.train.Optimizer


def broadcast_global_variables(root_rank: int) -> tf.Operation:
    """Returns an op that broadcasts all global variables of a v1 graph from `root_rank`.

    Raises:
        RuntimeError: TensorFlow runs eagerly. Use `broadcast_variables` there.
    """
    if tf.compat.v1.executing_eagerly_outside_functions():
        raise RuntimeError(
            "broadcast_global_variables() needs a v1 graph, as only that lists its variables; "
            "use broadcast_variables()"
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):  # type: ignore[misc]
    """A session hook that broadcasts all global variables whenever a session has been created.

    Args:
        root_rank: The rank whose values every rank gets.
        device: Has no effect.
    """

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank = root_rank
        self.device = device
        self.bcast_op: tf.Operation | None = None

    def begin(self) -> None:
        """Adds the broadcast to the default graph."""
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        """Runs the broadcast."""
        session.run(self.bcast_op)


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoCompression,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Returns an optimizer that reduces gradients over the ranks.

    A `tf.compat.v1.train.Optimizer` is wrapped, and reduces in `compute_gradients` and `minimize`.
    The wrapper's `register_local_var(variable)` keeps that variable's gradient on this rank. A
    Keras optimizer is passed on to `hvdlib.keras.DistributedOptimizer`.

    These arguments are described for a v1 optimizer. See `DistributedGradientTape` for the rest.

    Args:
        optimizer: A v1 optimizer or a Keras optimizer.
        name: The wrapper's name. The default is "Distributed" plus the optimizer's class name.
        use_locking: Passed to the wrapper's base class.
        backward_passes_per_step: Adds up this many gradients on each rank, then reduces and
            applies the sum. `global_step` counts every pass, and checkpoints hold no partial sum.
            Sparse gradients then need `sparse_as_dense=True`.
        op: The reduction. With `Adasum`, each rank steps by itself and the changes to the
            variables are combined.
        average_aggregated_gradients: Divides that sum by `backward_passes_per_step`.

    Raises:
        ValueError: `optimizer` is of neither kind, or is distributed already.
    """
    refuse_misplaced(name=name, device_dense=device_dense, device_sparse=device_sparse)
    arguments: dict[str, Any] = {
        "op": op,
        "compression": compression,
        "sparse_as_dense": sparse_as_dense,
        "gradient_predivide_factor": gradient_predivide_factor,
        "num_groups": num_groups,
        "groups": groups,
        "process_set": process_set,
        "scale_local_gradients": scale_local_gradients,
        "backward_passes_per_step": backward_passes_per_step,
        "average_aggregated_gradients": average_aggregated_gradients,
    }
    if isinstance(optimizer, V1Optimizer):
        raise ValueError("this optimizer is distributed already, and would reduce twice")
    if isinstance(optimizer, _Optimizer):
        options = ReduceOptions.checked(source_id, **arguments)
        if options.op == Adasum:
            return AdasumV1Optimizer(optimizer, name, use_locking, options)
        cls = AccumulatingV1Optimizer if options.backward_passes_per_step > 1 else V1Optimizer
        return cls(optimizer, name, use_locking, options)
    if not hasattr(optimizer, "apply_gradients"):
        raise ValueError(
            "optimizer must be a Keras optimizer or a tf.compat.v1.train.Optimizer, "
            f"not {type(optimizer)}"
        )
    import hvdlib.keras

    return hvdlib.keras.DistributedOptimizer(optimizer, name, **arguments)


class V1Optimizer(_patches.CheckpointedAsAnother, _Optimizer):  # type: ignore[misc,valid-type]
    def __init__(
        self, optimizer: Any, name: str | None, use_locking: bool, options: ReduceOptions
    ) -> None:
        _patches.CheckpointedAsAnother.__init__(self, optimizer)
        _Optimizer.__init__(self, use_locking, name or f"Distributed{type(optimizer).__name__}")
        self._optimizer = optimizer
        # Stored pickles have these names.
        self._reduction = options
        self._passes = options.backward_passes_per_step
        self._average_passes = options.average_aggregated_gradients
        self._local_variables: list[Any] = []
        self._state: dict[tuple[str, int], tf.Variable] = {}

    def register_local_var(self, var: Any) -> None:
        """Keeps a variable's gradient on this rank, as a tape's `register_local_source` does."""
        self._local_variables.append(var)

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        pairs = self._optimizer.compute_gradients(*args, **kwargs)
        variables = [variable for _, variable in pairs]
        gradients = self._combine([gradient for gradient, _ in pairs], variables)
        return list(zip(gradients, variables, strict=True))

    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: str | None = None
    ) -> Any:
        return self._optimizer.apply_gradients(grads_and_vars, global_step, name)

    def get_slot(self, var: Any, name: str) -> Any:
        return self._optimizer.get_slot(var, name)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> list[Any]:
        return list(self._optimizer.variables())

    def _create_or_restore_slot_variable(self, *args: Any, **kwargs: Any) -> None:
        _patches.restore_slot_variable(self._optimizer, *args, **kwargs)

    def _combine(self, gradients: list[Any], variables: list[Any]) -> list[Any]:
        return reduce_gradients(gradients, variables, self._reduction, self._local_variables)

    def _own_variable(self, role: str, like: Any = None) -> tf.Variable:
        """One like a variable, or a counter. They differ by rank, so they are not global. Each is
        written before it is read, since many programs initialise only the global ones."""
        key = role, _gradient_origins.identity(like)
        if key not in self._state:
            shape, dtype = ((), tf.int64) if like is None else (like.shape, like.dtype.base_dtype)
            with tf.init_scope():
                self._state[key] = tf.compat.v1.Variable(
                    lambda: tf.zeros(shape, dtype),
                    trainable=False,
                    collections=[tf.compat.v1.GraphKeys.LOCAL_VARIABLES],
                    name=role,
                    use_resource=True,
                )
        return self._state[key]

    def _passes_so_far(self) -> tf.Tensor:
        """Since the last step."""
        counter = self._own_variable("passes")
        return tf.cond(counter.is_initialized(), counter.read_value, lambda: tf.zeros([], tf.int64))

    def _count_pass(self) -> tf.Tensor:
        """The number of this pass within its step, from 0."""
        number = self._passes_so_far()
        with _after_assigning([self._own_variable("passes")], [(number + 1) % self._passes]):
            return tf.identity(number)


class AccumulatingV1Optimizer(V1Optimizer):
    """Adds gradients up, and reduces and applies the sum on every last pass."""

    def _combine(self, gradients: list[Any], variables: list[Any]) -> list[Any]:
        if not self._reduction.sparse_as_dense and any(
            isinstance(gradient, tf.IndexedSlices) for gradient in gradients
        ):
            raise ValueError("to accumulate sparse gradients, pass sparse_as_dense=True")
        present = [i for i, gradient in enumerate(gradients) if gradient is not None]
        dense = [tf.convert_to_tensor(gradients[i]) for i in present]
        sums = [self._own_variable("accumulated", variables[i]) for i in present]
        number = self._count_pass()
        new_sums = _either(number > 0, lambda: list(map(tf.add, sums, dense)), dense)

        def reduced() -> list[Any]:
            given = [s / self._passes for s in new_sums] if self._average_passes else new_sums
            owners = [variables[i] for i in present]
            return reduce_gradients(given, owners, self._reduction, self._local_variables)

        with _after_assigning(sums, new_sums):
            results = _either(tf.equal(number, self._passes - 1), reduced, new_sums)
        by_position = dict(zip(present, results, strict=True))
        return [by_position.get(i) for i in range(len(gradients))]

    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = list(grads_and_vars)
        # The gradients are needed on every pass, since computing them is what accumulates.
        with tf.control_dependencies([g for g, _ in pairs if g is not None]):
            is_due = tf.equal(self._passes_so_far(), 0)
        with _control_flow_for([variable for _, variable in pairs]):
            steps = [_when(is_due, lambda: _after(self._optimizer.apply_gradients(pairs)))]
        if global_step is not None:
            with _after(*steps):
                steps.append(tf.compat.v1.assign_add(global_step, 1))
        return tf.group(*steps, name=name)


class AdasumV1Optimizer(V1Optimizer):
    """Adasum: each rank steps by itself, and on every last pass the changes are combined."""

    def _combine(self, gradients: list[Any], variables: list[Any]) -> list[Any]:
        return gradients

    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = list(grads_and_vars)
        local = set(map(_gradient_origins.identity, self._local_variables))
        shared = [
            v for g, v in pairs if g is not None and _gradient_origins.identity(v) not in local
        ]
        starts = [self._own_variable("start", variable) for variable in shared]
        number = self._count_pass()

        def remember() -> Any:
            # Reading a reference variable gives its very memory, which the step will overwrite.
            return _after_assigning(starts, [tf.raw_ops.DeepCopy(x=v.read_value()) for v in shared])

        def combine() -> Any:
            changes = [v.read_value() - start for start, v in zip(starts, shared, strict=True)]
            combined = reduce_gradients(changes, shared, self._reduction, name="updates")
            return _after_assigning(shared, list(map(tf.add, starts, combined)))

        with _control_flow_for(shared):
            with _after(_when(tf.equal(number, 0), remember)):
                update = self._optimizer.apply_gradients(pairs, global_step)
            with _after(update):
                return tf.group(_when(tf.equal(number, self._passes - 1), combine), name=name)


@contextmanager
def _control_flow_for(variables: list[Any]) -> Iterator[None]:
    """A branch of the new control flow is a function, which cannot write to reference variables."""
    has_references = any(variable.dtype != variable.dtype.base_dtype for variable in variables)
    if not (has_references and tf.compat.v1.control_flow_v2_enabled()):
        yield
        return
    tf.compat.v1.disable_control_flow_v2()
    try:
        yield
    finally:
        tf.compat.v1.enable_control_flow_v2()


def _after(*effects: Any) -> Any:
    return tf.control_dependencies([effect for effect in effects if effect is not None])


def _after_assigning(variables: list[Any], values: list[Any]) -> Any:
    pairs = zip(variables, values, strict=True)
    return _after(*(variable.assign(value, read_value=False) for variable, value in pairs))


def _either(condition: tf.Tensor, compute: Callable[[], Any], otherwise: list[Any]) -> list[Any]:
    return list(
        tf.compat.v1.cond(condition, compute, lambda: list(map(tf.identity, otherwise)), True)
    )


def _when(condition: tf.Tensor, act: Callable[[], Any]) -> tf.Tensor:
    """`act` returns what `_after` does."""

    def run() -> tf.Tensor:
        with act():
            return tf.constant(True)

    return tf.cond(condition, run, lambda: tf.constant(False))
