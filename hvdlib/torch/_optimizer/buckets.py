"""Dense gradients that are reduced as one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hvdlib._core.compression import NoCompression
from hvdlib._core.dispatch import ALLREDUCE, synchronize
from hvdlib._core.harness_api import abort
from hvdlib._core.reduce_options import ReduceOptions
from hvdlib._errors import HorovodInternalError
from hvdlib._native import Role
from hvdlib.torch._collectives import collectives
from hvdlib.torch._internals import copy_each, is_shared, owns_memory
from hvdlib.torch._optimizer.changes import is_plain
from hvdlib.torch._optimizer.gradient import LOCAL, Gradient
from hvdlib.torch._tensors import shared_bytes

# Large enough to hide the cost of a call, and small enough to be reduced while still in cache.
BUCKET_BYTES = 4 << 20
# From this size a copy costs more than handing the engine another tensor.
LARGE_BYTES = 128 << 10
_ALIGNMENT = 64


class PendingAllreduce:
    """An allreduce in place, compressed on the way."""

    def __init__(self, options: ReduceOptions, tensors: Sequence[Tensor], name: str) -> None:
        self._tensors, self._compression = tensors, options.compression
        self._packed = [options.compression.compress(tensor) for tensor in tensors]
        packed = [tensor for tensor, _ in self._packed]
        factor = options.gradient_predivide_factor
        how = (None, options.op, 1 / factor, factor, Role.TRANSFER)
        self._handle = collectives.call(
            ALLREDUCE, packed, how, name, options.process_set, in_place=True, later=tuple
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
        self._tensors, self._packed = [], []  # or the gradients would seem to have aliases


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
        self._layouts: list[object] = []
        self._views: dict[Gradient, Tensor] = {}
        self._blocks: list[Tensor] = []  # one for each dtype
        self._usual: dict[Gradient, Launched] = {}  # what a new, small gradient is launched as

    def _arrange(self) -> None:
        small = [g for g in self.gradients if g.device.type == "cpu" and _size(g) < LARGE_BYTES]
        self._views, self._blocks = {}, []
        for dtype in dict.fromkeys(gradient.dtype for gradient in small):
            sizes = {gradient: _size(gradient) for gradient in small if gradient.dtype == dtype}
            block, start = torch.frombuffer(shared_bytes(sum(sizes.values())), dtype=dtype), 0
            self._blocks.append(block.zero_())  # the padding is reduced too
            for gradient, size in sizes.items():
                shape = gradient.parameter.shape
                self._views[gradient] = block.as_strided(shape, gradient.strides, start)
                start += size // dtype.itemsize
        self._usual = {g: Launched(view, None, None, True, True) for g, view in self._views.items()}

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
        if (layouts := [gradient.layout for gradient in self.gradients]) != self._layouts:
            self._arrange()
            self._layouts = list(layouts)
        buffers, launched, views, sources = [], {}, [], []
        for gradient in self.gradients:
            if gradient in without:
                buffers.append(self._buffer(gradient).zero_())
                continue
            if (sent := self._usual.get(gradient)) and (tensor := _fresh(gradient)) is not None:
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
            large = (
                b for g, b in zip(self.gradients, buffers, strict=True) if g not in self._views
            )
            buffers = [*self._blocks, *(b.as_strided((b.numel(),), (1,)) for b in large)]
        self.pending, self.launched = PendingAllreduce(options, buffers, self.name), launched
        for gradient in launched:
            gradient.launch()

    def _buffer(self, gradient: Gradient) -> Tensor:
        if (view := self._views.get(gradient)) is not None:
            return view
        shape, strides = gradient.parameter.shape, gradient.strides
        return torch.empty_strided(shape, strides, dtype=gradient.dtype, device=gradient.device)

    def _take(self, gradient: Gradient, weight: float, targets_taken: set[int]) -> Launched:
        passed = gradient.state is LOCAL
        target = None if gradient.is_fresh else _result_target(gradient, targets_taken)
        is_large = gradient not in self._views
        if weight == 1 and is_large and (own := _overwritable(gradient, target)) is not None:
            return Launched(own, target, None, True, passed)
        buffer, local = self._buffer(gradient), gradient.weighted(weight)
        if local is None:
            return Launched(buffer.zero_(), target, None, False, passed)
        graph = local if local.requires_grad else None
        buffer.copy_(local if is_plain(local) else local.detach().to_dense())
        return Launched(buffer, target, graph, True, passed)

    def wait(self) -> dict[Gradient, Launched]:
        pending, launched, self.pending, self.launched = self.pending, self.launched, None, {}
        assert pending is not None
        try:
            pending.wait()
        except BaseException:
            self._layouts = []  # The engine may still write into the block.
            raise
        return launched

    def result(self, gradient: Gradient, launched: Launched) -> Tensor:
        buffer, target, graph, _, _ = launched
        if graph is not None:
            with torch.enable_grad():
                return buffer + (graph - graph.detach())
        if target is not None:
            return target if target is buffer else target.copy_(buffer)
        return buffer.clone() if gradient in self._views else buffer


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
        # The original goes unless a hook has kept it. Autograd, too, may have made it a view of a
        # gradient that the rest of the pass still needs.
        gradient.parameter.grad = tensor = tensor.detach()
    elif target is None or is_shared(tensor):
        return None
    return tensor if owns_memory(tensor) else None


def _size(gradient: Gradient) -> int:
    count = max(gradient.parameter.numel(), 1) * gradient.dtype.itemsize
    return count + -count % _ALIGNMENT


def divide(indices: Iterable[int], gradients: Sequence[Gradient]) -> list[tuple[int, ...]]:
    """Cuts the gradients with these indices, in this order, into runs that each fill a bucket."""
    runs: list[list[int]] = []
    # A bucket holds the gradients of one kind of device.
    filling: dict[str, list[int]] = {}
    room: Counter[str] = Counter()
    for index in indices:
        kind = gradients[index].device.type
        if room[kind] <= 0:
            filling[kind], room[kind] = [], BUCKET_BYTES
            runs.append(filling[kind])
        filling[kind].append(index)
        room[kind] -= _size(gradients[index])
    return [tuple(run) for run in runs]
