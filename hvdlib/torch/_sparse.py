"""Allreduce of sparse tensors, by gathering their entries."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hvdlib._calls import Average, Sum, note_rejection
from hvdlib._handles import synchronize
from hvdlib._process_set import ProcessSet, global_process_set, usable
from hvdlib.torch import _streams
from hvdlib.torch._collectives import grouped_allgather_async


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Returns a function that waits and gives the result, a COO tensor that is not coalesced."""
    if problem := _problem(tensor, op):
        note_rejection(process_set, name)
        raise ValueError(problem)
    shape, entries = tensor.shape, tensor.detach()
    # It has no rows, and is there so that the engine compares the ranks' shapes and ops.
    signature = torch.empty((0, op, *shape), dtype=torch.uint8, device=tensor.device)
    parts = [entries._indices().t(), entries._values(), signature]
    handle = grouped_allgather_async(parts, name, process_set)
    members = len(usable(process_set).ranks)

    @cache
    def wait() -> Tensor:
        indices, values, _ = synchronize(handle)
        if op == Average:
            exact = values.is_floating_point() or values.is_complex()
            values.div_(members, rounding_mode=None if exact else "trunc")
        result = torch.sparse_coo_tensor(
            indices.t().contiguous(), values, shape, device=values.device, check_invariants=False
        )
        _streams.complete(result)
        return result

    return wait


def _problem(tensor: Any, op: int) -> str | None:
    if not isinstance(tensor, Tensor) or not tensor.is_sparse:
        given = tensor.layout if isinstance(tensor, Tensor) else type(tensor)
        return f"sparse_allreduce_async takes a sparse COO tensor, not {given}"
    if op not in (Average, Sum):
        return f"a sparse allreduce takes op=Average or op=Sum, not {op!r}"
    return None
