"""`DistributedOptimizer` and `PartialDistributedOptimizer`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from hvdlib._core.compression import Compressor, NoCompression
from hvdlib._core.dispatch import Average, refuse_misplaced
from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib._core.warnings import warn_caller
from hvdlib.keras._hooks import attach
from hvdlib.keras._optimizer.fit_check import watch_fits
from hvdlib.keras._optimizer.loss_weights import weigh_losses
from hvdlib.keras._optimizer.saved_options import Record, plain_name, record_in_memory
from hvdlib.keras._optimizer.step import Distribution, distribution_of
from hvdlib.keras._optimizer_kinds import family, is_legacy, is_optimizer, unwrapped
from hvdlib.keras._options import Options
from hvdlib.keras._signatures import or_positionally
from hvdlib.keras._variables import as_list, is_layer
from hvdlib.keras._version import backend_of, keras_of

T = TypeVar("T")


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
    """Makes `optimizer` reduce gradients over `process_set` before it applies them, and returns it.

    It keeps its class and its state, and gains the method `register_local_var`. `name` and the
    devices have no effect.
    """
    if not is_optimizer(optimizer):
        raise ValueError(f"expected an instance of a Keras optimizer, not {optimizer!r}")
    inherited = distribution_of(unwrapped(optimizer))
    if any(map(distribution_of, family(optimizer))) and not (inherited and inherited.is_inherited):
        raise ValueError(
            "this optimizer is already distributed, or holds one that is; for one from "
            "load_model, give the options to load_model"
        )
    refuse_misplaced(name=name, device_dense=device_dense, device_sparse=device_sparse)
    backend_of(keras_of(optimizer))
    if num_groups:
        warn_caller("num_groups is deprecated; use groups", DeprecationWarning)
    options = Options(
        compression,
        sparse_as_dense,
        gradient_predivide_factor,
        op,
        backward_passes_per_step,
        average_aggregated_gradients,
        num_groups if groups is None else groups,
        process_set,
        scale_local_gradients,
    )
    distribution = Distribution(unwrapped(optimizer), options)
    attach(unwrapped(optimizer), distribution)
    distribution.retrace("its optimizer was made distributed")
    for patch in (watch_fits, weigh_losses, _distribute_copies):
        patch(keras_of(optimizer))
    vars(optimizer)["register_local_var"] = distribution.register_local_var
    return optimizer


def distribute_as_recorded(optimizer: Any, record: Record, **options: Any) -> Distribution:
    inner = unwrapped(optimizer)
    attribute = "_name" if is_legacy(inner) else "name"
    if isinstance(name := getattr(inner, attribute, None), str):
        setattr(inner, attribute, plain_name(name))
    DistributedOptimizer(optimizer, **record.options | options)
    distribution = distribution_of(inner)
    assert distribution is not None
    distribution.expects_local_variables = record.has_local_variables
    return distribution


@functools.cache
def _distribute_copies(library: Any) -> None:
    """As in Horovod, `from_config` of a distributed optimizer's config gives a distributed one."""
    bases = [library.optimizers.Optimizer]
    if library.__name__ == "tf_keras":
        bases.append(library.optimizers.legacy.Optimizer)
    for base in bases:
        base.from_config = classmethod(_distributing(base.from_config.__func__))


def _distributing(plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def from_config(cls: Any, config: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        record = record_in_memory(config.get("name"))
        optimizer = plain(cls, config, *args, **kwargs)
        if record is not None:
            distribute_as_recorded(optimizer, record).is_inherited = True
        return optimizer

    return from_config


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
    """A `DistributedOptimizer` that leaves the gradients of `local_layers` on their rank.

    The layers need not be built yet.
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
