"""Dense gradients that lie side by side in shared memory and are reduced as one."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hvdlib._arrays import Array
from hvdlib._calls import Average, Sum
from hvdlib._compression import Compressor, NoCompression
from hvdlib._handles import synchronize
from hvdlib._process_set import ProcessSet
from hvdlib.torch._collectives import grouped_allreduce_async_
from hvdlib.torch._slots import Slot
from hvdlib.torch._tensors import shared_bytes

# Large enough to hide the cost of a call, and small enough to be reduced while still in cache.
BUCKET_BYTES = 4 << 20
_ALIGNMENT = 64


@dataclass(frozen=True)
class Recipe:
    """How gradients are combined."""

    process_set: ProcessSet
    op: int
    compression: Compressor = NoCompression
    predivide: float = 1.0
    sparse_as_dense: bool = False
    copies: bool = False  # one rank gives its total, and the others nothing
    joined: int = 0  # members that sat in join() during the latest round, and so give nothing

    @property
    def share(self) -> float:
        """The part of a total that each rank gives when it is reduced again."""
        if self.copies or not (self.op == Sum or (self.op == Average and self.joined)):
            return 1.0
        size = self.process_set.size() or 1
        return (1 if self.op == Sum else size) / (size - self.joined)

    def start(self, tensors: Sequence[Tensor], name: str) -> Transfer:
        return Transfer(self, tensors, name)


class Transfer:
    """An allreduce in place, compressed on the way."""

    def __init__(self, recipe: Recipe, tensors: Sequence[Tensor], name: str) -> None:
        self._tensors, self._compression = tensors, recipe.compression
        self._packed = [recipe.compression.compress(tensor) for tensor in tensors]
        self._handle = grouped_allreduce_async_(
            [packed for packed, _ in self._packed],
            name=name,
            op=recipe.op,
            prescale_factor=1 / recipe.predivide,
            postscale_factor=recipe.predivide,
            process_set=recipe.process_set,
        )

    def wait(self) -> None:
        synchronize(self._handle)
        for tensor, (packed, context) in zip(self._tensors, self._packed, strict=True):
            result = self._compression.decompress(packed, context)
            if result is not tensor:
                tensor.copy_(result)


class _Place:
    """A slot's stretch of a bucket, lent to the program as `.grad`.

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


@dataclass
class _Flight:
    transfer: Transfer
    views: list[Tensor]
    given: set[Slot]
    graphs: dict[Slot, Tensor]  # gradients from backward(create_graph=True)


class Bucket:
    """While it is in flight its parameters have no `.grad`, so autograd cannot write into it.

    Gradients are copied in together, at launch: after each of backward's matrix products the
    interpreter's caches are cold, and the same work costs several times as much.
    """

    def __init__(self, name: str, slots: list[Slot]) -> None:
        self.name = name
        self.slots = slots
        self.flight: _Flight | None = None
        self._places: dict[Slot, _Place] = {}
        self._flat: list[Tensor] = []  # one for each dtype
        # A kept gradient pins the whole bucket, so a slot whose gradient was kept gets copies.
        self._private: set[Slot] = set()

    def launch(self, recipe: Recipe, without: Iterable[Slot] = ()) -> None:
        """Sends zeros for absent gradients, and for those `without`, which it leaves alone."""
        views, share, skipped = self._claim(), recipe.share, set(without)
        given, graphs = set(), {}
        for slot, view in zip(self.slots, views, strict=True):
            gradient = None if slot in skipped else slot.contribution(share)
            if gradient is None:
                view.zero_()
                continue
            if gradient.requires_grad:
                graphs[slot], gradient = gradient, gradient.detach()
            if gradient is not view:
                view.copy_(gradient.to_dense() if gradient.is_sparse else gradient)
            given.add(slot)
        # A compressor sees one gradient at a time, as it may depend on the shape or the range.
        tensors = self._flat if recipe.compression is NoCompression else views
        self.flight = _Flight(recipe.start(tensors, self.name), views, given, graphs)
        for slot in given:
            slot.parameter.grad = None
            slot.unsettle()

    def land(self, wanted: set[Slot], share: float) -> None:
        """Waits, and gives the `wanted` slots their totals."""
        flight, self.flight = self.flight, None
        assert flight is not None
        try:
            flight.transfer.wait()
        except BaseException:
            self._places = {}  # the engine, or a peer, may still write there
            raise
        for slot, total in zip(self.slots, flight.views, strict=True):
            if slot not in wanted:
                continue
            if (local := flight.graphs.get(slot)) is not None:
                with torch.enable_grad():
                    total = total + (local - local.detach())
            elif slot in self._private:
                total = total.clone()
            if (late := slot.parameter.grad) is None:
                slot.settle(total)
            else:
                slot.parameter.grad = total * share + late

    def _claim(self) -> list[Tensor]:
        for slot in self.slots:
            slot.measure()
        claimed = [place.claim(slot) for slot, place in self._places.items()]
        views = {s: view for s, view in zip(self._places, claimed, strict=True) if view is not None}
        if len(views) < len(self.slots):
            self._private.update(
                s for s, place in self._places.items() if s not in views and place.is_kept(s)
            )
            self._allocate()
            return self._claim()
        return [views[slot] for slot in self.slots]

    def _allocate(self) -> None:
        self._places, self._flat = {}, []
        for dtype in dict.fromkeys(slot.dtype for slot in self.slots):
            lengths = {slot: _padded_bytes(slot) for slot in self.slots if slot.dtype == dtype}
            memory, start = shared_bytes(sum(lengths.values())), 0
            memory.fill(0)  # the padding is reduced too
            self._flat.append(torch.frombuffer(memory, dtype=dtype))
            for slot, length in lengths.items():
                self._places[slot] = _Place(slot, memory[start : start + length])
                start += length


def _padded_bytes(slot: Slot) -> int:
    count = max(slot.parameter.numel(), 1) * slot.dtype.itemsize
    return count + -count % _ALIGNMENT


def divide(indices: Iterable[int], slots: Sequence[Slot]) -> list[tuple[int, ...]]:
    """Cuts the slots with these indices, in this order, into runs that each fill a bucket."""
    runs: list[list[int]] = []
    room = 0
    for index in indices:
        if room <= 0:
            runs.append([])
            room = BUCKET_BYTES
        runs[-1].append(index)
        room -= _padded_bytes(slots[index])
    return [tuple(run) for run in runs]
