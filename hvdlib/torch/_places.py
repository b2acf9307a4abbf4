"""Room for gradients in shared memory, or on the GPU."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from hvdlib._arrays import Array
from hvdlib.torch._slots import Slot
from hvdlib.torch._tensors import shared_bytes

_ALIGNMENT = 64


class _Place:
    """A slot's stretch of a block, lent to the program as `.grad`.

    Each loan is a storage of its own, so a weak reference tells whether any alias is left. A
    program may keep a gradient after zero_grad(), and the next pass must not overwrite it.
    """

    def __init__(self, slot: Slot, memory: Array) -> None:
        self._form = (slot.dtype, slot.parameter.shape, slot.strides)
        self._memory = memory
        self._address = 0
        self._loan: weakref.ref[Array] | None = None
        self._view: weakref.ref[Tensor] | None = None

    def is_kept(self, slot: Slot) -> bool:
        """Whether the program holds a gradient that lies here and is no longer `.grad`."""
        if self._view is None or self._loan is None or self._loan() is None:
            return False
        view = self._view()
        return view is None or view is not slot.parameter.grad

    def claim(self, slot: Slot) -> Tensor | None:
        """A tensor over this place; None if it no longer fits, or the program still uses it."""
        dtype, shape, strides = self._form
        if self._form != (slot.dtype, slot.parameter.shape, slot.strides):
            return None
        if self._view is not None and self._loan is not None and self._loan() is not None:
            view = self._view()
            if view is None or view is not slot.parameter.grad:
                return None
            # Assigning to `.data` leaves it the same object, over other memory or in another form.
            found = (view.data_ptr(), view.dtype, view.shape, view.stride())
            return view if found == (self._address, *self._form) else None
        loan = self._memory[:]
        # Detached, since autograd forbids a view much of what programs do to `.grad` in place.
        view = torch.frombuffer(loan, dtype=dtype).as_strided(shape, strides).detach()
        self._address = view.data_ptr()
        self._loan, self._view = weakref.ref(loan), weakref.ref(view)
        return view


class Block:
    """Places that lie side by side, so that the engine sees one tensor for each dtype."""

    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots
        self.flat: list[Tensor] = []
        # A kept gradient pins the whole block, so a slot whose gradient was kept gets copies.
        self.private: set[Slot] = set()
        self._places: dict[Slot, _Place] = {}

    def claim(self) -> list[Tensor]:
        """A tensor for each slot. The block moves to new memory if the old will not do."""
        claimed = [place.claim(slot) for slot, place in self._places.items()]
        views = [view for view in claimed if view is not None]
        if len(views) == len(self.slots):
            return views
        for (slot, place), view in zip(self._places.items(), claimed, strict=True):
            if view is None and place.is_kept(slot):
                self.private.add(slot)
        self._allocate()
        return self.claim()

    def forsake(self) -> None:
        self._places = {}

    def _allocate(self) -> None:
        places, self.flat = {}, []
        for dtype in dict.fromkeys(slot.dtype for slot in self.slots):
            lengths = {slot: padded_bytes(slot) for slot in self.slots if slot.dtype == dtype}
            memory, start = shared_bytes(sum(lengths.values())), 0
            memory.fill(0)  # the padding is reduced too
            self.flat.append(torch.frombuffer(memory, dtype=dtype))
            for slot, length in lengths.items():
                places[slot] = _Place(slot, memory[start : start + length])
                start += length
        self._places = {slot: places[slot] for slot in self.slots}


class GpuBlock:
    """One gradient. NCCL needs no common block, and torch's allocator makes new memory cheap."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._latest: weakref.ref[Tensor] | None = None

    def claim(self) -> list[Tensor]:
        slot, shape = self._slot, self._slot.parameter.shape
        total = None if self._latest is None else self._latest()
        form = (slot.dtype, slot.device, shape, slot.strides)
        if (
            total is None
            or total is not slot.parameter.grad
            or (total.dtype, total.device, total.shape, total.stride()) != form
        ):
            total = torch.empty_strided(shape, slot.strides, dtype=slot.dtype, device=slot.device)
            self._latest = weakref.ref(total)
        return [total]

    def forsake(self) -> None:
        self._latest = None


def padded_bytes(slot: Slot) -> int:
    count = max(slot.parameter.numel(), 1) * slot.dtype.itemsize
    return count + -count % _ALIGNMENT
