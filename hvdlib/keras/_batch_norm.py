"""Batch normalisation over the joined batch of all ranks."""

from __future__ import annotations

from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib._core.runtime import active_runtime
from hvdlib._core.warnings import warn_caller
from hvdlib.keras._layer_ids import new_label
from hvdlib.keras._moments import joint_moments
from hvdlib.keras._options import check_process_set
from hvdlib.keras._version import backend_of, keras, keras_of, private

# A saved layer must load without hvdlib, and BatchNormalization refuses arguments that it does not
# know. An extra key beside an initializer's class name is ignored, and kept by every format.
_CARRIER, _MARK = "moving_mean_initializer", "synchronized_across"
_ALL = "all ranks"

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
        if "_label" not in vars(self):
            # Past __setattr__, which would track it as state.
            vars(self)["_label"] = new_label(self.name)  # type: ignore[attr-defined]

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()  # type: ignore[misc]
        return config | {_CARRIER: {**config[_CARRIER], _MARK: _scope(self.process_set)}}

    def _sum(self, tensor: Any) -> Any:
        label = vars(self)["_label"]
        return backend_of(keras_of(self)).sum_moments(tensor, self.process_set, label)

    @staticmethod
    def convert_sync_batchnorm(model: Any, process_set: ProcessSet = global_process_set) -> Any:
        """Synchronises the BatchNormalization layers of `model`, in place, and returns it.

        Call it before the model is compiled.
        """
        check_process_set(process_set)
        library = keras_of(model)
        if not isinstance(model, library.layers.Layer):
            raise ValueError(f"expected a Keras model or layer, not {model!r}")
        for layer in private(model, "_flatten_layers")():
            if type(layer) is library.layers.BatchNormalization:
                object.__setattr__(layer, "__class__", layer_class(library))
            if isinstance(layer, _Synchronized):
                layer._synchronize(process_set)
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
        return joint_moments(backend_of(keras_of(self)), inputs, mask, axes, False, self._sum)


class _ForTfKeras(_Synchronized):
    def _synchronize(self, process_set: ProcessSet) -> None:
        if getattr(self, "virtual_batch_size", None) is not None:
            raise ValueError("SyncBatchNormalization does not support virtual_batch_size")
        super()._synchronize(process_set)
        self.fused = False

    def call(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        # Where `training` is a tensor, the moments are computed whatever its value.
        vars(self)["_in_training"] = private(self, "_get_training_value")(training)
        try:
            return super().call(inputs, training=training, mask=mask)  # type: ignore[misc]
        finally:
            vars(self).pop("_in_training", None)

    def _moments(
        self, inputs: Any, reduction_axes: list[int], keep_dims: bool, mask: Any = None
    ) -> tuple[Any, Any]:
        backend = backend_of(keras_of(self))
        combine = partial(backend.only_if, vars(self).get("_in_training", True), self._sum)
        return joint_moments(backend, inputs, mask, reduction_axes, keep_dims, combine)


@cache
def layer_class(library: Any) -> Any:
    base = library.layers.BatchNormalization
    mixin: type = _ForTfKeras if library.__name__ == "tf_keras" else _ForKeras3
    private(base, "_moments", library)
    # Every format records a layer by the name and module of its class.
    attributes = {
        "__module__": f"{library.__name__}.layers".replace("tf_keras", "keras"),
        "__qualname__": "SyncBatchNormalization",
        "__doc__": """In training, the statistics are those of all ranks' inputs together.

        It takes BatchNormalization's arguments as keywords, and is saved as one. Every rank of
        `process_set` runs it forward and backward, if need be on an empty batch.
        """,
    }
    synchronized = type(base)(base.__name__, (mixin, base), attributes)
    _restore_marked_layers(base, synchronized)
    return synchronized


def _restore_marked_layers(base: Any, synchronized: Any) -> None:
    """Loading, cloning and copying all go through `from_config` of the class that was recorded."""
    original = base.from_config.__func__

    def from_config(cls: Any, config: dict[str, Any]) -> Any:
        carrier = config.get(_CARRIER)
        if isinstance(carrier, dict) and _MARK in carrier:
            cls = synchronized if cls is base else cls
            if issubclass(cls, _Synchronized):
                layer = original(cls, config)
                layer.process_set = _saved_set(carrier[_MARK], layer.name)
                return layer
        return original(cls, config)

    base.from_config = classmethod(from_config)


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
