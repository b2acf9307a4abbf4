"""Writing into a module through its `state_dict`, which has no reference to the module.

A parameter's entry shares its memory. Extra state, packed weights and what hooks add may be copies
made on the fly, and a write to those is lost. Reference counts tell them apart: a value is *shared*
if anything but the `state_dict` refers to it or to its memory.
"""

from __future__ import annotations

import gc
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdlib.torch._broadcast.contents import digest, is_dense, outline, parts, unexpanded
from hvdlib.torch._internals import storage_users, view_base
from hvdlib.torch._tensors import has_memory

Write = Callable[[], object]


class Sharing:
    """Which values of a `state_dict` are shared. Make it before referring to them again."""

    def __init__(self, entries: Mapping[Any, Any] | list[Any]) -> None:
        self._references: dict[int, int] = {}  # from outside the state_dict
        self._tensors: dict[int, Tensor] = {}
        self._visit(entries)
        self._memory = self._with_shared_memory()

    def _visit(self, container: Any) -> None:
        for key in list(container) if isinstance(container, Mapping) else range(len(container)):
            references = sys.getrefcount(container[key]) - 1  # without the argument itself
            value = container[key]
            is_new = id(value) not in self._references
            self._references[id(value)] = self._references.get(id(value), references) - 1
            if isinstance(value, Tensor):
                self._tensors[id(value)] = value
            elif is_new and isinstance(value, dict | list | tuple):
                self._visit(value)
            del value

    def _with_shared_memory(self) -> set[int]:
        strided = [t for t in self._tensors.values() if is_dense(t) and has_memory(t)]
        probe = torch.empty(1, device="cpu")[:]
        # A view keeps its base alive, which may itself have been made on the fly.
        views = [tensor for tensor in strided if view_base(tensor) is not None]
        made = [view for view in views if _base_refs(view) <= _base_refs(probe)]
        own = {id(t): t for t in [*strided, *map(view_base, made)] if t is not None}
        uses = Counter(storage_users(tensor)[0] for tensor in own.values())
        return {id(t) for t in strided if (users := storage_users(t))[1] > uses[users[0]]}

    def is_shared(self, value: object) -> bool:
        return self._references.get(id(value), 0) > 0 or self.has_shared_memory(value)

    def has_shared_memory(self, value: object) -> bool:
        return id(value) in self._memory

    def plan(self, own: Any, roots: Any, within_shared: bool = False) -> list[Write] | None:
        """The writes after which the module has `roots` for `own`, or None if there are none."""
        if digest(own) == digest(roots):
            return []
        is_shared = within_shared or self.is_shared(own)
        if isinstance(own, Tensor):
            return self._plan_tensor(own, roots, is_shared) if isinstance(roots, Tensor) else None
        if type(own) is not type(roots):
            return None
        if isinstance(own, dict | list | tuple):
            return self._plan_items(own, roots, is_shared)
        if not is_shared:
            return None
        if isinstance(own, np.ndarray):
            fits = (own.shape, own.dtype) == (roots.shape, roots.dtype) and own.flags.writeable
            return [partial(np.copyto, own, roots)] if fits else None
        if isinstance(own, set):
            return [own.clear, partial(own.update, roots)]
        return self._plan_items(vars(own), vars(roots), True) if _is_record(own) else None

    def _plan_items(self, own: Any, roots: Any, is_shared: bool) -> list[Write] | None:
        may_assign = is_shared and not isinstance(own, tuple)
        if isinstance(own, dict):
            if own.keys() != roots.keys() and not may_assign:
                return None
            writes: list[Write] = [partial(own.pop, key) for key in own if key not in roots]
        elif len(own) != len(roots):
            return [partial(own.__setitem__, slice(None), roots)] if may_assign else None
        else:
            writes = []
        for key in roots if isinstance(own, dict) else range(len(own)):
            is_new = isinstance(own, dict) and key not in own
            inner = None if is_new else self.plan(own[key], roots[key], is_shared)
            if inner is None and not may_assign:
                return None
            writes += [partial(_assign, own, key, roots[key])] if inner is None else inner
        return writes

    def _plan_tensor(self, own: Tensor, roots: Tensor, is_shared: bool) -> list[Write] | None:
        if outline(own)[:3] != outline(roots)[:3]:
            return None
        if is_dense(own):
            return [partial(overwrite, own, roots)] if is_shared else None
        # Scales and the number of entries belong to the tensor object, which `detach` has copied.
        originals = [tensor for tensor in _aliases(own) if id(tensor) not in self._tensors]
        if not originals and not is_shared:
            return None
        return [partial(_replace, tensor, roots.to(own.device)) for tensor in (own, *originals)]


def _aliases(tensor: Tensor) -> list[Tensor]:
    """Every sparse or quantized tensor of the process that is a `detach()` of the same one."""

    def memory(of: Tensor) -> list[int]:
        return [storage_users(part)[0] for part in parts(of)]

    tensors = [found for found in gc.get_objects() if type(found) in (Tensor, torch.nn.Parameter)]
    alike = [t for t in tensors if (t.layout, t.dtype) == (tensor.layout, tensor.dtype)]
    return [t for t in alike if t.shape == tensor.shape and memory(t) == memory(tensor)]


def overwrite(target: Tensor, source: Tensor) -> None:
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target = unexpanded(target)
        target.copy_(source[tuple(map(slice, target.shape))])


def _replace(target: Tensor, source: Tensor) -> None:
    if target.is_sparse or target.is_quantized:
        target.data = source
    else:  # For the compressed layouts, that assignment does nothing.
        with torch.no_grad():
            target.resize_as_sparse_(source).copy_(source)


def _assign(container: Any, key: Any, value: Any) -> None:
    old = container.get(key) if isinstance(container, dict) else container[key]
    is_tensor = isinstance(old, Tensor) and isinstance(value, Tensor)
    container[key] = value.to(old.device) if is_tensor else value  # type: ignore[union-attr]


def _base_refs(view: Tensor) -> int:
    return sys.getrefcount(view_base(view))


def _is_record(value: object) -> bool:
    """Whether its attributes are all its state, and it is no constant such as a class."""
    if isinstance(value, Enum | type) or callable(value) or not hasattr(value, "__dict__"):
        return False
    if getattr(getattr(value, "__dataclass_params__", None), "frozen", False):
        return False
    pickled = value.__reduce_ex__(4)
    is_plain = pickled[1] in ((), (type(value),)) and not any(pickled[3:])
    return is_plain and digest(pickled[2] or {}) == digest(vars(value))
