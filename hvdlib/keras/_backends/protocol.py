"""What the Keras adapter needs from a backend. The modules `tensorflow` and `torch` provide it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from hvdlib._core.arrays import Array
from hvdlib._core.process_set import ProcessSet
from hvdlib._core.reduce_options import GradientOrigin, ReduceOptions
from hvdlib._core.replica_check import Replica
from hvdlib.keras._layer_ids import LayerId

Tensor = Any  # the backend's
Variable = Any  # Keras's or the backend's
Gradients = list[Any]  # each a tensor, dense or sparse, or None
# Gets how often an event has happened, and whether that was within a graph's loop or branch.
Action = Callable[[int, bool], None]


class Event(Protocol):
    """Something that may happen within a graph, of which Python is to hear when that has run."""

    action: Action

    @property
    def variables(self) -> list[Variable]:
        """Those that a saved graph needs."""

    def happen(self) -> None: ...


class AccumulationWindow(Protocol):
    """Adds up the gradients of `backward_passes_per_step` passes."""

    @property
    def variables(self) -> list[Variable]:
        """Those that a saved graph needs."""

    def add(self, gradients: Gradients, options: ReduceOptions, update: Callable[..., Any]) -> Any:
        """On the last pass it calls `update` with the sums, and starts anew."""

    def clear(self) -> None: ...


class TensorOps(Protocol):
    """Plain arithmetic, since tf-keras has no `keras.ops`."""

    @property
    def float64(self) -> Any: ...
    def cast(self, tensor: Tensor, dtype: Any, /) -> Tensor: ...
    def to_bool(self, tensor: Tensor, /) -> Tensor: ...
    def stop_gradient(self, tensor: Tensor, /) -> Tensor: ...
    def where(self, condition: Tensor, chosen: Any, otherwise: Any, /) -> Tensor: ...
    def broadcast_like(self, tensor: Tensor, other: Tensor, /) -> Tensor: ...
    def stack(self, tensors: list[Tensor], /) -> Tensor: ...
    def squeeze(self, tensor: Tensor, axes: Sequence[int], /) -> Tensor: ...
    def reduce_sum(self, tensor: Tensor, axes: Sequence[int], keepdims: bool, /) -> Tensor: ...
    def count_elements(self, tensor: Tensor, axes: Sequence[int], /) -> Tensor: ...
    def flatten(self, structure: Any, /) -> list[Any]: ...
    def has_rows(self, output: Any, /) -> bool: ...


class Backend(TensorOps, Protocol):
    # The public API
    @property
    def Compression(self) -> Any: ...
    def pin_device(self, allow_sharing: bool | None, /) -> int | None: ...
    def run_collective(self, function: str, value: Any, **arguments: Any) -> Any: ...

    # Gradients
    def take_origins(
        self, gradients: Gradients, variables: list[Variable], /
    ) -> list[GradientOrigin]: ...

    def reduce(
        self,
        gradients: Gradients,
        variables: list[Variable],
        origins: list[GradientOrigin],
        options: ReduceOptions,
    ) -> Gradients: ...

    def divide_by_size(self, gradient: Tensor, process_set: ProcessSet) -> Tensor: ...

    def spread_overflow(self, gradient: Tensor, others: Gradients, process_set: ProcessSet) -> Any:
        """`gradient`, turned into NaN if it or one of `others` is not finite on some rank."""

    def new_window(
        self, optimizer: Any, gradients: Gradients, variables: list[Variable], /
    ) -> AccumulationWindow: ...

    # Losses and batch normalisation
    def weigh_gradient(self, loss: Tensor, batch: Tensor, process_set: ProcessSet) -> Tensor:
        """`loss`, with a gradient that is scaled by the batch's size over the ranks' mean."""

    def weigh_by_entries(
        self, loss: Tensor, mask: Tensor, process_set: ProcessSet, name: str
    ) -> Tensor:
        """The same, by the mask's entries in a row over those in a row of the joined batch."""

    def valid_entries(self, values: Tensor, mask: Tensor | None) -> Tensor | None:
        """The mask of a loss's entries, or None if all rows have equally many."""

    def sum_moments(self, tensor: Tensor, process_set: ProcessSet, layer: LayerId) -> Tensor:
        """A differentiable sum over the ranks. It raises unless all are in the same layer."""

    # Variables
    def read(self, variable: Variable, /) -> Array: ...
    def write(self, variable: Variable, value: Array, /) -> None: ...
    def get_number(self, variable: Variable, /) -> float: ...
    def set_number(self, variable: Variable, value: float, /) -> None: ...

    def scaler(self, variables: list[Variable]) -> Callable[[float], Any]:
        """A function that multiplies them in place."""

    def new_replica(
        self,
        named: Sequence[tuple[str, Variable]],
        rates: Mapping[str, float],
        process_set: ProcessSet,
        state_of: Callable[[int], Iterable[Variable]],
        /,
    ) -> Replica: ...

    # Graphs and compilers
    def is_tracing(self) -> bool: ...
    def in_v1_graph(self) -> bool: ...
    def outside_compiler(self, function: Callable[..., Any]) -> Callable[..., Any]: ...
    def new_event(self, action: Action, /, *, is_step: bool) -> Event: ...

    def retrace_updates(self, variables: list[Variable], since: str) -> None:
        """Renews the traces that write one of the variables. `since` says what has changed."""

    def retrace_everything(self, variables: list[Variable], since: str) -> None:
        """The same for all traces, since values that Python put into them leave no sign."""
