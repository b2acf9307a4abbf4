"""The mean and variance of the joined batch, in one allreduce.

Moments about zero cancel when the mean is large. So each rank takes its own about a *pivot*, its
own mean, in the input's precision. It then moves them to an *origin* that all ranks share, in
float64, where there are digits to spare. For float32 inputs zero will do as the origin; float64
inputs need the joint mean, and so a second allreduce. The result depends on neither point, so they
need no gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any


def joint_moments(
    backend: Any,
    inputs: Any,
    mask: Any,
    axes: Sequence[int],
    keepdims: bool,
    sum_over_ranks: Callable[[Any], Any],
) -> tuple[Any, Any]:
    """`mask`, if not None, lacks the last axis. With no element on any rank, both are zero."""
    keep = None if mask is None else backend.broadcast_like(backend.truth(mask)[..., None], inputs)

    def masked(values: Any) -> Any:
        return values if keep is None else backend.where(keep, values, 0.0)

    def wide_total(values: Any) -> Any:
        return backend.cast(backend.total(values, axes, True), backend.float64)

    rough_sum = wide_total(masked(backend.constant(inputs)))
    if keep is None:
        count = backend.broadcast_like(backend.extent(inputs, axes), rough_sum)
    else:
        count = wide_total(backend.cast(keep, backend.float64))
    pivot = backend.cast(rough_sum / _at_least_one(backend, count), inputs.dtype)
    centred = masked(inputs - pivot)
    first, second = wide_total(centred), wide_total(centred * centred)

    origin: Any = 0.0
    if inputs.dtype == backend.float64:
        rough = sum_over_ranks(backend.stack([count, rough_sum]))
        origin = backend.constant(rough[1] / _at_least_one(backend, rough[0]))
    shift = backend.cast(pivot, backend.float64) - origin
    moved = [count, first + count * shift, second + (2 * first + count * shift) * shift]
    joint = sum_over_ranks(backend.stack(moved))

    divisor = _at_least_one(backend, backend.constant(joint[0]))
    offset = joint[1] / divisor
    variance = joint[2] / divisor - offset * offset
    moments = origin + offset, backend.where(variance < 0, 0.0, variance)
    mean, variance = (backend.cast(moment, inputs.dtype) for moment in moments)
    if keepdims:
        return mean, variance
    return backend.squeeze(mean, axes), backend.squeeze(variance, axes)


def _at_least_one(backend: Any, count: Any) -> Any:
    return backend.where(count < 1, 1.0, count)
