"""The collectives on torch tensors. The blocking, out-of-place ones are differentiable.

The gradients are Horovod's, which are not in every case the derivative of the ranks' summed losses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hvdlib import _native
from hvdlib._core.collectives import Collectives
from hvdlib._core.dispatch import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    REDUCESCATTER,
    Average,
    Sum,
    is_group,
)
from hvdlib._core.fast_path import with_fast_path
from hvdlib._core.process_set import ProcessSet, global_process_set, usable
from hvdlib.torch._tensors import PLAIN_TENSORS, TorchTensors, needs_gradient, untraced


class TorchCollectives(Collectives[Tensor]):
    def call(
        self,
        kind: _native.Kind,
        tensors: Iterable[Any],
        detail: Any,
        name: str | None,
        process_set: ProcessSet,
        in_place: bool = False,
        later: Callable[[list[Any]], Any] | None = None,
        out: Tensor | None = None,
    ) -> Any:
        if is_compiling():
            run = untraced(self.call)
            return run(kind, tensors, detail, name, process_set, in_place, later, out)
        is_differentiable = not in_place and later is None and out is None
        if is_differentiable and torch.is_grad_enabled() and is_group(tensors):
            tensors = tuple(tensors)
            if any(map(needs_gradient, tensors)):
                call = _Call(kind, detail, name, process_set)
                results = _Differentiable.apply(call, *tensors)  # type: ignore[no-untyped-call]
                return [results] if kind == ALLTOALL else list(results)
        return super().call(kind, tensors, detail, name, process_set, in_place, later, out)

    def message(self, *arguments: Any, blocks: bool) -> Any:
        run = untraced(super().message) if is_compiling() else super().message
        return run(*arguments, blocks=blocks)

    @property
    def join(self) -> Callable[..., int]:
        """Stored pickles refer to `hvd.join` as this attribute."""
        from hvdlib.torch._optimizer import join

        return join


collectives = TorchCollectives(TorchTensors())


@dataclass(frozen=True)
class _Call:
    kind: _native.Kind
    detail: Any
    name: str | None
    process_set: ProcessSet

    def send_back(self, kind: _native.Kind, tensors: Sequence[Tensor], detail: Any = None) -> Any:
        name = f"{self.name}.grad" if self.name else None
        return collectives.call(kind, tensors, detail, name, self.process_set)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = collectives.call(call.kind, tensors, call.detail, call.name, call.process_set)
        ctx.call = call
        # Chosen by dtype, in which the ranks agree; in requires_grad they may differ.
        ctx.chosen = [i for i, t in enumerate(tensors) if t.is_floating_point() or t.is_complex()]
        ctx.rows = [len(tensors[i]) if tensors[i].dim() else None for i in ctx.chosen]
        if call.kind == ALLTOALL:
            results = results[0]
            ctx.received = results[1].tolist()
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.call.kind not in _GRADIENTS:
            raise NotImplementedError(
                f"{ctx.call.kind.name.lower()} has no gradient; use allreduce, allgather or "
                "alltoall where one must flow back"
            )
        gradients = _GRADIENTS[ctx.call.kind](ctx, ctx.call, [incoming[i] for i in ctx.chosen])
        by_input = dict(zip(ctx.chosen, gradients, strict=True))
        return None, *(by_input.get(i) for i in range(len(ctx.needs_input_grad) - 1))


_AVERAGE = (None, Average, 1.0, 1.0)


def _of_allreduce(ctx: Any, call: _Call, incoming: list[Tensor]) -> Iterable[Tensor]:
    average, op, prescale, postscale = call.detail
    if average is not None:
        op = Average if average else Sum
    return list(call.send_back(ALLREDUCE, incoming, (None, op, prescale, postscale)))


def _of_allgather(ctx: Any, call: _Call, incoming: list[Tensor]) -> Iterable[Tensor]:
    own = torch.tensor([[1 if rows is None else rows for rows in ctx.rows]], device="cpu")
    [counts] = call.send_back(ALLGATHER, [own])
    starts = counts[: usable(call.process_set).index].sum(0).tolist()
    averages = call.send_back(ALLREDUCE, incoming, _AVERAGE)
    for average, start, rows in zip(averages, starts, ctx.rows, strict=True):
        yield average[start] if rows is None else average[start : start + rows]


def _of_broadcast(ctx: Any, call: _Call, incoming: list[Tensor]) -> Iterable[Tensor]:
    [average] = call.send_back(ALLREDUCE, incoming, _AVERAGE)
    # Masked, not replaced by zeros, so that a second derivative runs on every rank.
    is_root = torch.tensor(bool(global_process_set.rank() == call.detail), device=average.device)
    return [torch.where(is_root, average, 0)]


def _of_alltoall(ctx: Any, call: _Call, incoming: list[Tensor]) -> Iterable[Tensor]:
    [(returned, _)] = call.send_back(ALLTOALL, incoming, ctx.received)
    unsent = ctx.rows[0] - len(returned)
    if unsent:
        returned = torch.cat([returned, returned.new_zeros(unsent, *returned.shape[1:])])
    return [returned]


def _of_reducescatter(ctx: Any, call: _Call, incoming: list[Tensor]) -> Iterable[Tensor]:
    _, op, prescale, postscale = call.detail
    factor = prescale * postscale * (len(usable(call.process_set).ranks) if op == Sum else 1)
    return [gathered * factor for gathered in call.send_back(ALLGATHER, incoming)]


_GRADIENTS = {
    ALLREDUCE: _of_allreduce,
    ALLGATHER: _of_allgather,
    BROADCAST: _of_broadcast,
    ALLTOALL: _of_alltoall,
    REDUCESCATTER: _of_reducescatter,
}

allreduce = with_fast_path(collectives.allreduce, PLAIN_TENSORS, "hvdlib.torch")
allreduce_ = with_fast_path(collectives.allreduce_, PLAIN_TENSORS, "hvdlib.torch")
allreduce_async = with_fast_path(collectives.allreduce_async, PLAIN_TENSORS, "hvdlib.torch")
allreduce_async_ = with_fast_path(collectives.allreduce_async_, PLAIN_TENSORS, "hvdlib.torch")
grouped_allreduce = collectives.grouped_allreduce
grouped_allreduce_ = collectives.grouped_allreduce_
grouped_allreduce_async = collectives.grouped_allreduce_async
grouped_allreduce_async_ = collectives.grouped_allreduce_async_
allgather = with_fast_path(collectives.allgather, PLAIN_TENSORS, "hvdlib.torch")
allgather_async = with_fast_path(collectives.allgather_async, PLAIN_TENSORS, "hvdlib.torch")
grouped_allgather = collectives.grouped_allgather
grouped_allgather_async = collectives.grouped_allgather_async
broadcast = with_fast_path(collectives.broadcast, PLAIN_TENSORS, "hvdlib.torch")
broadcast_ = with_fast_path(collectives.broadcast_, PLAIN_TENSORS, "hvdlib.torch")
broadcast_async = with_fast_path(collectives.broadcast_async, PLAIN_TENSORS, "hvdlib.torch")
broadcast_async_ = with_fast_path(collectives.broadcast_async_, PLAIN_TENSORS, "hvdlib.torch")
alltoall = with_fast_path(collectives.alltoall, PLAIN_TENSORS, "hvdlib.torch")
alltoall_async = collectives.alltoall_async
reducescatter = with_fast_path(collectives.reducescatter, PLAIN_TENSORS, "hvdlib.torch")
reducescatter_async = with_fast_path(collectives.reducescatter_async, PLAIN_TENSORS, "hvdlib.torch")
grouped_reducescatter = collectives.grouped_reducescatter
grouped_reducescatter_async = collectives.grouped_reducescatter_async
reduce = collectives.reduce
reduce_async = collectives.reduce_async
gather = collectives.gather
gather_async = collectives.gather_async
scatter = collectives.scatter
scatter_async = collectives.scatter_async
send = with_fast_path(collectives.send, PLAIN_TENSORS, "hvdlib.torch")
send_async = with_fast_path(collectives.send_async, PLAIN_TENSORS, "hvdlib.torch")
recv = with_fast_path(collectives.recv, PLAIN_TENSORS, "hvdlib.torch")
recv_async = with_fast_path(collectives.recv_async, PLAIN_TENSORS, "hvdlib.torch")
barrier = collectives.barrier
# Without what `hvd.join` does for optimizers.
plain_join = functools.partial(Collectives.join, collectives)
