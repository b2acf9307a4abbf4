"""`DistributedOptimizer` and `PartialDistributedOptimizer`."""

from __future__ import annotations

from typing import Any, TypeVar

from hvdlib._calls import Average, refuse_misplaced
from hvdlib._compression import Compressor, NoCompression
from hvdlib._process_set import ProcessSet, global_process_set
from hvdlib._warnings import warn_caller
from hvdlib.keras._distribution import Distribution, distribution_of
from hvdlib.keras._fit import watch_fits
from hvdlib.keras._flavour import backend_of, keras_of
from hvdlib.keras._hooks import attach
from hvdlib.keras._optimizer_kinds import family, is_optimizer, unwrapped
from hvdlib.keras._options import Options
from hvdlib.keras._signatures import or_positionally
from hvdlib.keras._variables import as_list, is_layer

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
    if any(map(distribution_of, family(optimizer))):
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
    watch_fits(keras_of(optimizer))
    vars(optimizer)["register_local_var"] = distribution.register_local_var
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
