"""Batch normalisation over the joined batch of all ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib._core.reduce_options import check_process_set
from hvdlib._core.runtime import active_runtime
from hvdlib._core.warnings import warn_caller
from hvdlib.keras import _patches
from hvdlib.keras._backends.protocol import TensorOps
from hvdlib.keras._backends.selection import backend_of
from hvdlib.keras._layer_ids import new_layer_id
from hvdlib.keras._version import keras, keras_of

# A saved layer must load without hvdlib, and BatchNormalization refuses arguments that it does not
# know. An extra key beside an initializer's class name is ignored, and kept by every format.
_MARKED_ARGUMENT, _MARK = "moving_mean_initializer", "synchronized_across"
_ALL = "all ranks"
_ID = "_label"  # the attribute with the LayerId, as stored pickles name it

_LAYER_DOC = """Batch normalisation whose training statistics span the batches of all ranks.

In training, its outputs, gradients and moving statistics are those of `BatchNormalization` on the
ranks' batches joined together. That holds for unequal and empty batches, masks, mixed precision and
inputs with a large mean. The ranks combine their moments in float64, in one allreduce forward and
one backward. Inputs of float64 take a second one forward.

Every rank of the process set must run the layer forward and backward, if need be on an empty batch.
Inference and a frozen layer never communicate. The layer is saved as a `BatchNormalization`.

Ranks that are in different layers get `MismatchError`, or `InvalidArgumentError` from a graph.
Layers are told apart by name. If the ranks have not built the same synchronised layers, a final
number as in `_3` is disregarded, so give such layers names that differ in another way.

Args:
    fused: Must be False.
    process_set: The ranks that share statistics.
    **kwargs: The keywords of `BatchNormalization`.
"""

# The process set that was given to `load_model`.
loading_for = ContextVar("loading_for", default=global_process_set)


class _Synchronized:
    """What the layers for Keras 3 and for tf-keras share."""

    def __init__(
        self, fused: bool = False, *, process_set: ProcessSet = global_process_set, **kwargs: Any
    ) -> None:
        if fused is None or fused:
            raise ValueError(f"SyncBatchNormalization takes fused=False only, not {fused!r}")
        check_process_set(process_set)
        if kwargs.get("name") is None:
            kwargs["name"] = _default_name(keras_of(self))
        super().__init__(**kwargs)
        self._synchronize(process_set)

    def _synchronize(self, process_set: ProcessSet) -> None:
        self.process_set = process_set
        if _ID not in vars(self):
            # Past __setattr__, which would track it as state.
            vars(self)[_ID] = new_layer_id(self.name)  # type: ignore[attr-defined]

    def get_config(self) -> dict[str, Any]:
        """Returns a config that plain `BatchNormalization` can load too."""
        config: dict[str, Any] = super().get_config()  # type: ignore[misc]
        return config | {
            _MARKED_ARGUMENT: {**config[_MARKED_ARGUMENT], _MARK: _scope(self.process_set)}
        }

    def _sum(self, tensor: Any) -> Any:
        return backend_of(keras_of(self)).sum_moments(tensor, self.process_set, vars(self)[_ID])

    @staticmethod
    def convert_sync_batchnorm(model: Any, process_set: ProcessSet = global_process_set) -> Any:
        """Synchronises the `BatchNormalization` layers of `model` in place, and returns it.

        Call it before `compile`. A subclass of `BatchNormalization` is left as it is, with a
        warning.
        """
        check_process_set(process_set)
        library = keras_of(model)
        if not isinstance(model, library.layers.Layer):
            raise ValueError(f"expected a Keras model or layer, not {model!r}")
        for layer in _patches.layers_of(model):
            if type(layer) is library.layers.BatchNormalization:
                object.__setattr__(layer, "__class__", layer_class(library))
            if isinstance(layer, _Synchronized):
                converted: _Synchronized = layer
                converted._synchronize(process_set)
            elif isinstance(layer, library.layers.BatchNormalization):
                warn_caller(f"{layer.name} is a {type(layer).__name__}, and is not converted")
        return model


def _default_name(library: Any) -> str:
    number = library.backend.get_uid("sync_batch_normalization") - 1
    return "sync_batch_normalization" + (f"_{number}" if number else "")


class _ForKeras3(_Synchronized):
    def _synchronize(self, process_set: ProcessSet) -> None:
        super()._synchronize(process_set)
        self.supports_jit = keras_of(self).backend.backend() == "torch"

    def _moments(self, inputs: Any, mask: Any) -> tuple[Any, Any]:
        rank, channels = len(inputs.shape), self.axis  # type: ignore[attr-defined]
        axes = [axis for axis in range(rank) if axis != channels % rank]
        return _joint_moments(backend_of(keras_of(self)), inputs, mask, axes, False, self._sum)


class _ForTfKeras(_Synchronized):
    def _synchronize(self, process_set: ProcessSet) -> None:
        if getattr(self, "virtual_batch_size", None) is not None:
            raise ValueError("SyncBatchNormalization does not support virtual_batch_size")
        super()._synchronize(process_set)
        self.fused = False

    def call(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        # Where `training` is a tensor, the moments are computed whatever its value.
        vars(self)["_in_training"] = _patches.training_value(self, training)
        try:
            return super().call(inputs, training=training, mask=mask)  # type: ignore[misc]
        finally:
            vars(self).pop("_in_training", None)

    def _moments(
        self, inputs: Any, reduction_axes: list[int], keep_dims: bool, mask: Any = None
    ) -> tuple[Any, Any]:
        from hvdlib.keras._backends import tensorflow as backend

        combine = partial(backend.only_if, vars(self).get("_in_training", True), self._sum)
        return _joint_moments(backend, inputs, mask, reduction_axes, keep_dims, combine)


def _joint_moments(
    ops: TensorOps,
    inputs: Any,
    mask: Any,
    axes: Sequence[int],
    keepdims: bool,
    sum_over_ranks: Callable[[Any], Any],
) -> tuple[Any, Any]:
    """The mean and variance of the joined batch, which are zero if no rank has an element.

    Moments about zero cancel when the mean is large. So each rank takes its own about a *pivot*,
    its own mean, in the input's precision. It then moves them to an *origin* that all ranks share,
    in float64, where there are digits to spare. For float32 inputs zero will do as the origin;
    float64 inputs need the joint mean, and so a second allreduce. The result depends on neither
    point, so they need no gradient. `mask`, if not None, lacks the last axis.
    """
    keep = None if mask is None else ops.broadcast_like(ops.to_bool(mask)[..., None], inputs)

    def masked(values: Any) -> Any:
        return values if keep is None else ops.where(keep, values, 0.0)

    def wide_sum(values: Any) -> Any:
        return ops.cast(ops.reduce_sum(values, axes, True), ops.float64)

    rough_sum = wide_sum(masked(ops.stop_gradient(inputs)))
    if keep is None:
        count = ops.broadcast_like(ops.count_elements(inputs, axes), rough_sum)
    else:
        count = wide_sum(ops.cast(keep, ops.float64))
    pivot = ops.cast(rough_sum / _at_least_one(ops, count), inputs.dtype)
    centred = masked(inputs - pivot)
    first, second = wide_sum(centred), wide_sum(centred * centred)

    origin: Any = 0.0
    if inputs.dtype == ops.float64:
        rough = sum_over_ranks(ops.stack([count, rough_sum]))
        origin = ops.stop_gradient(rough[1] / _at_least_one(ops, rough[0]))
    shift = ops.cast(pivot, ops.float64) - origin
    moved = [count, first + count * shift, second + (2 * first + count * shift) * shift]
    joint = sum_over_ranks(ops.stack(moved))

    divisor = _at_least_one(ops, ops.stop_gradient(joint[0]))
    offset = joint[1] / divisor
    variance = joint[2] / divisor - offset * offset
    moments = origin + offset, ops.where(variance < 0, 0.0, variance)
    mean, variance = (ops.cast(moment, inputs.dtype) for moment in moments)
    if keepdims:
        return mean, variance
    return ops.squeeze(mean, axes), ops.squeeze(variance, axes)


def _at_least_one(ops: TensorOps, count: Any) -> Any:
    return ops.where(count < 1, 1.0, count)


@cache
def layer_class(library: Any) -> Any:
    base = library.layers.BatchNormalization
    mixin: type = _ForTfKeras if library.__name__ == "tf_keras" else _ForKeras3
    _patches.require_moments(library)
    # Every format records a layer by the name and module of its class.
    attributes = {
        "__module__": f"{library.__name__}.layers".replace("tf_keras", "keras"),
        "__qualname__": "SyncBatchNormalization",
        "__doc__": _LAYER_DOC,
    }
    synchronized = type(base)(base.__name__, (mixin, base), attributes)
    _patches.patch_from_config(base, partial(_from_config, base, synchronized))
    return synchronized


def _from_config(
    base: Any, synchronized: Any, plain: Callable[..., Any], cls: Any, config: dict[str, Any]
) -> Any:
    """A config names the base class. One that has the mark gives a synchronised layer again."""
    marked = config.get(_MARKED_ARGUMENT)
    if isinstance(marked, dict) and _MARK in marked:
        cls = synchronized if cls is base else cls
        if issubclass(cls, _Synchronized):
            layer = plain(cls, config)
            layer.process_set = _saved_set(marked[_MARK], layer.name)
            return layer
    return plain(cls, config)


def _saved_set(saved: str, name: str) -> ProcessSet:
    if saved == _ALL or loading_for.get() is not global_process_set:
        return loading_for.get()
    registered = runtime.process_sets.values() if (runtime := active_runtime()) else ()
    found = next((each for each in registered if _scope(each) == saved), global_process_set)
    if found is global_process_set or not found.included():
        now = "is over all ranks" if found is global_process_set else "this rank normalises alone"
        warn_caller(
            f"{name} was synchronised over {saved}, and now {now}; pass process_set to "
            "load_model or convert_sync_batchnorm"
        )
    return found


def _scope(process_set: ProcessSet) -> str:
    return _ALL if process_set is global_process_set else f"ranks {process_set.ranks}"


SyncBatchNormalization: Any = layer_class(keras)
