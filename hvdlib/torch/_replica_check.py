"""torch's tensors, as the replica check sees them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from hvdlib._core.arrays import Array
from hvdlib._core.dispatch import BROADCAST
from hvdlib._core.process_set import ProcessSet
from hvdlib._core.replica_check import Piece, Weight
from hvdlib.torch._checksums import checksums, dense_strides, in_memory_order
from hvdlib.torch._collectives import collectives


class TorchReplica:
    """The tensors have the same strides on all ranks. `state_of(index)` gives the optimizer's
    tensors for a weight, in the same order on all ranks."""

    def __init__(
        self,
        named: Sequence[tuple[str, Tensor]],
        rates: Mapping[str, float],
        process_set: ProcessSet,
        state_of: Callable[[int], Iterable[Tensor]],
        update_error: float = 0.0,
    ) -> None:
        self._tensors = [tensor for _, tensor in named]
        self._rates, self._process_set, self._state_of = rates, process_set, state_of
        self.uses_gpu = any(tensor.is_cuda for tensor in self._tensors)
        self.weights = [
            Weight(name, tensor.numel(), tensor.element_size(), _eps(tensor.dtype), update_error)
            for name, tensor in named
        ]

    def rates(self) -> Mapping[str, float]:
        return self._rates

    def checksums(self, pieces: Sequence[Piece]) -> list[int]:
        return checksums([self._filled(piece) for piece in pieces])

    def read(self, piece: Piece) -> Array:
        values = in_memory_order(self._filled(piece))
        narrow = values.is_floating_point() and values.element_size() < 4
        # A copy, since NumPy would leave the weight's own memory unable to be resized.
        return values.to("cpu", torch.float32 if narrow else values.dtype, copy=True).numpy()

    def copy_from(self, root_rank: int, piece: Piece) -> None:
        weight = self._tensors[piece.weight]
        state = [t for t in self._state_of(piece.weight) if _is_like(t, weight)]
        tensors = [weight, *state]
        wholes = list(map(_dense, tensors))
        parts = [in_memory_order(whole)[piece.start : piece.stop] for whole in wholes]
        # As one group, so that state which only some ranks have is an error.
        collectives.call(BROADCAST, parts, root_rank, "replica check", self._process_set, True)
        for tensor, whole in zip(tensors, wholes, strict=True):
            if whole is not tensor:
                tensor.detach().copy_(whole)

    def _filled(self, piece: Piece) -> Tensor:
        whole = _dense(self._tensors[piece.weight])
        if piece.stop - piece.start == whole.numel():
            return whole
        return in_memory_order(whole)[piece.start : piece.stop]


def _dense(tensor: Tensor) -> Tensor:
    fills_memory = tensor.is_contiguous() or tensor.stride() == dense_strides(tensor)
    return tensor if fills_memory else tensor.detach().clone()


def _is_like(state: Tensor, weight: Tensor) -> bool:
    if state.layout is not torch.strided or type(state) not in (Tensor, torch.nn.Parameter):
        return False
    is_alike = (state.shape, state.device) == (weight.shape, weight.device)
    return is_alike and dense_strides(state) == dense_strides(weight)


@functools.cache
def _eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0
