"""The allreduces of `SyncBatchNorm`, each of which checks that the ranks are in the same call.

A header travels with the statistics. It holds a *key* that must be equal on all ranks, and a random
number from each, whose sum is the *number* of this allreduce. A layer's first allreduce has the
layer's key. The second, and each gradient's, has the number of the allreduce that it follows from.
Unlike a counter, that needs nothing from ranks that have joined, or that started later.

*Notes* are further numbers that the host knows, and whose sums it needs. With statistics on a GPU,
the header and the notes take an allreduce of their own on the CPU, so no host waits for a device.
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
from hvdlib.torch._followed import followed_allreduce

# A key travels in pieces, small enough that the sums of their squares are exact in float64.
_PIECE_BITS = 16
_PIECES = 3
_RANDOM_BITS = 36
# The room for a header and its notes on their own. It is fixed, so that any two can be compared.
_HEADER_ROOM = 16
_random = random.SystemRandom()  # The program's seeds neither reach it nor feel it.

_RULE = (
    "Every rank must run the same SyncBatchNorm layers in the same order, forward and backward, "
    "if need be on an empty batch."
)


class Call(NamedTuple):
    """One forward call of a layer, or what follows from it."""

    process_set: ProcessSet
    number: int


def first_sum(
    layer: nn.Module, local: Tensor, count: int, process_set: ProcessSet
) -> tuple[Tensor, int, Call]:
    """The sums over ranks, without a gradient. It opens a call of the layer."""
    notes: list[float] = [count]
    summed, number, agreed = _allreduce(local, notes, process_set, identity.key(layer), opens=True)
    if not agreed:
        identity.verify(layer, process_set)
    identity.note_match(layer, number, anew=not agreed)
    return summed, int(notes[0]), Call(process_set, number)


def next_sum(local: Tensor, call: Call, notes: list[float] | None = None) -> Tensor:
    """The sum over ranks, differentiable any number of times. `notes` are summed in place."""
    return _Sum.apply(local, call, notes or [])  # type: ignore[no-any-return, no-untyped-call]


class _Sum(torch.autograd.Function):
    """Autograd has a thread for each device. This node takes and gives tensors on the layer's, or
    the race between two threads would order the layers differently on each rank."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, call: Call, notes: list[float]) -> Tensor:
        summed, number, agreed = _allreduce(
            local, notes, call.process_set, call.number, opens=False
        )
        if not agreed:
            raise MismatchError(
                "in backward(), ranks have reached different SyncBatchNorm layers, or different "
                f"calls of one. {_RULE} Each rank's loss must depend on the same calls.",
                usable(call.process_set).ranks,
            )
        ctx.call = Call(call.process_set, number)
        return summed

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None]:
        # The gradient of a sum over ranks is the sum of the ranks' gradients.
        return next_sum(incoming, ctx.call), None, None


def _allreduce(
    local: Tensor, notes: list[float], process_set: ProcessSet, key: int, opens: bool
) -> tuple[Tensor, int, bool]:
    """Returns the sum, its number, and whether all ranks gave the same key."""
    pieces = [(key >> _PIECE_BITS * i) % 2**_PIECE_BITS for i in range(_PIECES)]
    header = [1, opens, 1 + _random.getrandbits(_RANDOM_BITS), *pieces, *(p * p for p in pieces)]
    add_up = _sum_on_gpu if local.is_cuda else _sum_on_cpu
    try:
        summed, numbers = add_up(local.flatten(), [*header, *notes], process_set)
    except MismatchError as error:
        cause = f"ranks are not in the same SyncBatchNorm layer. {_RULE}\n{error}"
        raise MismatchError(cause, error.ranks) from None
    ranks, opening, number, *sums = map(int, numbers[: len(header)])
    notes[:] = numbers[len(header) :]
    if 0 < opening < ranks:
        raise MismatchError(
            f"some ranks run a SyncBatchNorm layer forward while others run one backward. {_RULE}",
            usable(process_set).ranks,
        )
    # The keys are equal if their variance is zero, which all ranks see alike.
    agreed = all(ranks * sums[_PIECES + i] == sums[i] ** 2 for i in range(_PIECES))
    return summed.view(local.shape), number, agreed


def _sum_on_cpu(
    local: Tensor, numbers: list[float], process_set: ProcessSet
) -> tuple[Tensor, list[float]]:
    values = local.cpu()
    message = torch.cat([values.new_tensor(numbers), values])
    allreduce_(message, op=Sum, process_set=process_set)
    return message[len(numbers) :].to(local.device), message[: len(numbers)].tolist()


def _sum_on_gpu(
    local: Tensor, numbers: list[float], process_set: ProcessSet
) -> tuple[Tensor, list[float]]:
    # As long as on the CPU, so that ranks that mix the two are told of devices and not of shapes.
    message = torch.cat([local.new_zeros(len(numbers)), local])
    padded = numbers + [0] * (_HEADER_ROOM - len(numbers))
    [summed], sums = followed_allreduce([message], process_set, padded)
    return summed[len(numbers) :], sums[: len(numbers)]
