"""Reductions, with those that the engine does not have as such."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from hvdlib._core.dispatch import ALLREDUCE, REDUCE, Average, Max, Min, Product, Sum
from hvdlib._native import Kind
from hvdlib.torch._distributed.calls import AND, OPS, OR, XOR, Calls
from hvdlib.torch._distributed.copies import Copies

_LOCALLY: dict[int, Callable[[Tensor, Tensor], Tensor]] = {
    Sum: torch.add,
    Min: torch.minimum,
    Max: torch.maximum,
    Product: torch.mul,
    AND: torch.bitwise_and,
    OR: torch.bitwise_or,
    XOR: torch.bitwise_xor,
}


def reduce(
    calls: Calls,
    kind: Kind,
    inputs: list[Tensor],
    outputs: list[Tensor],
    options: Any,
    root: int = 0,
    copies: Copies | None = None,
) -> Any:
    results = None if copies is None else [tensor for tensor, _ in copies]
    if (op := OPS.get(hash(options.reduceOp))) is not None:
        return calls.run(kind, inputs, outputs, options, op, root, None, copies, results)
    if options.reduceOp != ReduceOp.PREMUL_SUM:
        calls.refuse(f"{options.reduceOp.op} is no reduce op")
    # Each rank has its own factor.
    _, factor = options.reduceOp.__getstate__()
    scaled = [(tensor * factor).reshape(tensor.shape) for tensor in calls.readable(inputs)]
    if any(new.dtype != old.dtype for new, old in zip(scaled, inputs, strict=True)):
        calls.refuse("PREMUL_SUM needs floating-point tensors, of the factor's dtype if it has one")
    in_place = kind is ALLREDUCE or (kind is REDUCE and root == calls.index)
    copies = [*(zip(inputs, scaled, strict=True) if in_place else ()), *(copies or ())]
    return calls.run(
        kind, scaled, outputs, options, Sum, root, None, copies, results or outputs or inputs
    )


def check_alike(calls: Calls, tensors: list[Tensor]) -> None:
    if len(tensors) != 1 and len({(each.dtype, each.shape, each.layout) for each in tensors}) != 1:
        calls.refuse("the list needs one or more tensors, of one dtype, shape and layout")


def allreduce_as_one(calls: Calls, tensors: list[Tensor], options: Any) -> Any:
    """Each tensor counts as a rank's, and gets the result."""
    check_alike(calls, tensors)
    if tensors[0].is_sparse:
        return _allreduce_sparse(calls, tensors, options)
    if len(tensors) == 1:
        return reduce(calls, ALLREDUCE, tensors, [], options)
    if (combine := _LOCALLY.get(OPS.get(hash(options.reduceOp), -1))) is None:
        calls.refuse(f"{options.reduceOp.op} takes a list of one tensor")
    total, *others = calls.readable(tensors)
    for tensor in others:
        total = combine(total, tensor.to(total.device))
    total = total.contiguous()
    return reduce(
        calls, ALLREDUCE, [total], [], options, copies=[(each, total) for each in tensors]
    )


def _allreduce_sparse(calls: Calls, tensors: list[Tensor], options: Any) -> Any:
    if (op := OPS.get(hash(options.reduceOp))) not in (Sum, Average):
        calls.refuse(f"a sparse allreduce takes SUM or AVG, not {options.reduceOp.op}")
    calls.await_gathers_into(tensors)
    own = sum((tensor.detach() for tensor in tensors[1:]), tensors[0].detach()).coalesce()

    def finish(indices: Tensor, values: Tensor, _: Tensor) -> None:
        total = torch.sparse_coo_tensor(indices.T, values, own.shape, check_invariants=False)
        total = total.coalesce()
        if op == Average:
            total = total / (len(calls.ranks) * len(tensors))
        with torch.no_grad():
            for tensor in tensors:
                tensor.copy_(total)

    # The empty tensor has the ranks compare their shapes.
    parts = [own.indices().T, own.values(), own.values().new_empty(0, *own.shape)]
    return calls.gather_any_rows(parts, options, finish, tensors)
