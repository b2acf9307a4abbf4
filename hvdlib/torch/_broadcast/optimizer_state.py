"""Broadcasting and loading an optimizer's state, into the objects that it already has.

`load_state_dict` makes new groups, a new state and new tensors. Wrappers, schedulers and compiled
steps keep the old ones, and would go on steering those.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from hvdlib._core.objects import exchange, first_difference
from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib.torch._broadcast.contents import broadcast_contents, is_dense
from hvdlib.torch._broadcast.write_back import overwrite
from hvdlib.torch._tensors import has_memory

_NAME = "broadcast_optimizer_state"
# Of a DistributedOptimizer: the names that it was given, by parameter.
NAMES_ATTRIBUTE = "_hvd_names"
_KEPT = ("param_groups", "state")
# A longer list holds data, such as a sampler's indices, and no optimizers.
_MOST = 1000

# For each group, a key for each parameter: its name if it has one, and a count of its like.
ParameterKeys = list[list[tuple[str, int]]]


def broadcast_optimizer_state(
    optimizer: Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Copies the root's optimizer state and options to the other ranks. Every member calls it.

    The other ranks may have any state or none, so only the root needs to load a checkpoint. No
    weight or gradient changes. `param_groups`, each group, `state` and each parameter's entry stay
    the same objects, so wrappers such as Lookahead may keep them. So do tensors, learning rates
    included, if their shape and dtype are the root's. A `TorchState` restores and syncs likewise.

    Parameters are matched by the names given to `DistributedOptimizer`, else by those in `model`,
    else by the optimizer's `param_names`, else by position. With names, each rank may list a group
    in its own order. If the state is laid out by position, as in LBFGS, the groups take on the
    root's order.

    Args:
        optimizer: A plain or a distributed optimizer.
        root_rank: The sender, as `rank()` numbers it.
        model: Supplies the parameters' names.

    Raises:
        MismatchError: The ranks' parameters differ, or one is in different groups.
    """
    keys = _agreed_keys(optimizer, model, process_set)
    is_root = global_process_set.rank() == root_rank
    contents = None
    if is_root:
        saved = optimizer.state_dict()
        contents = keys, saved, live_entries(optimizer, saved)
    root_keys, saved, live = broadcast_contents(contents, root_rank, _NAME, process_set)
    if is_root:
        return
    # Loading matches by position, whatever the form of the state_dict.
    keeps_roots_order = keys == root_keys or _depends_on_order(optimizer, saved)
    _reorder(optimizer, keys, root_keys)
    try:
        load_in_place(optimizer, saved, live)
    finally:
        if not keeps_roots_order:
            _reorder(optimizer, root_keys, keys)


def live_entries(optimizer: Optimizer, saved: Any) -> list[dict[Any, Any]]:
    """For each parameter, the state that `saved` holds as it is, and not in some other form."""
    found = {id(value) for value in _nested(saved)}
    states = [optimizer.state.get(parameter) for parameter in parameters_of(optimizer)]
    return [
        {key: v for key, v in state.items() if id(v) in found} if isinstance(state, dict) else {}
        for state in states
    ]


def load_in_place(loader: Any, saved: Any, live: list[dict[Any, Any]] | None = None) -> None:
    """`loader.load_state_dict(saved)`, where `loader` is an optimizer, or may hold some."""
    optimizers = list(_optimizers_in(loader, set()))
    before = [(o, name, getattr(o, name, None)) for o in optimizers for name in _KEPT]
    # A property that makes its value anew has nothing to keep.
    before = [(o, name, old) for o, name, old in before if getattr(o, name, None) is old]
    loader.load_state_dict(saved)
    if live:
        for parameter, entries in zip(parameters_of(loader), live, strict=False):
            for key, value in entries.items():
                state = loader.state[parameter]
                state[key] = _uncast(state[key], value) if key in state else value
    merger = _Merger([parameter for o in optimizers for parameter in parameters_of(o)])
    for optimizer, name, old in before:
        kept = merger.merge(old, getattr(optimizer, name, None), name == "param_groups")
        if getattr(optimizer, name, None) is not kept:
            setattr(optimizer, name, kept)
    for owner in [loader, *optimizers] if optimizers else []:
        attributes = getattr(owner, "__dict__", {})
        attributes.update({name: merger.successor(value) for name, value in attributes.items()})


class _Merger:
    """Copies new values into old objects, and remembers which object stands for which."""

    def __init__(self, parameters: list[Tensor]) -> None:
        weights = [t for p in parameters for t in (p, p.grad) if t is not None]
        self._weights = {t.untyped_storage().data_ptr() for t in weights if _is_plain(t)}
        self._taken: set[int] = set()
        self._merged: dict[int, tuple[Any, Any]] = {}

    def successor(self, new: Any) -> Any:
        return self._merged[id(new)][1] if id(new) in self._merged else new

    def merge(self, old: Any, new: Any, is_option: bool) -> Any:
        if old is new or id(new) in self._merged:
            return self.successor(new)
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            # An option's device is this rank's choice, but that of state follows from the options.
            fits = self._fits(old, new) and (is_option or old.device == new.device)
            if fits and self._take(old.data_ptr(), old, new):
                overwrite(old, new)
        elif isinstance(old, MutableMapping) and isinstance(new, Mapping):
            if self._take(id(old), old, new):
                items = {key: self.merge(old.get(key), new[key], is_option) for key in new}
                old.clear()
                old.update(items)
        elif isinstance(old, list) and isinstance(new, list):
            if self._take(id(old), old, new):
                olds = old + [None] * len(new)
                old[:] = [self.merge(*pair, is_option) for pair in zip(olds, new, strict=False)]
        elif type(old) is type(new) is tuple and len(old) == len(new):
            return tuple(self.merge(*pair, is_option) for pair in zip(old, new, strict=True))
        return self.successor(new)

    def _take(self, address: int, old: Any, new: Any) -> bool:
        """Groups may share a rate here, and have different ones in what is loaded."""
        if address in self._taken:
            return False
        self._taken.add(address)
        self._merged[id(new)] = new, old  # `new` is kept, or its id could be used again
        return True

    def _fits(self, old: Tensor, new: Tensor) -> bool:
        return (
            _is_plain(old)
            and _is_plain(new)
            and (old.shape, old.dtype) == (new.shape, new.dtype)
            and 0 not in old.stride()
            and old.untyped_storage().data_ptr() not in self._weights
        )


def _is_plain(tensor: Tensor) -> bool:
    return is_dense(tensor) and has_memory(tensor) and not tensor.is_meta


def _uncast(loaded: Any, value: Any) -> Any:
    """`value`, on the devices of `loaded`. Loading casts all state to its parameter's dtype."""
    if isinstance(loaded, Tensor) and isinstance(value, Tensor):
        return value.to(loaded.device)
    if type(loaded) is type(value) is dict and loaded.keys() == value.keys():
        return {key: _uncast(loaded[key], item) for key, item in value.items()}
    if type(loaded) is type(value) and type(value) in (list, tuple) and len(loaded) == len(value):
        return type(value)(map(_uncast, loaded, value))
    return value if isinstance(value, str) else loaded


def _optimizers_in(value: Any, seen: set[int], depth: int = 2) -> Iterator[Any]:
    """Inner ones first, since a wrapper's `param_groups` may be a property that reads theirs."""
    if id(value) in seen or isinstance(value, Tensor | type):
        return
    is_optimizer = isinstance(getattr(value, "param_groups", None), list)
    if is_optimizer:
        seen.add(id(value))
    elif depth == 0:
        return
    members = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    for member in list(islice(members.values() if isinstance(members, dict) else members, _MOST)):
        yield from _optimizers_in(member, seen, 1 if is_optimizer else depth - 1)
    if is_optimizer:
        yield value


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return list(chain.from_iterable(group["params"] for group in optimizer.param_groups))


def _agreed_keys(
    optimizer: Optimizer, model: torch.nn.Module | None, process_set: ProcessSet
) -> ParameterKeys:
    sources = _names(optimizer, model)
    # Only the root may have names, from the checkpoint that it loaded.
    everyones = exchange([bool(names) for names in sources], _NAME, process_set).values()
    usable = [all(column) for column in zip(*everyones, strict=True)]
    names = next((names for names, is_usable in zip(sources, usable, strict=True) if is_usable), {})
    keys: ParameterKeys = []
    manifest = []
    for index, group in enumerate(optimizer.param_groups):
        counts: dict[str, int] = {}
        keys.append([])
        for parameter in group["params"]:
            name = names.get(parameter, "")
            counts[name] = counts.get(name, 0) + 1
            keys[-1].append((name, counts[name]))
            described = f"{name and name + ', '}{list(parameter.shape)} in group {index}"
            manifest.append(((name, index, counts[name]), described))
    listed = [described for _, described in sorted(manifest)]
    if error := first_difference("an optimizer's parameters", exchange(listed, _NAME, process_set)):
        raise error
    return keys


def _names(optimizer: Optimizer, model: torch.nn.Module | None) -> list[dict[Tensor, str]]:
    """From each source, the most trustworthy first."""
    given = (getattr(o, NAMES_ATTRIBUTE, None) for o in _optimizers_in(optimizer, set()))
    return [
        next((names for names in given if names is not None), {}),
        {} if model is None else {p: name for name, p in model.named_parameters()},
        {
            parameter: name
            for group in optimizer.param_groups
            for parameter, name in zip(group["params"], group.get("param_names", ()), strict=False)
        },
    ]


def _reorder(optimizer: Optimizer, current: ParameterKeys, wanted: ParameterKeys) -> None:
    for group, has, wants in zip(optimizer.param_groups, current, wanted, strict=False):
        for field in ("params", "param_names"):
            if has != wants and len(group.get(field, ())) == len(has):
                by_key = dict(zip(has, group[field], strict=True))
                group[field][:] = [by_key[key] for key in wants]


def _depends_on_order(optimizer: Optimizer, saved: Any) -> bool:
    """Whether some state lies in a flat vector or a list, laid out as the root's parameters are."""
    if any(isinstance(inner, LBFGS) for inner in _optimizers_in(optimizer, set())):
        return True
    groups = [group["params"] for group in optimizer.param_groups]
    groups.append(parameters_of(optimizer))
    counts = {len(group) for group in groups if len(group) > 1}
    sizes = {sum(p.numel() for p in group) for group in groups if len(group) > 1}
    # These are the lists that loading maps itself.
    for value in _nested(saved, without=("params", "param_names", "betas")):
        if isinstance(value, list) and value and not isinstance(value[0], dict):
            if len(value) in counts:
                return True
        elif isinstance(value, Tensor) and value.dim() == 1 and len(value) in sizes:
            return True
    return False


def _nested(value: Any, without: tuple[str, ...] = ()) -> Iterator[Any]:
    yield value
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if not (type(key) is str and key in without)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _nested(item, without)
