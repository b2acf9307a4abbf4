"""What each rank tells the others in a reduction."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from hvdlib.torch._optimizer.changes import are_zero, is_zero
from hvdlib.torch._optimizer.gradient import EMPTY, Gradient, checksums_of


class Stage(IntEnum):
    """Where a rank is in its training step."""

    BACKWARD = 0
    SYNCHRONIZE = 1
    STEP = 2


class Recency(NamedTuple):
    """How up to date a rank's reduced gradients are. The lowest is the most recent."""

    is_outside_pass: bool  # It has not just ended a pass through this optimizer's parameters.
    missed: bool  # Its program has not had the chance to change the last reduction's result.
    stage: int


class HeldGradient(NamedTuple):
    """A reduced gradient that a rank holds, with or without what a later pass has added."""

    checksum: int
    changed: bool  # by the program, since it was reduced or stepped on
    is_zero: bool
    stepped: bool
    filled: bool  # It was reduced from what the program filled in, and from no backward pass.
    replaced: bool  # The program has since assigned another tensor.
    contributed: bool  # as in `gradient.Result`
    copy_is_outdated: bool  # likewise
    is_shared: bool  # between optimizers


class Report(NamedTuple):
    parameters: list[str]
    plan: list[tuple[int, ...]]
    kinds: bytes
    passed: bytes  # whether a backward pass has added to each gradient since the last reduction
    held: dict[int, HeldGradient]
    discarded: dict[int, int | None]  # with the checksum of what the program put in its place
    launched: list[str]  # the names of buckets
    unplanned: list[int]  # in the order in which their gradients came
    late: bool  # a gradient came after its bucket had left
    failed: bool  # backward raised after launching
    recency: Recency
    overlaps: bool  # Its buckets leave during backward.


def describe_held(gradients: Sequence[Gradient]) -> dict[int, HeldGradient]:
    """By index. Call it after `observe` and `measure`."""
    found = []
    for index, gradient in enumerate(gradients):
        result, tensor = gradient.result, gradient.parameter.grad
        if result is None or tensor is None:
            continue
        result.read_checksum()
        if result.copy is None:
            found.append((index, gradient, result, tensor, result.detector.has_changed(tensor)))
        elif not gradient.was_edited_locally:
            found.append((index, gradient, result, result.copy, result.was_changed))
        elif is_zero(tensor):
            gradient.clear()
        else:
            result.copy_is_outdated = True
            found.append((index, gradient, result, result.copy, result.was_changed))
    sums = checksums_of([(gradient, tensor) for _, gradient, _, tensor, _ in found])
    zeros = are_zero([tensor for _, _, _, tensor, _ in found])
    held = {}
    for (index, gradient, result, _, changed), checksum, zero in zip(
        found, sums, zeros, strict=True
    ):
        if zero and result.stepped and result.copy is None:
            gradient.clear()
            continue
        filled = result.filled is not None
        held[index] = HeldGradient(
            checksum,
            checksum != result.detector.checksum if changed is None else changed,
            zero,
            result.stepped,
            filled,
            filled and gradient.is_replaced(result),
            result.contributed,
            result.copy_is_outdated,
            gradient.is_shared,
        )
    return held


def describe_discarded(gradients: Sequence[Gradient]) -> dict[int, int | None]:
    discarded = {index: g for index, g in enumerate(gradients) if g.was_discarded}
    if not discarded:
        return {}
    refilled = {
        index: (gradient, tensor)
        for index, gradient in discarded.items()
        if gradient.state is EMPTY
        and (tensor := gradient.parameter.grad) is not None
        and not is_zero(tensor)
    }
    sums = dict(zip(refilled, checksums_of(list(refilled.values())), strict=True))
    return {index: sums.get(index) for index in discarded}
