"""Hands an optimizer's gradients to native code, for as long as each step is like the last.

Such a step then runs no Python for any one parameter. Whatever the native code does not expect
makes it hand the gradients back, in the states that the Python code would have given them, and that
goes on from there. So does any look at a gradient's state. The other ranks see no difference.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from hvdlib import _native
from hvdlib._core.compression import NoCompression
from hvdlib._core.process_set import usable
from hvdlib.torch._optimizer import changes
from hvdlib.torch._optimizer.arrivals import Arrivals
from hvdlib.torch._optimizer.buckets import Bucket, Launched, PendingAllreduce, reduction_of
from hvdlib.torch._optimizer.gradient import REDUCED, STEPPED, Gradient, Result, State
from hvdlib.torch._tensors import PLAIN_TENSORS, native_form, uncompiled

if TYPE_CHECKING:
    from hvdlib.torch._optimizer.reducer import Reducer


def _after_hand_back(name: str) -> Any:
    def read(gradient: Gradient) -> Any:
        gradient.reclaim()
        return getattr(gradient, name)

    def write(gradient: Gradient, value: object) -> None:
        gradient.reclaim()
        setattr(gradient, name, value)

    return property(read, write)


class _HandedOver(Gradient):
    """The class of a gradient while its state is in native code."""

    __slots__ = ()

    state = _after_hand_back("state")
    result = _after_hand_back("result")
    is_fresh = _after_hand_back("is_fresh")
    was_discarded = _after_hand_back("was_discarded")

    def reclaim(self) -> None:
        if (owner := self.owner) is not None:
            owner.hand_back()
        self.__class__ = Gradient  # type: ignore[assignment]


def can_hand_over(reducer: Reducer) -> bool:
    return reducer.options.compression is NoCompression and all(
        gradient.device.type == "cpu" and not gradient.is_shared for gradient in reducer.gradients
    )


def _address(view: torch.Tensor) -> int:
    """Unlike `data_ptr()`, it is not 0 for a view without elements."""
    return int(view.untyped_storage().data_ptr() + view.storage_offset() * view.itemsize)


class Steady:
    """It is made after a steady window, and holds as long as the parameters and the plan do."""

    def __init__(self, reducer: Reducer, buckets: Sequence[Bucket], summary: int) -> None:
        self.summary = summary
        self.contributed = False  # as in `Result`, for those that await their step
        self._reducer = weakref.proxy(reducer)
        self._buckets = list(buckets)
        self._indices = {gradient: index for index, gradient in enumerate(reducer.gradients)}
        self._views = {g: view for bucket in buckets for g, view in bucket.views.items()}
        native_set, how = usable(reducer.options.process_set).native_set, reducer.options
        self.native = native = _native.SteadyGradients(
            PLAIN_TENSORS, native_set, reduction_of(how), changes.MARK_BYTES
        )
        for g in self._indices:
            like = native_form(torch.empty(0, dtype=g.dtype, device="cpu"))
            native.add_gradient(g.parameter, g.hooks, like, g.parameter.shape, g.strides)
        places = {gradient: _address(view) for gradient, view in self._views.items()}
        for bucket in buckets:
            members = [(self._indices[g], places.get(g, 0)) for g in bucket.gradients]
            native.add_bucket(bucket.name, list(map(native_form, bucket.blocks)), members)

    def take_over(self, first: Gradient) -> bool:
        """If the running pass has found no gradient, and has made only the `first` so far."""
        others = (gradient for gradient in self._indices if gradient is not first)
        if not first.is_fresh or any(gradient.observe() is not None for gradient in others):
            return False
        if not all(gradient.is_blank for gradient in self._indices):
            return False
        self.native.take_over(self._indices[first])
        for gradient in self._indices:
            gradient.__class__ = _HandedOver
        return True

    def hand_back(self, arrivals: Arrivals) -> None:
        held, order, has_filled = self.native.hand_back()
        gradients = list(self._indices)
        for gradient in gradients:
            gradient.__class__ = Gradient
        if order:
            arrivals.begin([bucket for bucket in self._buckets if bucket.pending is None])
            for index in order:
                arrivals.add(gradients[index])
            self._reducer.has_begun_reducing |= has_filled
        launched = {}
        for gradient, (state, is_fresh, tensor, detector) in zip(gradients, held, strict=True):
            gradient.state, gradient.is_fresh = State(state), is_fresh
            if tensor is not None:
                buffer = self._views.get(gradient, tensor)
                launched[gradient] = Launched(buffer, None, None, True, True)
            elif state in (REDUCED, STEPPED):
                is_stepped = state == STEPPED
                contributed = self.contributed and not is_stepped
                gradient.result = Result(detector, contributed, None, is_stepped)
        for bucket in self._buckets:
            if bucket.pending is not None:
                bucket.launched = {gradient: launched[gradient] for gradient in bucket.gradients}

    def begin_window(self, first: Gradient, leaves_early: bool) -> bool:
        on_full = self._launch_early if leaves_early else None
        return self.native.begin_window(self._indices[first], on_full)

    def end_window(self) -> bool:
        """Returns whether it was steady, and then has launched all buckets."""
        return self.native.is_complete() and all(
            bucket.pending is not None or self._launch(index, is_early=False)
            for index, bucket in enumerate(self._buckets)
        )

    @uncompiled
    def _launch_early(self, index: int) -> None:
        if not self._launch(index, is_early=True):
            self._reducer.hand_back()

    def _launch(self, index: int, is_early: bool) -> bool:
        self._reducer.has_begun_reducing = self.contributed = True
        if (handle := self.native.launch(index, is_early)) is None:
            return False
        self._buckets[index].pending = PendingAllreduce(handle)
        return True
