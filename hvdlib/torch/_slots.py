"""One parameter's gradient, and what is known about it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hvdlib.torch._tensors import is_lazy, refuse_unsupported

# The kinds of gradient. A sparse one is SPARSE plus its number of sparse dimensions.
ABSENT, DENSE, SPARSE = range(3)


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
        self.strides: tuple[int, ...] = ()
        self.settled = False  # reduced, with no gradient, zero_grad() or step() since
        self.retired = False  # a newer optimizer has taken the parameter over
        self._form: object = None
        self._total: Callable[[], Tensor | None] = _nothing
        self._version_at_step = -1
        self._total_before: Tensor | None = None
        self._looks_ahead = False
        self._absent_before = False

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
                slot._absent_before = slot.parameter.grad is None

        self._hook(self.parameter.register_hook, before)

    def _hook(self, register: Callable[..., Any], hook: Callable[[Tensor], None]) -> None:
        """The hook goes when the slot does. A frozen parameter gets it too, in case it thaws."""
        parameter = self.parameter
        if not (parameter.is_floating_point() or parameter.is_complex()):
            return
        trainable = parameter.requires_grad
        parameter.requires_grad = True
        weakref.finalize(self, register(hook).remove)
        parameter.requires_grad = trainable

    def measure(self) -> str:
        """Follows casts and changes of memory format. Returns what must be equal on all ranks."""
        parameter = self.parameter
        dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
        form = (dtype, parameter.shape, parameter.stride(), parameter.is_cpu)
        if form != self._form:
            refuse_unsupported(parameter)
            self._form, self.dtype = form, dtype
            self.strides = torch.empty_like(parameter, device="meta").stride()
            order = [dim for dim, size in enumerate(parameter.shape) if size > 1]
            order.sort(key=lambda dim: -self.strides[dim])
            self.description = f"{self.name}, {dtype} {list(parameter.shape)}"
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

    def began_anew(self) -> bool:
        """Whether autograd has just found `.grad` to be None. Exact only if it looks ahead."""
        return (
            self._absent_before if self._looks_ahead else self.parameter.grad is not self._total()
        )

    def note_gradient(self, share: float) -> None:
        """Autograd has just added to `.grad`."""
        total, self._total_before = self._total_before, None
        if total is not None and share != 1 and self.parameter.grad is not None:
            self.parameter.grad = self.parameter.grad + total * (share - 1)
        self.unsettle()

    def contribution(self, share: float) -> Tensor | None:
        gradient = self.parameter.grad
        if gradient is not None and share != 1 and self.holds_total():
            return gradient * share
        return gradient

    def settle(self, total: Tensor) -> None:
        self.parameter.grad = total
        self._total, self._version_at_step, self.settled = weakref.ref(total), -1, True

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


def can_watch(parameter: Tensor) -> bool:
    """A lazy module's parameters are taken up once its first forward pass has made them."""
    return not is_lazy(parameter) and parameter.is_leaf
