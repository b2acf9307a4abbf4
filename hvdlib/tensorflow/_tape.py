"""A gradient tape whose gradients are reduced over the ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any

import tensorflow as tf

from hvdlib._core.compression import Compressor, NoCompression
from hvdlib._core.dispatch import Average, refuse_misplaced
from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib._core.reduce_options import ReduceOptions
from hvdlib.tensorflow import _gradient_origins
from hvdlib.tensorflow._gradients import reduce_gradients, source_id

# Each hears of every call of `gradient`: the local sources, all sources, and the process set.
gradient_observers: list[Callable[[list[Any], list[Any], ProcessSet], None]] = []


class DistributedGradientTape(tf.GradientTape):  # type: ignore[misc]
    """A gradient tape whose `gradient` method returns gradients reduced over the ranks.

    A rank outside `process_set`, or its only member, keeps its gradients as they are. `jacobian`
    and `batch_jacobian` are never reduced.

    Args:
        gradtape: The `tf.GradientTape` to wrap, before or after it has recorded.
        device_dense: Has no effect.
        device_sparse: Has no effect.
        compression: How gradients are sent. See `Compression`.
        sparse_as_dense: Converts `tf.IndexedSlices` to dense tensors before they are reduced.
        op: The reduction, as in `allreduce`.
        gradient_predivide_factor: Divides the gradients before the sum, and multiplies them after
            it. It needs `op=Average`.
        num_groups: Deprecated spelling of `groups`.
        groups: A count, or a list of lists of variables. Each group is one collective, so a graph
            can send one while it computes the others. None and 0 mean a single group.
        process_set: The ranks that share gradients.
        scale_local_gradients: Divides the gradients of local sources by the size of the process
            set. See `register_local_source`.

    Raises:
        ValueError: `gradtape` is not a tape, or is distributed already.

    Example::

        with tf.GradientTape() as tape:
            loss = compute_loss(batch)
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, variables)
    """

    def __init__(
        self,
        gradtape: tf.GradientTape,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Compressor = NoCompression,
        sparse_as_dense: bool = False,
        op: int = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: Any = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        # The base class is not initialised: all of its state is the wrapped tape's.
        if not isinstance(gradtape, tf.GradientTape):
            raise ValueError(f"gradtape must be a tf.GradientTape, not {type(gradtape)}")
        if isinstance(gradtape, DistributedGradientTape):
            raise ValueError("this tape is distributed already, and would reduce twice")
        refuse_misplaced(device_dense=device_dense, device_sparse=device_sparse)
        self._wrapped = gradtape
        self._local_sources: list[Any] = []  # and layers
        self._options = ReduceOptions.checked(
            source_id,
            op=op,
            compression=compression,
            sparse_as_dense=sparse_as_dense,
            gradient_predivide_factor=gradient_predivide_factor,
            num_groups=num_groups,
            groups=groups,
            process_set=process_set,
            scale_local_gradients=scale_local_gradients,
        )

    def register_local_source(self, source: Any) -> None:
        """Keeps the gradient of a variable, or those of a layer's weights, on this rank.

        Such a gradient is not reduced. It is divided by the size of the process set, unless
        `scale_local_gradients` is false.
        """
        self._local_sources.append(source)

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        *,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        """Returns the reduced gradients of `target`, in the structure of `sources`.

        The arguments are those of `tf.GradientTape.gradient`. Every rank must list its sources in
        the same order. Gradients are always matched by position, so `use_generic_names` has no
        effect.

        Raises:
            tf.errors.FailedPreconditionError: A gradient is None on only some ranks, or the ranks
                list their sources in different orders.
        """
        if isinstance(use_generic_names, str | tf.UnconnectedGradients):
            unconnected_gradients = use_generic_names  # as in tf.GradientTape.gradient
        flat, local_sources = tf.nest.flatten(sources), self._local()
        for observer in gradient_observers:
            observer(local_sources, flat, self._options.process_set)
        local = self._wrapped.gradient(target, sources, output_gradients, unconnected_gradients)
        is_keyed = isinstance(sources, Mapping) and len(flat) == len(sources)
        reduced = reduce_gradients(
            tf.nest.flatten(local), flat, self._options, local_sources, is_keyed=is_keyed
        )
        _gradient_origins.note_reduced(reduced, flat)
        return tf.nest.pack_sequence_as(local, reduced)

    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[list[tuple[Any, Any]], list[tuple[Any, Any]]]:
        """Like `gradient`, but returns the local sources apart from the others.

        Returns:
            Two lists of `(source, gradient)` pairs: the local sources, then the others.
        """
        flat = tf.nest.flatten(sources)
        pairs = list(zip(flat, self.gradient(target, flat, output_gradients), strict=True))
        local = set(map(_gradient_origins.identity, self._local()))
        return (
            [pair for pair in pairs if _gradient_origins.identity(pair[0]) in local],
            [pair for pair in pairs if _gradient_origins.identity(pair[0]) not in local],
        )

    def _local(self) -> list[Any]:
        # Read late, since a layer may be built while the tape records.
        groups = (getattr(each, "trainable_weights", [each]) for each in self._local_sources)
        return [source for group in groups for source in group]

    def __enter__(self) -> DistributedGradientTape:
        self._wrapped.__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._wrapped.__exit__(kind, error, traceback)

    def watch(self, tensor: Any) -> None:
        """Makes the wrapped tape record the operations on `tensor`."""
        self._wrapped.watch(tensor)

    def watched_variables(self) -> Any:
        """Returns the variables that the wrapped tape watches."""
        return self._wrapped.watched_variables()

    def stop_recording(self) -> Any:
        """Returns a context manager within which the wrapped tape records nothing."""
        return self._wrapped.stop_recording()

    def reset(self) -> None:
        """Discards what the wrapped tape has recorded."""
        self._wrapped.reset()

    def jacobian(self, *args: Any, **kwargs: Any) -> Any:
        """Returns this rank's own Jacobian. It is not reduced."""
        return self._wrapped.jacobian(*args, **kwargs)

    def batch_jacobian(self, *args: Any, **kwargs: Any) -> Any:
        """Returns this rank's own Jacobian for each example. It is not reduced."""
        return self._wrapped.batch_jacobian(*args, **kwargs)


def PartialDistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoCompression,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> DistributedGradientTape:
    """Returns a `DistributedGradientTape` that keeps some layers' gradients on this rank.

    `local_layers` is a layer or a list of layers, whose trainable weights become local sources.
    See `DistributedGradientTape` for the other arguments.
    """
    layers = local_layers if isinstance(local_layers, list | tuple) else [local_layers]
    if local_layers is not None and not all(hasattr(x, "trainable_weights") for x in layers):
        raise ValueError(f"local_layers must be a layer or a list of layers, not {local_layers!r}")
    tape = DistributedGradientTape(
        gradtape,
        device_dense,
        device_sparse,
        compression,
        sparse_as_dense,
        op,
        gradient_predivide_factor,
        num_groups,
        groups,
        process_set,
        scale_local_gradients,
    )
    for layer in [] if local_layers is None else layers:
        tape.register_local_source(layer)
    return tape
