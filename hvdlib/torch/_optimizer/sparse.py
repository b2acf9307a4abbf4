"""Sparse gradients, which travel one by one."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from hvdlib._core.reduce_options import ReduceOptions
from hvdlib.torch._optimizer.buckets import start_allreduce
from hvdlib.torch._optimizer.gradient import SPARSE, Gradient
from hvdlib.torch._sparse import sparse_allreduce_async


def start_sparse(
    gradient: Gradient, kind: int, weight: float, options: ReduceOptions, number: int | None
) -> Callable[[], Tensor]:
    name, shape = f"optimizer {number}: {gradient.name}", gradient.parameter.shape
    local, sparse_dims = gradient.weighted(weight), kind - SPARSE
    if local is None:
        indices = torch.empty((sparse_dims, 0), dtype=torch.int64, device=gradient.device)
        values = torch.empty(
            (0, *shape[sparse_dims:]), dtype=gradient.dtype, device=gradient.device
        )
        local = torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)
    gradient.launch()
    if not options.sparse_as_dense:
        wait = sparse_allreduce_async(local.coalesce(), name, options.op, options.process_set)
        # Autograd resizes it to add to it, which the engine's memory does not allow.
        return lambda: wait().clone() if wait().is_coalesced() else wait().coalesce()
    dense = local.detach().to_dense()
    pending = start_allreduce(options, [dense], name)

    def sparse_again() -> Tensor:
        pending.wait()
        return dense.to_sparse(sparse_dims)

    return sparse_again
