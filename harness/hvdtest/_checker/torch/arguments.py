"""What the arguments of a process group's methods say, in the forms that torch's functions use."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hvdtest._checker.recording.communicator import Communicator
from hvdtest._shared import calls as c
from hvdtest._shared.calls import Terms

_PLAIN = (Tensor, torch.nn.Parameter)
_ops: dict[int, str] = {}


@functools.cache
def _type_name(dtype: torch.dtype) -> str | None:
    """A view as bytes stands for any type."""
    return None if dtype == torch.uint8 else str(dtype).removeprefix("torch.")


def data(tensor: Tensor) -> c.Data | None:
    if type(tensor) not in _PLAIN:  # It may be fake, or stand for other tensors.
        raise TypeError(type(tensor))
    return None if tensor.is_sparse else (_type_name(tensor.dtype), tensor.nbytes)


def _joined(tensors: Sequence[Tensor]) -> c.Data | None:
    if len(tensors) == 1:
        return data(tensors[0])
    parts = [data(tensor) for tensor in tensors]
    if None in parts:
        return None
    return _type_name(tensors[0].dtype), sum(tensor.nbytes for tensor in tensors)


def _each(comm: Communicator, tensors: Sequence[Tensor]) -> c.Data | None:
    if len(tensors) != comm.size or data(tensors[0]) is None:
        raise ValueError(len(tensors))
    sizes = tuple(tensor.nbytes for tensor in tensors)
    return _type_name(tensors[0].dtype), sizes[0] if len(set(sizes)) == 1 else sizes


def _split(comm: Communicator, tensor: Tensor, rows: Sequence[int] = ()) -> c.Data | None:
    if data(tensor) is None:
        return None
    if not rows:
        return _type_name(tensor.dtype), tensor.nbytes // comm.size
    if len(rows) != comm.size or sum(rows) != len(tensor):
        raise ValueError(rows)
    row = tensor.nbytes // max(len(tensor), 1)
    return _type_name(tensor.dtype), tuple(int(count) * row for count in rows)


def _op(options: Any) -> str:
    if (key := hash(op := options.reduceOp)) not in _ops:
        _ops[key] = op.op.name
    return _ops[key]


def _root(comm: Communicator, options: Any) -> int:
    if not 0 <= (root := int(options.rootRank)) < comm.size:
        raise ValueError(root)
    return root


def _allreduce(comm: Communicator, tensors: Any, opts: Any) -> Terms:
    each = _joined(tensors)
    return c.make_terms(("allreduce", c.ANY, _op(opts), each, each, None, None))


def _reduce(comm: Communicator, tensors: Any, opts: Any) -> Terms:
    return Terms("reduce", _root(comm, opts), _op(opts), each := _joined(tensors), each)


def _broadcast(comm: Communicator, tensors: Any, opts: Any) -> Terms:
    (tensor,) = tensors
    if (root := _root(comm, opts)) == comm.rank:
        return Terms("broadcast", root, sent=data(tensor), source=tensor)
    return Terms("broadcast", root, received=data(tensor))


def _allgather(comm: Communicator, outputs: Any, inputs: Any, opts: Any) -> Terms:
    ((tensor,), (parts,)) = inputs, outputs
    return Terms("allgather" + c.VARYING, c.ANY, None, data(tensor), _each(comm, parts), tensor)


def _allgather_single(comm: Communicator, output: Any, tensor: Any, opts: Any) -> Terms:
    return Terms("allgather" + c.VARYING, c.ANY, None, data(tensor), _split(comm, output), tensor)


def _gather(comm: Communicator, outputs: Any, inputs: Any, opts: Any) -> Terms:
    (tensor,), root = inputs, _root(comm, opts)
    received = _each(comm, outputs[0]) if root == comm.rank else None
    return Terms("gather", root, None, data(tensor), received, tensor)


def _gather_single(comm: Communicator, output: Any, tensor: Any, opts: Any) -> Terms:
    received = _split(comm, output) if (root := _root(comm, opts)) == comm.rank else None
    return Terms("gather", root, None, data(tensor), received, tensor)


def _scatter(comm: Communicator, outputs: Any, inputs: Any, opts: Any) -> Terms:
    (tensor,), root = outputs, _root(comm, opts)
    sent = _each(comm, inputs[0]) if root == comm.rank else None
    return Terms("scatter", root, None, sent, data(tensor))


def _reduce_scatter(comm: Communicator, outputs: Any, inputs: Any, opts: Any) -> Terms:
    ((tensor,), (parts,)) = outputs, inputs
    return Terms("reduce_scatter" + c.VARYING, c.ANY, _op(opts), _each(comm, parts), data(tensor))


def _reduce_scatter_single(comm: Communicator, output: Any, tensor: Any, opts: Any) -> Terms:
    sent = _split(comm, tensor)
    return Terms("reduce_scatter" + c.VARYING, c.ANY, _op(opts), sent, data(output))


def _alltoall(comm: Communicator, outputs: Any, inputs: Any, opts: Any) -> Terms:
    return Terms("alltoall" + c.VARYING, c.ANY, None, _each(comm, inputs), _each(comm, outputs))


def _alltoall_single(
    comm: Communicator, output: Any, tensor: Any, output_rows: Any, rows: Any, opts: Any
) -> Terms:
    sent, received = _split(comm, tensor, rows), _split(comm, output, output_rows)
    return Terms("alltoall" + c.VARYING, c.ANY, None, sent, received)


def _only(operation: str) -> Callable[..., Terms]:
    return lambda *_, **__: Terms(operation)


# Those that torch 2.13 has renamed are there twice. They raise for any other form of arguments.
COLLECTIVES: dict[str, Callable[..., Terms]] = {
    "barrier": _only("barrier"),
    "broadcast": _broadcast,
    "reduce": _reduce,
    "gather": _gather,
    "gather_single": _gather_single,
    "scatter": _scatter,
    "allgather": _allgather,
    "reduce_scatter": _reduce_scatter,
    "alltoall": _alltoall,
    **dict.fromkeys(("allreduce", "allreduce_coalesced"), _allreduce),
    **dict.fromkeys(("all_gather_single", "_allgather_base"), _allgather_single),
    **dict.fromkeys(("reduce_scatter_single", "_reduce_scatter_base"), _reduce_scatter_single),
    **dict.fromkeys(("all_to_all_single", "alltoall_base"), _alltoall_single),
    **dict.fromkeys(
        ("allgather_coalesced", "all_gather_single_coalesced", "allgather_into_tensor_coalesced"),
        _only("allgather_coalesced"),
    ),
    **dict.fromkeys(
        ("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"),
        _only("reduce_scatter_coalesced"),
    ),
}


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from tensors_in(member)


def first_tensor(arguments: tuple[Any, ...]) -> Tensor | None:
    """Of a method's, which begin with the group."""
    first = arguments[1] if len(arguments) > 1 else None
    if type(first) is list and first:
        first = first[0]
    return first if type(first) is Tensor else next(tensors_in(arguments), None)


def memory(tensor: Tensor) -> memoryview | None:
    """Its bytes, if they are in one piece on the host. Valid while it keeps its storage."""
    is_plain = type(tensor) in _PLAIN and tensor.is_cpu and tensor.layout is torch.strided
    if not (is_plain and tensor.is_contiguous() and (size := tensor.nbytes)):
        return None
    return memoryview(_Memory.from_address(tensor.data_ptr())).cast("B")[:size]


# One type for every length, as ctypes keeps each type that it has made.
_Memory = ctypes.c_ubyte * (1 << 46)


def blank(content: c.Data | None, peer: int) -> Tensor:
    """A tensor such as a call exchanges with `peer`."""
    name, sizes = content or (None, 0)
    dtype = getattr(torch, name or "uint8")
    size = sizes if isinstance(sizes, int) else sizes[peer]
    return torch.zeros(size // dtype.itemsize, dtype=dtype, device="cpu")
