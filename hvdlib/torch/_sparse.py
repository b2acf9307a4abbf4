"""Allreduce of sparse tensors, by gathering their entries."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hvdlib._core.dispatch import Average, Sum, note_rejection
from hvdlib._core.handles import synchronize
from hvdlib._core.process_set import ProcessSet, global_process_set, usable
from hvdlib.torch._collectives import grouped_allgather_async
from hvdlib.torch._internals import sparse_indices, sparse_values
from hvdlib.torch._tensors import wait_for_stream


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Starts an allreduce of a sparse COO tensor, by gathering the ranks' entries.

    See `allreduce` for `name` and `process_set`.

    Args:
        tensor: It must have the same shape and dtype on all ranks. Its entries may differ.
        op: `Average` or `Sum`.

    Returns:
        A function without arguments that waits for the result and returns it as a COO tensor. The
        result is not coalesced, unless it is an average of integers.

    Example::

        wait = hvd.sparse_allreduce_async(gradient, "embedding", hvd.Sum)
        total = wait().coalesce()
    """
    if problem := _problem(tensor, op):
        note_rejection(process_set, name)
        raise ValueError(problem)
    shape, entries = tensor.shape, tensor.detach()
    truncates = op == Average and not (tensor.is_floating_point() or tensor.is_complex())
    if truncates:  # as in a dense average, a rank's own duplicates add up in the dtype
        entries = entries.coalesce()
    # It has no rows, and is there so that the engine compares the ranks' shapes and ops.
    signature = torch.empty((0, op, *shape), dtype=torch.uint8, device=tensor.device)
    parts = [sparse_indices(entries).t(), sparse_values(entries), signature]
    handle = grouped_allgather_async(parts, name, process_set)
    members = len(usable(process_set).ranks)

    @cache
    def wait() -> Tensor:
        indices, values, _ = synchronize(handle)
        indices = indices.t().contiguous()
        if truncates:
            result = _integer_average(indices, values, shape, members)
        else:
            result = _coo(indices, values.div_(members) if op == Average else values, shape)
        wait_for_stream(result)
        return result

    return wait


def _coo(indices: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, check_invariants=False
    )


def _integer_average(indices: Tensor, values: Tensor, shape: torch.Size, members: int) -> Tensor:
    """Truncates once for each index. Quotients and remainders add up apart, and cannot overflow."""
    wide = values.long()
    quotients = _coo(indices, wide // members, shape).coalesce()
    remainders = _coo(indices, wide % members, shape).coalesce().values()
    result = quotients.values() + remainders // members
    result += (result < 0) & (remainders % members > 0)  # from rounding down to toward zero
    return _coo(quotients.indices(), result.to(values.dtype), shape).coalesce()


def _problem(tensor: Any, op: int) -> str | None:
    if not isinstance(tensor, Tensor) or not tensor.is_sparse:
        given = tensor.layout if isinstance(tensor, Tensor) else type(tensor)
        return f"sparse_allreduce_async takes a sparse COO tensor, not {given}"
    if op not in (Average, Sum):
        return f"a sparse allreduce takes op=Average or op=Sum, not {op!r}"
    if op == Average and tensor.dtype == torch.bool:
        return "booleans have no average; use op=Sum"
    return None
