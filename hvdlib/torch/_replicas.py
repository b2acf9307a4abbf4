"""Making the ranks' copies of a model and an optimizer equal, and checking that they are."""

from __future__ import annotations

import io
import pickle
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.optim import Optimizer

from hvdlib._agreement import exchange, first_difference
from hvdlib._calls import BROADCAST, Max
from hvdlib._objects import broadcast_object
from hvdlib._process_set import ProcessSet, global_process_set
from hvdlib.torch._collectives import allreduce_, collectives
from hvdlib.torch._tensors import DTYPES, describe, refuse_unsupported

Parameters = Mapping[str, Tensor] | Iterable[Tensor] | Iterable[tuple[str, Tensor]]


def broadcast_parameters(
    params: Parameters, root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Overwrites the tensors with those of `root_rank`.

    `params` is a `state_dict()`, or an iterable of tensors or of `(name, tensor)` tuples.
    """
    named = _agreed(params, "broadcast_parameters", process_set)
    _broadcast([tensor for _, tensor in named], root_rank, "broadcast_parameters", process_set)


def diverged_parameters(
    params: Parameters, process_set: ProcessSet = global_process_set
) -> list[str]:
    """The names of the tensors whose bits are not the same on all ranks. Every rank calls it.

    It takes what `broadcast_parameters` does. Only a checksum of each tensor travels.
    """
    named = _agreed(params, "diverged_parameters", process_set)
    sums = torch.tensor([_checksum(tensor) for _, tensor in named], dtype=torch.int64, device="cpu")
    bounds = torch.stack([sums, -sums])
    allreduce_(bounds, name="diverged_parameters", op=Max, process_set=process_set)
    return [name for (name, _), gap in zip(named, bounds.sum(0).tolist(), strict=True) if gap]


def broadcast_optimizer_state(
    optimizer: Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives every rank the state and options of `root_rank`, whatever state it had or lacked.

    No weight or gradient changes. `model` is not needed.
    """
    name = "broadcast_optimizer_state"
    groups = [group["params"] for group in optimizer.param_groups]
    shapes = [f"{list(p.shape)} in group {i}" for i, group in enumerate(groups) for p in group]
    if error := first_difference("an optimizer's parameters", exchange(shapes, name, process_set)):
        raise error
    is_root = global_process_set.rank() == root_rank
    parcel = _Parcel(optimizer.state_dict()) if is_root else None
    received = broadcast_object(parcel, root_rank, name, process_set)
    _broadcast(received.tensors, root_rank, name, process_set)
    if is_root:
        return
    saved = received.open()
    optimizer.load_state_dict(saved)
    # Loading casts state to its parameter's dtype, which the root's need not have.
    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        for parameter, index in zip(group, saved_group["params"], strict=True):
            for key, value in saved["state"].get(index, {}).items():
                loaded = optimizer.state[parameter].get(key)
                if isinstance(value, Tensor) and isinstance(loaded, Tensor):
                    optimizer.state[parameter][key] = value.to(loaded.device)


class _Parcel:
    """An object that travels without its dense tensors. It arrives with empty ones to fill."""

    def __init__(self, contents: Any) -> None:
        self._contents = contents
        self._pickled = b""
        self.tensors: list[Tensor] = []

    def __getstate__(self) -> tuple[bytes, list[Any]]:
        found: dict[Tensor, int] = {}

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, item: Any) -> int | None:
                plain = type(item) is Tensor and item.layout is torch.strided and not item.is_meta
                return (
                    found.setdefault(item, len(found)) if plain and item.dtype in DTYPES else None
                )

        stream = io.BytesIO()
        Pickler(stream).dump(self._contents)
        # The root's own tensors are only read, but one that is expanded could not be broadcast.
        # All go through the host, since the root's device number means nothing to its peers.
        self.tensors = [tensor.detach().cpu().contiguous() for tensor in found]
        return stream.getvalue(), [torch.empty_like(t.detach(), device="meta") for t in found]

    def __setstate__(self, state: tuple[bytes, list[Any]]) -> None:
        self._pickled, outlines = state
        self.tensors = [torch.empty_like(outline, device="cpu") for outline in outlines]

    def open(self) -> Any:
        tensors = self.tensors

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: Any) -> Tensor:
                return tensors[int(index)]

        return Unpickler(io.BytesIO(self._pickled)).load()


def _broadcast(tensors: list[Tensor], root_rank: int, name: str, process_set: ProcessSet) -> None:
    """`tensors` lie on the same kinds of device on all ranks."""
    tensors = list(map(_unexpanded, tensors))
    groups = [[t for t in tensors if t.is_cpu], [t for t in tensors if not t.is_cpu]]
    for group in [group for group in groups if group] or [[]]:
        collectives._call(BROADCAST, group, root_rank, name, process_set, in_place=True)


def _unexpanded(tensor: Tensor) -> Tensor:
    """Each element of a buffer that `expand` has made, once."""
    if tensor.layout != torch.strided or 0 not in tensor.stride():
        return tensor
    return tensor.detach()[tuple(slice(None if step else 1) for step in tensor.stride())]


def _agreed(params: Any, caller: str, process_set: ProcessSet) -> list[tuple[str, Tensor]]:
    named = _named_tensors(params)
    manifest = [f"{name}, {describe(tensor)}" for name, tensor in named]
    manifests = exchange(manifest, caller, process_set)
    if error := first_difference(f"the tensors given to {caller}", manifests):
        raise error
    return named


def _named_tensors(params: Any) -> list[tuple[str, Tensor]]:
    if isinstance(params, Mapping):
        entries = sorted(params.items(), key=lambda item: str(item[0]))
    elif isinstance(params, Iterable) and not isinstance(params, Tensor | str | torch.nn.Module):
        entries = [e if isinstance(e, tuple) else (index, e) for index, e in enumerate(params)]
    else:
        raise ValueError(f"params must be a state_dict or a list of tensors, not {type(params)}")
    named = [(str(name), tensor) for name, tensor in entries if tensor is not None]
    for name, tensor in named:
        try:
            refuse_unsupported(tensor)
        except ValueError as error:
            raise ValueError(f"params[{name!r}]: {error}") from None
    return named


def _checksum(tensor: Tensor) -> int:
    if tensor.numel() == 0:
        return 0
    values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return zlib.crc32(values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data)
