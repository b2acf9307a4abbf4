"""The contents of any tensor or picklable object: as plain tensors, as a digest, and in transit."""

from __future__ import annotations

import hashlib
import io
import pickle
from collections.abc import Mapping, Sequence, Set
from types import BuiltinFunctionType, FunctionType
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from hvdlib import _native
from hvdlib._core.dispatch import BROADCAST
from hvdlib._core.objects import broadcast_object
from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib.torch._collectives import collectives
from hvdlib.torch._internals import sparse_indices, sparse_values
from hvdlib.torch._tensors import DTYPES

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_quantized


def parts(tensor: Tensor) -> list[Tensor]:
    """Dense tensors, in dtypes that the engine has, which share the tensor's memory."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        return [sparse_indices(tensor), *parts(sparse_values(tensor))]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), *parts(tensor.values())]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), *parts(tensor.values())]
    if tensor.is_quantized:
        # All of the storage, since some dtypes pack several elements into a byte.
        empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        return [empty.set_(tensor.untyped_storage())]
    return [tensor if tensor.dtype in DTYPES else tensor.view(_INTEGERS[tensor.element_size()])]


def outline(tensor: Tensor) -> list[object]:
    """All that makes up the tensor's value, except the elements of its `parts`."""
    found: list[object] = [tensor.dtype, tensor.layout, tensor.shape]
    if tensor.is_sparse:
        found.append(tensor.is_coalesced())
    elif tensor.is_quantized:
        found += [tensor.stride(), tensor.storage_offset()]
        if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            found += [tensor.q_scale(), tensor.q_zero_point()]
        else:
            channels = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
            found += [tensor.q_per_channel_axis(), *map(_checksum, channels)]
    return [*found, *(part.shape for part in parts(tensor))]


def digest(value: object) -> str:
    """Equal on ranks whose values are equal bit for bit. It raises what pickling would."""
    return _digest(value, ())


def _digest(value: Any, enclosing: tuple[int, ...]) -> str:
    """Pickles will not do: they show the order of sets, and the addresses of tensors."""
    if id(value) in enclosing:
        return f"cycle to {enclosing.index(id(value))}"
    inside = (*enclosing, id(value))
    content: object
    if value is None or type(value) in (bool, int, float, complex, str, bytes, bytearray):
        content = value
    elif isinstance(value, Tensor):
        content = outline(value), [_checksum(part) for part in parts(value)]
    elif isinstance(value, Mapping):
        content = sorted(
            (_digest(key, inside), _digest(item, inside)) for key, item in value.items()
        )
    elif isinstance(value, Set):
        content = "set", sorted(_digest(item, inside) for item in value)
    elif isinstance(value, list | tuple):
        content = "sequence", [_digest(item, inside) for item in value]
    elif isinstance(value, type | FunctionType | BuiltinFunctionType):
        content = value.__module__, value.__qualname__
    elif isinstance(value, torch.ScriptObject):
        content = _digest(value.__getstate__(), inside)
    else:
        reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
        pickled = reducer(value) if reducer else value.__reduce_ex__(4)
        if not isinstance(pickled, str):
            pickled = [*pickled[:3], *(list(items or ()) for items in pickled[3:5])]
        content = _digest(pickled, inside)
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


def _checksum(tensor: Tensor) -> int:
    if tensor.numel() == 0:
        return 0
    values = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    return _native.checksum(values.data_ptr(), values.numel() * values.element_size())


def broadcast_dense(
    tensors: Sequence[Tensor], root_rank: int, name: str, process_set: ProcessSet
) -> None:
    """In place. `tensors` lie on the same kinds of device on all ranks."""
    plain = [unexpanded(part) for tensor in tensors for part in parts(tensor)]
    groups = [[t for t in plain if t.is_cpu], [t for t in plain if not t.is_cpu]]
    for group in [group for group in groups if group] or [[]]:
        collectives.call(BROADCAST, group, root_rank, name, process_set, in_place=True)


def unexpanded(tensor: Tensor) -> Tensor:
    """Each element of a buffer that `expand` has made, once."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


def broadcast_contents(contents: Any, root_rank: int, name: str, process_set: ProcessSet) -> Any:
    """As `broadcast_object`, but dense tensors are not pickled, and arrive on the CPU."""
    is_root = global_process_set.rank() == root_rank
    message = broadcast_object(_WithoutTensors(contents), root_rank, name, process_set)
    broadcast_dense(message.tensors, root_rank, name, process_set)
    return contents if is_root else message.unpickle()


class _WithoutTensors:
    """An object that travels without its dense tensors. It arrives with empty ones to fill."""

    def __init__(self, contents: Any) -> None:
        self._contents = contents
        self._pickled = b""
        self.tensors: list[Tensor] = []

    def __getstate__(self) -> tuple[bytes, list[Any]]:
        found: dict[Tensor, int] = {}

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, item: Any) -> int | None:
                plain = type(item) is Tensor and is_dense(item) and not item.is_meta
                return found.setdefault(item, len(found)) if plain else None

        stream = io.BytesIO()
        Pickler(stream).dump(self._contents)
        # The root's own tensors are only read, but one that is expanded could not be broadcast.
        # All go through the host, since the root's device number means nothing to its peers.
        self.tensors = [tensor.detach().cpu().contiguous() for tensor in found]
        return stream.getvalue(), [torch.empty_like(t.detach(), device="meta") for t in found]

    def __setstate__(self, state: tuple[bytes, list[Any]]) -> None:
        self._pickled, outlines = state
        self.tensors = [torch.empty_like(outline, device="cpu") for outline in outlines]

    def unpickle(self) -> Any:
        tensors = self.tensors

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: Any) -> Tensor:
                return tensors[int(index)]

        return Unpickler(io.BytesIO(self._pickled)).load()
