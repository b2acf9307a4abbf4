"""Dense gradients that are reduced as one."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdlib._core.compression import NoCompression
from hvdlib._core.dispatch import ALLREDUCE
from hvdlib._core.handles import synchronize
from hvdlib._core.harness_api import abort
from hvdlib._core.process_set import ProcessSet, usable
from hvdlib._core.reduce_options import ReduceOptions
from hvdlib._core.runtime import current_runtime
from hvdlib._errors import HorovodInternalError
from hvdlib._native import Role, owns_memory
from hvdlib.torch._collectives import collectives
from hvdlib.torch._internals import copy_each, is_shared
from hvdlib.torch._optimizer.changes import is_plain
from hvdlib.torch._optimizer.gradient import LOCAL, Gradient
from hvdlib.torch._tensors import shared_bytes

# Large enough to hide the cost of a call, and small enough to be reduced while still in cache.
BUCKET_BYTES = 4 << 20
# Where all leave at the end of the pass, only the cost of a call counts. But a bucket travels whole
# even if few of its parameters were used.
LATE_BUCKET_BYTES = 24 << 20
# From this size a copy costs more than handing the engine another tensor.
LARGE_BYTES = 128 << 10
_ALIGNMENT = 64
# glibc adapts its thresholds to blocks of under 32 MiB.
_ADAPTING_BYTES = 31 << 20

_layout = operator.attrgetter("layout")


def reduction_of(options: ReduceOptions) -> tuple[int, float, float]:
    """The op, and the factors before and after it."""
    return options.op, 1 / options.gradient_predivide_factor, options.gradient_predivide_factor


class PendingAllreduce:
    def __init__(self, handle: int, unpack: Callable[[], None] | None = None) -> None:
        self._handle, self._unpack = handle, unpack

    def wait(self) -> None:
        try:
            synchronize(self._handle)
        except HorovodInternalError:
            raise
        except BaseException as error:
            # As with a blocking call, the ranks cannot resume an interrupted step alike.
            abort(f"was interrupted by {type(error).__name__} while it reduced gradients")
            raise
        unpack, self._unpack = self._unpack, None  # or the gradients would seem to have aliases
        if unpack is not None:
            unpack()


def start_allreduce(
    options: ReduceOptions, tensors: Sequence[Tensor], name: str
) -> PendingAllreduce:
    """In place, and compressed on the way."""
    packed = [options.compression.compress(tensor) for tensor in tensors]

    def unpack() -> None:
        for tensor, (reduced, context) in zip(tensors, packed, strict=True):
            result = options.compression.decompress(reduced, context)
            if result is not tensor:
                tensor.copy_(result)

    sent, how = [tensor for tensor, _ in packed], (None, *reduction_of(options), Role.TRANSFER)
    handle = collectives.call(
        ALLREDUCE, sent, how, name, options.process_set, in_place=True, later=tuple
    )
    return PendingAllreduce(handle, unpack)


class Launched(NamedTuple):
    """A gradient whose bucket is being reduced."""

    buffer: Tensor  # in which it is reduced
    target: Tensor | None  # the program's tensor, which gets the result
    graph: Tensor | None  # the local gradient, from backward(create_graph=True)
    is_given: bool  # or else this rank sends zeros
    passed: bool  # a backward pass has added to it since the last reduction


class Bucket:
    """Small gradients are copied into one block of shared memory and back, all together: after
    each of backward's matrix products the interpreter's caches are cold, and the same work costs
    several times as much. A large one is still in cache, and reducing it where it lies costs less
    than the copy alone would. On a GPU every gradient counts as large.
    """

    def __init__(self, name: str, gradients: list[Gradient]) -> None:
        self.name = name
        self.gradients = gradients
        self.pending: PendingAllreduce | None = None
        self.launched: dict[Gradient, Launched] = {}
        self.is_on_cpu = gradients[0].device.type == "cpu"
        self._layouts: list[object] = []
        self.views: dict[Gradient, Tensor] = {}
        self.blocks: list[Tensor] = []  # one for each dtype

    def _arrange(self) -> None:
        if (layouts := list(map(_layout, self.gradients))) == self._layouts:
            return
        small = [g for g in self.gradients if g.device.type == "cpu" and _size(g) < LARGE_BYTES]
        self.views, self.blocks = {}, []
        for dtype in dict.fromkeys(gradient.dtype for gradient in small):
            sizes = {gradient: _size(gradient) for gradient in small if gradient.dtype == dtype}
            block, start = torch.frombuffer(shared_bytes(sum(sizes.values())), dtype=dtype), 0
            self.blocks.append(block.zero_())  # the padding is reduced too
            for gradient, size in sizes.items():
                shape = gradient.parameter.shape
                self.views[gradient] = block.as_strided(shape, gradient.strides, start)
                start += size // dtype.itemsize
        self._layouts = layouts
        self.is_on_cpu = all(gradient.device.type == "cpu" for gradient in self.gradients)

    def launch(
        self,
        options: ReduceOptions,
        targets_taken: set[int],
        weights: Mapping[Gradient, float],
        without: Container[Gradient] = (),
    ) -> None:
        """Sends zeros for absent gradients, and for those `without`, which it leaves alone.

        Each gradient has been prepared. `targets_taken` are addresses that already get a result.
        """
        self._arrange()
        buffers, launched, views, sources = [], {}, [], []
        for gradient in self.gradients:
            if gradient in without:
                buffers.append(self._buffer(gradient).zero_())
                continue
            if gradient in self.views and (tensor := _fresh(gradient)) is not None:
                sent = Launched(self.views[gradient], None, None, True, True)
                views.append(sent.buffer)
                sources.append(tensor)
            else:
                sent = self._take(gradient, weights.get(gradient, 1.0), targets_taken)
            launched[gradient] = sent
            buffers.append(sent.buffer)
        if views:
            copy_each(views, sources)
        # A compressor sees one gradient at a time, as it may depend on the shape or the range.
        if options.compression is NoCompression:
            large = (b for g, b in zip(self.gradients, buffers, strict=True) if g not in self.views)
            buffers = [*self.blocks, *map(_flat_view, large)]
        self.pending, self.launched = start_allreduce(options, buffers, self.name), launched
        for gradient in launched:
            gradient.launch()

    def _buffer(self, gradient: Gradient) -> Tensor:
        if (view := self.views.get(gradient)) is not None:
            return view
        shape, strides = gradient.parameter.shape, gradient.strides
        return torch.empty_strided(shape, strides, dtype=gradient.dtype, device=gradient.device)

    def _take(self, gradient: Gradient, weight: float, targets_taken: set[int]) -> Launched:
        passed = gradient.state is LOCAL
        target = None if gradient.is_fresh else _result_target(gradient, targets_taken)
        is_large = gradient not in self.views
        if weight == 1 and is_large and (own := _overwritable(gradient, target)) is not None:
            return Launched(own, target, None, True, passed)
        buffer, local = self._buffer(gradient), gradient.weighted(weight)
        if local is None:
            return Launched(buffer.zero_(), target, None, False, passed)
        graph = local if local.requires_grad else None
        buffer.copy_(local if is_plain(local) else local.detach().to_dense())
        return Launched(buffer, target, graph, True, passed)

    def wait(self) -> dict[Gradient, Launched]:
        assert self.pending is not None
        try:
            self.pending.wait()
            return self.launched
        except BaseException:
            self._layouts = []  # The engine may still write into the block.
            raise
        finally:
            self.pending, self.launched = None, {}

    @property
    def is_whole(self) -> bool:
        """Whether it was launched with what a pass added to each gradient, and none came later."""
        is_given = all(sent.is_given and sent.passed for sent in self.launched.values())
        return is_given and all(gradient.parameter.grad is None for gradient in self.gradients)

    def deliver(self) -> None:
        """Waits for a bucket that `is_whole` on all ranks, and gives each gradient its result."""
        for gradient, sent in self.wait().items():
            gradient.set_reduced(self.result(gradient, sent), contributed=True, filled=False)

    def result(self, gradient: Gradient, launched: Launched) -> Tensor:
        buffer, target, graph, _, _ = launched
        if graph is not None:
            with torch.enable_grad():
                return buffer + (graph - graph.detach())
        if target is not None:
            return target if target is buffer else target.copy_(buffer)
        return buffer.clone() if gradient in self.views else buffer


def _flat_view(buffer: Tensor) -> Tensor:
    return buffer.as_strided((buffer.numel(),), (1,))


def _fresh(gradient: Gradient) -> Tensor | None:
    """`.grad`, if the running pass has made it, and its values are all that counts."""
    tensor = gradient.parameter.grad
    if gradient.is_fresh and gradient.state is LOCAL and tensor is not None:
        return None if tensor.requires_grad or tensor.is_sparse else tensor
    return None


def _result_target(gradient: Gradient, targets_taken: set[int]) -> Tensor | None:
    """`.grad`, if the result can go there. The program may hold it, or a view of it."""
    tensor = gradient.parameter.grad
    if tensor is None or not is_plain(tensor) or tensor.dtype != gradient.dtype:
        return None
    address = tensor.data_ptr()
    if address in targets_taken or address == gradient.parameter.data_ptr():
        return None
    if 0 in tensor.stride() or tensor.is_inference():
        return None
    targets_taken.add(address)
    return tensor


def _overwritable(gradient: Gradient, target: Tensor | None) -> Tensor | None:
    """`.grad`, if it can be reduced where it lies."""
    tensor = gradient.parameter.grad
    if tensor is None or not is_plain(tensor):
        return None
    if tensor.dtype != gradient.dtype or tensor.stride() != gradient.strides:
        return None
    if gradient.is_fresh:
        # The original goes, unless a hook has kept it or the rest of the pass needs it.
        gradient.parameter.grad = tensor = tensor.detach()
    elif target is None or is_shared(tensor):
        return None
    return tensor if owns_memory(tensor) else None


def _size(gradient: Gradient) -> int:
    count = max(gradient.parameter.numel(), 1) * gradient.dtype.itemsize
    return count + -count % _ALIGNMENT


def keep_freed_memory(gradients: Iterable[Gradient]) -> None:
    """Or else malloc may return their pages after each zero_grad(), and all ranks wait for any that
    faults them in again. glibc keeps twice the largest block that was freed, unless told otherwise.
    """
    total = sum(_size(gradient) for gradient in gradients if gradient.device.type == "cpu")
    np.empty(min(total, _ADAPTING_BYTES), np.uint8)


def would_fill_a_bucket(gradients: Iterable[Gradient]) -> bool:
    return sum(map(_size, gradients)) >= BUCKET_BYTES


def can_overlap(process_set: ProcessSet) -> bool:
    """Whether it is worth reducing a CPU bucket during backward."""
    return current_runtime().job.can_overlap(torch.get_num_threads(), usable(process_set).ranks)


def divide(
    indices: Iterable[int], gradients: Sequence[Gradient], overlaps: bool
) -> list[tuple[int, ...]]:
    """Cuts the gradients with these indices, in this order, into runs that each fill a bucket."""
    runs: list[list[int]] = []
    # A bucket holds the gradients of one kind of device.
    filling: dict[str, list[int]] = {}
    room: Counter[str] = Counter()
    for index in indices:
        kind = gradients[index].device.type
        if room[kind] <= 0:
            is_early = overlaps or kind != "cpu"
            filling[kind], room[kind] = [], BUCKET_BYTES if is_early else LATE_BUCKET_BYTES
            runs.append(filling[kind])
        filling[kind].append(index)
        room[kind] -= _size(gradients[index])
    return [tuple(run) for run in runs]
