"""`DistributedOptimizer` and `PartialDistributedOptimizer`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from hvdlib._core.compression import Compressor, NoCompression
from hvdlib._core.dispatch import Average, Sum, refuse_misplaced
from hvdlib._core.lifecycle import is_initialized
from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib._core.reduce_options import ReduceOptions
from hvdlib.keras import _patches
from hvdlib.keras._backends.selection import backend_of
from hvdlib.keras._optimizer.fit_check import watch_fits
from hvdlib.keras._optimizer.loss_weights import weigh_losses
from hvdlib.keras._optimizer.saved_options import SavedOptions, options_in_memory, plain_name
from hvdlib.keras._optimizer.step import Distribution, attach, distribution_of
from hvdlib.keras._optimizer_state import is_legacy, is_optimizer, unwrapped, with_inner
from hvdlib.keras._signatures import or_positionally
from hvdlib.keras._variables import as_list, identity, is_layer, is_variable
from hvdlib.keras._version import keras, keras_of

T = TypeVar("T")


def _variable_id(variable: Any) -> int | None:
    return identity(variable) if is_variable(variable) else None


def _are_groups(ninth: Any, tenth: Any = False) -> bool:
    return ninth == 0 or not isinstance(tenth, bool)


@or_positionally(8, ["num_groups", "groups"], _are_groups)
def DistributedOptimizer(
    optimizer: T,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoCompression,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> T:
    """Makes a Keras optimizer reduce gradients over the ranks before it applies them.

    It changes `optimizer` and returns it, so the class, the state and any schedule are kept. The
    optimizer gains the method `register_local_var(var)`, which keeps the gradient of a variable,
    or those of a layer, on this rank. `from_config` of its config gives a distributed optimizer
    with the same options, which this function may replace.

    Gradients from a `DistributedGradientTape`, or from `compute_gradients`, `get_gradients` or
    `aggregate_gradients` of tf-keras, are not reduced again. If hvdlib cannot trace a gradient
    back to those, as after clipping in eager mode, it averages the gradient over the ranks. That
    leaves a reduced gradient as it is. With `op=Sum` it is an error if such a gradient differs
    between the ranks, because it is then unknown which part has been summed.

    The number of ranks is read when a step runs, so a traced model stays right after `init` at
    another size. A `tf.function` that was traced before this call is traced again. A concrete
    function or a v1 graph cannot be, and raises `ValueError`.

    Args:
        optimizer: An optimizer of Keras 3 or tf-keras.
        name: Has no effect.
        device_dense: Has no effect.
        device_sparse: Has no effect.
        compression: How gradients are sent. `Compression.fp16` sends 16 bits.
        sparse_as_dense: Reduces `tf.IndexedSlices` as dense tensors. That always happens on the
            torch backend, and when gradients are accumulated.
        gradient_predivide_factor: Divides the gradients before the sum, and multiplies them after
            it. It needs `op=Average`.
        op: `Average` or `Sum`.
        backward_passes_per_step: Adds up this many gradients on each rank, then reduces and
            applies them once. `iterations` counts the updates. The passes count equally, as with
            Keras's `gradient_accumulation_steps`.
        average_aggregated_gradients: Divides that sum by the number of passes.
        num_groups: Deprecated spelling of `groups`.
        groups: A count, or a list of lists of variables. On TensorFlow each group is one
            collective, and the default is one group. On torch it has no effect.
        process_set: The ranks that share gradients. The others train by themselves.
        scale_local_gradients: Divides the gradients of local variables by the size of the
            process set.

    Raises:
        ValueError: `optimizer` is not a Keras optimizer, or is distributed already.
    """
    if not is_optimizer(optimizer):
        raise ValueError(f"expected an instance of a Keras optimizer, not {optimizer!r}")
    inherited = distribution_of(unwrapped(optimizer))
    if any(map(distribution_of, with_inner(optimizer))) and not (
        inherited and inherited.is_inherited
    ):
        raise ValueError(
            "this optimizer is already distributed, or holds one that is; for one from "
            "load_model, give the options to load_model"
        )
    refuse_misplaced(name=name, device_dense=device_dense, device_sparse=device_sparse)
    backend_of(keras_of(optimizer))
    options = ReduceOptions.checked(
        _variable_id,
        op=op,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        num_groups=num_groups,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
    )
    if options.op not in (Average, Sum):
        raise ValueError(f"a Keras optimizer takes op=Average or op=Sum, not {op!r}")
    distribution = Distribution(unwrapped(optimizer), options)
    attach(unwrapped(optimizer), distribution)
    distribution.retrace("its optimizer was made distributed")
    for patch in (watch_fits, weigh_losses, _distribute_copies):
        patch(keras_of(optimizer))
    vars(optimizer)["register_local_var"] = distribution.register_local_var
    return optimizer


def distribute_as_saved(optimizer: Any, saved: SavedOptions, **options: Any) -> Distribution:
    inner = unwrapped(optimizer)
    _patches.rename_optimizer(inner, is_legacy(inner), plain_name)
    DistributedOptimizer(optimizer, **saved.options | options)
    distribution = distribution_of(inner)
    assert distribution is not None
    distribution.expects_local_variables = saved.has_local_variables
    return distribution


@functools.cache
def _distribute_copies(library: Any) -> None:
    """As in Horovod, `from_config` of a distributed optimizer's config gives a distributed one."""
    bases = [library.optimizers.Optimizer]
    if library.__name__ == "tf_keras":
        bases.append(library.optimizers.legacy.Optimizer)
    for base in bases:
        _patches.patch_from_config(base, _from_config)


def _from_config(plain: Any, cls: Any, config: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    saved = options_in_memory(config.get("name"))
    optimizer = plain(cls, config, *args, **kwargs)
    if saved is not None:
        distribute_as_saved(optimizer, saved).is_inherited = True
    return optimizer


def PartialDistributedOptimizer(
    optimizer: T,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoCompression,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> T:
    """Like `DistributedOptimizer`, but keeps the gradients of `local_layers` on this rank.

    `local_layers` is a layer or a list of layers. They need not be built yet.
    """
    refuse_misplaced(name=name, device_dense=device_dense, device_sparse=device_sparse)
    layers = as_list(local_layers)
    if not all(map(is_layer, layers)):
        raise ValueError(f"local_layers must be a layer or a list of layers, not {local_layers!r}")
    distributed: Any = DistributedOptimizer(
        optimizer,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    for layer in layers:
        distributed.register_local_var(layer)
    return optimizer


def overrule_auto_jit_compile() -> None:
    """Keeps `jit_compile="auto"` from choosing XLA, which cannot compile collectives.

    Keras chooses it whenever a GPU is visible. Whether a step communicates is not known by then: a
    model may be given further optimizers after `compile()`, or reduce in its own `train_step`. So
    the choice is overruled for every model compiled in an initialised job.
    """
    if keras.__name__ == "keras" and keras.backend.backend() == "tensorflow":
        _patches.patch_auto_jit_compile(keras, _chooses_xla)


def _chooses_xla(plain: Callable[[Any], bool], model: Any) -> bool:
    optimizers = with_inner(getattr(model, "optimizer", None))
    return not (is_initialized() or any(map(distribution_of, optimizers))) and plain(model)
