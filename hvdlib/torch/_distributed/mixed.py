"""A group such as "cpu:hvdlib,cuda:nccl", which passes other devices' tensors to their backends."""

from __future__ import annotations

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hvdlib.torch._distributed import c10d
from hvdlib.torch._distributed.calls import Calls
from hvdlib.torch._distributed.group import Group

_MESSAGES = ("send", "recv", "recv_anysource")
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter", "barrier"),
    *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    *("allgather", "allgather_coalesced", "all_gather_single", "all_gather_single_coalesced"),
    *("_allgather_base", "allgather_into_tensor_coalesced"),
    *("gather_single", "gather_into_tensor"),
    *("alltoall", "all_to_all_single", "alltoall_base"),
)


def _device_in(values: Any) -> torch.device | None:
    """Of the first tensor, or of a barrier's options."""
    for value in values:
        device = _device_in(value) if isinstance(value, list | tuple) else None
        if isinstance(value, Tensor | c10d.native.BarrierOptions):
            device = value.device
        if device is not None:
            return device
    return None


class MixedGroup(Group):
    def __init__(
        self,
        calls: Calls,
        store: c10d.Store,
        devices: list[str],
        others: dict[str, dist.ProcessGroup],
    ) -> None:
        super().__init__(calls, store, [*devices, *others])
        self.others = others
        for device, other in others.items():
            c10d.adopt_backend(self, device, other)

    def shutdown(self) -> None:
        super().shutdown()
        for other in set(self.others.values()):
            other.shutdown()

    def abort(self) -> None:
        super().abort()
        for other in set(self.others.values()):
            other.abort()

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        for other in set(self.others.values()):
            other.set_timeout(timeout)

    def _start_coalescing(self, device: torch.device) -> Any:
        if device.type in self.others:
            return c10d.start_coalescing(self.others[device.type], device)
        return super()._start_coalescing(device)

    def _end_coalescing(self, device: torch.device) -> Any:
        return c10d.end_coalescing(self.others[device.type], device)

    def _get_backend(self, device: torch.device) -> Any:
        other = self.others.get(device.type)
        return self if other is None else c10d.backend_of(other, device)


def _by_device(name: str) -> Callable[..., Any]:
    own = getattr(Group, name)

    def method(self: MixedGroup, *args: Any, **kwargs: Any) -> Any:
        device = _device_in([*args, *kwargs.values()])
        if device is None or (other := self.others.get(device.type)) is None:
            return own(self, *args, **kwargs)
        start = functools.partial(getattr(other, name), *args, **kwargs)
        return c10d.as_in_batch(other, device, start) if name in _MESSAGES else start()

    return method


for _name in _COLLECTIVES + _MESSAGES:
    setattr(MixedGroup, _name, _by_device(_name))
c10d.never_compiled(MixedGroup)
