"""The allreduces of `SyncBatchNorm`, each of which checks that the ranks are in the same call.

A header travels with the statistics. It holds a *key* that must be equal on all ranks, and a random
number from each, whose sum is the *number* of this allreduce. A layer's first allreduce has the
layer's key. The second, and each gradient's, has the number of the allreduce that it follows from.
Unlike a counter, that needs nothing from ranks that have joined, or that started later.
"""

from __future__ import annotations

import random
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hvdlib._core.dispatch import Sum
from hvdlib._core.process_set import ProcessSet, usable
from hvdlib._errors import MismatchError
from hvdlib.torch._batch_norm import identity
from hvdlib.torch._collectives import allreduce_

# A key travels in pieces, small enough that the sums of their squares are exact in float64.
_PIECE_BITS = 16
_PIECES = 3
_RANDOM_BITS = 36
_random = random.SystemRandom()  # The program's seeds neither reach it nor feel it.

_RULE = (
    "Every rank must run the same SyncBatchNorm layers in the same order, forward and backward, "
    "if need be on an empty batch."
)


class Call(NamedTuple):
    """One forward call of a layer, or what follows from it."""

    process_set: ProcessSet
    number: int


def first_sum(layer: nn.Module, local: Tensor, process_set: ProcessSet) -> tuple[Tensor, Call]:
    """The sum over ranks, without a gradient. It opens a call of the layer."""
    summed, number, agreed = _allreduce(local, process_set, identity.key(layer), opens=True)
    if not agreed:
        identity.verify(layer, process_set)
    identity.note_match(layer, number, anew=not agreed)
    return summed, Call(process_set, number)


def next_sum(local: Tensor, call: Call) -> Tensor:
    """The sum over ranks, differentiable any number of times."""
    return _Sum.apply(local, call)  # type: ignore[no-any-return, no-untyped-call]


class _Sum(torch.autograd.Function):
    """Autograd has a thread for each device. This node takes and gives tensors on the layer's, or
    the race between two threads would order the layers differently on each rank."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, call: Call) -> Tensor:
        summed, number, agreed = _allreduce(local, call.process_set, call.number, opens=False)
        if not agreed:
            raise MismatchError(
                "in backward(), ranks have reached different SyncBatchNorm layers, or different "
                f"calls of one. {_RULE} Each rank's loss must depend on the same calls.",
                usable(call.process_set).ranks,
            )
        ctx.call = Call(call.process_set, number)
        return summed

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
        # The gradient of a sum over ranks is the sum of the ranks' gradients.
        return next_sum(incoming, ctx.call), None


def _allreduce(
    local: Tensor, process_set: ProcessSet, key: int, opens: bool
) -> tuple[Tensor, int, bool]:
    """Returns the sum, its number, and whether all ranks gave the same key."""
    pieces = [(key >> _PIECE_BITS * i) % 2**_PIECE_BITS for i in range(_PIECES)]
    header = [1, opens, 1 + _random.getrandbits(_RANDOM_BITS), *pieces, *(p * p for p in pieces)]
    values = local if local.is_cuda else local.cpu()
    message = torch.cat([values.new_tensor(header), values.flatten()])
    try:
        allreduce_(message, op=Sum, process_set=process_set)
    except MismatchError as error:
        cause = f"ranks are not in the same SyncBatchNorm layer. {_RULE}\n{error}"
        raise MismatchError(cause, error.ranks) from None
    ranks, opening, number, *sums = map(int, message[: len(header)].tolist())
    if 0 < opening < ranks:
        raise MismatchError(
            f"some ranks run a SyncBatchNorm layer forward while others run one backward. {_RULE}",
            usable(process_set).ranks,
        )
    # The keys are equal if their variance is zero, which all ranks see alike.
    agreed = all(ranks * sums[_PIECES + i] == sums[i] ** 2 for i in range(_PIECES))
    return message[len(header) :].view(local.shape).to(local.device), number, agreed
