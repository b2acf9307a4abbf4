"""Names an optimizer's parameters, and follows them as they are added, removed or swapped."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hvdlib.torch import _internals
from hvdlib.torch._broadcast.optimizer_state import parameters_of
from hvdlib.torch._optimizer.changes import are_zero, is_dense_on_gpu
from hvdlib.torch._optimizer.gradient import (
    EMPTY,
    LOCAL,
    PENDING,
    Gradient,
    checksums_of,
    start_checksums,
)
from hvdlib.torch._optimizer.report import Stage
from hvdlib.torch._tensors import is_lazy, uncompiled

if TYPE_CHECKING:
    from hvdlib.torch._optimizer.reducer import Reducer

Hook = Callable[[Gradient], None]

# By id of the parameter. Two reducers must never move the same gradient.
_gradients: weakref.WeakValueDictionary[int, Gradient] = weakref.WeakValueDictionary()
_reducers: weakref.WeakSet[Reducer] = weakref.WeakSet()


class Parameters:
    changes = 0  # to any gradient's owners

    def __init__(
        self, optimizer: Optimizer | None, names: dict[Tensor, str], hooks: tuple[Hook, Hook]
    ) -> None:
        """`hooks` run before and after autograd adds to a gradient."""
        self._optimizer, self._names, self._hooks = optimizer, names, hooks
        self._reducer: weakref.ref[Reducer] | None = None
        self._listed: dict[Gradient, str] = {}
        self._identities: list[int] | None = None
        self._lazy: dict[int, Tensor] = {}  # by id

    def __iter__(self) -> Iterator[Gradient]:
        return iter(self._listed)

    def refresh(self, reducer: Reducer) -> dict[Gradient, str]:
        """Their gradients and names, in an order that all ranks share."""
        if self._optimizer is not None:
            identities = _internals.identities(parameters_of(self._optimizer))
            if identities != self._identities or not all(map(is_lazy, self._lazy.values())):
                self._relist(reducer, named_in_order(self._optimizer, self._names))
                self._identities = identities
        return self._listed

    def release(self, reducer: Reducer) -> None:
        self._optimizer = None
        self._relist(reducer, [])

    def _relist(self, reducer: Reducer, named: list[tuple[str, Tensor]]) -> None:
        Parameters.changes += 1
        reducer.hand_back()
        if self._reducer is None:
            self._reducer = weakref.ref(reducer, _remove_owner)
            _reducers.add(reducer)
        own, listed = self._reducer, {}
        self._lazy = {key: parameter for key, parameter in self._lazy.items() if is_lazy(parameter)}
        for name, parameter in named:
            if is_lazy(parameter):
                self._watch_lazy(own, parameter)
            elif parameter.is_leaf:
                gradient = self._gradient(parameter)
                listed[gradient] = name
                if own not in gradient.owners:  # Only a new optimizer takes a parameter over.
                    is_new = self._identities is None
                    gradient.owners.insert(len(gradient.owners) if is_new else 0, own)
                if gradient.owner is reducer:
                    gradient.name = name
        for gradient in self._listed.keys() - listed.keys():
            gradient.owners.remove(own)
        self._listed = listed

    def _gradient(self, parameter: Tensor) -> Gradient:
        if (gradient := _gradients.get(id(parameter))) is None:
            gradient = _gradients[id(parameter)] = Gradient(parameter)
            gradient.watch(*self._hooks)
        gradient.reclaim()
        _internals.restore_hooks(parameter)
        return gradient

    def _watch_lazy(self, own: weakref.ref[Reducer], parameter: Tensor) -> None:
        """A first gradient shows that a lazy module has made its parameters."""
        after = self._hooks[1]

        @uncompiled
        def on_first_gradient(parameter: Tensor) -> None:
            if (reducer := own()) is not None and id(parameter) not in _gradients:
                reducer.refresh()
                if (gradient := _gradients.get(id(parameter))) is not None:
                    after(gradient)

        if id(parameter) not in self._lazy:
            self._lazy[id(parameter)] = parameter
            weakref.finalize(self, _internals.watch_lazy(parameter, on_first_gradient).remove)


def named_in_order(optimizer: Optimizer, names: dict[Tensor, str]) -> list[tuple[str, Tensor]]:
    """The parameters in an order that all ranks share: by name, then the unnamed by position."""
    parameters = dict.fromkeys(parameters_of(optimizer))
    named = [(names[p], p) for p in parameters if p in names]
    # In a message about the first that differs, a layer's weight says more than its bias.
    named.sort(key=lambda pair: pair[0].removesuffix("weight"))
    return named + [(f"parameter {i}", p) for i, p in enumerate(parameters) if p not in names]


def checked_names(optimizer: Optimizer, named_parameters: Any) -> dict[Tensor, str]:
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError("named_parameters must hold (name, parameter) tuples")
    if repeated := [name for name, count in Counter(n for n, _ in pairs).items() if count > 1]:
        raise ValueError(f"named_parameters repeats the names {repeated}")
    # A tied weight has several names, and the same one must count in any order.
    names = {p: str(name) for name, p in sorted(pairs, key=lambda pair: str(pair[0]), reverse=True)}
    listed = enumerate(parameters_of(optimizer))
    if unnamed := [f"parameter {index}" for index, parameter in listed if parameter not in names]:
        raise ValueError(f"named_parameters has no name for the optimizer's {', '.join(unnamed)}")
    return names


def _remove_owner(dead: weakref.ref[Reducer]) -> None:
    Parameters.changes += 1
    for gradient in list(_gradients.values()):
        gradient.owners = [owner for owner in gradient.owners if owner is not dead]


def _after_swap(tensor: Tensor) -> None:
    if id(tensor) in _gradients:
        _internals.restore_hooks(tensor)


def _reducers_near(module: nn.Module) -> list[Reducer]:
    """Those that its zero_grad() may concern. Any other may be at work in another thread."""
    thread, near, own = threading.get_ident(), [], None
    for reducer in list(_reducers):
        if reducer.thread != thread:
            own = own or set(map(id, module.parameters()))
            if own.isdisjoint(id(gradient.parameter) for gradient in reducer.parameters):
                continue
        near.append(reducer)
    return near


def _after_zero_grad(module: nn.Module) -> None:
    """Otherwise what the program fills in next would pass for an edit of the reduced gradient."""
    used: set[Gradient] = set()
    cleared: list[Reducer] = []
    for reducer in _reducers_near(module):
        was_cleared = None if reducer.steady is None else reducer.steady.native.observe()
        if was_cleared is None:
            used.update(g for g in reducer.parameters if g.state is not EMPTY)
        elif was_cleared:
            cleared.append(reducer)
    # Reading a gradient on a GPU would wait for it, and the module's own are known to be zero.
    on_gpu = {g for g in used if (tensor := g.parameter.grad) is not None and tensor.is_cuda}
    zeroed = set(map(id, module.parameters())) if on_gpu else ()
    for gradient in on_gpu:
        if id(gradient.parameter) in zeroed and gradient.state is not PENDING:
            gradient.clear()
    written = {
        gradient: tensor
        for gradient in used - on_gpu
        if (tensor := gradient.observe()) is not None
        and gradient.result is not None
        and gradient.result.detector.was_overwritten(tensor)
    }
    for gradient, is_zero in zip(written, are_zero(list(written.values())), strict=True):
        if is_zero:
            gradient.clear()
    for owner in {gradient.owner for gradient in used if gradient.state is EMPTY}:
        if owner is not None and not any(g.state is LOCAL for g in owner.gradients):
            cleared.append(owner)
    for reducer in cleared:
        reducer.passes = 0
        reducer.begin_step()


_internals.on_swap.append(_after_swap)
_internals.on_zero_grad.append(_after_zero_grad)


def digest_changes(gradients: Iterable[Gradient], stage: Stage) -> int | None:
    """None if a reduction is due. Otherwise a digest of every byte that the program may have
    changed in the reduced gradients; where the ranks' digests are equal, so are their gradients."""
    digest: list[int] = []
    to_read = []
    for gradient in gradients:
        tensor, result = gradient.observe(), gradient.result
        if tensor is None:
            digest.append(-1)
        elif result is None or result.copy is not None:
            return None
        elif result.detector.is_unchanged(tensor):
            digest.append(0)
        else:
            result.read_checksum()
            may_be_new = result.stepped or (
                result.filled is not None and stage is Stage.SYNCHRONIZE
            )
            if may_be_new and gradient.differs_from(result.detector, tensor):
                return None
            gradient.measure()
            to_read.append((len(digest), gradient, tensor, result.detector))
            digest.append(0)
    sums = checksums_of([(gradient, tensor) for _, gradient, tensor, _ in to_read])
    for (index, _, tensor, detector), checksum in zip(to_read, sums, strict=True):
        detector.reset(tensor, checksum)
        digest[index] = checksum
    return hash(tuple(digest))


def note_step(gradients: Iterable[Gradient], is_exact: bool) -> None:
    """Watches for changes from here on, since the optimizer may have written into the gradients.

    That tells a new local gradient from the reduced one. That matters for a sum, for which it
    `is_exact`, and for gradients that the program fills in. Others are not read again.
    """
    to_read, on_gpu = [], []
    for gradient in gradients:
        tensor = gradient.observe()
        gradient.step()
        if (result := gradient.result) is not None and tensor is not None and result.copy is None:
            if is_exact and result.filled is None and is_dense_on_gpu(tensor):
                gradient.measure()
                on_gpu.append((gradient, tensor))
            elif is_exact or result.filled is not None:
                to_read.append(gradient)
            elif result.unread is not None:
                if result.detector.was_overwritten(tensor):
                    result.reset(tensor)
            elif result.detector.checksum is None or result.detector.was_overwritten(tensor):
                result.detector.reset(tensor, None)
    if on_gpu:
        start_checksums(on_gpu, [])
    if to_read:
        reset_detectors(to_read)


def reset_detectors(gradients: Sequence[Gradient]) -> None:
    """Takes the reduced gradients as they are now for unchanged."""
    for gradient in gradients:
        if (tensor := gradient.observe()) is not None and gradient.result is not None:
            gradient.result.reset(tensor)
    add_checksums(gradients)


def add_checksums(gradients: Iterable[Gradient]) -> None:
    lacking = [
        (gradient, tensor, gradient.result.detector)
        for gradient in gradients
        if gradient.result is not None
        and gradient.result.detector.needs_checksum
        and (tensor := gradient.parameter.grad) is not None
    ]
    sums = checksums_of([(gradient, tensor) for gradient, tensor, _ in lacking])
    for (_, _, detector), checksum in zip(lacking, sums, strict=True):
        detector.checksum = checksum
