"""`load_model`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from hvdlib._core.compression import Compressor, NoCompression
from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib._core.reduce_options import check_process_set
from hvdlib._core.warnings import warn_caller
from hvdlib.keras._batch_norm import loading_for
from hvdlib.keras._optimizer.saved_options import options_in_name
from hvdlib.keras._optimizer.wrapper import distribute_as_saved
from hvdlib.keras._optimizer_state import build, is_optimizer, unwrapped
from hvdlib.keras._version import is_tf_keras, keras


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Compressor = NoCompression,
    legacy_opts: bool = False,
    *,
    process_set: ProcessSet | None = None,
    **options: Any,
) -> Any:
    """Loads a model in order to go on training it on several ranks.

    The optimizer comes back distributed and with its state, from `.keras` files, `.h5` files and
    the folders of tf-keras. `SyncBatchNormalization` layers are synchronised again.

    The saved `op`, `backward_passes_per_step`, `average_aggregated_gradients` and
    `scale_local_gradients` are restored unless you give them. The other options, such as
    `compression` and `groups`, have their defaults unless you give them. Gradients of an
    unfinished accumulation are not saved, so accumulation starts anew.

    If the optimizer had local variables, register them again. Otherwise the first step raises
    `ValueError`.

    Args:
        filepath: The saved model.
        custom_optimizers: Optimizer classes of your own that the file may name.
        custom_objects: As in `keras.models.load_model`.
        compression: As in `DistributedOptimizer`.
        legacy_opts: Has no effect, because the file says which kind of optimizer it holds.
        process_set: The ranks over which the optimizer and the synchronised layers reduce.
        **options: Other keywords of `DistributedOptimizer`.

    Raises:
        ValueError: The saved optimizer had a process set, and `process_set` is not given.
    """
    is_set_given = process_set is not None
    process_set = global_process_set if process_set is None else process_set
    check_process_set(process_set)
    objects: dict[str, Any] = {cls.__name__: cls for cls in custom_optimizers or ()}
    objects |= custom_objects or {}
    token = loading_for.set(process_set)
    try:
        model = keras.models.load_model(filepath, custom_objects=objects)
    finally:
        loading_for.reset(token)
    if not is_optimizer(getattr(model, "optimizer", None)):
        warn_caller(f"{filepath} holds no optimizer; compile the model with a DistributedOptimizer")
        return model
    saved = options_in_name(str(unwrapped(model.optimizer).get_config().get("name")))
    if saved.has_process_set and not is_set_given:
        raise ValueError(
            f"the optimizer in {filepath} reduced over a process set; give load_model its "
            "process_set, which may be global_process_set"
        )
    if not is_tf_keras(model) and str(filepath).endswith((".h5", ".hdf5")):
        with keras.utils.custom_object_scope(objects):
            _restore_from_hdf5(model, filepath)
    elif is_tf_keras(model) and _is_folder(filepath):
        _restore_from_saved_model(model, filepath)
    distribute_as_saved(
        model.optimizer, saved, compression=compression, process_set=process_set, **options
    )
    if not is_tf_keras(model) and keras.backend.backend() == "tensorflow":
        # The file records what "auto" came to on the machine that wrote it.
        model.jit_compile = False
    return model


def _is_folder(path: Any) -> bool:
    """On any file system that tf-keras can read."""
    import tensorflow as tf

    return bool(tf.io.gfile.isdir(path))


def _restore_from_saved_model(model: Any, folder: Any) -> None:
    """tf-keras gives the model a new optimizer, although the folder holds the state of the old."""
    build(model.optimizer, model.trainable_weights)
    model.load_weights(folder).expect_partial()


def _restore_from_hdf5(model: Any, filepath: Any) -> None:
    """Keras 3 builds the optimizer of an HDF5 file for no variables, so that it cannot train."""
    import h5py

    model.compile_from_config(model.get_compile_config())
    with h5py.File(filepath, "r") as file:
        group = file.get("optimizer_weights")
        saved = [group[name][()] for name in group.attrs["weight_names"]] if group else []
    variables = model.optimizer.variables
    # An optimizer that was saved before its first step has its counter and rate, and no slots.
    if any(tuple(v.shape) != value.shape for v, value in zip(variables, saved, strict=False)):
        warn_caller(f"the optimizer state in {filepath} does not fit the model, and is not loaded")
        return
    for variable, value in zip(variables, saved, strict=False):
        variable.assign(value)
