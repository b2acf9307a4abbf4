"""Dense gradients that are reduced as one."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hvdlib._calls import ALLREDUCE, TRANSFER, Average, Sum
from hvdlib._compression import Compressor, NoCompression
from hvdlib._errors import HorovodInternalError
from hvdlib._handles import synchronize
from hvdlib._process_set import ProcessSet
from hvdlib._supervision import abort
from hvdlib.torch._collectives import collectives
from hvdlib.torch._internals import owns_memory
from hvdlib.torch._places import Block, GpuBlock, padded_bytes
from hvdlib.torch._slots import Slot

# Large enough to hide the cost of a call, and small enough to be reduced while still in cache.
BUCKET_BYTES = 4 << 20
# From this size a copy costs more than handing the engine another tensor.
LARGE_BYTES = 128 << 10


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
        packed = [tensor for tensor, _ in self._packed]
        how = (None, recipe.op, 1 / recipe.predivide, recipe.predivide, TRANSFER)
        self._handle = collectives._call(
            ALLREDUCE, packed, how, name, recipe.process_set, in_place=True, later=tuple
        )

    def wait(self) -> None:
        try:
            synchronize(self._handle)
        except HorovodInternalError:
            raise
        except BaseException as error:
            # As with a blocking call, the ranks cannot resume an interrupted step alike.
            abort(f"was interrupted by {type(error).__name__} while it reduced gradients")
            raise
        for tensor, (packed, context) in zip(self._tensors, self._packed, strict=True):
            result = self._compression.decompress(packed, context)
            if result is not tensor:
                tensor.copy_(result)


@dataclass
class _Flight:
    transfer: Transfer
    totals: dict[Slot, Tensor]  # once the transfer is done
    given: set[Slot]
    graphs: dict[Slot, Tensor]  # gradients from backward(create_graph=True)


class Bucket:
    """While it is in flight its parameters have no `.grad`, so autograd cannot write into it.

    Small gradients are copied into one block, together and at launch: after each of backward's
    matrix products the interpreter's caches are cold, and the same work costs several times as
    much. A large one that autograd has just made is still in cache, and reducing it there costs
    less than the copy alone would. It moves to a block of its own once it proves to last. On a
    GPU every gradient counts as large.
    """

    def __init__(self, name: str, slots: list[Slot]) -> None:
        self.name = name
        self.slots = slots
        self.flight: _Flight | None = None
        self._arrange()

    def _arrange(self) -> None:
        slots, self._device = self.slots, self.slots[0].device
        self._large: dict[Slot, Block | GpuBlock] = (
            {slot: Block([slot]) for slot in slots if padded_bytes(slot) >= LARGE_BYTES}
            if self._device.type == "cpu"
            else {slot: GpuBlock(slot) for slot in slots}
        )
        self._small = Block([slot for slot in slots if slot not in self._large])
        self._earlier: dict[Slot, weakref.ref[Tensor]] = {}  # the large ones' last totals

    def launch(self, recipe: Recipe, without: Iterable[Slot] = ()) -> None:
        """Sends zeros for absent gradients, and for those `without`, which it leaves alone."""
        share, skipped = recipe.share, set(without)
        for slot in self.slots:
            slot.measure()
            slot.join_stream()
        if self.slots[0].device != self._device:
            self._arrange()
        totals = dict(zip(self._small.slots, self._small.claim(), strict=True))
        given, graphs = set(), {}
        for slot in self.slots:
            if slot in self._large:
                if slot not in skipped and (borrowed := self._borrow(slot, share)) is not None:
                    totals[slot] = borrowed
                    given.add(slot)
                    continue
                [totals[slot]] = self._large[slot].claim()
            gradient = None if slot in skipped else slot.contribution(share)
            if gradient is None:
                totals[slot].zero_()
                continue
            if gradient.requires_grad:
                graphs[slot], gradient = gradient, gradient.detach()
            if gradient is not totals[slot]:
                totals[slot].copy_(gradient.to_dense() if gradient.is_sparse else gradient)
            given.add(slot)
        self.flight = _Flight(self._start(recipe, totals), totals, given, graphs)
        self._earlier = {slot: weakref.ref(totals[slot]) for slot in self._large}
        for slot in given:
            slot.parameter.grad = None
            slot.unsettle()

    def _borrow(self, slot: Slot, share: float) -> Tensor | None:
        """`.grad`, if it is new and can be overwritten unseen."""
        gradient, earlier = slot.parameter.grad, self._earlier.get(slot)
        if (
            gradient is None
            or (earlier is not None and earlier() is gradient)
            or type(gradient) is not Tensor
            or gradient.is_sparse
            or gradient.requires_grad
            or gradient.is_conj()
            or gradient.is_neg()
            or (gradient.dtype, gradient.stride()) != (slot.dtype, slot.strides)
            or (share != 1 and slot.holds_total())
        ):
            return None
        # The original goes unless the program holds it. Autograd, too, may have made it a view of
        # a gradient that the rest of the pass still needs.
        slot.parameter.grad = gradient = gradient.detach()
        return gradient if owns_memory(gradient) else None

    def _start(self, recipe: Recipe, totals: dict[Slot, Tensor]) -> Transfer:
        if recipe.compression is not NoCompression:
            # A compressor sees one gradient at a time, as it may depend on the shape or the range.
            return recipe.start([totals[slot] for slot in self.slots], self.name)
        large = [totals[slot].as_strided((totals[slot].numel(),), (1,)) for slot in self._large]
        return recipe.start([*self._small.flat, *large], self.name)

    def land(self, wanted: set[Slot], share: float) -> None:
        """Waits, and gives the `wanted` slots their totals."""
        flight, self.flight = self.flight, None
        assert flight is not None
        try:
            flight.transfer.wait()
        except BaseException:
            for block in (self._small, *self._large.values()):
                block.forsake()  # the engine may still write there
            raise
        for slot, total in flight.totals.items():
            if slot not in wanted:
                continue
            if (local := flight.graphs.get(slot)) is not None:
                with torch.enable_grad():
                    total = total + (local - local.detach())
            elif slot in self._small.private:
                total = total.clone()
            if (late := slot.parameter.grad) is None:
                slot.settle(total)
            else:
                slot.parameter.grad = total * share + late


def divide(indices: Iterable[int], slots: Sequence[Slot]) -> list[tuple[int, ...]]:
    """Cuts the slots with these indices, in this order, into runs that each fill a bucket."""
    runs: list[list[int]] = []
    # A bucket holds the gradients of one kind of device.
    filling: dict[str, list[int]] = {}
    room: Counter[str] = Counter()
    for index in indices:
        kind = slots[index].device.type
        if room[kind] <= 0:
            filling[kind], room[kind] = [], BUCKET_BYTES
            runs.append(filling[kind])
        filling[kind].append(index)
        room[kind] -= padded_bytes(slots[index])
    return [tuple(run) for run in runs]
