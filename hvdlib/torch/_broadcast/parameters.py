"""Making the ranks' copies of a model equal, and checking that they are."""

from __future__ import annotations

import gc
import weakref
from collections.abc import ItemsView, Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from _hvdbase.ranks import name_ranks
from hvdlib._core.objects import exchange, first_difference
from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib._core.warnings import warn_caller
from hvdlib._errors import MismatchError
from hvdlib.torch._broadcast.contents import broadcast_contents, broadcast_dense, digest, is_dense
from hvdlib.torch._broadcast.write_back import Sharing, Write
from hvdlib.torch._internals import is_extra_state, is_packed_weight, is_state_dict
from hvdlib.torch._tensors import describe, has_memory, is_lazy

Parameters = Mapping[str, Any] | Iterable[Tensor] | Iterable[tuple[str, Any]]

_BROADCAST = "broadcast_parameters"


class _Entry(NamedTuple):
    name: str
    key: Any
    value: Any
    position: int


def broadcast_parameters(
    params: Parameters, root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Overwrites a model's parameters and buffers with the root's. Every member calls it.

    Tensors may be dense, sparse or quantized, and of any dtype, float8 included. Extra state that a
    module keeps is updated in place if it is a tensor, array, dict, list, set or plain object. In a
    checkpoint that no module has loaded yet, every entry is overwritten.

    Some entries of a `state_dict()` are only copies, so no write would reach the module. Examples
    are extra state that is immutable or made on the fly, a tensor that a hook has converted, and a
    quantized layer's packed weights. They are recognised by their reference counts. To make them
    equal, let the module load them::

        model.load_state_dict(hvd.broadcast_object(model.state_dict(), root_rank=0))

    Args:
        params: A `state_dict()`, or an iterable of tensors or of `(name, tensor)` pairs. The ranks
            may list the names in different orders.
        root_rank: The sender, as `rank()` numbers it.

    Raises:
        MismatchError: The ranks' models differ, or an entry that is only a copy differs. The
            message names the entry.
        ValueError: A tensor belongs to a lazy module that has not run, or is on the meta device.
            All ranks get the error.
    """
    changed, shares_any = _broadcast(params, root_rank, process_set)
    # A copy in a dict of the program's own may be read afterwards, unless it dies with this call.
    del params
    lost = [name for name, tensor in changed if tensor() is None]
    _refuse_unreachable(lost if shares_any else [], root_rank, process_set)
    if lost:
        warn_caller(
            "broadcast_parameters had no effect, since it was given only copies that nothing "
            "keeps. Keep them in a variable, and pass that to load_state_dict() afterwards."
        )


def broadcast_module(module: nn.Module, root_rank: int) -> None:
    """As `broadcast_parameters`, but with the module at hand, which can load any entry."""
    state = module.state_dict()
    sharing = Sharing(state)
    entries = _entries(state)
    copies = _copies(entries, sharing, of_live_module=True)
    direct, others = _agreed(entries, copies, _BROADCAST, global_process_set)
    received = _differing(others, root_rank, global_process_set)
    broadcast_dense([e.value for e in direct], root_rank, _BROADCAST, global_process_set)
    if received and global_process_set.rank() != root_rank:
        state.update({entry.key: roots for entry, roots in received})
        module.load_state_dict(state)


def diverged_parameters(
    params: Parameters, process_set: ProcessSet = global_process_set
) -> list[str]:
    """Returns the names of the entries whose bits differ between ranks. Every member calls it.

    It takes the same `params` as `broadcast_parameters`. Only a checksum of each entry is sent.

    Example::

        assert hvd.diverged_parameters(model.named_parameters()) == []
    """
    entries, caller = _entries(params), "diverged_parameters"
    _agreed(entries, set(), caller, process_set)
    differing = _unequal(entries, caller, process_set)
    return [entry.name for entry in sorted(differing, key=lambda entry: entry.position)]


def _broadcast(
    params: Any, root_rank: int, process_set: ProcessSet
) -> tuple[list[tuple[str, weakref.ref[Tensor]]], bool]:
    """Returns the changed tensors that only `params` holds, and whether it shares any other."""
    source = _source(params)
    sharing = Sharing(source)
    entries = _entries(source)
    is_live = _is_of_live_module(source, entries, sharing)
    is_detached = is_state_dict(source) and not is_live
    copies = _copies(entries, sharing, is_live)
    direct, others = _agreed(entries, copies, _BROADCAST, process_set)
    writes: list[Write] = []
    unreachable = []
    if received := _differing(others, root_rank, process_set):
        packed = _packed(entries)
        for entry, roots in received:
            if entry.name in packed:
                plan: list[Write] | None = [] if digest(entry.value) == digest(roots) else None
            else:
                plan = sharing.plan(entry.value, roots, not is_live and entry.name not in copies)
            if plan is None and is_detached and isinstance(source, MutableMapping):
                plan = [partial(source.__setitem__, entry.key, roots)]
            writes += plan or []
            unreachable += [entry.name] if plan is None else []
        _refuse_unreachable(unreachable, root_rank, process_set)
    # Memory that is borrowed, as from NumPy, cannot be resized. Its owner may well live on.
    owners = [entry for entry in direct if entry.value.untyped_storage().resizable()]
    unshared = [
        (entry, digest(entry.value)) for entry in owners if not sharing.is_shared(entry.value)
    ]
    broadcast_dense([entry.value for entry in direct], root_rank, _BROADCAST, process_set)
    for write in writes:
        write()
    changed = [(e.name, weakref.ref(e.value)) for e, old in unshared if digest(e.value) != old]
    return changed, len(unshared) < len(direct)


def _source(params: Any) -> Mapping[Any, Any] | list[Any]:
    """A view of a mapping's items stands for the mapping, whose references must be counted."""
    if isinstance(params, ItemsView):
        params = next((r for r in gc.get_referents(params) if isinstance(r, Mapping)), params)
    return params if isinstance(params, Mapping) else _listed(params)


def _is_of_live_module(source: object, entries: list[_Entry], sharing: Sharing) -> bool:
    """False for the program's own tensors, and for a checkpoint that it has yet to load."""
    if _packed(entries):
        return True
    if not is_state_dict(source):
        return False
    ordinary = [e.value for e in entries if is_dense(e.value) and not is_extra_state(e.name)]
    return not ordinary or any(
        isinstance(tensor, nn.Parameter) or sharing.has_shared_memory(tensor) for tensor in ordinary
    )


def _copies(entries: list[_Entry], sharing: Sharing, of_live_module: bool) -> set[str]:
    """The entries through which a plain write may not reach the module."""
    return _packed(entries) | {
        entry.name
        for entry in entries
        if is_extra_state(entry.name) or (of_live_module and not sharing.is_shared(entry.value))
    }


def _packed(entries: list[_Entry]) -> set[str]:
    """Quantized layers compute from a packed form, even where they keep the tensors too."""
    names = {entry.name for entry in entries}
    packed = set(filter(is_packed_weight, names))
    for entry in entries:
        layer = entry.name.removesuffix("weight")
        if getattr(entry.value, "is_quantized", False) and f"{layer}scale" in names:
            packed |= {entry.name, f"{layer}bias"} & names
    return packed


def _differing(
    entries: list[_Entry], root_rank: int, process_set: ProcessSet
) -> list[tuple[_Entry, Any]]:
    """Those that are not the same on all ranks, each with the root's value."""
    unequal = _unequal(entries, _BROADCAST, process_set)
    if not unequal:
        return []
    values = [e.value.detach() if isinstance(e.value, Tensor) else e.value for e in unequal]
    roots = broadcast_contents(values, root_rank, _BROADCAST, process_set)
    return list(zip(unequal, roots, strict=True))


def _unequal(entries: list[_Entry], caller: str, process_set: ProcessSet) -> list[_Entry]:
    if not entries:
        return []
    digests, problem = [], ""
    for entry in entries:
        try:
            digests.append(digest(entry.value))
        except Exception as error:
            problem = problem or f"params[{entry.name!r}] cannot be pickled: {error!r}"
    given = exchange((problem, digests), caller, process_set)
    _refuse_problems({rank: problem for rank, (problem, _) in given.items()})
    columns = zip(*(digests for _, digests in given.values()), strict=True)
    return [entry for entry, column in zip(entries, columns, strict=True) if len(set(column)) > 1]


def _refuse_unreachable(own: list[str], root_rank: int, process_set: ProcessSet) -> None:
    given = {rank: names for rank, names in exchange(own, _BROADCAST, process_set).items() if names}
    if names := sorted({name for names in given.values() for name in names}):
        listed = ", ".join(map(repr, names[:8])) + (", and more" if len(names) > 8 else "")
        raise MismatchError(
            f"ranks disagree about {listed}: on {name_ranks(list(given))} the value differs from "
            f"that on rank {root_rank}, and the state_dict holds only a copy of it, through which "
            "broadcast_parameters cannot reach the module. Use model.load_state_dict("
            f"hvd.broadcast_object(model.state_dict(), {root_rank})), or leave out the entries "
            "that are meant to differ.",
            [root_rank, *given],
        )


def _agreed(
    entries: list[_Entry], copies: set[str], caller: str, process_set: ProcessSet
) -> tuple[list[_Entry], list[_Entry]]:
    """Checks that the ranks have the same entries. Returns those that all can simply overwrite,
    and the others."""
    problems = (f"params[{e.name!r}] {why}" for e in entries if (why := _problem_with(e.value)))
    problem = next(problems, "")
    manifest = [] if problem else [f"{entry.name}, {_describe(entry)}" for entry in entries]
    given = exchange((problem, manifest, sorted(copies)), caller, process_set)
    _refuse_problems({rank: own[0] for rank, own in given.items()})
    manifests = {rank: own[1] for rank, own in given.items()}
    if error := first_difference(f"the tensors given to {caller}", manifests):
        raise error
    anywhere = {name for own in given.values() for name in own[2]}
    direct = {e.position for e in entries if is_dense(e.value) and e.name not in anywhere}
    return (
        [entry for entry in entries if entry.position in direct],
        [entry for entry in entries if entry.position not in direct],
    )


def _refuse_problems(given: Mapping[int, str]) -> None:
    if problem := next(filter(None, given.values()), None):
        ranks = [rank for rank in given if given[rank] == problem]
        raise ValueError(problem if len(given) == 1 else f"on {name_ranks(ranks)}, {problem}")


def _problem_with(value: object) -> str | None:
    if not isinstance(value, Tensor):
        return None
    if is_lazy(value):
        return "belongs to a lazy module that has no weights yet; run a forward pass first"
    if value.is_meta:
        return "is on the meta device, and has no values; call to_empty() on the module first"
    if not (value.is_cpu or value.is_cuda):
        return f"is on {value.device}; only CPU and CUDA tensors are supported"
    if value.is_nested or value.is_mkldnn:
        return "is a nested or mkldnn tensor, which is not supported"
    if not has_memory(value):
        return f"is a {type(value).__name__}, which has no memory of its own to communicate"
    return None


def _describe(entry: _Entry) -> str:
    if is_extra_state(entry.name) or not isinstance(entry.value, Tensor):
        return "extra state"
    layout = entry.value.layout
    return describe(entry.value) + ("" if layout is torch.strided else f" in {layout}")


def _listed(params: Any) -> list[Any]:
    if not isinstance(params, Iterable) or isinstance(params, Tensor | str | nn.Module):
        raise ValueError(f"params must be a state_dict or a list of tensors, not {type(params)}")
    return list(params)


def _entries(params: Any) -> list[_Entry]:
    """In an order that all ranks share: those without a name as listed, and the rest by name."""
    is_mapping = isinstance(params, Mapping)
    items = sorted(params.items(), key=lambda i: str(i[0])) if is_mapping else _listed(params)
    named, unnamed = [], []
    for position, item in enumerate(items):
        if isinstance(item, tuple) and len(item) == 2:
            if item[1] is not None or is_extra_state(item[0]):
                named.append(_Entry(str(item[0]), *item, position))
        elif isinstance(item, Tensor):
            unnamed.append(_Entry(str(position), position, item, position))
        elif item is not None:
            raise ValueError(f"params[{position}] is no tensor or (name, tensor), but {type(item)}")
    entries = unnamed + sorted(named, key=lambda entry: entry.name)
    is_state = (isinstance(e.value, Tensor) or is_extra_state(e.name) for e in entries)
    if entries and not any(is_state) and not is_state_dict(params):
        raise ValueError("params holds no tensor; broadcast_object takes other objects")
    return entries
