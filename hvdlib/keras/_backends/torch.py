"""The `Backend` of Keras on torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import hvdlib.torch as collectives
from hvdlib._core.arrays import Array
from hvdlib._core.dispatch import Sum
from hvdlib._core.handles import finish_followed
from hvdlib._core.numpy_api import allreduce
from hvdlib._core.process_set import ProcessSet, has_peers, usable
from hvdlib._core.reduce_options import GradientOrigin, ReduceOptions
from hvdlib._errors import MismatchError
from hvdlib.keras import _patches
from hvdlib.keras._layer_ids import LayerId
from hvdlib.keras._variables import backend_variable
from hvdlib.keras._version import keras
from hvdlib.torch._batch_norm.sums import Call, next_sum
from hvdlib.torch._followed import followed_allreduce
from hvdlib.torch._replica_check import TorchReplica
from hvdlib.torch._tensors import untraced

Gradients = list[Tensor | None]

Compression = collectives.Compression
pin_device = collectives.pin_device
new_replica = TorchReplica

float64 = torch.float64
broadcast_like = Tensor.expand_as
flatten = keras.tree.flatten
stack = torch.stack
to_bool = Tensor.bool
where = torch.where


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype)


def stop_gradient(tensor: Tensor) -> Tensor:
    return tensor.detach()


def reduce_sum(tensor: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
    return tensor.sum(tuple(axes), keepdim=keepdims) if axes else tensor


def count_elements(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    count = torch.Size(tensor.shape[axis] for axis in axes).numel()
    return tensor.new_full([], count, dtype=torch.float64)


def squeeze(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    return tensor.squeeze(tuple(axes))


def sum_moments(tensor: Tensor, process_set: ProcessSet, layer: LayerId) -> Tensor:
    """Differentiable. A rank outside the set keeps its own."""
    # Keras finds output shapes by running a model on the meta device.
    if tensor.is_meta or not has_peers(process_set):
        return tensor
    summed: Tensor = outside_compiler(_sum_moments)(tensor, process_set, layer)
    return summed


def _sum_moments(tensor: Tensor, process_set: ProcessSet, layer: LayerId) -> Tensor:
    header, sums = layer.header(), layer.header()
    # Its node stays on the device, and checks that gradients belong to the same forward call.
    summed = next_sum(tensor, Call(process_set, 0), sums)
    if layer.differ(np.array(header), np.array(sums)):
        raise MismatchError(layer.error_message(), usable(process_set).ranks)
    return summed


def has_rows(output: Any) -> bool:
    return isinstance(output, Tensor) and output.dim() > 0 and not output.is_meta


def valid_entries(values: Tensor, mask: Tensor | None) -> Tensor | None:
    return mask


def weigh_gradient(loss: Tensor, batch: Tensor, process_set: ProcessSet) -> Tensor:
    weight = outside_compiler(_relative_ratio)(len(batch), 1, process_set, "batch size")
    return _scale_gradient(loss, weight)


def weigh_by_entries(loss: Tensor, mask: Tensor, process_set: ProcessSet, name: str) -> Tensor:
    count = mask.count_nonzero()
    if not (mask.is_cuda and has_peers(process_set)):
        return _scale_gradient(loss, _relative_ratio(int(count), len(mask), process_set, name))
    # The same on the device, since the host would have to wait for the count.
    own = torch.stack([count, count.new_full([], len(mask))]).double()
    [(counts, rows)], _ = followed_allreduce([own], process_set, name=name)
    weight = (own[0] * rows / (counts * own[1]).clamp_min(1)).to(loss)
    return torch.where(weight == 1, loss, loss.detach() + (loss - loss.detach()) * weight)


def _scale_gradient(loss: Tensor, weight: float) -> Tensor:
    return loss if weight == 1 else loss.detach() + (loss - loss.detach()) * weight


def _relative_ratio(count: int, per: int, process_set: ProcessSet, name: str) -> float:
    """This rank's `count / per`, over the same ratio of the ranks' sums."""
    if not has_peers(process_set):
        return 1
    own = np.array([count, per], np.int64)
    counts, pers = allreduce(own, name=name, op=Sum, process_set=process_set).tolist()
    return float(count * pers / max(counts * per, 1))


def run_collective(function: str, value: Any, **arguments: Any) -> Any:
    tensor = torch.as_tensor(backend_variable(value))
    # Through the host, since another rank may have passed a number or an array.
    return getattr(collectives, function)(tensor.cpu(), **arguments).to(tensor.device)


def outside_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    return untraced(function) if torch.compiler.is_compiling() else function


def is_tracing() -> bool:
    return False


def in_v1_graph() -> bool:
    return False


def retrace_updates(variables: list[Tensor], since: str) -> None:
    """torch.compile notices by itself what has changed."""


retrace_everything = retrace_updates


class Event:
    def __init__(self, action: Callable[[int, bool], None], is_step: bool = False) -> None:
        self.action = action
        self.variables: list[Any] = []

    def happen(self) -> None:
        self.action(1, False)


new_event = Event


def take_origins(gradients: Gradients, variables: list[Any]) -> list[GradientOrigin]:
    """There is no distributed tape to have reduced any."""
    return [GradientOrigin.UNREDUCED] * len(gradients)


@torch.no_grad()
def reduce(
    gradients: Gradients,
    variables: list[Any],
    origins: list[GradientOrigin],
    options: ReduceOptions,
) -> Gradients:
    """A gradient that only some ranks have counts as zero on the others."""
    if not has_peers(options.process_set):
        return gradients
    values = [backend_variable(variable) for variable in variables]
    dense = [
        torch.zeros_like(value) if gradient is None else gradient.to_dense()
        for gradient, value in zip(gradients, values, strict=True)
    ]
    # A group lies on one device.
    device = next((value.device for value in values if value.is_cuda), "cpu")
    packed = [options.compression.compress(gradient.to(device)) for gradient in dense]
    given = [float(gradient is not None) for gradient in gradients]
    results, present = _reduce_group([tensor for tensor, _ in packed], given, options)
    return [
        options.compression.decompress(result, context).to(value.device) if anyone else None
        for result, (_, context), value, anyone in zip(
            results, packed, values, present, strict=True
        )
    ]


def _reduce_group(
    tensors: list[Tensor], given: list[float], options: ReduceOptions
) -> tuple[list[Tensor], list[float]]:
    """Returns the results, and for each a number that is zero if no rank has `given` it."""
    first, process_set, op = tensors[0], options.process_set, options.op
    pre, post = 1 / options.gradient_predivide_factor, options.gradient_predivide_factor
    if first.is_cuda:
        # As on the CPU, so that ranks that mix the two are told of devices and not of tensors.
        group = [*tensors, first.new_zeros(len(given), dtype=torch.float64)]
        results, present = followed_allreduce(
            group, process_set, given, op=op, prescale=pre, postscale=post
        )
        return results[:-1], present
    group = [*tensors, first.new_tensor(given, dtype=torch.float64)]
    results = collectives.grouped_allreduce(
        group, op=op, prescale_factor=pre, postscale_factor=post, process_set=process_set
    )
    return results[:-1], results[-1].tolist()


def divide_by_size(gradient: Tensor, process_set: ProcessSet) -> Tensor:
    return gradient / len(usable(process_set).ranks) if has_peers(process_set) else gradient


def spread_overflow(gradient: Tensor, others: list[Tensor], process_set: ProcessSet) -> Tensor:
    zero_or_nan = torch.stack([(g.to_dense() * 0).sum().float() for g in (gradient, *others)]).sum()
    if has_peers(process_set):
        zero_or_nan = collectives.allreduce(zero_or_nan.cpu(), op=Sum, process_set=process_set)
    return gradient.to_dense() + zero_or_nan.detach()


def _save(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """An operation that fails on a GPU leaves garbage, which must not replace a good checkpoint."""
    finish_followed()
    return plain(*args, **kwargs)


_patches.patch_saving(keras, _save)


def read(variable: Any) -> Array:
    """Its bytes, since NumPy lacks some of torch's dtypes."""
    value = backend_variable(variable).detach().cpu().contiguous()
    data: Array = value.as_strided([value.numel()], [1]).view(torch.uint8).numpy()
    return data


@torch.no_grad()
def write(variable: Any, data: Array) -> None:
    target = backend_variable(variable)
    if data.size:
        target.copy_(torch.from_numpy(data).view(target.dtype).view(target.shape))


def get_number(variable: Any) -> float:
    return float(backend_variable(variable))


def set_number(variable: Any, value: float) -> None:
    variable.assign(value)


def scaler(variables: list[Any]) -> Callable[[float], None]:
    @torch.no_grad()
    def scale(factor: float) -> None:
        for variable in variables:
            backend_variable(variable).mul_(factor)

    return scale


class AccumulationWindow:
    def __init__(self, optimizer: Any, gradients: Gradients, variables: list[Any]) -> None:
        self._sums: Gradients = [None] * len(variables)
        self._count = 0
        self.variables: list[Any] = []

    def clear(self) -> None:
        self._sums, self._count = [None] * len(self._sums), 0

    def add(self, gradients: Gradients, options: ReduceOptions, update: Callable[..., Any]) -> None:
        for index, (held, gradient) in enumerate(zip(self._sums, gradients, strict=True)):
            if gradient is not None:
                dense = gradient.detach().to_dense()
                self._sums[index] = dense.clone() if held is None else held.add_(dense)
        self._count += 1
        if self._count == options.backward_passes_per_step:
            sums, self._sums, self._count = self._sums, [None] * len(gradients), 0
            if options.average_aggregated_gradients:
                sums = [s if s is None else s.div_(options.backward_passes_per_step) for s in sums]
            update(sums)


new_window = AccumulationWindow
