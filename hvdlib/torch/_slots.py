"""One parameter's gradient, and what is known about it."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hvdlib.torch import _streams
from hvdlib.torch._tensors import describe, refuse_unsupported

# The kinds of gradient. A sparse one is SPARSE plus its number of sparse dimensions.
ABSENT, DENSE, SPARSE = range(3)
_SAMPLE_BYTES = 256


def _nothing() -> None:
    return None


class Slot:
    """`.grad` holds either this rank's *contribution* or the *total* that all ranks share.

    A total can be reduced again, as when a second backward pass adds to it. An average of equal
    totals is that total; for a sum, or if some ranks have joined, each rank first scales its copy
    by `share`.
    """

    def __init__(self, parameter: Tensor, name: str) -> None:
        self.parameter = parameter
        self.name = name
        self.description = name
        self.dtype = parameter.dtype
        self.device = parameter.device
        self.strides: tuple[int, ...] = ()
        self.settled = False  # reduced, with no gradient, zero_grad() or step() since
        self.retired = False  # a newer optimizer has taken the parameter over
        self._form: object = None
        self._stream: torch.cuda.Stream | None = None  # on which autograd last added to `.grad`
        self._total: Callable[[], Tensor | None] = _nothing
        self._version_at_settling = -1
        self._version_at_step = -1
        self._total_before: Tensor | None = None
        self._looks_ahead = False
        self._cleared_before = False

    def watch(self, on_gradient: Callable[[Slot], None]) -> None:
        reference = weakref.ref(self)

        def after(_: Tensor) -> None:
            if (slot := reference()) is not None and not slot.retired:
                on_gradient(slot)

        self._hook(self.parameter.register_post_accumulate_grad_hook, after)

    def look_ahead(self) -> None:
        """From now on, sees `.grad` before autograd adds to it. That costs time in every pass."""
        if self._looks_ahead:
            return
        self._looks_ahead, reference = True, weakref.ref(self)

        def before(_: Tensor) -> None:
            if (slot := reference()) is not None:
                slot._total_before = slot._copy_of_total()
                slot._cleared_before = slot.is_cleared()

        self._hook(self.parameter.register_hook, before)

    def _hook(self, register: Callable[..., Any], hook: Callable[[Tensor], None]) -> None:
        """The hook goes when the slot does."""
        if self.parameter.is_floating_point() or self.parameter.is_complex():
            weakref.finalize(self, _register(self.parameter, register, hook).remove)

    def measure(self) -> str:
        """Follows casts and changes of memory format. Returns what must be equal on all ranks."""
        parameter = self.parameter
        dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
        form = (dtype, parameter.shape, parameter.stride(), parameter.device)
        if form != self._form:
            refuse_unsupported(parameter)
            self._form, self.dtype, self.device = form, dtype, parameter.device
            self.strides = torch.empty_like(parameter, device="meta").stride()
            order = [dim for dim, size in enumerate(parameter.shape) if size > 1]
            order.sort(key=lambda dim: -self.strides[dim])
            self.description = f"{self.name}, {describe(parameter, dtype)}"
            if order != sorted(order):
                self.description += f" stored in dimension order {order}"
        return self.description

    @property
    def kind(self) -> int:
        gradient = self.parameter.grad
        if gradient is None:
            return ABSENT
        return SPARSE + gradient.sparse_dim() if gradient.is_sparse else DENSE

    @property
    def unreduced(self) -> bool:
        return not self.settled and self.parameter.grad is not None

    @property
    def replaced(self) -> bool:
        """Whether the program has put another tensor in the place of the total."""
        gradient = self.parameter.grad
        return self.settled and gradient is not None and gradient is not self._total()

    def holds_total(self) -> bool:
        gradient = self.parameter.grad
        if gradient is None:
            return False
        untouched = gradient is self._total() and gradient._version == self._version_at_step
        return self.settled or untouched

    def sample(self) -> bytes:
        """The start of a dense CPU total, at next to no cost. Most changes in place show in it."""
        gradient = self.parameter.grad
        if gradient is None or gradient.is_sparse or not self.settled:
            return b""
        if type(gradient) is not Tensor or not gradient.is_cpu or gradient.stride() != self.strides:
            return b""
        return ctypes.string_at(gradient.data_ptr(), min(gradient.nbytes, _SAMPLE_BYTES))

    def is_cleared(self) -> bool:
        """Whether the total has been dropped, or zeroed in place."""
        gradient = self.parameter.grad
        if gradient is None:
            return True
        if gradient is not self._total() or gradient._version == self._version_at_settling:
            return False
        return (
            gradient._nnz() == 0
            if gradient.is_sparse
            else not (any(self.sample()) or gradient.any())
        )

    def was_cleared(self) -> bool:
        """The same, just before autograd added to `.grad`. Exact only if it looks ahead."""
        if self._looks_ahead:
            return self._cleared_before
        gradient = self.parameter.grad
        if gradient is None or gradient is not self._total():
            return True
        return gradient._version > self._version_at_settling + 1

    def note_gradient(self, share: float) -> None:
        """Autograd has just added to `.grad`."""
        total, self._total_before = self._total_before, None
        if total is not None and share != 1 and self.parameter.grad is not None:
            self.parameter.grad = self.parameter.grad + total * (share - 1)
        if self.parameter.is_cuda:
            self._stream = _streams.current(self.parameter)
        self.unsettle()

    def join_stream(self) -> None:
        """Call this before using `.grad` during backward, whose parts may run on other streams."""
        if self._stream is not None and self.parameter.grad is not None:
            _streams.follow(self._stream, self.parameter.grad)
        self._stream = None

    def contribution(self, share: float) -> Tensor | None:
        gradient = self.parameter.grad
        if gradient is not None and share != 1 and self.holds_total():
            return gradient * share
        return gradient

    def settle(self, total: Tensor) -> None:
        self.parameter.grad = total
        self._total, self._version_at_step, self.settled = weakref.ref(total), -1, True
        self._version_at_settling = total._version

    def unsettle(self) -> None:
        self._total, self.settled = _nothing, False

    def note_step(self) -> None:
        gradient = self.parameter.grad
        if gradient is not None and self.holds_total():
            self._total, self._version_at_step = weakref.ref(gradient), gradient._version
        self.settled = False

    def _copy_of_total(self) -> Tensor | None:
        gradient = self.parameter.grad
        return gradient.detach().clone() if gradient is not None and self.holds_total() else None


def watch_lazy(parameter: Tensor, hook: Callable[[Tensor], None]) -> Any:
    """Hooks a lazy module's parameter, which refuses all methods until a forward pass makes it."""
    lazy_class, parameter.__class__ = parameter.__class__, torch.nn.Parameter
    try:
        return _register(parameter, parameter.register_post_accumulate_grad_hook, hook)
    finally:
        parameter.__class__ = lazy_class


def _register(
    parameter: Tensor, register: Callable[..., Any], hook: Callable[[Tensor], None]
) -> Any:
    """A frozen parameter gets the hook too, in case it thaws."""
    trainable, parameter.requires_grad = parameter.requires_grad, True
    handle = register(hook)
    parameter.requires_grad = trainable
    return handle
