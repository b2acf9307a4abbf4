"""Checksums of whole tensors, which are equal for equal bits on the same kind of device."""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from hvdlib import _native
from hvdlib.torch._tensors import current_stream, follow_stream

_ROW_WORDS = 1024
_ROW_BYTES = 4 * _ROW_WORDS
# Bounds the temporary memory on a GPU, which is three times this.
_BATCH_BYTES = 16 << 20
# From this size, a kernel of its own costs a tensor less than being copied and weighted.
_FOLD_BYTES = 1 << 20
# Odd, because an even number of changes to a word's highest bit, which is a sign, add up to none.
_FOLDS = 61
_JOINED_AS_THEY_ARE = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Each tensor is plain and fills its memory, in whatever order of dimensions."""
    sums = [0] * len(tensors)
    on_gpus: dict[torch.device, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.is_cpu:
            sums[index] = _native.checksum(tensor.data_ptr(), tensor.nbytes)
        elif tensor.numel():
            on_gpus[tensor.device].append(index)
    for indices in on_gpus.values():
        on_gpu = GpuChecksums([tensors[index] for index in indices])
        for index, checksum in zip(indices, on_gpu.values, strict=True):
            sums[index] = checksum
    return sums


class GpuChecksums:
    """Of such tensors on one GPU, as they are at this point of the current stream.

    Each row of 4 KiB shrinks to a weighted sum, so that little crosses to the host. A tensor starts
    a new row, and many share one launch of each kernel. That moves their bytes seven times, so a
    large tensor is folded first, which reads it once. Integer sums are the same on any GPU.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        device = tensors[0].device
        # With one dtype, vectors are joined as they are, which saves the host much of its time.
        dtypes = {tensor.dtype for tensor in tensors}
        unit = dtypes.pop() if len(dtypes) == 1 and dtypes <= _JOINED_AS_THEY_ARE else torch.uint8
        batches: list[list[Tensor]] = [[]]
        counts, room = [], _BATCH_BYTES
        for tensor in tensors:
            if (size := tensor.nbytes) >= _FOLD_BYTES:
                parts = _folded(tensor, unit)
                size = sum(part.nbytes for part in parts)
            else:
                parts = [_as_vector(tensor, unit)]
            if room <= 0:
                batches.append([])
                room = _BATCH_BYTES
            spare = -size % _ROW_BYTES
            batches[-1] += [*parts, _padding(device, unit, spare)] if spare else parts
            counts.append((size + spare) // _ROW_BYTES)
            room -= size + spare
        words = (torch.cat(batch).view(torch.int32).view(-1, _ROW_WORDS) for batch in batches)
        sums = [(rows * _factors(device)).sum(1) for rows in words]
        self.rows = torch.cat(sums) if len(sums) > 1 else sums[0]
        self.ends = list(itertools.accumulate(counts))  # of each tensor's rows
        self._stream = current_stream(self.rows)

    @functools.cached_property
    def values(self) -> list[int]:
        """Only this makes the host wait."""
        follow_stream(self._stream, self.rows)
        rows = self.rows.cpu().numpy()
        spans = (rows[start:end] for start, end in itertools.pairwise([0, *self.ends]))
        return [_native.checksum(span.ctypes.data, span.nbytes) for span in spans]


def in_memory_order(tensor: Tensor) -> Tensor:
    """A one-dimensional view of a tensor that fills its memory."""
    return tensor.detach().as_strided([tensor.numel()], [1])


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Its own strides if it fills its memory, and otherwise those of a copy."""
    return torch.empty_like(tensor, device="meta").stride()


def _as_vector(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    is_vector = tensor.stride() == (1,) and not tensor.requires_grad
    vector = tensor if is_vector else in_memory_order(tensor)
    return vector if vector.dtype == dtype else vector.view(dtype)


def _folded(tensor: Tensor, unit: torch.dtype) -> list[Tensor]:
    """Cuts the bytes into `_FOLDS` stretches of 64-bit words, and adds those up.

    Two changes can cancel only if they lie a multiple of the stretches' distance apart. That is a
    prime, so no pattern of a tensor's rows or columns follows it. The stretches overlap a little,
    so that the last ends with the last word.
    """
    data = _as_vector(tensor, unit)
    if data.storage_offset() * unit.itemsize % 8 or data.data_ptr() % 8:
        data = data.clone()
    count, rest = data.nbytes // 8, data.nbytes % 8 // unit.itemsize
    words = (data[:-rest] if rest else data).view(torch.int64)
    distance = _prime_below(count // _FOLDS)
    stretches = words.as_strided((_FOLDS, count - (_FOLDS - 1) * distance), (distance, 1))
    folded = stretches.sum(0).view(unit)
    return [folded, data[-rest:]] if rest else [folded]


@functools.cache
def _prime_below(limit: int) -> int:
    candidates = range(limit - 1, 1, -1)
    return next(n for n in candidates if all(n % d for d in range(2, math.isqrt(n) + 1)))


@functools.cache
def _factors(device: torch.device) -> Tensor:
    # No product overflows, so a change to one word always changes the sum.
    generator = random.Random(0)
    factors = [generator.getrandbits(31) | 1 for _ in range(_ROW_WORDS)]
    return torch.tensor(factors, dtype=torch.int64, device="cpu").to(device)


@functools.cache
def _padding(device: torch.device, dtype: torch.dtype, size: int) -> Tensor:
    if size < _ROW_BYTES:
        return _padding(device, torch.uint8, _ROW_BYTES)[:size].view(dtype)
    # A copy from the host has ended when it returns, so any stream may read the result.
    return torch.zeros(size, dtype=torch.uint8, device="cpu").to(device)
