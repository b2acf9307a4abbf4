"""Batch normalisation over the joined batch of all ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from hvdlib._calls import Sum
from hvdlib._process_set import ProcessSet, global_process_set, has_peers
from hvdlib._warnings import warn_caller
from hvdlib.torch._collectives import allreduce
from hvdlib.torch._tensors import is_lazy


class SyncBatchNorm(_BatchNorm):
    """In training, the statistics are those of all ranks' inputs, however unevenly divided.

    Every rank of `process_set` runs it forward and backward, if need be on an empty batch. In
    evaluation it is plain batch normalisation.
    """

    __module__ = "hvdlib.torch"

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_set: ProcessSet = global_process_set,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_set = process_set

    @classmethod
    def convert_sync_batchnorm(
        cls, module: nn.Module, process_set: ProcessSet = global_process_set
    ) -> nn.Module:
        """Replaces the batch-norm layers in `module`, and returns it or its replacement.

        The new layers hold the same parameters and buffers, so an existing optimizer stays valid.
        """
        converted: dict[nn.Module, nn.Module] = {}

        def convert(layer: nn.Module) -> nn.Module:
            if layer not in converted:
                is_norm = isinstance(layer, _BatchNorm)
                converted[layer] = cls._like(layer, process_set) if is_norm else layer
                for name, child in layer._modules.items():
                    if child is not None:
                        converted[layer]._modules[name] = convert(child)
            return converted[layer]

        return convert(module)

    @classmethod
    def _like(cls, layer: Any, process_set: ProcessSet) -> nn.Module:
        if any(map(is_lazy, [*layer.parameters(), *layer.buffers()])):
            raise ValueError(f"run a forward pass before converting a {type(layer).__name__}")
        if type(layer).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward, cls.forward):
            message = f"{type(layer).__name__} has a forward() of its own, and is not converted"
            warn_caller(message, UserWarning)
            return layer  # type: ignore[no-any-return]
        options = (layer.eps, layer.momentum, layer.affine, layer.track_running_stats)
        synced = cls(layer.num_features, *options, process_set)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(synced, name, getattr(layer, name))
        return synced.train(layer.training)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected an input of at least 2 dimensions, not {input.dim()}")

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or not has_peers(self.process_set):
            return super().forward(input)
        self._check_input_dim(input)
        if input.shape[1] != self.num_features:
            raise ValueError(f"expected {self.num_features} channels, not {list(input.shape)}")
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        others = [0, *range(2, input.dim())]
        per_channel = [-1] + [1] * (input.dim() - 2)

        # Moments about zero cancel when the mean is large, so they are taken about a first
        # estimate of it. The result does not depend on that pivot, which needs no gradient.
        own_count = values.new_full([1], input.numel() // self.num_features, dtype=torch.float64)
        totals = self._sum(torch.cat([values.detach().sum(others).double(), own_count]))
        count = int(totals[-1])
        if count == 0:
            return super().forward(input)
        if count == 1:
            raise ValueError("expected more than 1 value per channel, over all ranks, in training")
        pivot = (totals[:-1] / count).to(values.dtype)
        centred = values - pivot.view(per_channel)
        moments = torch.stack([centred.sum(others), centred.square().sum(others)])
        offset, mean_square = self._sum(moments.double()) / count
        variance = (mean_square - offset.square()).clamp_min(0)
        self._track(pivot + offset.detach(), variance.detach() * (count / (count - 1)))

        scale = torch.rsqrt(variance + self.eps)
        if self.weight is not None:
            scale = scale * self.weight
        shift = -offset * scale if self.bias is None else self.bias - offset * scale
        scale, shift = (factor.to(values.dtype).view(per_channel) for factor in (scale, shift))
        return (centred * scale + shift).to(input.dtype)

    def _sum(self, local: Tensor) -> Tensor:
        # The gradient of a sum over ranks is the sum of the ranks' gradients, as allreduce has it.
        # It stays on its device: autograd's threads would order CPU nodes differently on each rank.
        return allreduce(local, op=Sum, process_set=self.process_set)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        if not self.track_running_stats or self.num_batches_tracked is None:
            return
        self.num_batches_tracked.add_(1)
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, latest in ((self.running_mean, mean), (self.running_var, variance)):
            if running is not None:
                running.copy_(torch.lerp(running.double(), latest, weight))
