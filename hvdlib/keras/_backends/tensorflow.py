"""The `Backend` of Keras on TensorFlow, and of tf-keras.

It has a few more functions, for code that runs only on TensorFlow.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import hvdlib.tensorflow as collectives
from hvdlib._core.arrays import Array
from hvdlib._core.compression import NoCompression
from hvdlib._core.dispatch import Sum
from hvdlib._core.process_set import ProcessSet, global_process_set, usable
from hvdlib._core.reduce_options import GradientOrigin, ReduceOptions
from hvdlib._errors import MismatchError
from hvdlib.keras import _layer_state, _patches
from hvdlib.keras._backends import tensorflow_graphs
from hvdlib.keras._backends.tensorflow_replica import TensorFlowReplica
from hvdlib.keras._layer_ids import LayerId
from hvdlib.keras._optimizer_state import build
from hvdlib.keras._variables import (
    backend_variable,
    declare_local,
    declare_shared_within,
    variable_name,
)
from hvdlib.keras._version import is_tf_keras, keras_of
from hvdlib.tensorflow import _collectives, _gradient_origins, _tape
from hvdlib.tensorflow._gradients import reduce_by_origin
from hvdlib.tensorflow._ops import dispatch, reductions
from hvdlib.tensorflow._ops.schema import Query
from hvdlib.tensorflow._patches import new_variable, read_handle

Compression = collectives.Compression
pin_device = collectives.pin_device
take_origins = _gradient_origins.take_origins
note_reduced = _gradient_origins.note_reduced
new_event = tensorflow_graphs.Event
retrace_everything = tensorflow_graphs.retrace_everything
retrace_updates = tensorflow_graphs.retrace_updates

# Ranks that differ in which gradients they have get an error that shows this name, and the shapes.
_NAME = "gradients (None as shape [0])"

float64 = tf.float64
cast = tf.cast
stop_gradient = tf.stop_gradient
flatten = tf.nest.flatten
squeeze = tf.squeeze
stack = tf.stack
reduce_sum = tf.reduce_sum


def to_bool(tensor: Any) -> tf.Tensor:
    return tf.cast(tensor, tf.bool)


def where(condition: tf.Tensor, chosen: Any, otherwise: Any) -> tf.Tensor:
    """One of the two may be a number."""
    dtype = (chosen if tf.is_tensor(chosen) else otherwise).dtype
    return tf.where(condition, tf.cast(chosen, dtype), tf.cast(otherwise, dtype))


def broadcast_like(tensor: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    return tf.broadcast_to(tensor, tf.shape(other))


def count_elements(tensor: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
    return tf.cast(tf.reduce_prod(tf.gather(tf.shape(tensor, tf.int64), axes)), tf.float64)


def only_if(condition: Any, function: Callable[[tf.Tensor], tf.Tensor], tensor: tf.Tensor) -> Any:
    if not tf.is_symbolic_tensor(condition):
        return function(tensor) if condition else tensor
    return tf.cond(condition, lambda: function(tensor), lambda: tensor)


def sum_over_ranks(tensor: tf.Tensor, process_set: ProcessSet, name: str) -> tf.Tensor:
    """Differentiable. A rank outside the set keeps its own."""
    how = (None, Sum, 1.0, 1.0)
    return reductions.allreduce([tensor], how, NoCompression, name, False, process_set, True)[0]


def sum_moments(tensor: tf.Tensor, process_set: ProcessSet, layer: LayerId) -> tf.Tensor:
    if dispatch.is_saving():
        return tensor
    if not tf.executing_eagerly():
        # The node of a gradient is matched by that of its forward pass.
        return _sum_with_id(tensor, process_set, layer)

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def differentiable_sum(own: tf.Tensor) -> Any:
        def backward(incoming: tf.Tensor) -> tf.Tensor:
            return sum_moments(incoming, process_set, layer.backward())

        return _sum_with_id(own, process_set, layer), backward

    return differentiable_sum(tensor)


def _sum_with_id(tensor: tf.Tensor, process_set: ProcessSet, layer: LayerId) -> tf.Tensor:
    header = np.array(layer.header())
    message = tf.concat([tf.reshape(tensor, [-1]), header], 0)
    summed, sums = tf.split(sum_over_ranks(message, process_set, "moments"), [-1, len(header)])
    differs = layer.differ(header, sums.numpy() if tf.executing_eagerly() else sums)
    assertion = _refuse_if(differs, layer.error_message(), process_set)
    # A function runs it in any case. Waiting for it would order layers that need no order.
    with tf.control_dependencies(assertion if in_v1_graph() else []):
        return tf.reshape(summed, tf.shape(tensor))


def _refuse_if(condition: Any, message: str, process_set: ProcessSet) -> list[tf.Operation]:
    """`condition` is the same on all ranks. In a graph, the result holds the node that raises."""
    if not tf.executing_eagerly():
        return [tf.raw_ops.Assert(condition=~condition, data=[message])]
    if condition:
        raise MismatchError(message, usable(process_set).ranks)
    return []


def has_rows(output: Any) -> bool:
    return tf.is_tensor(output) and bool(output.shape.rank)


def _rows(batch: Any) -> tf.Tensor:
    rows = batch.nrows() if isinstance(batch, tf.RaggedTensor) else tf.shape(batch)[0]
    return tf.cast(rows, tf.float64)


def valid_entries(values: Any, mask: Any) -> Any:
    return tf.ones_like(values) if mask is None and isinstance(values, tf.RaggedTensor) else mask


def weigh_gradient(loss: tf.Tensor, batch: Any, process_set: ProcessSet) -> tf.Tensor:
    return _scale_gradient(loss, _relative_ratio(_rows(batch), 1.0, process_set, "batch size"))


def weigh_by_entries(loss: tf.Tensor, mask: Any, process_set: ProcessSet, name: str) -> tf.Tensor:
    entries = tf.reduce_sum(tf.cast(mask, tf.float64))
    return _scale_gradient(loss, _relative_ratio(entries, _rows(mask), process_set, name))


def _relative_ratio(count: tf.Tensor, per: Any, process_set: ProcessSet, name: str) -> tf.Tensor:
    """This rank's `count / per`, over the same ratio of the ranks' sums."""
    counts, pers = tf.unstack(sum_over_ranks(tf.stack([count, per]), process_set, name), 2)
    return tf.math.divide_no_nan(count * pers, counts * per)


def _scale_gradient(loss: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    fixed, weight = tf.stop_gradient(loss), tf.cast(weight, loss.dtype)
    return tf.where(tf.equal(weight, 1), loss, fixed + (loss - fixed) * weight)


def run_collective(function: str, value: Any, **arguments: Any) -> Any:
    result = getattr(collectives, function)(backend_variable(value), **arguments)
    is_fed = tf.is_symbolic_tensor(value)
    return run_in_session(result) if in_v1_graph() and not is_fed and not is_tracing() else result


def outside_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def is_tracing() -> bool:
    return bool(tf.inside_function())


def in_v1_graph() -> bool:
    return not tf.compat.v1.executing_eagerly_outside_functions()


def run_in_session(fetches: Any, feeds: dict[tf.Tensor, Any] | None = None) -> Any:
    session = tf.compat.v1.get_default_session()
    if session is None and (library := sys.modules.get("tf_keras")):
        session = _patches.keras_session(library)
    if session is None:
        raise RuntimeError("in a v1 graph, call this within `with session.as_default():`")
    return session.run(fetches, feeds)


def broadcast_global_variables(root_rank: int) -> None:
    run_in_session(collectives.broadcast_global_variables(root_rank))


def reduce(
    gradients: list[Any],
    variables: list[Any],
    origins: list[GradientOrigin],
    options: ReduceOptions,
) -> list[Any]:
    tensors = [g if g is None or tf.is_tensor(g) else tf.convert_to_tensor(g) for g in gradients]
    results = reduce_by_origin(tensors, variables, origins, options, _NAME)
    doubtful = [
        (own, result)
        for own, result, origin in zip(tensors, results, origins, strict=True)
        if own is not None and origin is GradientOrigin.PROBABLY_REDUCED
    ]
    if options.op != Sum or not doubtful or dispatch.is_saving():
        return results
    with tf.control_dependencies(_refuse_unreduced(doubtful, options.process_set)):
        return [_identity(result) for result in results]


def _refuse_unreduced(pairs: list[tuple[Any, Any]], process_set: ProcessSet) -> list[tf.Operation]:
    """Takes gradients and their averages. A gradient that was reduced already equals its own."""
    differs = []
    for pair in pairs:
        own, average = (tf.cast(tf.convert_to_tensor(each), tf.float32) for each in pair)
        gap, scale = tf.reduce_max(tf.abs(own - average)), tf.reduce_max(tf.abs(average))
        differs.append(gap > _rounding(pair[0].dtype) * tf.abs(scale))
    count = sum_over_ranks(tf.cast(tf.reduce_any(differs), tf.int32), process_set, "unreduced")
    message = (
        "ranks disagree about a gradient that was taken for a distributed tape's, so with op=Sum "
        "it is unknown which part of it has yet to be summed. Apply the tape's gradients before "
        "any others of the same variable, and add no rank's own terms to them"
    )
    return _refuse_if(count > 0, message, process_set)


def _rounding(dtype: tf.DType) -> float:
    return 2.0**-5 if dtype.size < 4 else 1e-4


def _identity(gradient: Any) -> Any:
    return None if gradient is None else tf.identity(gradient)


def divide_by_size(gradient: Any, process_set: ProcessSet) -> Any:
    return reductions.divided(gradient, dispatch.query(Query.PEERS, dispatch.ranks_of(process_set)))


def spread_overflow(gradient: Any, others: list[Any], process_set: ProcessSet) -> tf.Tensor:
    values = [g.values if isinstance(g, tf.IndexedSlices) else g for g in (gradient, *others)]
    is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(value)) for value in values])
    zero_or_nan = sum_over_ranks(tf.where(is_finite, 0.0, np.nan), process_set, "overflow")
    if isinstance(gradient, tf.IndexedSlices):
        poisoned = gradient.values + tf.cast(zero_or_nan, gradient.dtype)
        return tf.IndexedSlices(poisoned, gradient.indices, gradient.dense_shape)
    return gradient + tf.cast(zero_or_nan, gradient.dtype)


def read(variable: Any) -> Array:
    if _in_keras_session():
        return np.asarray(sys.modules["tf_keras"].backend.get_value(variable))
    return np.asarray(
        run_in_session(backend_variable(variable)) if in_v1_graph() else variable.numpy()
    )


def write(variable: Any, value: Any) -> None:
    if _in_keras_session():
        # Unlike an assignment, it does not add nodes at each call.
        sys.modules["tf_keras"].backend.set_value(variable, value)
    elif in_v1_graph():
        run_in_session(backend_variable(variable).assign(value))
    else:
        backend_variable(variable).assign(value, read_value=False)


def _in_keras_session() -> bool:
    return in_v1_graph() and "tf_keras" in sys.modules


new_replica = functools.partial(TensorFlowReplica, read=read, write=write)


def get_number(variable: Any) -> float:
    if tf.executing_eagerly():
        held = backend_variable(variable)
        return float(read_handle(held.handle, held.dtype))
    return float(read(variable))


set_number = write


def scaler(variables: list[Any]) -> Callable[[float], Any]:
    def scale(factor: tf.Tensor) -> tf.Tensor:
        updates = [
            variable.assign(variable * tf.cast(factor, variable.dtype), read_value=False)
            for variable in map(backend_variable, variables)
        ]
        with tf.control_dependencies([op for op in updates if op is not None]):
            return tf.identity(factor)

    if in_v1_graph():
        fed = tf.compat.v1.placeholder(tf.float32, [])
        done = scale(fed)
        return lambda factor: run_in_session(done, {fed: factor})
    traced: Callable[[float], Any] = tf.function(scale, [tf.TensorSpec([])], autograph=False)
    return traced


def trace_step(model: Any, batches: Any) -> None:
    """Creates the variables that the first step would, without taking it."""
    if is_tf_keras(model):
        model.train_function.get_concrete_function(batches)
    else:
        step = tf.autograph.experimental.do_not_convert(lambda batch: model.train_step(batch))
        tf.function(step).get_concrete_function(
            _patches.private(batches, "element_spec", keras_of(model))
        )


class AccumulationWindow:
    def __init__(self, optimizer: Any, gradients: list[Any], variables: list[Any]) -> None:
        self._names = list(map(variable_name, variables))
        with tf.init_scope():
            # Not every optimizer can create its variables inside a conditional.
            build(optimizer, variables)
            self._count = new_variable(0, trainable=False, dtype=tf.int64, name="passes")
            self._sums = {
                index: _zeros_like(backend_variable(variables[index]))
                for index, gradient in enumerate(gradients)
                if gradient is not None
            }
            self.variables = [self._count, *self._sums.values()]
            if in_v1_graph() and is_tf_keras(optimizer):
                for variable in self.variables:
                    _patches.initialise_in_session(keras_of(optimizer), variable)

    def clear(self) -> None:
        for variable in self.variables:
            write(variable, np.zeros(variable.shape, variable.dtype.as_numpy_dtype))

    def add(
        self, gradients: list[Any], options: ReduceOptions, update: Callable[..., Any]
    ) -> tf.Tensor:
        for index, gradient in enumerate(gradients):
            if (gradient is not None) != (index in self._sums):
                raise ValueError(
                    f"the gradient of {self._names[index]} is None in some passes only, which "
                    "backward_passes_per_step cannot serve; pass zeros in place of None"
                )
        passes = options.backward_passes_per_step

        def finish() -> tf.Tensor:
            sums = {index: held.read_value() for index, held in self._sums.items()}
            if options.average_aggregated_gradients:
                sums = {index: value / passes for index, value in sums.items()}
            done = update([sums.get(index) for index in range(len(gradients))])
            # These dependencies are for v1 graphs, which run only what is asked for.
            with tf.control_dependencies([done] if in_v1_graph() and done is not None else []):
                cleared = [v.assign(tf.zeros_like(v), read_value=False) for v in self.variables]
            with tf.control_dependencies([op for op in cleared if op is not None]):
                return tf.constant(True)

        added = [
            held.assign_add(
                tf.cast(tf.convert_to_tensor(gradients[i]), held.dtype), read_value=False
            )
            for i, held in self._sums.items()
        ]
        with tf.control_dependencies([op for op in added if op is not None]):
            is_last = tf.equal(self._count.assign_add(1), passes)
        return tf.cond(is_last, finish, lambda: tf.constant(False))


new_window = AccumulationWindow


def _zeros_like(variable: tf.Variable) -> tf.Variable:
    with tf.device(variable.device):
        return new_variable(tf.zeros(variable.shape, variable.dtype), False, name="accumulated")


def _on_tape_gradient(local: list[Any], sources: list[Any], process_set: ProcessSet) -> None:
    """The replica check must not expect what a tape has not reduced to be equal."""
    for source in local:
        declare_local(source)
    if process_set is not global_process_set:
        declare_shared_within(process_set, sources)


def _on_broadcast(variables: list[Any], process_set: ProcessSet) -> None:
    def refresh_layers(count: int, in_loop: bool) -> None:
        _layer_state.after_broadcast(sys.modules[__name__], variables, process_set)

    if _layer_state.owners_of(variables):
        new_event(refresh_layers).happen()


# A program may mix Keras with calls of hvdlib.tensorflow, which knows nothing of Keras.
_tape.gradient_observers.append(_on_tape_gradient)
_collectives.broadcast_observers.append(_on_broadcast)
_collectives.join_observers.append(tensorflow_graphs.JOIN.happen)  # The core counts eager ones.
