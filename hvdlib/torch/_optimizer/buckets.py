"""Dense gradients that are reduced as one."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdlib._core.compression import NoCompression
from hvdlib._core.dispatch import ALLREDUCE
from hvdlib._core.handles import follow, synchronize
from hvdlib._core.harness_api import abort
from hvdlib._core.process_set import ProcessSet, usable
from hvdlib._core.reduce_options import ReduceOptions
from hvdlib._core.runtime import current_runtime
from hvdlib._errors import HorovodInternalError
from hvdlib._native import Role, owns_memory
from hvdlib.torch._collectives import collectives
from hvdlib.torch._compression import BF16Compressor, FP16Compressor
from hvdlib.torch._internals import copy_each, is_shared, stream_on
from hvdlib.torch._optimizer.changes import is_plain
from hvdlib.torch._optimizer.gradient import LOCAL, Gradient
from hvdlib.torch._tensors import follow_stream, shared_bytes

# Large enough to hide the cost of a call, and small enough to be reduced while still in cache.
BUCKET_BYTES = 4 << 20
# Where all leave at the end of the pass, only the cost of a call counts. But a bucket travels whole
# even if few of its parameters were used.
LATE_BUCKET_BYTES = 24 << 20
# From this size a copy costs more than handing the engine another tensor.
LARGE_BYTES = 128 << 10
_ALIGNMENT = 64
# NCCL needs tens of MiB in a launch, and some MiB in each of its tensors, to fill a fast link.
GPU_BUCKET_BYTES = 32 << 20
GPU_LARGE_BYTES = 4 << 20
# glibc adapts its thresholds to blocks of under 32 MiB.
_ADAPTING_BYTES = 31 << 20

# Targets and their sources. On a GPU, they share a kernel if all have one dtype.
_Copies = tuple[list[Tensor], list[Tensor]]
_CASTS = FP16Compressor, BF16Compressor
_layout = operator.attrgetter("layout")


def reduction_of(options: ReduceOptions) -> tuple[int, float, float]:
    """The op, and the factors before and after it."""
    return options.op, 1 / options.gradient_predivide_factor, options.gradient_predivide_factor


class PendingAllreduce:
    """On a GPU the host does not wait. All the work stays on the `stream` that launched it, so the
    memory of whatever was made for it is reused only afterwards."""

    def __init__(
        self,
        handle: int,
        unpack: Callable[[], None] | None = None,
        stream: torch.cuda.Stream | None = None,
    ) -> None:
        self._handle, self._unpack, self.stream = handle, unpack, stream

    def wait(self) -> None:
        """Afterwards the current stream may use the result."""
        if self.stream is None or (current := stream_on(self.stream.device_index)) is self.stream:
            self._finish()
            return
        with torch.cuda.stream(self.stream):
            self._finish()
        current.wait_stream(self.stream)

    def _finish(self) -> None:
        try:
            if self.stream is None:
                synchronize(self._handle)
            else:
                follow(self._handle, self.stream.cuda_stream)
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
    options: ReduceOptions,
    tensors: Sequence[Tensor],
    name: str,
    copies: Iterable[_Copies] = (),
) -> PendingAllreduce:
    """In place, and compressed on the way. The `copies` are made from the result."""
    compression = options.compression
    packed = [compression.compress(tensor) for tensor in tensors]
    stream = stream_on(tensors[0].get_device()) if tensors and tensors[0].is_cuda else None
    if stream is not None:  # The host would wait for the copy that `call` makes of any other.
        packed = [(tensor.contiguous(), context) for tensor, context in packed]
    copy_casts = stream is not None and compression in _CASTS

    def unpack() -> None:
        for tensor, (reduced, context) in zip(tensors, packed, strict=True):
            result = reduced if copy_casts else compression.decompress(reduced, context)
            if result is not tensor:
                tensor.copy_(result)
        for targets, sources in copies:
            copy_each(targets, sources)

    sent, how = [tensor for tensor, _ in packed], (None, *reduction_of(options), Role.TRANSFER)
    handle = collectives.call(
        ALLREDUCE, sent, how, name, options.process_set, in_place=True, later=tuple
    )
    return PendingAllreduce(handle, unpack, stream)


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
    than the copy alone would.

    On a GPU the block is device memory, and one kernel copies all the small gradients each way.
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
        self._stream: torch.cuda.Stream | None = None  # that last used them

    def _arrange(self) -> None:
        if (layouts := list(map(_layout, self.gradients))) == self._layouts:
            return
        small = [g for g in self.gradients if _is_small(g)]
        self.views, self.blocks, self._stream = {}, [], None
        for kind in dict.fromkeys((gradient.dtype, gradient.device) for gradient in small):
            sizes = {g: _size(g) for g in small if (g.dtype, g.device) == kind}
            block, start = _new_block(sum(sizes.values()), *kind), 0
            self.blocks.append(block)
            for gradient, size in sizes.items():
                shape = gradient.parameter.shape
                self.views[gradient] = block.as_strided(shape, gradient.strides, start)
                start += size // block.itemsize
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
        if not self.is_on_cpu:
            self._launch_on_gpu(options, targets_taken, weights, without)
            return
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
        self._start(options, buffers, launched)

    def _launch_on_gpu(
        self,
        options: ReduceOptions,
        targets_taken: set[int],
        weights: Mapping[Gradient, float],
        without: Container[Gradient],
    ) -> None:
        if self._stream is not None:  # which may still be reading the last results
            for block in self.blocks:
                if self._stream is not stream_on(block.get_device()):
                    follow_stream(self._stream, block)
        buffers, launched = [], {}
        packing: dict[torch.dtype, _Copies] = defaultdict(lambda: ([], []))
        unpacking: dict[torch.dtype, _Copies] = defaultdict(lambda: ([], []))
        for gradient in self.gradients:
            view, weight = self.views.get(gradient), weights.get(gradient, 1.0)
            if gradient in without:
                buffers.append(self._buffer(gradient).zero_())
            elif view is not None and weight == 1 and (pair := _ends(gradient, targets_taken)):
                source, target = pair
                _add_copy(packing[view.dtype], view, source)
                _add_copy(unpacking[view.dtype], target, view)
                launched[gradient] = Launched(target, target, None, True, gradient.state is LOCAL)
                buffers.append(view)
            else:
                launched[gradient] = self._take(gradient, weight, targets_taken)
                buffers.append(launched[gradient].buffer)
        for views, sources in packing.values():
            copy_each(views, sources)
        try:
            self._start(options, buffers, launched, unpacking.values())
        finally:
            self._stream = stream_on(buffers[0].get_device()) if buffers[0].is_cuda else None

    def _start(
        self,
        options: ReduceOptions,
        buffers: list[Tensor],
        launched: dict[Gradient, Launched],
        copies: Iterable[_Copies] = (),
    ) -> None:
        # A compressor sees one gradient at a time, as it may depend on the shape or the range.
        # A cast does not, and on a GPU each would cost a launch.
        compression = options.compression
        if compression is NoCompression or (not self.is_on_cpu and compression in _CASTS):
            large = (b for g, b in zip(self.gradients, buffers, strict=True) if g not in self.views)
            buffers = [*self.blocks, *map(_flat_view, large)]
        self.pending = start_allreduce(options, buffers, self.name, copies)
        self.launched = launched
        for gradient in launched:
            gradient.launch()

    def _buffer(self, gradient: Gradient) -> Tensor:
        view = self.views.get(gradient)
        return _new_like(gradient) if view is None else view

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
            if self._stream is not None:
                self._hand_to_current_stream(self._stream)
            return self.launched
        except BaseException:
            self._layouts = []  # The engine may still write into the block.
            raise
        finally:
            self.pending, self.launched = None, {}

    def _hand_to_current_stream(self, launcher: torch.cuda.Stream) -> None:
        """Their memory must outlast its work too, and it may read the blocks."""
        if (current := stream_on(launcher.device_index)) is not launcher:
            for tensor in (*self.blocks, *(sent.buffer for sent in self.launched.values())):
                tensor.record_stream(current)
            self._stream = current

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


def _new_block(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Of zeros, since the padding is reduced too."""
    if device.type == "cpu":
        return torch.frombuffer(shared_bytes(size), dtype=dtype).zero_()
    with torch.inference_mode(False):
        return torch.zeros(size // dtype.itemsize, dtype=dtype, device=device)


def _add_copy(copies: _Copies, target: Tensor, source: Tensor) -> None:
    copies[0].append(target)
    copies[1].append(source)


def _ends(gradient: Gradient, targets_taken: set[int]) -> tuple[Tensor, Tensor] | None:
    """`.grad`, if a copy of it is all that is sent, and the tensor that gets the result."""
    tensor = gradient.parameter.grad
    if tensor is None or not is_plain(tensor) or tensor.dtype != gradient.dtype:
        return None
    if gradient.is_fresh:
        del tensor  # which would count as another user
        target = _overwritable(gradient, None)
    else:
        target = _result_target(gradient, targets_taken)
    source = gradient.parameter.grad
    assert source is not None
    return source, _new_like(gradient) if target is None else target


def _new_like(gradient: Gradient) -> Tensor:
    shape, strides = gradient.parameter.shape, gradient.strides
    return torch.empty_strided(shape, strides, dtype=gradient.dtype, device=gradient.device)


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


def _is_small(gradient: Gradient) -> bool:
    return _size(gradient) < (LARGE_BYTES if gradient.device.type == "cpu" else GPU_LARGE_BYTES)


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
            on_cpu = BUCKET_BYTES if overlaps else LATE_BUCKET_BYTES
            filling[kind], room[kind] = [], on_cpu if kind == "cpu" else GPU_BUCKET_BYTES
            runs.append(filling[kind])
        filling[kind].append(index)
        room[kind] -= _size(gradients[index])
    return [tuple(run) for run in runs]
